// Package must ends a test at an error that it does not expect.
package must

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

// Get returns a call's value, and panics with its error: Go allows no T beside the call's results.
func Get[V any](value V, err error) V {
	if err != nil {
		panic(err)
	}
	return value
}
