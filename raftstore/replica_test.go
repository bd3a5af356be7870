package raftstore_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// TestWriteWaitsForAQuorumOfDisks guards S3.
func TestWriteWaitsForAQuorumOfDisks(t *testing.T) {
	g := newGroup(t, 3)
	leader := g.leader()
	g.settle(leader, g.nodes...)
	for _, n := range g.others(leader) {
		n.stall()
	}
	outcome := leader.propose("k")
	g.heartbeats(3)
	if len(outcome) > 0 {
		t.Fatalf("the write ended with one disk of three: %v", <-outcome)
	}
	g.others(leader)[0].resume()
	must.Succeed(t, <-outcome)
}

// TestVoteRequestWaitsForTheDisk keeps a candidate that crashes from winning one term twice.
func TestVoteRequestWaitsForTheDisk(t *testing.T) {
	g := newGroup(t, 3)
	leader := g.leader()
	target, term := g.others(leader)[0], leader.leadership().Term
	g.settle(leader, g.nodes...)
	var asked atomic.Bool
	target.stall()
	g.setDrop(func(_, _ *node, m *pb.Message) bool {
		asked.CompareAndSwap(false, m.GetType() == pb.MsgVote)
		return false
	})
	target.inject(leader, &pb.Message{Type: pb.MsgTimeoutNow.Enum(), Term: &term})
	must.Await(t, "the campaign", func() bool { return target.leadership().Term > term })
	target.first().Status() // One more turn of the scheduler, which would have sent the request.
	if asked.Load() {
		t.Fatal("votes were requested for a term that is not on disk")
	}
	target.resume()
	must.Await(t, "the vote request", asked.Load)
}

// TestDeposedLeaderServesNoRead guards R1, and R6: its proposal gets a definite refusal.
func TestDeposedLeaderServesNoRead(t *testing.T) {
	g := newGroup(t, 3)
	old := g.leader()
	term, target := old.leadership().Term, g.others(old)[0]
	g.settle(old, g.nodes...)
	g.isolate(old)
	outcome := old.propose("lost")
	target.inject(old, &pb.Message{Type: pb.MsgTimeoutNow.Enum(), Term: &term})
	g.leader(g.others(old)...).put("new")

	confirmed, fresh := make(chan error, 1), make(chan bool, 1)
	go func() { confirmed <- old.first().ConfirmLeadership(t.Context(), term, target.first().ReportTerm()) }()
	go func() { fresh <- holds(must.Get(old.first().ReadIndex(t.Context())), "new") }()
	g.heartbeats(2)
	g.setDrop(nil)
	if !<-fresh {
		t.Error("a read missed an acknowledged write")
	}
	wantError(t, <-confirmed, raftstore.ErrNotLeader)
	wantError(t, <-outcome, raftstore.ErrNotLeader)
}

// TestReadingFollowerCountsTowardsTheQuorum guards R1: a read that a follower asks for
// needs no heartbeats just when it and the leader make a quorum in one term.
func TestReadingFollowerCountsTowardsTheQuorum(t *testing.T) {
	for size, enough := range map[int]bool{3: true, 5: false} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			g := newGroup(t, size)
			leader := g.leader()
			leader.put("k")
			g.settle(leader, g.nodes...)
			term, reader := leader.leadership().Term, g.others(leader)[0].first()
			var answeredStale atomic.Bool
			g.setDrop(func(_, _ *node, m *pb.Message) bool {
				if m.GetType() == pb.MsgReadIndexResp && string(m.Entries[0].Data) == "stale" {
					answeredStale.Store(true)
				}
				return m.GetType() == pb.MsgHeartbeatResp && len(m.Context) > 0
			})

			confirmed, stale := make(chan error, 2), make(chan error, 1)
			go func() { _, err := reader.ReadIndex(t.Context()); confirmed <- err }()
			go func() { confirmed <- leader.first().ConfirmLeadership(t.Context(), term, reader.ReportTerm()) }()
			if enough {
				must.Succeed(t, errors.Join(<-confirmed, <-confirmed))
			}
			earlier := reader.ReportTerm()
			earlier.Term--
			go func() { stale <- leader.first().ConfirmLeadership(t.Context(), term, earlier) }()
			leader.inject(g.others(leader)[0], &pb.Message{Type: pb.MsgReadIndex.Enum(), Term: &earlier.Term, Entries: []*pb.Entry{{Data: []byte("stale")}}})
			g.heartbeats(3)
			if len(confirmed)+len(stale) > 0 || answeredStale.Load() {
				t.Error("a read was confirmed without a quorum")
			}
			g.setDrop(nil)
			must.Succeed(t, <-stale)
		})
	}
}

func TestIdleRangeQuiescesAndWakes(t *testing.T) {
	g := newGroup(t, 3)
	allQuiescent := func(nodes []*node) {
		for _, n := range nodes {
			must.Await(t, "quiescence", func() bool { return n.first().Status().Quiescent })
		}
	}
	leader := g.leader()
	allQuiescent(g.nodes)
	leader.put("k")
	allQuiescent(g.nodes)
	if follower := g.others(leader)[0]; !holds(must.Get(follower.first().ReadIndex(t.Context())), "k") {
		t.Fatal("a read on a quiescent follower missed a write")
	}
	allQuiescent(g.nodes)

	leader.stop()
	g.leader(g.others(leader)...).put("after")
	allQuiescent(g.others(leader))
}

// TestUnfitLeaderTransfersLeadership guards A5, and covers a hung disk and a clean stop.
func TestUnfitLeaderTransfersLeadership(t *testing.T) {
	for name, disable := range map[string]func(*testing.T, *node){
		"hung disk":   func(_ *testing.T, n *node) { n.stall(); n.propose("stuck") },
		"quarantined": func(t *testing.T, n *node) { must.Succeed(t, n.first().Storage().Quarantine("test")); n.first().Wake() },
		"stopping":    func(t *testing.T, n *node) { n.DrainLeaders(t.Context()) },
	} {
		t.Run(name, func(t *testing.T) {
			g := newGroup(t, 3)
			old := g.leader()
			g.settle(old, g.nodes...)
			disable(t, old)
			g.leader(g.others(old)...).put("k")
		})
	}
}

// TestQuarantinedReplicaKeepsItsLogAndVote guards A5.
func TestQuarantinedReplicaKeepsItsLogAndVote(t *testing.T) {
	g := newGroup(t, 3)
	old := g.leader()
	quarantined, healthy := g.others(old)[0], g.others(old)[1]
	g.settle(old, g.nodes...)
	must.Succeed(t, quarantined.first().Storage().Quarantine("test"))
	applied := quarantined.first().Status().AppliedIndex

	// Only the quarantined replica is left with this write, so it must lead to pass it on.
	g.isolate(healthy)
	old.put("k")
	old.stop()
	g.setDrop(nil)
	if !holds(must.Get(g.leader(healthy).first().ReadIndex(t.Context())), "k") {
		t.Fatal("the write was lost")
	}
	_, err := quarantined.first().ReadIndex(t.Context())
	wantError(t, err, raftstore.ErrUnavailable)
	if now := quarantined.first().Status().AppliedIndex; now != applied {
		t.Fatalf("the quarantined replica applied from %d to %d", applied, now)
	}
}

// TestReplaceKeepsTheLog guards A5: repair goes on from the log.
func TestReplaceKeepsTheLog(t *testing.T) {
	g := newGroup(t, 3)
	leader := g.leader()
	follower := g.others(leader)[0].first()
	g.settle(leader, g.nodes...)
	must.Succeed(t, follower.Storage().Quarantine("test"))
	leader.put("k")
	must.Succeed(t, follower.Replace(t.Context(), func(context.Context) (*storage.Stage, error) { return ownState(follower) }))
	must.Await(t, "the log to be applied", func() bool {
		state, err := follower.State()
		return err == nil && holds(state, "k")
	})
}

func ownState(r *raftstore.Replica) (*storage.Stage, error) {
	view := r.Storage().View()
	stage := must.Get(r.Storage().Stage(view.State().Desc))
	return stage, stage.Seal(view.State(), view.Root())
}

func TestFollowerStopsAppendingAtTheStoresBacklogBudget(t *testing.T) {
	g := newGroup(t, 3)
	leader := g.leader()
	follower := g.others(leader)[0]
	g.settle(leader, g.nodes...)
	follower.SetBacklogBudget(1)
	r := follower.first()
	must.Succeed(t, r.Replace(t.Context(), func(context.Context) (*storage.Stage, error) {
		leader.put("unapplied")
		last := leader.first().Status().LastIndex
		must.Await(t, "the commit", func() bool { return r.Status().CommitIndex == last })
		g.heartbeats(3)
		leader.put("refused")
		g.heartbeats(2)
		if now := r.Status().LastIndex; now != last {
			t.Errorf("the log grew from %d to %d", last, now)
		}
		return ownState(r)
	}))
	g.settle(leader, follower)
}

func TestUncommittedBacklogCanBeReplaced(t *testing.T) {
	g := newGroup(t, 3)
	old := g.leader()
	g.settle(old, g.nodes...)
	old.SetBacklogBudget(1)
	g.isolate(old)
	old.propose("uncommitted")
	leader := g.leader(g.others(old)...)
	g.setDrop(nil)
	g.settle(leader, old)
}

// TestHeartbeatBeyondTheLogStopsTheStore guards A8.
func TestHeartbeatBeyondTheLogStopsTheStore(t *testing.T) {
	g := newGroup(t, 3)
	leader := g.leader()
	follower := g.others(leader)[0]
	follower.inject(leader, &pb.Message{Type: pb.MsgHeartbeat.Enum(), Term: new(leader.leadership().Term), Commit: new(uint64(1000))})
	wantError(t, <-follower.Failed(), raftstore.ErrLostWrites)
}

func TestRemovedReplicaIsCollectedOnlyOnEvidence(t *testing.T) {
	g := newGroup(t, 3)
	leader := g.leader()
	gone, before := g.others(leader)[0], leader.first().Status().Desc
	change := func(c *wire.ReplicaChange) error { return leader.first().ChangeReplicas(t.Context(), c) }
	wantError(t, change(&wire.ReplicaChange{Generation: before.Generation, RemoveStore: uint64(leader.id)}), raftstore.ErrChangeRefused)
	wantError(t, change(&wire.ReplicaChange{Generation: before.Generation + 1, RemoveStore: uint64(gone.id)}), raftstore.ErrChangeRefused)
	must.Succeed(t, change(&wire.ReplicaChange{Generation: before.Generation, RemoveStore: uint64(gone.id)}))

	wantError(t, gone.Collect(t.Context(), wire.FirstRange, gone.replica, before), raftstore.ErrChangeRefused)
	must.Succeed(t, gone.Collect(t.Context(), wire.FirstRange, gone.replica, leader.first().Status().Desc))
	if gone.first() != nil || gone.disk.Replica(wire.FirstRange) != nil {
		t.Fatal("the replica is still there")
	}
	leader.put("k")
}

func TestChangesOfLeaderAndDescriptorAreAnnounced(t *testing.T) {
	g := newGroup(t, 3)
	leader := g.leader()
	follower, gone := g.others(leader)[0], g.others(leader)[1]
	g.settle(leader, g.nodes...)
	announced := func() bool { return slices.Contains(follower.TakeChanged(), wire.FirstRange) }
	must.Await(t, "the start", announced)
	leader.put("k")
	g.settle(leader, follower)
	if announced() {
		t.Fatal("a write was announced")
	}
	must.Succeed(t, leader.first().ChangeReplicas(t.Context(), &wire.ReplicaChange{Generation: 1, RemoveStore: uint64(gone.id)}))
	must.Await(t, "the new descriptor", announced)
	must.Succeed(t, leader.first().TransferLeader(t.Context(), follower.id))
	must.Await(t, "the new leader", announced)
}

func TestQuiescentLeaderCanBeRestarted(t *testing.T) {
	g := newGroup(t, 1)
	r := g.leader().first()
	must.Succeed(t, r.Replace(t.Context(), func(context.Context) (*storage.Stage, error) {
		must.Await(t, "quiescence", func() bool { return r.Status().Quiescent })
		return ownState(r)
	}))
	g.leader().put("k")
	must.Await(t, "more ticks", func() bool { return r.Status().Quiescent })
}

// TestAppliedRemovalSurvivesAPowerCut keeps the last voter from waiting for one that has been deleted.
func TestAppliedRemovalSurvivesAPowerCut(t *testing.T) {
	g := newGroup(t, 2)
	leader := g.leader()
	change := &wire.ReplicaChange{Generation: 1, RemoveStore: uint64(g.others(leader)[0].id)}
	must.Succeed(t, leader.first().ChangeReplicas(t.Context(), change))
	leader.stall()
	image := t.TempDir()
	must.Succeed(t, os.CopyFS(image, os.DirFS(leader.dir)))
	disk := must.Get(storage.Open(image, storage.Options{}))
	defer func() { must.Succeed(t, disk.Close()) }()
	if got, want := disk.Replica(wire.FirstRange).HardState().GetCommit(), leader.first().Status().AppliedIndex; got < want {
		t.Fatalf("the commit index is back at %d, and the removal is at %d", got, want)
	}
}

// TestLastMessageDoesNotUndoFailover has both reach the scheduler in one turn.
func TestLastMessageDoesNotUndoFailover(t *testing.T) {
	g := newGroup(t, 3)
	old := g.leader()
	follower, term := g.others(old)[0], old.leadership().Term
	must.Await(t, "quiescence", func() bool { return follower.first().Status().Quiescent })
	g.isolate(old)
	// The refusal comes on the scheduler's goroutine.
	follower.first().Propose(term, &wire.Entry{}, func(*wire.Results, error) {
		follower.inject(old, &pb.Message{Type: pb.MsgHeartbeat.Enum(), Term: &term})
		follower.PeerClosed(old.id)
	})
	for range 4 { // Each takes a turn of its own.
		follower.first().Status()
	}
	if follower.leadership().Leader == old.id {
		t.Fatal("the follower still waits for the leader whose connection has closed")
	}
}

// TestFailingApplyMakesAReplicaStuck gives one follower an entry that it cannot decode (K2).
func TestFailingApplyMakesAReplicaStuck(t *testing.T) {
	g := newGroup(t, 3)
	leader := g.leader()
	sick := g.others(leader)[0]
	g.settle(leader, g.nodes...)
	g.setDrop(func(from, to *node, m *pb.Message) bool { return to == sick && m.GetType() == pb.MsgApp })
	status := leader.first().Status()
	term, last, next := status.Term, status.LastIndex, status.LastIndex+1
	leader.put("k")
	sick.inject(leader, &pb.Message{
		Type: pb.MsgApp.Enum(), Term: &term, LogTerm: &term, Index: &last, Commit: &next,
		Entries: []*pb.Entry{{Term: &term, Index: &next, Data: []byte("?")}},
	})
	must.Await(t, "the reason", func() bool { return strings.Contains(sick.first().Status().Stuck, "malformed") })
	_, err := sick.first().State()
	wantError(t, err, raftstore.ErrUnavailable)
	must.Await(t, "the leader to hear of it", func() bool { return len(leader.first().Status().CaughtUpStores) == 2 })
	if err := leader.first().TransferLeader(t.Context(), sick.id); err == nil {
		t.Fatal("a stuck replica was handed leadership")
	}
}
