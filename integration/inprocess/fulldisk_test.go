package inprocess

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage/storagetest"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	smallDisk    = 64 << 20
	smallJournal = 2 << 20
)

var largeValue = strings.Repeat("v", 1<<20)

// startOnSmallDisk starts a node, and fails the test if it ever takes more than smallDisk.
func startOnSmallDisk(t *testing.T, n *testcluster.Node) { startOnDiskOf(t, n, smallDisk) }

func startOnDiskOf(t *testing.T, n *testcluster.Node, capacity int64) {
	disk, overrun := &storagetest.Disk{}, sync.Once{}
	disk.SetCapacity(capacity)
	disk.Latency = func() time.Duration {
		if free := must.Get(disk.Free(n.Config.DataDir)); free < 0 {
			overrun.Do(func() { t.Errorf("%s has written more than its disk holds", n.Config.Name) })
		}
		return 0
	}
	must.Succeed(t, n.StartOn(disk))
}

// fill puts large values from many writers until each is told that there is no room.
// The simulated clock stands still while they run, so no periodic check can keep up.
func fill(t *testing.T, client *clientv3.Client) {
	t.Helper()
	var writers sync.WaitGroup
	var keys atomic.Int64
	for range 64 {
		writers.Go(func() {
			var err error
			for err == nil && keys.Load() < 256 { // Four times what fits.
				key := keys.Add(1)
				_, err = client.Put(t.Context(), fmt.Sprintf("%d/%d", key%2, key), largeValue)
			}
			if !errors.Is(err, rpctypes.ErrNoSpace) {
				t.Errorf("got %v, want %v", err, rpctypes.ErrNoSpace)
			}
		})
	}
	if writers.Wait(); t.Failed() {
		t.FailNow()
	}
}

func deleteAndCompact(t *testing.T, client *clientv3.Client, prefix string) {
	t.Helper()
	deleted := must.Get(client.Delete(t.Context(), prefix, clientv3.WithPrefix()))
	if deleted.Deleted == 0 {
		t.Fatalf("no keys under %q", prefix)
	}
	must.Get(client.Compact(t.Context(), deleted.Header.Revision))
}

// TestFullNodeKeepsItsReserve guards K2.
func TestFullNodeKeepsItsReserve(t *testing.T) {
	for name, tc := range map[string]struct {
		nodes int
		split bool
	}{"alone": {1, false}, "one of three": {3, false}, "one of three, split": {3, true}} {
		t.Run(name, func(t *testing.T) {
			testcluster.Simulate(t, func(t *testing.T) {
				c := testcluster.New(t, testcluster.Options{Nodes: tc.nodes, JournalBytes: smallJournal})
				small := c.Nodes[tc.nodes-1]
				startOnSmallDisk(t, small)
				for _, n := range c.Nodes[:tc.nodes-1] {
					n.Start()
				}
				c.WaitReady()
				if tc.split {
					must.Succeed(t, small.Parts().Keyspace.Split(t.Context(), []byte("1"), true))
				}
				client := c.Client()
				fill(t, client)

				small.Stop()
				startOnSmallDisk(t, small)
				c.WaitReady()
				client = c.Client(small)
				fill(t, client) // A start forgets the margin by which room must return.
				for range 50 {
					if _, err := client.Put(t.Context(), "probe", "v"); !errors.Is(err, rpctypes.ErrNoSpace) {
						t.Fatalf("with nothing deleted, a put got %v", err)
					}
					time.Sleep(100 * time.Millisecond)
				}
				// The two prefixes raced for the room, so take the one that got more.
				list := func(prefix string) *clientv3.GetResponse {
					return must.Get(client.Get(t.Context(), prefix, clientv3.WithPrefix(), clientv3.WithLimit(1)))
				}
				prefix := "0/"
				if list("1/").Count > list(prefix).Count {
					prefix = "1/"
				}
				got := list(prefix)
				if got.Count < 8 || string(got.Kvs[0].Value) != largeValue {
					t.Fatalf("%d keys, or a wrong value", got.Count)
				}
				deleteAndCompact(t, client, prefix)
				// H1: once a node says that writes work, they do.
				first := c.Client(c.Nodes[0])
				must.Await(t, "room", func() bool { return statusOf(t, first).Verdict.GetWrites() })
				must.Get(first.Put(t.Context(), "again", largeValue))
				waitWhole(t, c)
			})
		})
	}
}

// TestReplicaWaitsForRoomToCatchUp has a small node miss more than it can hold: first
// what is still in the leader's log, and then what it would have to pull (K2).
func TestReplicaWaitsForRoomToCatchUp(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{JournalBytes: smallJournal})
		leader := c.Leader(wire.FirstRange)
		small, client := c.Running(leader)[0], c.Client(leader)
		small.Stop()
		for i := range 60 {
			must.Get(client.Put(t.Context(), fmt.Sprintf("%d/%d", min(i/5, 1), i), largeValue))
		}
		startOnSmallDisk(t, small)
		waitLogged(t, c, "no room for the replica: it needs")
		before, through := small.Parts().Engine.Usage().FileSize, c.Client(small)
		for range 20 {
			time.Sleep(500 * time.Millisecond)
			// What it did take may have made it full, so puts may be refused.
			must.Get(through.Delete(t.Context(), "none"))
			if got := must.Get(through.Get(t.Context(), "1/59", clientv3.WithCountOnly())); got.Count != 1 {
				t.Fatal("a read through the small node missed the last write")
			}
			if stuck := small.Replica(wire.FirstRange).Status().Stuck; !strings.Contains(stuck, "no room") {
				t.Fatalf("it is stuck because %q", stuck)
			}
		}
		if grown := small.Parts().Engine.Usage().FileSize - before; grown > smallDisk/4 {
			t.Errorf("while it waited, it took %d bytes more", grown)
		}
		deleteAndCompact(t, client, "1/")
		waitWhole(t, c)
	})
}
