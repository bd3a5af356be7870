package raftstore

import (
	"go.etcd.io/raft/v3/tracker"

	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// A store keeps at most logBudget of log for followers, and absentLimit of one range's for one that is away.
	logBudget   = 512 << 20
	absentLimit = 64 << 20
	// A follower stops appending at maxBacklogBytes of unapplied log, or at its
	// share of storeBacklogBytes while the store holds more than that.
	maxBacklogBytes   = 256 << 20
	storeBacklogBytes = 512 << 20
	// smallLog is less than any walk of the tree is worth.
	smallLog = 1 << 20
	// A difference is clearly cheaper once the log is this many times its records.
	clearlyCheaper = 4
)

// logHold is the log that a leader keeps for one follower.
type logHold struct {
	// after is the index that the follower is known, or assumed, to hold.
	after uint64
	// rangeBytes is the size of the range when the follower last kept up.
	rangeBytes int64
}

// holdLimit is the most log that one range keeps for a follower. One that answers
// may exceed the range's share while the store has room: a hung disk answers too.
func holdLimit(answers, crowded bool, replicas int) int64 {
	if answers && !crowded {
		return maxBacklogBytes
	}
	return min(absentLimit, logBudget/int64(max(1, replicas)))
}

// weighLogs adds up the applied log that the store still keeps, and the log that
// it has yet to apply. A follower that lags and answers keeps its range awake.
func (s *scheduler) weighLogs() {
	s.shedLogs()
	var unspent, backlog uint64
	for g := range s.awake {
		unspent += g.stored.LogBytes(g.spent)
		backlog += g.stored.LogBytes(g.applied)
	}
	s.crowded = unspent > backlog+logBudget
	s.backlogLimit = maxBacklogBytes
	if backlog > s.backlogBudget {
		s.backlogLimit = min(maxBacklogBytes, s.backlogBudget/uint64(len(s.groups)))
	}
}

// overBacklogLimit reports whether appends must wait for the applier. With
// nothing committed they never do: only an append can commit or replace the rest.
func (g *group) overBacklogLimit() bool {
	return g.stored.LogBytes(g.applied) > g.scheduler.backlogLimit && g.applied < g.node.BasicStatus().GetCommit()
}

// worthKeeping chooses between the log and the difference for one follower. The
// difference is about what the range has grown by, which is far less than the
// log once overwritten versions have been compacted.
func worthKeeping(answers bool, logBytes, grownBytes, limit int64) bool {
	return logBytes <= limit && (answers || logBytes <= smallLog || logBytes <= clearlyCheaper*grownBytes)
}

// spendLog cuts a leader's log as far as its followers allow.
func (g *group) spendLog() {
	spent, truncated, rangeBytes := g.applied, g.truncated(), g.rangeBytes()
	replicas := g.store.replicaCount()
	g.eachFollower(func(member *wire.Replica, f *follower, progress tracker.Progress) {
		// One that has no room for the log may yet have room for the difference.
		if member.ID() == g.id || f.fitness == wire.Fitness_FITNESS_NO_ROOM {
			return
		}
		answers := f.silentTicks <= lagTicks
		if progress.Match > f.hold.after {
			f.hold = logHold{after: progress.Match, rangeBytes: rangeBytes}
		}
		if answers {
			// If it is behind the log it is pulling, and will need what is there now.
			f.hold.after = max(f.hold.after, truncated)
		}
		limit := holdLimit(answers, g.scheduler.crowded, replicas)
		if f.hold.after >= truncated && worthKeeping(answers, int64(g.stored.LogBytes(f.hold.after)), rangeBytes-f.hold.rangeBytes, limit) {
			spent = min(spent, f.hold.after)
		}
	})
	g.spend(spent)
}

// spend gives up the log through index, or as much of that as is applied.
func (g *group) spend(index uint64) {
	if index = min(index, g.applied); index > g.spent {
		g.spent = index
		g.stored.Truncate(index)
	}
}

func (g *group) rangeBytes() int64 { return g.stored.View().Tree().Totals().Bytes }
