package cluster

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/flotilla-kv/flotilla/internal/must"
)

// Process is a child that dies with the test.
type Process struct {
	t        T
	cmd      *exec.Cmd
	logFile  string
	exited   chan struct{}
	err      error // valid once exited is closed
	expected bool  // the test asked for the exit, or waited for it
}

// StartProcess starts cmd with its output appended to logFile. When the test ends, however it ends, the process
// gets cmd's Pdeathsig, by default SIGKILL. If the test failed, the end of the log is shown.
func StartProcess(t T, cmd *exec.Cmd, logFile string) *Process {
	t.Helper()
	showOnFailure(t, logFile)
	p := startProcess(t, cmd, logFile)
	t.Cleanup(p.cleanUp)
	return p
}

func startProcess(t T, cmd *exec.Cmd, logFile string) *Process {
	t.Helper()
	log, err := os.OpenFile(logFile, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	must.Succeed(t, err)
	defer func() { _ = log.Close() }()
	cmd.Stdout, cmd.Stderr = log, log
	if cmd.SysProcAttr == nil {
		// A paused process in the test's own group would get it SIGHUP when the shell that started it exits.
		cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
	}
	p := &Process{t: t, cmd: cmd, logFile: logFile, exited: make(chan struct{})}
	started := make(chan error)
	go func() {
		// Pdeathsig follows the thread that forked, so that thread must live as long as the child.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			p.err = cmd.Wait()
			close(p.exited)
		}
	}()
	must.Succeed(t, <-started)
	return p
}

func (p *Process) cleanUp() {
	if !p.Running() && !p.expected {
		p.t.Errorf("%s exited unasked (%v); see %s", p.cmd, p.err, p.logFile)
	}
	p.Signal(p.cmd.SysProcAttr.Pdeathsig)
	_ = p.Wait()
}

// Running reports whether the process has been started and has not exited.
func (p *Process) Running() bool {
	if p == nil {
		return false
	}
	select {
	case <-p.exited:
		return false
	default:
		return true
	}
}

// PID returns the process ID.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Signal sends a signal, unless the process has exited.
func (p *Process) Signal(signal syscall.Signal) { _ = p.cmd.Process.Signal(signal) }

// Wait waits for the process to exit, and returns an error unless its status was 0.
func (p *Process) Wait() error {
	p.t.Helper()
	p.expected = true
	select {
	case <-p.exited:
	case <-time.After(must.Timeout):
		p.Signal(syscall.SIGQUIT) // a Go program logs its goroutines
		time.AfterFunc(5*time.Second, func() { p.Signal(syscall.SIGKILL) })
		<-p.exited
		p.t.Fatalf("%s did not exit within %v", p.cmd, must.Timeout)
	}
	return p.err
}

// Kill sends SIGKILL and waits for the exit.
func (p *Process) Kill() {
	p.t.Helper()
	_ = p.end(syscall.SIGKILL)
}

// Stop sends SIGTERM and returns what Wait does.
func (p *Process) Stop() error {
	p.t.Helper()
	return p.end(syscall.SIGTERM)
}

func (p *Process) end(signal syscall.Signal) error {
	p.t.Helper()
	if !p.Running() && !p.expected {
		p.t.Errorf("%s had already exited (%v); see %s", p.cmd, p.err, p.logFile)
	}
	p.Signal(signal)
	return p.Wait()
}

// CPU returns the processor time used so far, in user and kernel mode, by the running process.
func (p *Process) CPU() time.Duration {
	p.t.Helper()
	// The clock ID of another process, as clock_getcpuclockid(3) makes it. /proc counts only in steps of 10 ms.
	var used unix.Timespec
	must.Succeed(p.t, unix.ClockGettime(int32(^p.PID()<<3|2), &used))
	return time.Duration(used.Nano())
}

// AnonymousMiB returns a running process's resident memory without mapped files, which the kernel can drop.
func AnonymousMiB(pid int) (float64, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if err != nil {
		return 0, err
	}
	_, rest, _ := strings.Cut(string(status), "RssAnon:")
	var kib float64
	_, err = fmt.Sscan(rest, &kib)
	return kib / 1024, err
}

// Log returns all that has been written to the log file, by earlier runs too.
func (p *Process) Log() string {
	p.t.Helper()
	log, err := os.ReadFile(p.logFile)
	must.Succeed(p.t, err)
	return string(log)
}

func showOnFailure(t T, logFile string) {
	t.Cleanup(func() {
		if !t.Failed() {
			return
		}
		log, err := os.ReadFile(logFile)
		if err != nil {
			return // never started
		}
		const shown = 30
		lines := strings.SplitAfter(string(log), "\n")
		from := max(0, len(lines)-shown)
		if crash := slices.IndexFunc(lines, isCrash); crash >= 0 {
			from = crash
		}
		t.Logf("from %s:\n%s", logFile, strings.Join(lines[from:min(from+shown, len(lines))], ""))
	})
}

func isCrash(line string) bool {
	return strings.HasPrefix(line, "panic: ") || strings.HasPrefix(line, "fatal error: ")
}
