package api_test

import (
	"context"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/wire"
)

// simulate runs a test on a real cluster and a fake clock.
func simulate(t *testing.T, test func(*testing.T, *testcluster.Cluster)) {
	testcluster.Simulate(t, func(t *testing.T) { test(t, testcluster.Start(t, testcluster.Options{})) })
}

// simulateWholeAndSplit runs a test on one range, and again with the keys from "w/m" on in a second.
func simulateWholeAndSplit(t *testing.T, test func(*testing.T, *testcluster.Cluster)) {
	testcluster.WholeAndSplit(t, []string{"w/m"}, test)
}

// writer puts keys under "w/", on both sides of the split, and remembers the revisions.
type writer struct {
	t         *testing.T
	client    *clientv3.Client
	revisions []int64
}

func (w *writer) put(n int, value string) {
	for range n {
		key := []string{"w/a", "w/z"}[len(w.revisions)%2]
		w.revisions = append(w.revisions, must.Get(w.client.Put(w.t.Context(), key, value)).Header.Revision)
	}
}

func (w *writer) last() int64 { return w.revisions[len(w.revisions)-1] }

// rawWatch is a watch stream without clientv3's buffering and resuming.
type rawWatch struct {
	pb.Watch_WatchClient
	t *testing.T
}

func openWatch(t *testing.T, client *clientv3.Client) rawWatch {
	ctx, cancel := context.WithTimeout(t.Context(), 5*must.Timeout)
	t.Cleanup(cancel)
	return rawWatch{must.Get(pb.NewWatchClient(client.ActiveConnection()).Watch(ctx)), t}
}

func (w rawWatch) ask(prefix string, from int64) {
	must.Succeed(w.t, w.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{
		Key: []byte(prefix), RangeEnd: []byte(clientv3.GetPrefixRangeEnd(prefix)), StartRevision: from,
	}}}))
}

func (w rawWatch) create(prefix string, from int64) rawWatch {
	w.t.Helper()
	w.ask(prefix, from)
	if reply := must.Get(w.Recv()); !reply.Created || reply.Canceled {
		w.t.Fatalf("got %v, want a new watcher", reply)
	}
	return w
}

func (w rawWatch) askProgress() {
	must.Succeed(w.t, w.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}}))
}

// wantInOrder reads until each of the stream's watchers has had an event for
// every one of revisions, or has been cancelled at the compaction point, and
// returns how many were cancelled. It checks R5 on the way.
func (w rawWatch) wantInOrder(watchers int, revisions []int64, compacted int64) (cancelled int) {
	w.t.Helper()
	seen := map[int64]int{}
	for finished := 0; finished < watchers; {
		reply := must.Get(w.Recv())
		id := reply.WatchId
		if reply.Canceled && compacted > 0 && reply.CompactRevision == compacted {
			cancelled++
			finished++
			continue
		}
		for _, event := range reply.Events {
			if seen[id] == len(revisions) || event.Kv.ModRevision != revisions[seen[id]] {
				w.t.Fatalf("watcher %d: event %d has revision %d; want those of %v", id, seen[id], event.Kv.ModRevision, revisions)
			}
			seen[id]++
		}
		switch {
		case len(reply.Events) == 0:
			w.t.Fatalf("got %v while events were due", reply)
		case seen[id] == len(revisions):
			finished++
		case reply.Header.Revision >= revisions[seen[id]]:
			w.t.Fatalf("watcher %d: header %d came before event %d", id, reply.Header.Revision, revisions[seen[id]])
		}
	}
	return cancelled
}

// outrun fills the leader's log, without changing a key, until it has dropped
// entries that the absent node lacks.
func outrun(t *testing.T, client *clientv3.Client, leader, absent *testcluster.Node) {
	never := clientv3.Compare(clientv3.Version("ballast"), "=", 1)
	must.Eventually(t, func() error {
		must.Get(client.Txn(t.Context()).If(never).Then(clientv3.OpPut("ballast", strings.Repeat("x", 512<<10))).Commit())
		time.Sleep(time.Second)
		first := leader.Replica(wire.FirstRange).Storage().FirstIndex()
		if last := absent.Replica(wire.FirstRange).Storage().LastIndex(); first <= last+1 {
			return fmt.Errorf("the leader's log still starts at %d, and the follower's ends at %d", first, last)
		}
		return nil
	})
}

// R5, on a follower that catches up by a snapshot.
func TestWatchAcrossASnapshot(t *testing.T) {
	for _, compact := range []bool{false, true} {
		t.Run(fmt.Sprint("compact=", compact), func(t *testing.T) {
			simulateWholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
				follower := c.Running(c.Leader(wire.FirstRange))[0]
				w := &writer{t: t, client: c.Client(c.Running(follower)...)}
				live := openWatch(t, c.Client(follower)).create("w/", 0)
				w.put(4, "v")
				live.wantInOrder(1, w.revisions, 0)
				start := w.last() + 5
				future := openWatch(t, c.Client(follower)).create("w/", start)

				follower.Isolate()
				time.Sleep(10 * time.Second)
				w.put(20, "v")
				var compacted int64
				if compact {
					compacted = w.last()
					must.Get(w.client.Compact(t.Context(), compacted, clientv3.WithCompactPhysical()))
					time.Sleep(30 * time.Second) // until the follower's hold on history has lapsed
				}
				outrun(t, w.client, c.Leader(wire.FirstRange, follower), follower)
				follower.Reconnect()
				w.put(4, "v")

				started := w.revisions
				for started[0] < start {
					started = started[1:]
				}
				cancelled := live.wantInOrder(1, w.revisions[4:], compacted) + future.wantInOrder(1, started, compacted)
				if compact && cancelled != 2 {
					t.Errorf("%d of 2 watchers were cancelled, though their events are gone", cancelled)
				}
			})
		})
	}
}

func liveHeap() int64 {
	runtime.GC()
	runtime.GC() // the second empties gRPC's pools
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

// R5, for hundreds of watchers on a stream that is not read.
func TestStalledWatchStream(t *testing.T) {
	const watchers = 200
	for name, load := range map[string]struct {
		writes, valueBytes int
		compact            bool
	}{
		"catches up":   {writes: 100, valueBytes: 1 << 10},
		"is overtaken": {writes: 100, valueBytes: 128 << 10, compact: true},
	} {
		t.Run(name, func(t *testing.T) {
			simulateWholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
				stalled := openWatch(t, c.Client(c.Nodes[0]))
				for range watchers {
					stalled.create("w/", 0)
				}
				w := &writer{t: t, client: c.Client()}
				before, began := liveHeap(), time.Now()
				w.put(load.writes, strings.Repeat("v", load.valueBytes))
				if waited := time.Since(began); waited > 5*time.Second {
					t.Errorf("the writes waited for %v of simulated time", waited)
				}
				var compacted int64
				if load.compact {
					compacted = w.last()
					must.Get(w.client.Compact(t.Context(), compacted, clientv3.WithCompactPhysical()))
					time.Sleep(10 * time.Second)
					// A copy for each watcher would be 2.5 GiB.
					if grown := liveHeap() - before; grown > 200<<20 {
						t.Errorf("the cluster grew by %d MiB", grown>>20)
					}
				}
				if cancelled := stalled.wantInOrder(watchers, w.revisions, compacted); load.compact && cancelled != watchers {
					t.Errorf("%d of %d watchers were cancelled", cancelled, watchers)
				}
			})
		})
	}
}

// R5: progress comes only after the events up to it, and a quiet watcher gets it too.
func TestProgress(t *testing.T) {
	simulateWholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
		w := &writer{t: t, client: c.Client()}
		for _, node := range c.Nodes {
			quiet := openWatch(t, c.Client(node)).create("quiet/", 0)
			w.put(20, strings.Repeat("v", 64<<10))

			busy := openWatch(t, c.Client(node))
			busy.ask("w/", w.revisions[0])
			busy.askProgress()
			must.Get(busy.Recv())
			busy.wantInOrder(1, w.revisions, 0)
			quiet.askProgress()
			for _, stream := range []rawWatch{busy, quiet} {
				if reply := must.Get(stream.Recv()); reply.WatchId != -1 || reply.Header.Revision < w.last() {
					t.Errorf("got %v, want progress through %d", reply, w.last())
				}
			}
		}
	})
}

// This one runs in real time: clientv3's watcher would stop a simulated clock.
func TestWatchesResumeWhenTheirNodeStops(t *testing.T) {
	t.Parallel()
	c := testcluster.Start(t, testcluster.Options{})
	events := c.Client().Watch(clientv3.WithRequireLeader(t.Context()), "w/", clientv3.WithPrefix(), clientv3.WithCreatedNotify())
	<-events
	var revisions []int64
	for _, node := range c.Nodes {
		w := &writer{t: t, client: c.Client(c.Running(node)...)}
		node.Stop()
		w.put(3, "v")
		revisions = append(revisions, w.revisions...)
		node.Start()
		node.WaitReady()
	}
	for len(revisions) > 0 {
		reply, open := <-events
		if !open || reply.Err() != nil {
			t.Fatalf("the watch ended: %v", reply.Err())
		}
		for _, event := range reply.Events {
			if event.Kv.ModRevision != revisions[0] {
				t.Fatalf("got revision %d, want %d", event.Kv.ModRevision, revisions[0])
			}
			revisions = revisions[1:]
		}
	}
}
