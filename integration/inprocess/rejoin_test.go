package inprocess

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// backUpDirectory copies a node's directory while it is stopped, and returns what puts the copy back.
func backUpDirectory(t *testing.T, n *testcluster.Node) (rollBack func()) {
	backup := t.TempDir()
	n.Stop()
	must.Succeed(t, os.CopyFS(backup, os.DirFS(n.Config.DataDir)))
	n.Start()
	return func() {
		n.Stop()
		must.Succeed(t, os.RemoveAll(n.Config.DataDir))
		must.Succeed(t, os.CopyFS(n.Config.DataDir, os.DirFS(backup)))
		n.Start()
	}
}

func waitNewStore(t *testing.T, n *testcluster.Node, old wire.StoreID) {
	t.Helper()
	must.Await(t, "a new store on "+n.Config.Name, func() bool { id := n.ID(); return id != 0 && id != old })
}

// TestRolledBackDirectoryRejoins guards A8. The second time, the copy is of a store that has been replaced.
func TestRolledBackDirectoryRejoins(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{})
		victim := c.Running(c.Leader(wire.FirstRange))[0]
		l, old := startLedger(t, c.Client(), 2), victim.ID()
		rollBack := backUpDirectory(t, victim)
		victim.WaitReady()
		for range 2 {
			l.advance(100)
			rollBack()
			waitNewStore(t, victim, old)
			if !storage.HasSetAside(victim.Config.DataDir) {
				t.Fatal("the old files were not kept")
			}
			victim.WaitReady()
		}
		l.stop()
		waitWhole(t, c)
		c.Running(victim)[0].Crash()
		l.audit(c.Client(victim))
	})
}

// TestRolledBackStoreDoesNotVote guards A8: with its vote, a node that missed writes could be elected.
func TestRolledBackStoreDoesNotVote(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{})
		leader := c.Leader(wire.FirstRange)
		victim, lagging := c.Running(leader)[0], c.Running(leader)[1]
		rollBack := backUpDirectory(t, victim)
		victim.WaitReady()
		time.Sleep(time.Second)
		lagging.Isolate()
		l := startLedger(t, c.Client(leader), 1)
		l.advance(20)
		l.stop()
		leader.Crash()
		rollBack()
		lagging.Reconnect()

		waitLogged(t, c, "no quorum without this node")
		if lagging.Replica(wire.FirstRange).Leadership().Leader != 0 || storage.HasSetAside(victim.Config.DataDir) {
			t.Fatal("the cluster went on without the only node that has the writes")
		}
		leader.Start()
		l.audit(c.Client(victim))
		waitWhole(t, c)
	})
}

// TestDamagedClusterIsNeverFoundedAnew guards A8 and J2.
func TestDamagedClusterIsNeverFoundedAnew(t *testing.T) {
	for _, nodes := range []int{1, 3} {
		testcluster.Simulate(t, func(t *testing.T) {
			c := testcluster.Start(t, testcluster.Options{Nodes: nodes})
			for _, n := range c.Nodes {
				n.Stop()
				must.Succeed(t, os.Truncate(filepath.Join(n.Config.DataDir, "store.db"), 100))
			}
			for _, n := range c.Nodes {
				n.Start()
			}
			waitLogged(t, c, "flotilla recover")
			time.Sleep(time.Minute)
			for _, n := range c.Nodes {
				if n.ID() != 0 || storage.HasSetAside(n.Config.DataDir) {
					t.Fatalf("%s gave up its files", n.Config.Name)
				}
			}
		})
	}
}

// TestDamagedStoreWaitsForEveryRange guards A8: range 1 can do without the store, but range 2 cannot.
func TestDamagedStoreWaitsForEveryRange(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c, kept, damaged := startWithLoneRange(t)
		old := damaged.ID()
		damaged.Stop()
		must.Succeed(t, os.Truncate(filepath.Join(damaged.Config.DataDir, "store.db"), 100))
		damaged.Start()
		time.Sleep(time.Minute)
		if storage.HasSetAside(damaged.Config.DataDir) {
			t.Fatal("the only copy of range 2 was given up")
		}
		waitLogged(t, c, "holds the only copy")
		recoverThrough(t, c, kept, 1)
		waitNewStore(t, damaged, old)
		damaged.WaitReady()
		wantKeys(t, c.Client(damaged), "a")
	})
}

// TestLoneNodeRefusesJoiners guards J1.
func TestLoneNodeRefusesJoiners(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{Nodes: 1})
		lone, joiner := c.Nodes[0], c.NewNode()
		joiner.Start()
		waitLogged(t, c, "add this node's peer address")

		lone.Stop()
		lone.Config.Cluster.Seeds = []string{lone.Config.Peer.Listen, joiner.Config.Peer.Listen}
		lone.Start()
		joiner.WaitReady()
	})
}

// TestClientsWaitForAllVoters guards J2.
func TestClientsWaitForAllVoters(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.New(t, testcluster.Options{})
		c.Nodes[0].Start()
		c.Nodes[1].Start()
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
		defer cancel()
		if _, err := c.Client().Put(ctx, "k", "v"); err == nil || c.Logged("founding") {
			t.Fatal("two of three seeds have formed a cluster")
		}
		c.Nodes[2].Start()
		_, err := c.Client().Put(t.Context(), "k", "v")
		must.Succeed(t, err)
		if desc := c.Leader(wire.FirstRange).Replica(wire.FirstRange).Status().Desc; len(desc.Voters()) != 3 {
			t.Fatalf("a write was acknowledged by %v", desc)
		}
	})
}

func TestLongPartitionAndNewAddressHeal(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{})
		leader := c.Leader(wire.FirstRange)
		before, away := leader.Replica(wire.FirstRange).Leadership(), c.Running(leader)[0]
		client := c.Client(leader)
		for value, absence := range map[string]func(){
			"partition": func() { away.Isolate(); time.Sleep(2 * time.Minute); away.Reconnect() },
			"address":   func() { away.Stop(); away.Move(); away.Start() },
		} {
			absence()
			_, err := client.Put(t.Context(), "k", value)
			must.Succeed(t, err)
			waitWhole(t, c)
			must.Eventually(t, func() error {
				for _, n := range c.Nodes {
					if alive := n.Parts().Repair.Gossip().Alive(); len(alive) != len(c.Nodes) {
						return fmt.Errorf("after the %s, %s gossips with %v", value, n.Config.Name, alive)
					}
				}
				return nil
			})
		}
		if after := leader.Replica(wire.FirstRange).Leadership(); after != before {
			t.Fatalf("leadership went from %+v to %+v", before, after)
		}
	})
}

// TestNodeOfAnotherClusterIsRefused guards J2.
func TestNodeOfAnotherClusterIsRefused(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{})
		stranger := c.NewNode()
		stranger.Config.Cluster = config.Cluster{}
		stranger.Start()
		_, err := c.Client(stranger).Put(t.Context(), "foreign", "v")
		must.Succeed(t, err)
		stranger.Stop()
		stranger.Config.Cluster = c.Nodes[0].Config.Cluster
		stranger.Start()

		waitLogged(t, c, `refusing a seed of another cluster" node=n4`)
		time.Sleep(time.Minute)
		wantWaiting(t, c, stranger, "seeds belong to another cluster")
		wantKeys(t, c.Client(), "")
		if peers := stranger.Parts().Network.Stores(); len(peers) > 0 {
			t.Errorf("the stranger has peers %v", peers)
		}
	})
}
