package placement_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/wire"
)

func (f *fleet) wantEvenBytes() {
	f.t.Helper()
	status := f.wantHealthy()
	var total uint64
	for _, n := range status.Nodes {
		total += n.Bytes
	}
	for mean, i := total/uint64(len(status.Nodes)), 0; i < len(status.Nodes); i++ {
		if n := status.Nodes[i]; n.Bytes < mean*8/10 || n.Bytes > mean*12/10 || n.Leaders == 0 {
			f.t.Errorf("%s leads %d ranges and holds %d bytes; the mean is %d", n.Name, n.Leaders, n.Bytes, mean)
		}
	}
}

// TestGrowingAndShrinkingUnderLoad guards R6.
func TestGrowingAndShrinkingUnderLoad(t *testing.T) {
	withFleet(t, 3, func(t *testing.T, f *fleet) {
		const keys = 400
		f.fill(keys)
		stop := f.load(keys, f.Nodes...)
		for range 3 {
			f.AddNode()
		}
		f.wantEvenBytes()
		stop()

		// The founders go, so that every replica and the first range's leader must move.
		stop = f.load(keys, f.Nodes[3:]...)
		for _, n := range f.Nodes[:3] {
			_, err := f.Client(f.Nodes[3]).MemberRemove(t.Context(), uint64(n.ID()))
			must.Succeed(f.t, err)
			wantRemoved(t, n)
		}
		f.wantEvenBytes()
		stop()
		f.want("members", f.members(), "n4", "n5", "n6")
	})
}

func TestRangesSplitAndMergeBySize(t *testing.T) {
	withFleet(t, 5, func(t *testing.T, f *fleet) {
		f.split(dataKey(100))
		f.fill(200)
		for _, r := range f.wantHealthy().Ranges {
			if r.Bytes > splitSize {
				t.Errorf("range %d holds %d bytes", r.Id, r.Bytes)
			}
		}
		deleted, err := f.client().Delete(t.Context(), dataKey(2), clientv3.WithFromKey())
		must.Succeed(f.t, err)
		_, err = f.client().Compact(t.Context(), deleted.Header.Revision)
		must.Succeed(f.t, err)
		if status := f.wantHealthy(); len(status.Ranges) != 2 || string(status.Ranges[1].Start) != dataKey(100) {
			t.Errorf("want only the boundary made by hand:\n%s", describe(status))
		}
		f.wantKeys(2)
	})
}

func TestKeyWithHugeHistoryIsLeftAlone(t *testing.T) {
	withFleet(t, 3, func(t *testing.T, f *fleet) {
		for i := range 20 {
			_, err := f.client().Txn(t.Context()).Then(
				clientv3.OpPut("hot", strings.Repeat("v", splitSize/4)),
				clientv3.OpPut(fmt.Sprint("cold", i), "v"),
			).Commit()
			must.Succeed(f.t, err)
		}
		if status := f.settle(); len(status.Ranges) != 1 {
			t.Error(describe(status))
		}
	})
}

func TestDeadNodeIsReplacedAndCollectsWhenBack(t *testing.T) {
	withFleet(t, 3, func(t *testing.T, f *fleet) {
		f.split("data/00020", "data/00040")
		f.fill(50)
		n := f.Nodes[2]
		n.Crash()
		f.AddNode()
		f.wantProblem("n3 does not answer")
		time.Sleep(deadAfter / 2)
		if problems := f.verify(); len(problems) != 3 {
			t.Errorf("verify, with a voter of each range down: %q", problems)
		}
		f.until(func(status *wire.ClusterStatus) error {
			if slices.ContainsFunc(status.Ranges, func(r *wire.RangeSummary) bool { return slices.Contains(holders(r), "n3") }) {
				return errors.New("n3 still has replicas")
			}
			return nil
		})
		f.want("verify's problems", f.verify())

		// n3 comes back with replicas that were removed, merged away, or succeeded at the same key.
		for _, key := range []string{"data/00020", "data/00040"} {
			_, err := f.admin().Merge(t.Context(), &wire.BoundaryRequest{Key: []byte(key)})
			must.Succeed(f.t, err)
		}
		f.split("data/00020")
		n.Start()
		f.wantHealthy()
		f.wantKeys(50)
	})
}

func TestUninitializedReplicaOfAMergedRangeIsCollected(t *testing.T) {
	withFleet(t, 3, func(t *testing.T, f *fleet) {
		late := f.AddNode()
		late.Isolate()
		f.wantProblem("n4 does not answer")
		f.split("m")
		leader := f.Leader(2)
		desc := leader.Replica(2).Status().Desc
		must.Succeed(f.t, leader.Replica(2).ChangeReplicas(t.Context(), &wire.ReplicaChange{Generation: desc.Generation, AddLearnerStore: uint64(late.ID())}))
		_, err := f.admin().Merge(t.Context(), &wire.BoundaryRequest{Key: []byte("m")}) // Placement first removes the learner.
		must.Succeed(f.t, err)

		// The leader's first word to the learner arrives only now.
		late.Parts().RaftStore.Receive(leader.ID(), []*wire.RaftMessage{{RangeId: 2, Message: &raftpb.Message{
			Type: raftpb.MsgHeartbeat.Enum(), Term: new(uint64(9)), From: &desc.On(leader.ID()).ReplicaId, To: &desc.NextReplicaId,
		}}})
		time.Sleep(time.Second)
		if late.Replica(2) == nil {
			t.Fatal("the message has not made a replica")
		}
		late.Reconnect()
		f.wantHealthy()
		if late.Replica(2) != nil {
			t.Error("the replica is still there")
		}
	})
}

func TestReplicasSpreadOverZones(t *testing.T) {
	withFleet(t, 3, func(t *testing.T, f *fleet) {
		f.split("a", "b")
		for _, n := range f.Nodes {
			n.Stop()
			n.Config.Zone = "east"
			n.Start()
			n.WaitReady()
		}
		for _, zone := range []string{"west", "north"} {
			n := f.NewNode()
			n.Config.Zone = zone
			n.Start()
			n.WaitReady()
		}
		for _, r := range f.wantHealthy().Ranges {
			f.want("replicas outside the east", holders(r)[1:], "n4", "n5")
		}
	})
}

func TestMoveAndMergeByHand(t *testing.T) {
	withFleet(t, 3, func(t *testing.T, f *fleet) {
		f.fill(10)
		f.AddNode()
		move := func(id uint64, from, to string) error {
			_, err := f.admin().Move(t.Context(), &wire.MoveRequest{RangeId: id, From: from, To: to})
			return err
		}
		for want, err := range map[string]error{
			"no range 9":          move(9, "n1", "n4"),
			`no node is called`:   move(1, "n1", "n9"),
			"has a voter already": move(1, "n1", "n2"),
			"has no voter":        move(1, "n4", "n1"),
		} {
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want %q", err, want)
			}
		}
		leader := f.Leader(wire.FirstRange).Config.Name
		must.Succeed(f.t, move(1, leader, "n4"))
		if got := holders(f.settle().Ranges[0]); len(got) != 3 || slices.Contains(got, leader) {
			t.Fatalf("after moving %s's replica: %q", leader, got)
		}

		f.split(dataKey(5))
		right := f.settle().Ranges[1]
		if !slices.Contains(holders(right), leader) {
			must.Succeed(f.t, move(right.Id, "n4", leader))
		}
		if _, err := f.admin().Merge(t.Context(), &wire.BoundaryRequest{Key: []byte("nowhere")}); err == nil {
			t.Error("merged where there is no boundary")
		}
		_, err := f.admin().Merge(t.Context(), &wire.BoundaryRequest{Key: right.Start})
		if must.Succeed(f.t, err); len(f.wantHealthy().Ranges) != 1 {
			t.Error(describe(f.status()))
		}
		f.wantKeys(10)
	})
}

func TestStuckLearnerGivesWayToAnotherNode(t *testing.T) {
	withFleet(t, 3, func(t *testing.T, f *fleet) {
		stuck := f.AddNode()
		resume := stuck.Disk.Stall()
		defer resume()
		n := f.Nodes[2]
		client, id := f.client(), n.ID()
		removed := make(chan error)
		go func() {
			_, err := client.MemberRemove(t.Context(), uint64(id))
			removed <- err
		}()
		f.until(func(status *wire.ClusterStatus) error {
			if !slices.Contains(holders(status.Ranges[0]), "n4") {
				return errors.New("n4 has no learner")
			}
			return nil
		})
		f.AddNode()
		must.Succeed(f.t, <-removed)
		wantRemoved(t, n)
		f.want("replicas", holders(f.status().Ranges[0]), "n1", "n2", "n5")
	})
}

func TestPlacementWakesNoIdleRange(t *testing.T) {
	withFleet(t, 3, func(t *testing.T, f *fleet) {
		f.split("a", "b", "c", "d", "e")
		f.settle()
		awake := func() error {
			for _, n := range f.Nodes {
				statuses, err := n.Parts().RaftStore.Statuses(t.Context())
				must.Succeed(f.t, err)
				for _, s := range statuses {
					if !s.Quiescent {
						return fmt.Errorf("range %d is awake on %s", s.RangeId, n.Config.Name)
					}
				}
			}
			return nil
		}
		// Anti-entropy compares the ranges once more after their last write.
		time.Sleep(3 * f.Nodes[0].Config.Repair.CheckInterval)
		for range 100 {
			must.Succeed(f.t, awake())
			time.Sleep(100 * time.Millisecond)
		}
	})
}

func TestStatusWithoutAQuorum(t *testing.T) {
	withFleet(t, 3, func(t *testing.T, f *fleet) {
		f.split("m")
		f.Nodes[1].Crash()
		f.Nodes[2].Crash()
		f.wantProblem("ranges 1, 2: no quorum: 1 of 3 voters answer")
		f.wantProblem("node n2 does not answer")
		if len(f.verify()) == 0 {
			t.Error("verify found no problem")
		}
	})
}
