package inprocess

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// TestMergedRangeIsCollectedWhenItsBoundaryReturns guards L8. One node skips
// the merge, and a new split at the same key, by a pull.
func TestMergedRangeIsCollectedWhenItsBoundaryReturns(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c, ctx := testcluster.Start(t, testcluster.Options{}), t.Context()
		leader := c.Leader(wire.FirstRange)
		keys, late := leader.Parts().Keyspace, c.Running(leader)[0]
		must.Succeed(t, keys.Split(ctx, []byte("m"), true))
		c.WaitSettled()
		left, right := late.Replica(wire.FirstRange), late.Parts().RaftStore.Replicas()[1]
		// The merge comes before the pull, since it is refused while a replica is pulling.
		resume := late.DropRaftMessages(wire.FirstRange)
		must.Succeed(t, keys.Merge(ctx, []byte("m")))
		must.Succeed(t, left.Replace(ctx, func(ctx context.Context) (*storage.Stage, error) {
			resume()
			must.Succeed(t, keys.Split(ctx, []byte("m"), true))
			must.Succeed(t, keys.Split(ctx, []byte("t"), true))
			time.Sleep(10 * time.Second)
			if right.Storage().Phase() == storage.Deleted {
				t.Error("the right replica was deleted while the left one might have merged it")
			}
			return late.Parts().Repair.Puller.Pull(ctx, left.Storage(), leader.ID())
		}))
		waitStarts(t, late, "", "m", "t")
	})
}

// waitStarts waits until the node's replicas, by range ID, start at the given keys.
func waitStarts(t *testing.T, n *testcluster.Node, want ...string) {
	t.Helper()
	must.Eventually(t, func() error {
		var starts []string
		for _, r := range n.Parts().RaftStore.Replicas() {
			state, err := r.State()
			if err != nil {
				return fmt.Errorf("range %d: %w", r.RangeID(), err)
			}
			starts = append(starts, string(state.Desc().Start))
		}
		if strings.Join(starts, ",") != strings.Join(want, ",") {
			return fmt.Errorf("ranges start at %q", starts)
		}
		return nil
	})
}

func TestNodeStopsOnAFullDisk(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{})
		leader := c.Leader(wire.FirstRange)
		full, client := c.Running(leader)[0], c.Client(leader)
		full.Disk.SetFull(true)
		for range 4 {
			_, err := client.Put(t.Context(), "k", strings.Repeat("v", 1<<20))
			must.Succeed(t, err)
		}
		waitLogged(t, c, "Raft writes wait for room")
		// Room after all turns a hang into a failure.
		rescue := time.AfterFunc(must.Timeout, func() { full.Disk.SetFull(false) })
		full.Stop()
		if !rescue.Stop() {
			t.Error("the node did not stop until it had room")
		}
		full.Start()
		waitWhole(t, c)
	})
}
