package main

import (
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	kernelTimerSlack = 50 * time.Microsecond
	nodeTimerSlack   = time.Millisecond
)

// While goroutines enter system calls, the Go runtime's monitor thread wakes every 20 µs, which causes 40% of a
// busy node's context switches. More timer slack lets the kernel wake that thread less often. The thread exists
// before any Go code runs, so init sets the slack on the main thread and re-executes the program, whose threads
// all inherit it. Slack that an operator has set is left alone. If a step fails, the node runs with the default.
func init() {
	hasSlack := func(want time.Duration) bool {
		slack, err := unix.PrctlRetInt(unix.PR_GET_TIMERSLACK, 0, 0, 0, 0)
		return err == nil && time.Duration(slack) == want
	}
	if len(os.Args) < 2 || os.Args[1] != "serve" || !hasSlack(kernelTimerSlack) {
		return
	}
	self, err := os.Executable()
	if err == nil && unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(nodeTimerSlack), 0, 0, 0) == nil && hasSlack(nodeTimerSlack) {
		_ = syscall.Exec(self, os.Args, os.Environ())
	}
}
