package raftstore

import (
	"fmt"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// A replica is stuck once it has applied nothing for stuckTicks with a known cause, or for
	// unexplainedTicks without one. Ticks, unlike the clock, stand still while the process does.
	stuckTicks       = 3
	unexplainedTicks = 50
	// yieldTicks outlasts the election timeout of the other replicas.
	yieldTicks = 2 * electionTicks
)

// symptoms is what decides a replica's fitness.
type symptoms struct {
	stopping, wrong, pulling bool
	// noRoom says why it takes neither the log nor the state that it lacks.
	noRoom string
	// disk and obstacle say what holds up the store, and this replica's applier.
	disk, obstacle string
	// stalledTicks counts those with something to apply, and nothing applied.
	stalledTicks int
}

// diagnosis is a replica's fitness, and the reason unless that is good.
type diagnosis struct {
	fitness wire.Fitness
	reason  string
}

// diagnose never calls a replica unfit for being busy: one that applies at all is not stalled (K2).
func (s symptoms) diagnose() diagnosis {
	stalled := s.stalledTicks >= stuckTicks
	switch {
	case s.stopping:
		return diagnosis{wire.Fitness_FITNESS_STOPPING, "the node is stopping"}
	case s.wrong:
		return diagnosis{wire.Fitness_FITNESS_QUARANTINED, "the replica needs repair"}
	case s.noRoom != "":
		return diagnosis{wire.Fitness_FITNESS_NO_ROOM, s.noRoom}
	case s.disk != "" && (stalled || s.pulling):
		return diagnosis{wire.Fitness_FITNESS_STUCK, s.disk}
	case s.pulling:
		return diagnosis{wire.Fitness_FITNESS_IMPAIRED, "the replica is pulling another's state"}
	case s.obstacle != "" && stalled:
		return diagnosis{wire.Fitness_FITNESS_STUCK, s.obstacle}
	case s.stalledTicks >= unexplainedTicks:
		return diagnosis{wire.Fitness_FITNESS_STUCK, fmt.Sprintf("no entry has been applied for over %v", unexplainedTicks*tickInterval)}
	case s.disk != "":
		return diagnosis{wire.Fitness_FITNESS_IMPAIRED, s.disk}
	}
	return diagnosis{}
}

// stuck returns the reason if committed entries are waiting for its end.
func (d diagnosis) stuck() string {
	if d.fitness == wire.Fitness_FITNESS_STUCK || d.fitness == wire.Fitness_FITNESS_NO_ROOM {
		return d.reason
	}
	return ""
}

// checkup is what a group remembers from tick to tick to keep an unfit replica out of the way.
type checkup struct {
	diagnosis
	applied      uint64
	stalledTicks int
	// leader is the fitness that the last heartbeat told of.
	leader wire.Fitness
	// leaderlessTicks counts from when a leader was last known.
	leaderlessTicks int
}

// tickFitness updates the replica's fitness, and with it whether requests go around the replica.
func (g *group) tickFitness() {
	c, r, status := &g.checkup, g.replica, g.node.BasicStatus()
	applied, unopened := uint64(0), false
	if view := g.stored.View(); view != nil {
		applied, unopened = view.State().AppliedIndex, r.state.Load() == nil
	}
	if c.stalledTicks++; applied > c.applied || applied >= status.GetCommit() && !unopened {
		c.stalledTicks = 0
	}
	if c.leaderlessTicks++; status.Lead != raft.None {
		c.leaderlessTicks = 0
	}
	if applied > c.applied {
		r.noRoom.Store(nil)
	}
	c.applied = applied
	g.diagnose()
	r.setBypassed(status.Lead != raft.None && g.reign == nil && c.leader < c.fitness && !g.scheduler.leaving)
	if r.bypassed.Load() && c.stuck() != "" {
		r.proposals.abandon() // What it proposed as leader, it will not see applied in time.
	}
}

func (g *group) diagnose() {
	s := symptoms{
		stopping: g.scheduler.leaving, wrong: !g.replica.sound(), pulling: g.replica.pulling.Load(),
		disk: g.store.disk.Trouble().Reason, stalledTicks: g.checkup.stalledTicks,
	}
	if noRoom := g.replica.noRoom.Load(); noRoom != nil {
		s.noRoom = *noRoom
	}
	if obstacle := g.applier.obstacle.Load(); obstacle != nil {
		s.obstacle = *obstacle
	}
	g.checkup.diagnosis = s.diagnose()
}

// setBypassed makes State refuse, or serve again. While it refuses, the node's
// requests go to the leader, as they do on a node that has no replica.
func (r *Replica) setBypassed(bypassed bool) {
	if r.bypassed.Swap(bypassed) == bypassed {
		return
	}
	r.changed.Raise()
	r.store.announce(r.RangeID())
}

// yields reports whether to withhold m so that a fitter replica wins the election. Once
// this replica has had to refuse a candidate, it may be the only one that can win.
func (g *group) yields(m *pb.Message) bool {
	c := &g.checkup
	if m.GetType() == pb.MsgPreVoteResp && m.GetReject() {
		c.leaderlessTicks = yieldTicks
	}
	return m.GetType() == pb.MsgPreVote && c.fitness != wire.Fitness_FITNESS_GOOD && c.leaderlessTicks < yieldTicks
}
