package simulation

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/integration/faults"
	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/integration/workload"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage/storagetest"
	"github.com/flotilla-kv/flotilla/transport/peer"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	faultsPerSeed = 12
	faultPause    = 500 * time.Millisecond
	clientPause   = 40 * time.Millisecond
)

// world is a cluster, and what has been done to it.
type world struct {
	t        *testing.T
	random   *rand.Rand
	log      *slog.Logger
	cluster  *testcluster.Cluster
	hosts    []*host
	load     *workload.Workload
	operator faults.Operator
	// endOperator is nil unless the operator is at work.
	endOperator func()
	// members is for other goroutines.
	members atomic.Pointer[[]workload.Node]
	// damaged is true from when a node loses data until the cluster is next whole.
	damaged bool
	// quarantined is the host, if any, with replicas that were quarantined in that time.
	quarantined *host
	// tampered names the nodes whose files have ever rotted or been rolled back.
	tampered []string
	login    login
}

// host is a member, up or down.
type host struct {
	*testcluster.Node
	conn *grpc.ClientConn
	up   bool
	// resume ends a stall of the disk.
	resume func()
	// backup is a directory with an earlier copy of the node's.
	backup string
	// leaving is true once the node's removal has been asked for.
	leaving bool
}

func simulate(t *testing.T, seed uint64, dir string, log *os.File) {
	w := &world{t: t, random: rand.New(rand.NewPCG(seed, 0)), log: slog.New(slog.NewTextHandler(log, nil)).With("node", "test")}
	w.load = &workload.Workload{Nodes: w.nodes, Pause: clientPause, Seed: seed}
	oneRange, calm := w.oneIn(5), w.oneIn(12)
	splitSize := faults.Pick(w.random, []int64{64 << 10, 0})
	deadAfter := faults.Pick(w.random, []time.Duration{3 * time.Second, time.Hour})
	replicas := faults.Pick(w.random, []int{0, 0, 3, 3, 5})
	nodes, secured := faults.Pick(w.random, []int{1, 3, 3, 4, 4, 5, 5}), w.oneIn(4)
	journal := faults.Pick(w.random, []int64{8 << 10, 64 << 10, 32 << 20})
	w.cluster = testcluster.New(t, testcluster.Options{Nodes: nodes, Log: log, JournalBytes: journal, Configure: func(c *config.Config) {
		c.Ranges.Replicas, c.Ranges.DeadAfter, c.Repair.CheckInterval = replicas, deadAfter, 2*time.Second
		if !oneRange {
			c.Ranges.SplitSize = splitSize
		}
	}})
	w.logf("%d nodes, %d replicas, one range %v, calm %v, auth %v, split size %d, dead after %v", nodes, replicas, oneRange, calm, secured, splitSize, deadAfter)
	t.Cleanup(w.clearDiskFaults)
	w.clearNetworkFaults()
	for _, n := range w.cluster.Nodes {
		w.adopt(n)
	}
	w.settle()
	if secured {
		w.enableAuth()
	}

	w.load.Calm = calm
	round, err := w.load.Begin()
	must.Succeed(t, err)
	defer round.Abandon()
	haste := faults.Pick(w.random, []time.Duration{80 * time.Millisecond, 300 * time.Millisecond})
	w.operator = faults.Operator{Nodes: w.nodes, Random: w.fork(), Pause: haste, OneRange: oneRange, Logf: w.logf}
	defer w.stopOperator()
	if calm {
		w.startOperator()
		time.Sleep(faultsPerSeed * faultPause / 2)
	} else {
		w.inflict(faultsPerSeed)
	}
	w.settle()
	summary, err := round.End(dir)
	t.Logf("%+v", summary)
	must.Succeed(t, err)
	w.load.Calm = false
	w.settle()

	disaster := faults.Pick(w.random, disasters)
	w.logf("disaster: %s", disaster.name)
	disaster.do(w)
	w.settle()
	round, err = w.load.Begin()
	must.Succeed(t, err)
	defer round.Abandon()
	time.Sleep(faultPause)
	_, err = round.End(dir)
	must.Succeed(t, err)
	w.checkLog(log.Name())
}

func (w *world) checkLog(path string) {
	text, err := os.ReadFile(path)
	must.Succeed(w.t, err)
	for line := range strings.Lines(string(text)) {
		tampered := slices.ContainsFunc(w.tampered, func(name string) bool { return strings.Contains(line, " node="+name+" ") })
		must.Succeed(w.t, faults.CheckLogLine(line, tampered))
	}
}

func (w *world) logf(format string, args ...any) { w.log.Info(fmt.Sprintf(format, args...)) }
func (w *world) oneIn(n int) bool                { return w.random.IntN(n) == 0 }
func (w *world) nodes() []workload.Node          { return *w.members.Load() }

// up returns the hosts that run, in a slice of its own.
func (w *world) up() []*host {
	return slices.DeleteFunc(slices.Clone(w.hosts), func(h *host) bool { return !h.up })
}

// fork returns a source for another goroutine.
func (w *world) fork() *rand.Rand { return rand.New(rand.NewPCG(w.random.Uint64(), 0)) }

func (w *world) startOperator() {
	if w.endOperator == nil {
		w.endOperator = w.operator.Start()
	}
}

func (w *world) stopOperator() {
	if w.endOperator != nil {
		w.endOperator()
		w.endOperator = nil
	}
}

func (w *world) adopt(n *testcluster.Node) {
	conn, err := grpc.NewClient("passthrough:///"+n.Config.Client.Listen,
		grpc.WithContextDialer(w.cluster.Dial), grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithPerRPCCredentials(&w.login),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff: backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1, MaxDelay: 50 * time.Millisecond}, MinConnectTimeout: time.Second,
		}))
	must.Succeed(w.t, err)
	w.t.Cleanup(func() { must.Succeed(w.t, conn.Close()) })
	h := &host{Node: n, conn: conn, resume: func() {}}
	w.setHosts(append(w.hosts, h))
	w.start(h)
}

func (w *world) setHosts(hosts []*host) {
	var members []workload.Node
	for _, h := range hosts {
		members = append(members, workload.Node{Name: h.Config.Name, Conn: h.conn})
	}
	w.hosts = hosts
	w.members.Store(&members)
}

func (w *world) newDisk() *storagetest.Disk {
	random, mean := w.fork(), faults.Pick(w.random, []time.Duration{100 * time.Microsecond, time.Millisecond, 5 * time.Millisecond})
	return &storagetest.Disk{Tear: w.fork(), Latency: func() time.Duration { return time.Duration(random.ExpFloat64() * float64(mean)) }}
}

func (w *world) start(h *host) { w.startOn(h, w.newDisk()) }

func (w *world) startOn(h *host, disk *storagetest.Disk) {
	if h.up {
		return
	}
	w.logf("start %s", h.Config.Name)
	if err := h.StartOn(disk); err != nil {
		w.excuse(h, err)
	} else {
		h.up = true
	}
}

func (w *world) stop(h *host) {
	h.resume()
	if p := h.Parts(); p != nil && h.Disk.Failed() {
		// A node that has yet to notice would spend seconds on a clean stop, and never come back at once.
		_ = p.Engine.UpdateIdentity(func(*wire.Identity) {})
		synctest.Wait()
	}
	h.Stop()
	h.up = false
}

// reap finds the nodes that have stopped by themselves.
func (w *world) reap() {
	for _, h := range w.hosts {
		if !h.up {
			continue
		}
		select {
		case err := <-h.Failed():
			w.stop(h)
			w.excuse(h, err)
		default:
		}
	}
}

// excuse fails the test unless the node had a reason to stop.
func (w *world) excuse(h *host, err error) {
	w.logf("%s has stopped: %v", h.Config.Name, err)
	switch {
	case h.leaving && errors.Is(err, peer.ErrRemoved):
		w.dismiss(h)
	case !h.Disk.Failed():
		w.t.Fatalf("%s stopped by itself: %v", h.Config.Name, err)
	}
}

func (w *world) dismiss(h *host) {
	w.setHosts(slices.DeleteFunc(slices.Clone(w.hosts), func(other *host) bool { return other == h }))
	must.Succeed(w.t, os.RemoveAll(h.Config.DataDir))
}

func (w *world) clearDiskFaults() {
	for _, h := range w.hosts {
		h.resume()
		h.Disk.SetFull(false)
	}
}

// heal ends every fault. A disk that is about to lose power still will, until makeWhole.
func (w *world) heal() {
	w.logf("heal")
	w.cluster.Network.Heal()
	w.clearNetworkFaults()
	w.clearDiskFaults()
	w.revive()
}

func (w *world) revive() {
	w.reap()
	for _, h := range w.hosts {
		w.start(h)
	}
}

// settle makes the cluster whole, and checks its verdict then.
func (w *world) settle() {
	w.makeWhole()
	if w.login.stale() {
		must.Succeed(w.t, w.logIn(w.hosts[0]))
	}
	defer w.load.Ease()()
	h := faults.Pick(w.random, w.hosts)
	if status := w.checkVerdict(h); status != nil && !w.load.Calm && w.oneIn(3) {
		w.checkMargin(h, status)
		w.makeWhole()
	}
}

// makeWhole heals the cluster, and fails the test unless it then becomes whole.
func (w *world) makeWhole() {
	w.stopOperator()
	w.heal()
	for _, h := range w.hosts {
		h.Disk.KeepPower()
	}
	for deadline := time.Now().Add(must.Timeout); ; w.revive() {
		time.Sleep(300 * time.Millisecond)
		ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second)
		err := errors.Join(w.finishLeaving(ctx), faults.Whole(ctx, w.nodes()))
		cancel()
		if err == nil {
			break
		}
		if time.Now().After(deadline) {
			w.t.Fatalf("stuck: %v after the last fault: %v", must.Timeout, err)
		}
	}
	w.logf("whole")
	w.damaged, w.quarantined = false, nil
}
