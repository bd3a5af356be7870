package inprocess

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/backup"
	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/storagetest"
)

// snapshotOf returns a snapshot of a store that holds one key.
func snapshotOf(t *testing.T, key string) (file []byte) {
	testcluster.Simulate(t, func(t *testing.T) {
		client := testcluster.Start(t, testcluster.Options{Nodes: 1}).Client()
		mustPut(t, client, key)
		stream := must.Get(pb.NewMaintenanceClient(client.ActiveConnection()).Snapshot(t.Context(), &pb.SnapshotRequest{}))
		for {
			chunk, err := stream.Recv()
			if errors.Is(err, io.EOF) {
				return
			}
			must.Succeed(t, err)
			file = append(file, chunk.Blob...)
		}
	})
	return file
}

func wipe(t *testing.T, nodes ...*testcluster.Node) {
	for _, n := range nodes {
		n.Stop()
		must.Succeed(t, os.RemoveAll(n.Config.DataDir))
	}
}

func restoreOn(t *testing.T, file []byte, bump int64, nodes ...*testcluster.Node) {
	for _, n := range nodes {
		wipe(t, n)
		_, err := backup.Restore(t.Context(), io.NewSectionReader(bytes.NewReader(file), 0, int64(len(file))), n.Config.DataDir, backup.RestoreOptions{Bump: bump})
		must.Succeed(t, err)
	}
}

func startAll(nodes ...*testcluster.Node) {
	for _, n := range nodes {
		n.Start()
	}
}

// TestRestoreServesWithMostSeeds guards K6, for each way to restore on three seeds.
func TestRestoreServesWithMostSeeds(t *testing.T) {
	file := snapshotOf(t, "a")
	for restored := 1; restored <= 3; restored++ {
		testcluster.Simulate(t, func(t *testing.T) {
			c := testcluster.New(t, testcluster.Options{})
			restoreOn(t, file, 0, c.Nodes[:restored]...)
			c.Nodes[0].Start()
			wantWaiting(t, c, c.Nodes[0], "needs 2 of its 3 seeds")
			c.Nodes[1].Start()
			mustPut(t, c.Client(), "b")

			late := c.Nodes[2]
			late.Start()
			waitWhole(t, c)
			wantKeys(t, c.Client(late), "ab")
			if kept := storage.HasSetAside(late.Config.DataDir); kept != (restored == 3) {
				t.Errorf("with %d restored, the latecomer has set files aside: %v", restored, kept)
			}
		})
	}
}

// TestRestoreSurvivesAPowerCutAtEveryStep guards K6. Over the steps, the victim is now the founder and now not.
func TestRestoreSurvivesAPowerCutAtEveryStep(t *testing.T) {
	file := snapshotOf(t, "a")
	for step := range 14 {
		testcluster.Simulate(t, func(t *testing.T) {
			c := testcluster.New(t, testcluster.Options{})
			victim, disk := c.Nodes[0], &storagetest.Disk{}
			restoreOn(t, file, 0, c.Nodes[:1+step%3]...)
			disk.CutPowerAfter(step)
			startAll(c.Nodes[1:]...)
			_ = victim.StartOn(disk) // An early cut fails the start itself.
			time.Sleep(5 * time.Second)
			victim.Crash()
			victim.Start()
			waitWhole(t, c)
			wantKeys(t, c.Client(victim), "a")
		})
	}
}

// TestDifferingRestoresFoundNothing guards K6.
func TestDifferingRestoresFoundNothing(t *testing.T) {
	file := snapshotOf(t, "a")
	for bump, other := range [][]byte{snapshotOf(t, "z"), file} {
		testcluster.Simulate(t, func(t *testing.T) {
			c := testcluster.New(t, testcluster.Options{})
			restoreOn(t, file, 0, c.Nodes[0])
			restoreOn(t, other, int64(bump), c.Nodes[1])
			startAll(c.Nodes...)
			for _, n := range c.Nodes {
				wantWaiting(t, c, n, "different snapshots or with different bumps")
			}
			wipe(t, c.Nodes[1])
			c.Nodes[1].Start()
			wantKeys(t, c.Client(), "a")
		})
	}
}

func waitForeignSeeds(t *testing.T, n *testcluster.Node, want ...string) {
	t.Helper()
	must.Eventually(t, func() error {
		var got []string
		seeds, _ := n.Parts().Network.ForeignSeeds()
		for _, s := range seeds {
			got = append(got, s.Name)
		}
		if fmt.Sprint(got) != fmt.Sprint(want) {
			return fmt.Errorf("%s reports the foreign seeds %v, want %v", n.Config.Name, got, want)
		}
		return nil
	})
}

// TestStraySeedTakesNoClients guards K6: both sides report it, and the cluster goes on.
func TestStraySeedTakesNoClients(t *testing.T) {
	file := snapshotOf(t, "z")
	for why, stray := range map[string]func(*testing.T, *testcluster.Cluster, *testcluster.Node){
		"most seeds belong to another cluster": func(t *testing.T, _ *testcluster.Cluster, n *testcluster.Node) { restoreOn(t, file, 0, n) },
		"seeds belong to another cluster than it does": func(t *testing.T, c *testcluster.Cluster, n *testcluster.Node) {
			wipe(t, n)
			n.Config.Cluster.Seeds = nil
			n.Start()
			mustPut(t, c.Client(n), "z")
			n.Stop()
			n.Config.Cluster = c.Nodes[1].Config.Cluster
		},
	} {
		testcluster.Simulate(t, func(t *testing.T) {
			c := testcluster.Start(t, testcluster.Options{})
			n := c.Nodes[0]
			stray(t, c, n)
			n.Start()
			wantWaiting(t, c, n, why)
			waitForeignSeeds(t, c.Nodes[1], "n1")
			client := c.Client()
			mustPut(t, client, "a")
			for range 6 {
				wantKeys(t, client, "a")
			}
			if storage.HasSetAside(n.Config.DataDir) {
				t.Error("the stray node has given up its files")
			}

			wipe(t, n)
			n.Start()
			waitWhole(t, c)
			waitForeignSeeds(t, c.Nodes[1])
		})
	}
}

// TestRestoreLeavesTheOldSurvivorOut guards K6: another cluster's node never counts, and its clients move on.
func TestRestoreLeavesTheOldSurvivorOut(t *testing.T) {
	file := snapshotOf(t, "a")
	for restored := 1; restored <= 2; restored++ {
		testcluster.Simulate(t, func(t *testing.T) {
			c := testcluster.Start(t, testcluster.Options{})
			old := c.Nodes[2]
			stream, _ := watchKey(t, c.Client(old), "k")
			wipe(t, c.Nodes[:2]...)
			restoreOn(t, file, 0, c.Nodes[:restored]...)
			time.Sleep(5 * time.Second)
			c.Nodes[1].Start()
			time.Sleep(5 * time.Second)
			c.Nodes[0].Start()
			wantKeys(t, c.Client(c.Nodes[:2]...), "a")
			wantWaiting(t, c, old, "seeds belong to another cluster than it does")
			waitForeignSeeds(t, c.Nodes[0], "n3")
			if _, err := stream.Recv(); err == nil {
				t.Error("a watch on the old cluster goes on")
			}
		})
	}
}

// TestSurvivorServesOnceARestoreIsUndone guards K6: seeds that are members again no longer count against it.
func TestSurvivorServesOnceARestoreIsUndone(t *testing.T) {
	file := snapshotOf(t, "z")
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{})
		mustPut(t, c.Client(), "a")
		c.WaitReplicated()
		time.Sleep(3 * time.Second)
		old, restored := c.Nodes[2], c.Nodes[:2]
		for _, n := range restored {
			n.Stop()
			n.Config.DataDir += ".new"
		}
		restoreOn(t, file, 0, restored[0])
		startAll(restored...)
		waitForeignSeeds(t, old, "n1", "n2")
		for _, n := range restored {
			n.Stop()
			n.Config.DataDir = strings.TrimSuffix(n.Config.DataDir, ".new")
			n.Start()
		}
		waitForeignSeeds(t, old)
		wantKeys(t, c.Client(old), "a")
	})
}
