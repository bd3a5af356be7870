package cluster

import (
	"context"
	"os"
	"time"

	"github.com/flotilla-kv/flotilla/internal/must"
)

// T is the part of testing.TB that this package needs, so that benchmarks can use it outside `go test`.
type T interface {
	Helper()
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Failed() bool
	Cleanup(func())
}

// Eventually calls try until it returns nil, and fails the test if must.Timeout runs out first.
// Unlike must.Eventually it bounds each try, since a real process may hang, and it is precise enough for benchmarks.
func Eventually(t T, what string, try func(context.Context) error) {
	t.Helper()
	start := time.Now()
	for {
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		err := try(ctx)
		cancel()
		if err == nil {
			return
		}
		waited := time.Since(start)
		if waited > must.Timeout {
			t.Fatalf("waited %v for %s: %v", must.Timeout, what, err)
		}
		// A pause in proportion to the wait keeps timings accurate and long waits cheap.
		time.Sleep(min(2*time.Millisecond+waited/50, 200*time.Millisecond))
	}
}

// Dir returns a new directory that is removed when the test passes, and kept when it fails.
func Dir(t T, name string) string {
	t.Helper()
	dir, err := os.MkdirTemp("", name+"-test-")
	must.Succeed(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("files kept in %s", dir)
			return
		}
		must.Succeed(t, os.RemoveAll(dir))
	})
	return dir
}
