package inprocess

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage/storagetest"
	"github.com/flotilla-kv/flotilla/wire"
)

// startWithLatency starts three nodes, on whose disks each step takes as long as latency says.
func startWithLatency(t *testing.T, latency func(*testcluster.Node) time.Duration) *testcluster.Cluster {
	c := testcluster.New(t, testcluster.Options{})
	for _, n := range c.Nodes {
		must.Succeed(t, n.StartOn(&storagetest.Disk{Latency: func() time.Duration { return latency(n) }}))
	}
	c.WaitReady()
	return c
}

// slowSalvage makes a salvage last several seconds, though no one step looks hung.
func slowSalvage(n *testcluster.Node) time.Duration {
	if _, err := os.Stat(filepath.Join(n.Config.DataDir, "store.db.copy")); err == nil {
		return 1900 * time.Millisecond
	}
	return 0
}

// spoilPageHeaders changes the ID in every page of a running node's file, past the two meta pages.
func spoilPageHeaders(t *testing.T, n *testcluster.Node) {
	const pageSize = 16 << 10
	synctest.Wait() // A commit under way could replace them all.
	file := must.Get(os.OpenFile(filepath.Join(n.Config.DataDir, "store.db"), os.O_RDWR, 0))
	for page := int64(2); page < must.Get(file.Stat()).Size()/pageSize; page++ {
		id := make([]byte, 1)
		if must.Get(file.ReadAt(id, page*pageSize)); id[0] == byte(page) {
			must.Get(file.WriteAt([]byte{id[0] ^ 1}, page*pageSize))
		}
	}
	must.Succeed(t, file.Close())
}

func termOf(n *testcluster.Node) uint64 { return n.Replica(wire.FirstRange).Leadership().Term }

// wantServed checks that a write and a read of it through client take no time to speak of.
func wantServed(t *testing.T, client *clientv3.Client, key string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
	defer cancel()
	put, err := client.Put(ctx, key, "v")
	must.Succeed(t, err)
	for _, options := range [][]clientv3.OpOption{nil, {clientv3.WithSerializable()}} {
		got, err := client.Get(ctx, key, options...)
		if must.Succeed(t, err); len(got.Kvs) != 1 || got.Kvs[0].ModRevision != put.Header.Revision {
			t.Fatalf("got %v after a put at revision %d", got.Kvs, put.Header.Revision)
		}
	}
}

// TestSickNodeGetsOutOfTheWay guards K2.
func TestSickNodeGetsOutOfTheWay(t *testing.T) {
	for name, tc := range map[string]struct {
		sicken func(*testing.T, *testcluster.Node) (cure func())
		within time.Duration
		stuck  string
	}{
		"salvage": {func(t *testing.T, n *testcluster.Node) func() { spoilPageHeaders(t, n); return func() {} }, time.Second, "salvage"},
		"hung":    {func(_ *testing.T, n *testcluster.Node) func() { return n.Disk.Stall() }, 3 * time.Second, "does not answer"},
	} {
		for _, layout := range []string{"unsplit", "split"} {
			t.Run(name+"/"+layout, func(t *testing.T) {
				testcluster.Simulate(t, func(t *testing.T) {
					c := startWithLatency(t, slowSalvage)
					sick := c.Leader(wire.FirstRange)
					if layout == "split" {
						must.Succeed(t, sick.Parts().Keyspace.Split(t.Context(), []byte("m"), true))
						c.WaitReplicated()
					}
					client, l := c.Client(sick), startLedger(t, c.Client(c.Running(sick)...), 1)
					l.advance(30)
					cure, began := tc.sicken(t, sick), time.Now()
					defer cure()
					successor := c.Leader(wire.FirstRange, sick)
					if took := time.Since(began); took > tc.within {
						t.Fatalf("another node led after %v", took)
					}
					// Ranges that slept hand over once they are used.
					must.Eventually(t, func() error { _, err := c.Client(successor).Put(t.Context(), "y", "v"); return err })
					time.Sleep(500 * time.Millisecond)
					wantServed(t, client, "a")
					wantServed(t, client, "z")
					if got := sick.Replica(wire.FirstRange).Status().Stuck; !strings.Contains(got, tc.stuck) {
						t.Errorf("it is stuck because %q, want %q", got, tc.stuck)
					}
					if err := successor.Replica(wire.FirstRange).TransferLeader(t.Context(), sick.ID()); err == nil {
						t.Error("the sick node was handed leadership")
					}
					cure()
					l.audit(client)
					waitWhole(t, c)
					if got := sick.Replica(wire.FirstRange).Status().Stuck; got != "" {
						t.Errorf("once cured it is stuck because %q", got)
					}
				})
			})
		}
	}
}

// TestSickNodeWinsNoElection stops the leader with each of the others sick, since they campaign in a fixed order.
func TestSickNodeWinsNoElection(t *testing.T) {
	for i := range 2 {
		testcluster.Simulate(t, func(t *testing.T) {
			c := testcluster.Start(t, testcluster.Options{})
			leader := c.Leader(wire.FirstRange)
			sick, sound, before := c.Running(leader)[i], c.Running(leader)[1-i], termOf(leader)
			sick.Disk.SetFull(true)
			wantServed(t, c.Client(leader), "a")
			time.Sleep(time.Second)
			leader.Crash()
			if winner := c.Leader(wire.FirstRange); winner != sound || termOf(sound) != before+1 {
				t.Fatalf("%s won term %d, want %s to win term %d", winner.Config.Name, termOf(winner), sound.Config.Name, before+1)
			}
		})
	}
}

// TestLeaderStaysWhereNoNodeIsFitter guards K2 against going in circles, and against mistaking load for sickness.
func TestLeaderStaysWhereNoNodeIsFitter(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		var slow atomic.Pointer[testcluster.Node]
		c := startWithLatency(t, func(n *testcluster.Node) time.Duration {
			if n == slow.Load() {
				return time.Second
			}
			return 0
		})
		leader := c.Leader(wire.FirstRange)
		before, l := termOf(leader), startLedger(t, c.Client(leader), 2)
		slow.Store(leader)
		l.advance(20)
		slow.Store(nil)
		l.stop()
		if termOf(leader) != before {
			t.Fatal("a leader that was only slow handed over")
		}

		for _, n := range c.Nodes {
			n.Disk.SetFull(true)
		}
		client := c.Client()
		for i := range 30 {
			if i == 3 { // Whoever noticed first may have handed over.
				before = termOf(leader)
			}
			_, _ = client.Delete(t.Context(), "ledger/0/0")
			time.Sleep(500 * time.Millisecond)
			must.Get(client.Get(t.Context(), "ledger/0/1"))
		}
		if now := termOf(leader); now != before {
			t.Fatalf("with every disk full, the term went from %d to %d", before, now)
		}
	})
}
