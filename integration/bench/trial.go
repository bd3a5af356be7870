package main

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"slices"
	"syscall"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/cluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

// trial is one round of one load on one system. It stands in for a test, as a cluster.T.
type trial struct {
	settings
	system  cluster.System
	ctx     context.Context // has no deadline, since one would cost the server a timer for each call
	limit   time.Duration
	figures []figure

	endpoints []string
	processes func() []*cluster.Process
	clients   []*clientv3.Client // consecutive ones call different nodes

	failed   bool
	cleanups []func()
}

type figure struct {
	measure
	value float64
}

func (f figure) String() string { return f.name + " " + format(f.value, f.unit) }

func (t *trial) record(m measure, value float64) { t.figures = append(t.figures, figure{m, value}) }

func (t *trial) timed(m measure, step func()) {
	start := time.Now()
	step()
	t.record(m, time.Since(start).Seconds())
}

const trialLimit = 30 * time.Minute

func (t *trial) run(load func(*trial)) (ok bool) {
	ctx, cancel := context.WithCancel(context.Background())
	defer time.AfterFunc(t.limit, cancel).Stop()
	t.ctx = ctx
	untilFatal(func() { load(t) })
	cancel()
	for _, cleanup := range slices.Backward(t.cleanups) {
		untilFatal(cleanup)
	}
	syscall.Sync() // or the next trial would pay for this one's writes
	return !t.failed
}

func untilFatal(f func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		f()
	}()
	<-done
}

func (t *trial) Helper()          {}
func (t *trial) Failed() bool     { return t.failed }
func (t *trial) Cleanup(f func()) { t.cleanups = append(t.cleanups, f) }

func (t *trial) Logf(format string, args ...any) {
	fmt.Fprintf(os.Stderr, "%s: %s\n", t.system, fmt.Sprintf(format, args...))
}

func (t *trial) Errorf(format string, args ...any) {
	t.Logf(format, args...)
	t.failed = true
}

func (t *trial) Fatalf(format string, args ...any) {
	t.Errorf(format, args...)
	runtime.Goexit()
}

func (t *trial) verbosef(format string, args ...any) {
	if t.verbose {
		t.Logf(format, args...)
	}
}

func (t *trial) must(err error) { must.Succeed(t, err) }

// start runs the system and connects to it. For noop, it returns nil.
func (t *trial) start(options cluster.Options) (c *cluster.Cluster) {
	var config clientv3.Config
	if t.system == noop {
		t.startNoop()
	} else {
		options.System, options.Config = t.system, t.config
		c = cluster.Start(t, options)
		t.endpoints, config.TLS = c.Endpoints(), c.TLS()
		t.processes = func() (running []*cluster.Process) {
			for _, n := range c.Running() {
				running = append(running, n.Process)
			}
			return running
		}
	}
	t.connect(config)
	for i, process := range t.processes() {
		t.verbosef("process %d serves %s", process.PID(), t.endpoints[i])
	}
	return c
}

func (t *trial) connect(config clientv3.Config) {
	t.clients = nil
	for range t.connections {
		for _, endpoint := range t.endpoints {
			config.Endpoints = []string{endpoint}
			t.clients = append(t.clients, cluster.NewClient(t, config))
		}
	}
}

// startRanges starts the system with its keys divided evenly among ranges.
func (t *trial) startRanges(ranges int) *cluster.Cluster {
	c := t.start(cluster.Options{})
	if ranges > 1 {
		c.Split(boundaries(ranges)...)
	}
	return c
}

// scaled applies -scale to a count.
func (t *trial) scaled(count int) int { return max(int(float64(count)*t.scale), 1) }

func (t *trial) client(worker int) *clientv3.Client { return t.clients[worker%len(t.clients)] }

// serverCPU returns the processor time that each server has used.
func (t *trial) serverCPU() (used []time.Duration) {
	for _, process := range t.processes() {
		used = append(used, process.CPU())
	}
	return used
}

func (t *trial) serverCPUSince(before []time.Duration) []time.Duration {
	used := t.serverCPU()
	for i := range used {
		used[i] -= before[i]
	}
	return used
}

func (t *trial) anonymousMiB(pid int) float64 {
	used, err := cluster.AnonymousMiB(pid)
	t.must(err)
	return used
}
