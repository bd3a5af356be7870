package raftstore

import (
	"slices"

	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/tracker"

	"github.com/flotilla-kv/flotilla/wire"
)

// lagTicks is how far behind a follower may be, and how long silent, and still count as caught up.
const lagTicks = 5

// followers is what a leader tracks about its range's replicas, itself included, beyond raft's Progress.
type followers struct {
	node  *raft.RawNode
	log   *raftLog
	peers Peers
	self  wire.ReplicaID
	byID  map[wire.ReplicaID]*follower
	// ticks counts from the election.
	ticks int
	// commits holds the commit index at each of the last lagTicks ticks.
	commits [lagTicks]uint64
}

type follower struct {
	*wire.Replica
	// fitness came with its last response.
	fitness wire.Fitness
	// silentTicks counts from its last response, and offerTicks from the last snapshot offered to it.
	silentTicks, offerTicks int
	// retainAfter is the index that it is known, or assumed, to hold. It needs the log after that.
	retainAfter uint64
	// rangeBytes is the size of the range when it last made progress.
	rangeBytes int64
}

// get returns nil if the descriptor has no such replica.
func (fs *followers) get(id wire.ReplicaID) *follower {
	member := fs.log.desc.Replica(id)
	if member == nil {
		return nil
	}
	f := fs.byID[id]
	if f == nil {
		f = &follower{silentTicks: lagTicks, retainAfter: fs.log.base(), rangeBytes: fs.log.rangeBytes()}
		fs.byID[id] = f
	}
	f.Replica = member // Its role may have changed.
	return f
}

func (fs *followers) all(yield func(*follower, tracker.Progress) bool) {
	more := true
	fs.node.WithProgress(func(id uint64, _ raft.ProgressType, progress tracker.Progress) {
		if f := fs.get(wire.ReplicaID(id)); f != nil && more {
			more = yield(f, progress)
		}
	})
}

func (fs *followers) heardFrom(id wire.ReplicaID, fitness wire.Fitness) {
	if f := fs.get(id); f != nil {
		f.silentTicks, f.fitness = 0, fitness
	}
}

func (fs *followers) offeredSnapshot(id wire.ReplicaID) {
	if f := fs.get(id); f != nil {
		f.offerTicks = 0
	}
}

func (fs *followers) tick(commit uint64) {
	fs.commits[fs.ticks%lagTicks] = commit
	fs.ticks++
	for f, progress := range fs.all {
		f.silentTicks++
		f.offerTicks++
		// An offer may be lost or its pull may fail. Reporting a failure makes raft offer again.
		if progress.State == tracker.StateSnapshot && f.offerTicks > lagTicks {
			fs.node.ReportSnapshot(f.ReplicaId, raft.SnapshotFailure)
		}
	}
}

// caughtUp returns the leader, and the followers that respond and hold what was committed lagTicks ago.
func (fs *followers) caughtUp() (found []*follower) {
	commit := slices.Min(fs.commits[:])
	for f, progress := range fs.all {
		responsive := f.silentTicks < lagTicks && fs.peers.Up(f.Store())
		if f.ID() == fs.self || responsive && progress.State == tracker.StateReplicate && progress.Match >= commit {
			found = append(found, f)
		}
	}
	return found
}

// mayQuiesce reports whether a quorum is up, and every follower that is up is fit and has
// the whole log. Store.PeerChanged wakes the leader when another comes up or goes down.
func (fs *followers) mayQuiesce() bool {
	for f, progress := range fs.all {
		upToDate := progress.Match == fs.log.applied && f.silentTicks < lagTicks && f.fitness == wire.Fitness_FITNESS_GOOD
		if f.ID() != fs.self && fs.peers.Up(f.Store()) && !upToDate {
			return false
		}
	}
	return fs.log.desc.Quorum(func(r *wire.Replica) bool { return r.ID() == fs.self || fs.peers.Up(r.Store()) })
}

// exceedWriteWindow reports whether proposals must wait for a voter whose disk is nearly full. A quorum
// could otherwise commit more than that voter can hold, before it had seen enough to say so (K2).
func (fs *followers) exceedWriteWindow() bool {
	for f, progress := range fs.all {
		// The longer silence includes followers that a new leader has not heard from yet.
		replicating := f.fitness == wire.Fitness_FITNESS_GOOD && f.silentTicks < 2*lagTicks && progress.State != tracker.StateSnapshot
		if lag := int64(fs.log.stored.LogBytes(progress.Match)); lag > smallLog && replicating && f.Role != wire.Replica_LEARNER {
			if _, window := fs.peers.Room(f.Store()); lag > window {
				return true
			}
		}
	}
	return false
}

// truncatableIndex returns the index through which no follower is worth keeping the log for.
func (fs *followers) truncatableIndex(budget *logBudget) uint64 {
	index, base, rangeBytes := fs.log.applied, fs.log.base(), fs.log.rangeBytes()
	for f, progress := range fs.all {
		// A follower with no room for the log may still have room for a pull.
		if f.ID() == fs.self || f.fitness == wire.Fitness_FITNESS_NO_ROOM {
			continue
		}
		if progress.Match > f.retainAfter {
			f.retainAfter, f.rangeBytes = progress.Match, rangeBytes
		}
		responsive := f.silentTicks <= lagTicks
		if responsive {
			// If it is behind the log, it is pulling, and will then need the log that exists now.
			f.retainAfter = max(f.retainAfter, base)
		}
		if f.retainAfter >= base && budget.worthRetaining(responsive, int64(fs.log.stored.LogBytes(f.retainAfter)), rangeBytes-f.rangeBytes) {
			index = min(index, f.retainAfter)
		}
	}
	return index
}
