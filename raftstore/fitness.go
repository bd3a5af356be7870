package raftstore

import (
	"fmt"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// A replica is stuck once it has applied nothing for stuckTicks with a known cause, or for
	// unexplainedTicks without one. Unlike the clock, ticks stop while the process is paused.
	stuckTicks       = 3
	unexplainedTicks = 50
	// An unfit replica waits yieldTicks before it campaigns, which outlasts the others' election timeout.
	yieldTicks = 2 * electionTicks
)

// symptoms are the facts that decide a replica's fitness. Each string is a reason, or empty.
type symptoms struct {
	stopping, quarantined, pulling  bool
	noRoom, diskTrouble, applyError string
	// stalledTicks counts the ticks in a row in which committed entries waited and none was applied.
	stalledTicks int
}

// diagnosis is a replica's fitness, and the reason unless that is good. A lower level is fitter.
type diagnosis struct {
	level  wire.Fitness
	reason string
}

// diagnose turns symptoms into a fitness. A replica that is merely busy stays fit, as long as it applies some entries (K2).
func (s symptoms) diagnose() diagnosis {
	stalled := s.stalledTicks >= stuckTicks
	switch {
	case s.stopping:
		return diagnosis{wire.Fitness_FITNESS_STOPPING, "the node is stopping"}
	case s.quarantined:
		return diagnosis{wire.Fitness_FITNESS_QUARANTINED, "the replica needs repair"}
	case s.noRoom != "":
		return diagnosis{wire.Fitness_FITNESS_NO_ROOM, s.noRoom}
	case s.diskTrouble != "" && (stalled || s.pulling):
		return diagnosis{wire.Fitness_FITNESS_STUCK, s.diskTrouble}
	case s.pulling:
		return diagnosis{wire.Fitness_FITNESS_IMPAIRED, "the replica is pulling another's state"}
	case s.applyError != "" && stalled:
		return diagnosis{wire.Fitness_FITNESS_STUCK, s.applyError}
	case s.stalledTicks >= unexplainedTicks:
		return diagnosis{wire.Fitness_FITNESS_STUCK, fmt.Sprintf("no entry has been applied for over %v", unexplainedTicks*tickInterval)}
	case s.diskTrouble != "":
		return diagnosis{wire.Fitness_FITNESS_IMPAIRED, s.diskTrouble}
	}
	return diagnosis{}
}

// stuck returns the reason if the replica cannot apply committed entries, and otherwise "".
func (d diagnosis) stuck() string {
	if d.level == wire.Fitness_FITNESS_STUCK || d.level == wire.Fitness_FITNESS_NO_ROOM {
		return d.reason
	}
	return ""
}

// fitnessTracker keeps a replica's diagnosis current, and keeps an unfit replica
// away from requests and elections (K2).
type fitnessTracker struct {
	diagnosis
	replica *Replica
	applier *applier
	// lastApplied is the applied index at the previous tick.
	lastApplied  uint64
	stalledTicks int
	// leaderLevel is the fitness that the leader reported in its last heartbeat.
	leaderLevel wire.Fitness
	// leaderlessTicks counts the ticks since a leader was last known.
	leaderlessTicks int
}

func (f *fitnessTracker) tick(status raft.BasicStatus, leads, draining bool) {
	r := f.replica
	applied, unopened := uint64(0), false
	if view := r.stored.View(); view != nil {
		applied, unopened = view.State().AppliedIndex, r.state.Load() == nil
	}
	if f.stalledTicks++; applied > f.lastApplied || applied >= status.GetCommit() && !unopened {
		f.stalledTicks = 0
	}
	if f.leaderlessTicks++; status.Lead != raft.None {
		f.leaderlessTicks = 0
	}
	if applied > f.lastApplied {
		r.noRoom.Store(nil)
	}
	f.lastApplied = applied
	f.diagnose(draining)
	bypassed := status.Lead != raft.None && !leads && f.leaderLevel < f.level && !draining
	r.setBypassed(bypassed)
	if bypassed && f.stuck() != "" {
		r.proposals.abandon() // A stuck former leader will not apply its own proposals in time.
	}
}

func (f *fitnessTracker) diagnose(draining bool) {
	r := f.replica
	s := symptoms{
		stopping: draining, quarantined: r.quarantined(), pulling: r.pulling.Load(),
		diskTrouble: r.store.disk.Trouble().Reason, stalledTicks: f.stalledTicks,
	}
	if reason := r.noRoom.Load(); reason != nil {
		s.noRoom = *reason
	}
	if reason := f.applier.lastError.Load(); reason != nil {
		s.applyError = *reason
	}
	f.diagnosis = s.diagnose()
}

// reset marks the replica as fit when its group quiesces. With no more ticks, an old diagnosis would never be cleared.
func (f *fitnessTracker) reset() {
	f.diagnosis = diagnosis{}
	f.replica.setBypassed(false)
}

// withholds reports whether the outgoing message m is an unfit replica's pre-vote, which is dropped so that a fitter replica wins.
// Once this replica has rejected a candidate it stops withholding, since its own log may be the only one that can win.
func (f *fitnessTracker) withholds(m *pb.Message) bool {
	if m.GetType() == pb.MsgPreVoteResp && m.GetReject() {
		f.leaderlessTicks = yieldTicks
	}
	return m.GetType() == pb.MsgPreVote && f.level != wire.Fitness_FITNESS_GOOD && f.leaderlessTicks < yieldTicks
}
