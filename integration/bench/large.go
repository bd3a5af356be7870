package main

import (
	"cmp"
	"context"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sys/unix"

	"github.com/flotilla-kv/flotilla/integration/cluster"
)

var (
	putRate     = measure{"puts", rate.unit}
	getRate     = measure{"gets", rate.unit}
	reading     = measure{"read all", "s"}
	counting    = measure{"count", "s"}
	verifying   = measure{"verify", "s"}
	warmRestart = measure{"restart", "s"}
	coldRestart = measure{"cold restart", "s"}
	peakMemory  = measure{"peak memory", "MiB"}
	// resent is the traffic of an interrupted pull, for each byte of a whole one. One that began again would make it 1.5.
	resent = measure{"interrupted", "x"}
)

const largeLimit = 4 * time.Hour

// largeLoads hold far more keys than memory does. Their values are 100 bytes.
var largeLoads = []load{
	{
		name: "large-5m", about: "one node with 5,000,000 keys under GOMEMLIMIT=256MiB: puts, gets, a restart after kill -9 under load, and a read of all",
		run: fiveMillion, slow: true, flotillaOnly: true, optional: true, limit: largeLimit,
		targets: targets{warmRestart: {Below: 1}, peakMemory: {Below: 256}},
	}, {
		name: "large-50m", about: "the same with 50,000,000 under 1 GiB and a cold restart, against one etcd with 500,000; then count, verify, save and restore; needs 40 GiB of disk",
		run: fiftyMillion, slow: true, optional: true, limit: largeLimit,
		targets: targets{putRate: noWorse, getRate: noWorse, coldRestart: {Below: 2}, peakMemory: {Below: 1024}, restoringMemory: {Below: 1024}},
	}, {
		name: "large-10gib", about: "1gib with 10 GiB, which needs 50 GiB of disk",
		run: stored(10), slow: true, flotillaOnly: true, optional: true, limit: largeLimit,
		targets: targets{coldRestart: {Below: 2}},
	}, {
		name: "large-heal", about: "three nodes with 10,000,000 keys under 1 GiB heal a wiped one; then again, with its source killed half-way",
		run: healInterrupted, slow: true, flotillaOnly: true, optional: true, limit: largeLimit,
		targets: targets{resent: {Below: 1.25}, peakMemory: {Below: 1024}},
	},
}

var withOneGiB = []string{"GOMEMLIMIT=1GiB"}

func fiveMillion(t *trial) {
	d := dataset{t.scaled(5_000_000), 100}
	c := t.start(cluster.Options{Nodes: 1, Env: []string{"GOMEMLIMIT=256MiB"}})
	var peak memoryPeak
	peak.watch(c.Nodes...)
	t.timed(importing, func() { t.load(d) })
	t.measurePutsAndGets(d)
	t.killUnderLoad(c, d)
	t.timeRestart(warmRestart, c, d)
	peak.watch(c.Nodes...)
	t.timed(reading, func() { t.readAll(t.client(0), d.keys, d.holds) })
	t.record(peakMemory, peak.mib())
}

func fiftyMillion(t *trial) {
	if t.system == cluster.Etcd {
		d := dataset{t.scaled(500_000), 100}
		t.start(cluster.Options{Nodes: 1})
		t.load(d)
		t.measurePutsAndGets(d)
		return
	}
	d, options := dataset{t.scaled(50_000_000), 100}, cluster.Options{System: t.system, Config: t.config, Nodes: 1, Env: withOneGiB}
	c := t.start(options)
	var peak memoryPeak
	peak.watch(c.Nodes...)
	t.timed(importing, func() { t.load(d) })
	t.measurePutsAndGets(d)
	t.killUnderLoad(c, d)
	t.dropPageCache(c)
	t.timeRestart(coldRestart, c, d)
	peak.watch(c.Nodes...)
	t.timed(counting, func() { t.wantKeys(d.keys) })
	t.timed(reading, func() { t.readAll(t.client(0), d.keys, d.holds) })
	t.timed(verifying, func() { t.finish(t.flotilla("verify")) })
	snapshot := filepath.Join(cluster.Dir(t, "backup"), "snapshot.db")
	t.timed(saving, func() {
		t.finish(exec.CommandContext(t.ctx, cluster.Etcdctl(t), "--endpoints", t.endpoints[0], "snapshot", "save", snapshot))
	})
	c.Kill()
	t.must(os.RemoveAll(c.Nodes[0].DataDir))

	c = cluster.New(t, options)
	t.timed(restoring, func() {
		restore := c.Nodes[0].RestoreCommand(snapshot)
		t.record(restoringMemory, t.runWatching(restore, func() int { return restore.Process.Pid }))
		c.Start()
		peak.watch(c.Nodes...)
		t.awaitServing(c, c.Nodes[0], d)
	})
	t.readAll(c.Client(), d.keys, d.holds)
	t.record(peakMemory, peak.mib())
}

// measurePutsAndGets runs ten times as long as other loads, so that checkpoints and collections are part of it.
func (t *trial) measurePutsAndGets(d dataset) {
	measureRate := func(m measure, requests func(int) operation) {
		s := t.driveWhile(256, requests, func() { time.Sleep(10 * t.duration) })
		t.record(m, float64(len(s.latencies))/s.took.Seconds())
	}
	measureRate(putRate, t.overwrites(d))
	measureRate(getRate, t.lookups(d))
}

func stored(gibibytes int) func(*trial) {
	const valueSize = 4096
	return func(t *trial) {
		c, d := t.start(cluster.Options{}), dataset{t.scaled(gibibytes << 30 / valueSize), valueSize}
		t.load(d)
		t.recordThroughput(t.drive(256, t.randomPuts(256)), 1)
		t.killUnderLoad(c, d)
		t.dropPageCache(c)
		t.timeRestart(coldRestart, c, d)
		t.wantKeys(d.keys)
		t.recordMemory(memory, c)
	}
}

// killUnderLoad sends SIGKILL to every node while 256 clients put.
func (t *trial) killUnderLoad(c *cluster.Cluster, d dataset) {
	// The puts get their own context, or those under way would wait for the restart.
	clients := *t
	var abandon context.CancelFunc
	clients.ctx, abandon = context.WithCancel(t.ctx)
	defer abandon()
	var killed atomic.Bool
	t.driveWhile(256, func(client int) operation {
		put := clients.overwrites(d)(client)
		return func() error {
			if err := put(); !killed.Load() {
				return err
			}
			return nil
		}
	}, func() {
		time.Sleep(t.duration)
		killed.Store(true)
		c.Kill()
		abandon()
	})
}

// dropPageCache has the kernel forget the files of a stopped cluster.
func (t *trial) dropPageCache(c *cluster.Cluster) {
	for _, n := range c.Nodes {
		names, err := filepath.Glob(filepath.Join(n.DataDir, "*"))
		t.must(err)
		for _, name := range names {
			file, err := os.Open(name)
			t.must(err)
			t.must(file.Sync()) // Dirty pages would stay.
			t.must(unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED))
			t.must(file.Close())
		}
	}
}

// timeRestart ends when every node has served a linearizable read, and one a write.
func (t *trial) timeRestart(m measure, c *cluster.Cluster, d dataset) {
	t.timed(m, func() {
		c.Start()
		c.WaitReady()
		t.must(t.overwrites(d)(0)())
	})
}

// awaitServing waits, for as long as the trial lasts, until a node reads a key from its own replica.
func (t *trial) awaitServing(c *cluster.Cluster, n *cluster.Node, d dataset) {
	client := c.Client(n)
	t.await(n, "to serve", func() bool {
		ctx, cancel := context.WithTimeout(t.ctx, time.Second)
		defer cancel()
		reply, err := client.Get(ctx, d.key(d.keys-1), clientv3.WithSerializable())
		return err == nil && len(reply.Kvs) == 1
	})
}

func (t *trial) await(n *cluster.Node, what string, done func() bool) {
	for !done() {
		if !n.Running() || t.ctx.Err() != nil {
			t.Fatalf("gave up waiting for %s %s", n.Name, what)
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func healInterrupted(t *trial) {
	c, d := t.start(cluster.Options{Proxy: true, Env: withOneGiB}), dataset{t.scaled(10_000_000), 100}
	t.load(d)
	var peak memoryPeak
	peak.watch(c.Nodes...)
	var whole int64
	t.timed(healWipe, func() {
		h := t.wipeFollower(c, &peak)
		h.finish()
		whole = h.traffic(h.wiped)
	})
	t.finish(t.flotilla("verify"))

	h := t.wipeFollower(c, &peak)
	t.await(h.wiped, "to pull half", func() bool { return h.traffic(h.wiped) >= whole/2 })
	others := slices.DeleteFunc(slices.Clone(c.Nodes), func(n *cluster.Node) bool { return n == h.wiped })
	source := slices.MaxFunc(others, func(a, b *cluster.Node) int { return cmp.Compare(h.traffic(a), h.traffic(b)) })
	source.Kill()
	// The wiped node has no vote yet, so there is no quorum until the source is back.
	time.Sleep(t.duration)
	source.Start()
	peak.watch(source)
	h.finish()
	t.record(resent, float64(h.traffic(h.wiped))/float64(whole))
	t.readAll(c.Client(h.wiped), d.keys, d.holds)
	t.timed(verifying, func() { t.finish(t.flotilla("verify")) })
	t.record(peakMemory, peak.mib())
}

// healing is a node that has started again with an empty directory.
type healing struct {
	t      *trial
	wiped  *cluster.Node
	index  uint64                  // of the log, when it was wiped
	before map[*cluster.Node]int64 // each node's peer traffic then
}

func (t *trial) wipeFollower(c *cluster.Cluster, peak *memoryPeak) healing {
	h := healing{t: t, wiped: c.Followers()[0], index: t.status(c.Leader()).RaftAppliedIndex, before: map[*cluster.Node]int64{}}
	h.wiped.Kill()
	t.must(os.RemoveAll(h.wiped.DataDir))
	for _, n := range c.Nodes {
		h.before[n] = n.PeerBytes()
	}
	h.wiped.Start()
	peak.watch(h.wiped)
	return h
}

func (h healing) traffic(n *cluster.Node) int64 { return n.PeerBytes() - h.before[n] }

// finish waits until the node has caught up, and votes.
func (h healing) finish() {
	h.t.await(h.wiped, "to catch up", func() bool {
		reply, err := http.Get(h.wiped.URL("/readyz"))
		return err == nil && reply.Body.Close() == nil && reply.StatusCode == http.StatusOK && h.t.status(h.wiped).RaftAppliedIndex >= h.index
	})
}

// memoryPeak is the most anonymous memory that any of some processes has had.
type memoryPeak struct{ kib atomic.Int64 }

// watch samples the nodes' present processes until they end.
func (p *memoryPeak) watch(nodes ...*cluster.Node) {
	for _, n := range nodes {
		go func(process *cluster.Process) {
			for ; process.Running(); time.Sleep(20 * time.Millisecond) {
				mib, _ := cluster.AnonymousMiB(process.PID()) // It may have just ended.
				for now, most := int64(mib*1024), p.kib.Load(); now > most && !p.kib.CompareAndSwap(most, now); {
					most = p.kib.Load()
				}
			}
		}(n.Process)
	}
}

func (p *memoryPeak) mib() float64 { return float64(p.kib.Load()) / 1024 }
