package raftstore

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"

	"go.etcd.io/raft/v3"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// transferTimeout outlasts raft's own attempt, which ends after one election timeout.
	transferTimeout = 2 * electionTicks * tickInterval
	// drainGrace lets other nodes learn of the new leaders, and get the replies to what they forwarded
	// here meanwhile. If this node stopped first, they could not know those outcomes (R6).
	drainGrace = 2 * tickInterval
)

// leaderTransfer chooses and checks the targets of leadership transfers, by their fitness (K2).
type leaderTransfer struct {
	node      *raft.RawNode
	followers *followers
	// own is the leader's current fitness.
	own *diagnosis
	log *slog.Logger
	// rotation makes each attempt try another target.
	rotation uint64
}

func (t *leaderTransfer) fitnessOf(f *follower) wire.Fitness {
	if f.ID() == t.followers.self {
		return t.own.level
	}
	return f.fitness
}

// toFitter starts a transfer to one of the fittest voters that have caught up, and reports whether it did.
// The target must be fitter than the leader, or leadership would go in circles when all are unfit.
func (t *leaderTransfer) toFitter() bool {
	targets := slices.DeleteFunc(t.followers.caughtUp(), func(f *follower) bool {
		return t.fitnessOf(f) >= t.own.level || f.Role == wire.Replica_LEARNER || f.Role == wire.Replica_OUTGOING
	})
	if len(targets) == 0 {
		return false
	}
	best := slices.MinFunc(targets, func(a, b *follower) int { return cmp.Compare(a.fitness, b.fitness) }).fitness
	targets = slices.DeleteFunc(targets, func(f *follower) bool { return f.fitness > best })
	target := targets[t.rotation%uint64(len(targets))]
	t.rotation++
	t.log.Info("transferring leadership", "to", target.Store(), "because", t.own.reason)
	t.node.TransferLeader(target.ReplicaId)
	return true
}

// to starts a transfer to the voter on a store, unless that is less fit than the leader.
func (t *leaderTransfer) to(store wire.StoreID) error {
	desc := t.followers.log.desc
	target := t.followers.get(desc.On(store).ID())
	switch {
	case target == nil || target.Role == wire.Replica_LEARNER:
		return fmt.Errorf("%w: store %v has no voter of range %d", ErrChangeRefused, store, desc.RangeId)
	case t.fitnessOf(target) > t.own.level:
		return fmt.Errorf("%w: store %v is not fit to lead range %d; see flotilla status", ErrChangeRefused, store, desc.RangeId)
	}
	t.node.TransferLeader(target.ReplicaId)
	return nil
}

// cancelIfLessFit cancels the transfer in progress if its target has turned out less fit than the leader.
func (t *leaderTransfer) cancelIfLessFit(target wire.ReplicaID) {
	if f := t.followers.get(target); f != nil && f.fitness > t.own.level {
		t.node.TransferLeader(uint64(t.followers.self))
	}
}

// TransferLeader makes the replica on another store the leader, and waits until it is.
func (r *Replica) TransferLeader(ctx context.Context, to wire.StoreID) error {
	ctx, cancel := context.WithTimeout(ctx, transferTimeout)
	defer cancel()
	err := r.inGroup(ctx, func(g *group) error {
		if g.updateLeadership(); g.leader == nil {
			return ErrNotLeader
		}
		err := g.leader.transfer.to(to)
		if err == nil {
			g.wake()
		}
		return err
	})
	if err != nil {
		return err
	}
	return r.waitUntil(ctx, func() bool { return r.Leadership().Leader == to })
}

// DrainLeaders transfers every leadership that another replica can take, and any that
// the store wins later. It waits until the first transfers have finished or ctx ends.
func (s *Store) DrainLeaders(ctx context.Context) {
	transferring, _ := ask(ctx, s, func() (transferring []*Replica) {
		s.scheduler.draining = true
		for _, g := range s.scheduler.groups {
			g.fitness.diagnose(true)
			if g.updateLeadership(); g.leader != nil && g.leader.transfer.toFitter() {
				g.wake()
				transferring = append(transferring, g.replica)
			}
		}
		return transferring
	})
	for _, r := range transferring {
		// Pending proposals get a definite answer once the new leader's first entry is applied.
		_ = r.waitUntil(ctx, func() bool {
			leader := r.Leadership().Leader
			return leader != 0 && leader != s.id && r.proposals.empty()
		})
	}
	if len(transferring) > 0 {
		wait.Sleep(ctx, drainGrace)
	}
}
