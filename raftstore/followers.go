package raftstore

import (
	"slices"

	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/tracker"

	"github.com/flotilla-kv/flotilla/wire"
)

// lagTicks is for how many ticks a follower may trail the commit index, or be silent, and still count as caught up.
const lagTicks = 5

// followers is what a leader tracks about its range's replicas, itself included, beyond raft's Progress.
type followers struct {
	node  *raft.RawNode
	log   *raftLog
	peers Peers
	self  wire.ReplicaID
	byID  map[wire.ReplicaID]*follower
	// ticks counts the ticks since this leader was elected.
	ticks int
	// commits holds the commit index at each of the last lagTicks ticks.
	commits [lagTicks]uint64
}

type follower struct {
	*wire.Replica
	// fitness is what the follower reported in its last response.
	fitness wire.Fitness
	// silentTicks counts the ticks since the follower's last response, and offerTicks since it was last offered a snapshot.
	silentTicks, offerTicks int
	// retainAfter is the last index that the follower is known, or assumed, to hold. It needs the entries after that index.
	retainAfter uint64
	// rangeBytes is the size that the range had when the follower last made progress.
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
		// A snapshot offer may be lost, or the follower's pull may fail. Reporting a failure makes raft offer again.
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

// mayQuiesce reports whether a quorum is up, and every follower that is up is fit and has the whole log.
// A follower that is down can be ignored, because Store.PeerChanged wakes the leader when it comes back.
func (fs *followers) mayQuiesce() bool {
	for f, progress := range fs.all {
		upToDate := progress.Match == fs.log.applied && f.silentTicks < lagTicks && f.fitness == wire.Fitness_FITNESS_GOOD
		if f.ID() != fs.self && fs.peers.Up(f.Store()) && !upToDate {
			return false
		}
	}
	return fs.log.desc.Quorum(func(r *wire.Replica) bool { return r.ID() == fs.self || fs.peers.Up(r.Store()) })
}

// exceedWriteWindow reports whether some voter lags by more bytes than its write window, so that proposals must wait.
// Otherwise a quorum could commit more than a nearly full voter can hold, before that voter reports that it is full (K2).
func (fs *followers) exceedWriteWindow() bool {
	for f, progress := range fs.all {
		// A follower's silentTicks start at lagTicks, so twice that limit includes those that a new leader has not heard from yet.
		replicating := f.fitness == wire.Fitness_FITNESS_GOOD && f.silentTicks < 2*lagTicks && progress.State != tracker.StateSnapshot
		if lag := int64(fs.log.stored.LogBytes(progress.Match)); lag > smallLog && replicating && f.Role != wire.Replica_LEARNER {
			if _, window := fs.peers.Room(f.Store()); lag > window {
				return true
			}
		}
	}
	return false
}

// truncatableIndex returns the index through which the log may be dropped. A follower that still needs those entries must pull.
func (fs *followers) truncatableIndex(budget *logBudget) uint64 {
	index, base, rangeBytes := fs.log.applied, fs.log.base(), fs.log.rangeBytes()
	for f, progress := range fs.all {
		// No log is kept for a follower that has no room to append it. Such a follower may still have room for a pull.
		if f.ID() == fs.self || f.fitness == wire.Fitness_FITNESS_NO_ROOM {
			continue
		}
		if progress.Match > f.retainAfter {
			f.retainAfter, f.rangeBytes = progress.Match, rangeBytes
		}
		responsive := f.silentTicks <= lagTicks
		if responsive {
			// A responsive follower that is behind the log's start is pulling. Afterwards it will need the entries that the log has now.
			f.retainAfter = max(f.retainAfter, base)
		}
		if f.retainAfter >= base && budget.worthRetaining(responsive, int64(fs.log.stored.LogBytes(f.retainAfter)), rangeBytes-f.rangeBytes) {
			index = min(index, f.retainAfter)
		}
	}
	return index
}
