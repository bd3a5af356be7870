// Package must ends a test at an unexpected error, or at a condition that never comes true.
package must

import (
	"fmt"
	"time"
)

// Timeout is how long a test waits for anything that must happen. It is generous because machines are shared.
const Timeout = time.Minute

// T is the part of testing.TB that this package needs.
type T interface {
	Helper()
	Fatalf(format string, args ...any)
}

// Succeed fails the test if err is not nil.
func Succeed(t T, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// Get returns a call's value, and panics if the call failed. It takes no T, since Go allows no other argument beside f()'s results.
func Get[V any](value V, err error) V {
	if err != nil {
		panic(err)
	}
	return value
}

// Eventually calls check until it returns nil. After Timeout it fails the test with the last error.
func Eventually(t T, check func() error) {
	t.Helper()
	deadline := time.Now().Add(Timeout)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			t.Fatalf("after %v: %v", Timeout, err)
		}
		time.Sleep(10 * time.Millisecond)
	}
}

// Await is Eventually for a condition with no error of its own. what names it in the failure.
func Await(t T, what string, done func() bool) {
	t.Helper()
	Eventually(t, func() error {
		if !done() {
			return fmt.Errorf("still waiting: %s", what)
		}
		return nil
	})
}
