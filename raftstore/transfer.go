package raftstore

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// transferTimeout outlasts raft's own attempt, which ends after one election timeout.
	transferTimeout = 2 * electionTicks * tickInterval
	// drainGrace is a stopping node's wait after its transfers. Other nodes need it to learn the new leaders, and to get
	// replies to the writes that they forwarded here. Without a reply they cannot tell whether a retry is safe (R6).
	drainGrace = 2 * tickInterval
)

// fitnessOf returns the fitness of a replica in the range that g leads. f may be the leader itself.
func (g *group) fitnessOf(f *follower) wire.Fitness {
	if f.ID() == g.id {
		return g.fitness.level
	}
	return f.fitness
}

// transferToFitter starts a transfer to one of the fittest voters that have caught up, and reports whether it did.
// The target must be fitter than the leader, or leadership would go in circles when all are unfit (K2).
func (g *group) transferToFitter() bool {
	targets := slices.DeleteFunc(g.leader.followers.caughtUp(), func(f *follower) bool {
		return g.fitnessOf(f) >= g.fitness.level || f.Role == wire.Replica_LEARNER || f.Role == wire.Replica_OUTGOING
	})
	if len(targets) == 0 {
		return false
	}
	best := slices.MinFunc(targets, func(a, b *follower) int { return cmp.Compare(a.fitness, b.fitness) }).fitness
	targets = slices.DeleteFunc(targets, func(f *follower) bool { return f.fitness > best })
	target := targets[g.leader.rotation%uint64(len(targets))]
	g.leader.rotation++
	g.replica.log.Info("transferring leadership", "to", target.Store(), "because", g.fitness.reason)
	g.node.TransferLeader(target.ReplicaId)
	return true
}

// transferTo starts a transfer to the voter on a store, unless that is less fit than the leader.
func (g *group) transferTo(store wire.StoreID) error {
	if g.updateLeadership(); g.leader == nil {
		return ErrNotLeader
	}
	target := g.leader.followers.get(g.log.desc.On(store).ID())
	switch {
	case target == nil || target.Role == wire.Replica_LEARNER:
		return fmt.Errorf("%w: store %v has no voter of range %d", ErrChangeRefused, store, g.rangeID)
	case g.fitnessOf(target) > g.fitness.level:
		return fmt.Errorf("%w: store %v is not fit to lead range %d; see flotilla status", ErrChangeRefused, store, g.rangeID)
	}
	g.node.TransferLeader(target.ReplicaId)
	g.wake()
	return nil
}

// cancelTransferIfLessFit cancels the transfer in progress if its target has turned out less fit than the leader.
func (g *group) cancelTransferIfLessFit(target wire.ReplicaID) {
	if f := g.leader.followers.get(target); f != nil && f.fitness > g.fitness.level {
		g.node.TransferLeader(uint64(g.id))
	}
}

// TransferLeader makes the replica on another store the leader, and waits until it is.
func (r *Replica) TransferLeader(ctx context.Context, to wire.StoreID) error {
	ctx, cancel := context.WithTimeout(ctx, transferTimeout)
	defer cancel()
	if err := r.inGroup(ctx, func(g *group) error { return g.transferTo(to) }); err != nil {
		return err
	}
	return r.waitUntil(ctx, func() bool { return r.Leadership().Leader == to })
}

// DrainLeaders transfers every leadership that another replica can take, and waits until those transfers
// finish or ctx ends. From then on the store also hands over any leadership that it wins.
func (s *Store) DrainLeaders(ctx context.Context) {
	transferring, _ := ask(ctx, s, func() (transferring []*Replica) {
		s.scheduler.draining = true
		for _, g := range s.scheduler.groups {
			g.fitness.diagnose(true)
			if g.updateLeadership(); g.leader != nil && g.transferToFitter() {
				g.wake()
				transferring = append(transferring, g.replica)
			}
		}
		return transferring
	})
	for _, r := range transferring {
		// Wait for pending proposals too. They get a definite answer once the new leader's first entry is applied.
		_ = r.waitUntil(ctx, func() bool {
			leader := r.Leadership().Leader
			return leader != 0 && leader != s.id && r.proposals.empty()
		})
	}
	if len(transferring) > 0 {
		wait.Sleep(ctx, drainGrace)
	}
}
