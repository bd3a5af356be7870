package raftstore

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"
	"go.etcd.io/raft/v3/tracker"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// lagTicks is how far behind a follower may be, and how long silent, and still count as caught up.
	lagTicks = 5
	// transferTimeout outlasts raft's own attempt, which ends after one election timeout.
	transferTimeout = 2 * electionTicks * tickInterval
	// handOverGrace lets the other nodes hear of the heirs, and have their answers to what they
	// forwarded here meanwhile. If this node stopped first, they could not know the outcome (R6).
	handOverGrace = 2 * tickInterval
)

// reign is what a group knows only while it leads in one term.
type reign struct {
	term   uint64
	ctx    context.Context
	cancel context.CancelFunc
	// promoted is set once a quorum is fenced and an entry of the term is applied (F4).
	promoted  bool
	followers map[wire.ReplicaID]*follower
	heldReads []*pb.Message
	ticks     int
	// commits holds the commit index at each of the last lagTicks ticks.
	commits [lagTicks]uint64
	// changing is true from the proposal of a replica change until it is applied, and left if it is joint.
	changing bool
	// handOvers counts attempts to give leadership away, so that each tries another heir.
	handOvers int
}

// follower is a leader's notes on one replica, itself included.
type follower struct {
	fence fenceState
	// silentTicks and offerTicks count from its last answer and the last snapshot offered to it.
	silentTicks, offerTicks int
	hold                    logHold
	// fitness is what its last answer told of.
	fitness wire.Fitness
}

func (g *group) beginReign(term uint64) {
	ctx, cancel := context.WithCancel(g.store.ctx)
	g.reign = &reign{term: term, ctx: ctx, cancel: cancel, followers: map[wire.ReplicaID]*follower{}}
	g.alarm = ""
	g.wake()
	for _, voter := range g.desc.Voters() {
		g.fenceReplica(voter.ID())
	}
}

func (g *group) endReign() {
	if g.reign != nil {
		g.reign.cancel()
		g.reign = nil
		g.wake()
	}
}

// follower returns nil unless this group leads and id is in its range.
func (g *group) follower(id wire.ReplicaID) *follower {
	if g.reign == nil || g.desc.Replica(id) == nil {
		return nil
	}
	f := g.reign.followers[id]
	if f == nil {
		f = &follower{silentTicks: lagTicks, hold: logHold{after: g.truncated(), rangeBytes: g.rangeBytes()}}
		g.reign.followers[id] = f
	}
	return f
}

func (g *group) heardFollower(rm *wire.RaftMessage) {
	id := wire.ReplicaID(rm.Message.GetFrom())
	if f := g.follower(id); f != nil && rm.Message.GetTerm() == g.reign.term {
		f.silentTicks, f.fitness = 0, rm.Fitness
		g.fenceReplica(id)
	}
}

func (g *group) tickReign() {
	g.observe()
	reign := g.reign
	if reign == nil {
		return
	}
	status := g.node.BasicStatus()
	reign.commits[reign.ticks%lagTicks] = status.GetCommit()
	reign.ticks++
	g.fenceReplica(g.id)
	g.eachFollower(func(member *wire.Replica, f *follower, progress tracker.Progress) {
		f.silentTicks++
		f.offerTicks++
		// An offer is only a hint, so it is repeated until the follower has pulled.
		if progress.State == tracker.StateSnapshot && f.offerTicks > lagTicks {
			g.node.ReportSnapshot(member.ReplicaId, raft.SnapshotFailure)
		}
	})
	g.spendLog()
	switch fitness := g.checkup.fitness; {
	case status.LeadTransferee != raft.None:
		if f := g.follower(wire.ReplicaID(status.LeadTransferee)); f != nil && f.fitness > fitness {
			g.node.TransferLeader(uint64(g.id)) // This calls the transfer off.
		}
	// The pause lets a new leader hear from all, and bounds the cost of a fitness that comes and goes.
	case fitness != wire.Fitness_FITNESS_GOOD && (g.scheduler.leaving || reign.ticks > lagTicks) && g.handOver():
	case g.maySleep(status):
		g.sleep()
	}
}

func (g *group) eachFollower(visit func(*wire.Replica, *follower, tracker.Progress)) {
	g.node.WithProgress(func(id uint64, _ raft.ProgressType, progress tracker.Progress) {
		if f := g.follower(wire.ReplicaID(id)); f != nil {
			visit(g.desc.Replica(wire.ReplicaID(id)), f, progress)
		}
	})
}

// caughtUp returns a leader's replicas that answer and hold what was committed a moment ago.
func (g *group) caughtUp() []*wire.Replica {
	if g.reign == nil {
		return nil
	}
	var members []*wire.Replica
	commit := slices.Min(g.reign.commits[:])
	g.eachFollower(func(member *wire.Replica, f *follower, progress tracker.Progress) {
		answers := f.silentTicks < lagTicks && g.store.peers.Up(member.Store())
		if member.ID() == g.id || answers && progress.State == tracker.StateReplicate && progress.Match >= commit {
			members = append(members, member)
		}
	})
	return members
}

// fitnessOf returns what a leader knows of the fitness of one of its range's replicas.
func (g *group) fitnessOf(member *wire.Replica) wire.Fitness {
	if member.ID() == g.id {
		return g.checkup.fitness
	}
	return g.follower(member.ID()).fitness
}

// heirs returns the fittest of the replicas that could take over at once. All are
// fitter than this one, so leadership cannot go in a circle where every replica is unfit.
func (g *group) heirs() []*wire.Replica {
	heirs := slices.DeleteFunc(g.caughtUp(), func(r *wire.Replica) bool {
		return g.fitnessOf(r) >= g.checkup.fitness || r.Role == wire.Replica_LEARNER || r.Role == wire.Replica_OUTGOING
	})
	if len(heirs) == 0 {
		return nil
	}
	best := slices.MinFunc(heirs, func(a, b *wire.Replica) int { return cmp.Compare(g.fitnessOf(a), g.fitnessOf(b)) })
	return slices.DeleteFunc(heirs, func(r *wire.Replica) bool { return g.fitnessOf(r) > g.fitnessOf(best) })
}

// handOver starts a transfer to some heir, and reports whether there is one.
func (g *group) handOver() bool {
	heirs := g.heirs()
	if len(heirs) == 0 {
		return false
	}
	heir := heirs[(uint64(g.reign.handOvers)+g.reign.term)%uint64(len(heirs))]
	g.reign.handOvers++
	g.replica.log.Info("handing leadership over", "to", heir.Store(), "because", g.checkup.reason)
	g.node.TransferLeader(heir.ReplicaId)
	g.wake()
	return true
}

// TransferLeader makes the replica on another store the leader, and waits until it is.
func (r *Replica) TransferLeader(ctx context.Context, to wire.StoreID) error {
	ctx, cancel := context.WithTimeout(ctx, transferTimeout)
	defer cancel()
	err := r.inGroup(ctx, func(g *group) error {
		g.observe()
		heir := g.desc.On(to)
		switch {
		case g.reign == nil:
			return ErrNotLeader
		case heir == nil || heir.Role == wire.Replica_LEARNER:
			return fmt.Errorf("%w: store %v has no voter of range %d", ErrChangeRefused, to, g.rangeID)
		case g.fitnessOf(heir) > g.checkup.fitness:
			return fmt.Errorf("%w: store %v is not fit to lead range %d; see flotilla status", ErrChangeRefused, to, g.rangeID)
		}
		g.node.TransferLeader(heir.ReplicaId)
		g.wake()
		return nil
	})
	if err != nil {
		return err
	}
	return r.until(ctx, func() bool { return r.Leadership().Leader == to })
}

// DrainLeaders gives away every leadership that has an heir, now and from now on,
// and waits until the heirs lead or ctx ends.
func (s *Store) DrainLeaders(ctx context.Context) {
	handing, _ := ask(ctx, &s.scheduler, func() (handing []*Replica) {
		s.scheduler.leaving = true
		for _, g := range s.scheduler.groups {
			g.diagnose()
			if g.observe(); g.reign != nil && g.handOver() {
				handing = append(handing, g.replica)
			}
		}
		return handing
	})
	for _, r := range handing {
		// Proposals still pending get a definite answer once the heir's first entry is applied.
		_ = r.until(ctx, func() bool {
			leader := r.Leadership().Leader
			return leader != 0 && leader != s.id && r.proposals.empty()
		})
	}
	if len(handing) > 0 {
		wait.Sleep(ctx, handOverGrace)
	}
}
