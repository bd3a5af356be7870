package raftstore

import (
	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/tracker"

	"github.com/flotilla-kv/flotilla/wire"
)

// sleepTicks is how long a range must be idle before it stops ticking.
const sleepTicks = 10

func (g *group) wake() {
	g.idleTicks = 0
	g.touch()
	if g.asleep {
		g.asleep = false
		g.diagnose()
		g.scheduler.awake[g] = struct{}{}
	}
}

// sleep stops the ticks. A leader's last tick sends the heartbeats that tell its followers.
func (g *group) sleep() {
	g.asleep = true
	// No tick would bring these up to date.
	g.checkup.diagnosis = diagnosis{}
	g.replica.setBypassed(false)
	delete(g.scheduler.awake, g)
}

// idle reports whether the group has applied its whole log and nobody waits on it.
func (g *group) idle() bool {
	return g.applied == g.stored.LastIndex() && len(g.reads.batches) == 0 && g.replica.proposals.empty()
}

// maySleep reports whether a leader has nothing left to tell any store that is up.
// One that comes up or goes down wakes it.
func (g *group) maySleep(status raft.BasicStatus) bool {
	if g.idleTicks < sleepTicks || !g.reign.promoted || status.LeadTransferee != raft.None || g.desc.Joint() || !g.idle() {
		return false
	}
	up := func(r *wire.Replica) bool { return r.ID() == g.id || g.store.peers.Up(r.Store()) }
	settled := g.desc.Quorum(up)
	g.eachFollower(func(member *wire.Replica, f *follower, progress tracker.Progress) {
		if member.ID() != g.id && up(member) && (progress.Match != g.applied || f.silentTicks >= lagTicks || f.fitness != wire.Fitness_FITNESS_GOOD) {
			settled = false
		}
	})
	return settled
}

// heardHeartbeat follows what the current leader says about its log and its sleep.
func (g *group) heardHeartbeat(m *wire.RaftMessage) {
	status := g.node.BasicStatus()
	if status.GetTerm() != m.Message.GetTerm() || status.Lead != m.Message.GetFrom() {
		return
	}
	g.alarm, g.checkup.leader = "", m.Fitness
	g.spend(m.TruncatedIndex)
	if m.Quiesce && g.idle() {
		g.sleep()
	}
}
