package raftstore

import (
	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/storage"
)

const (
	// A store retains at most absentRetainedBytes of one range's log for a follower that is down.
	absentRetainedBytes = 64 << 20
	// A follower stops appending at rangeBacklogBytes of unapplied log, or at its
	// share of the store's maxBacklog while the store holds more than that.
	rangeBacklogBytes = 256 << 20
	// A log of up to smallLog bytes is always cheaper to send than a pull.
	smallLog = 1 << 20
	// A pull is cheaper once the log is pullFactor times the size of the records to pull.
	pullFactor = 4
	// A replica accepts an append of up to smallAppend bytes even on a full disk, so that deletes still reach it.
	smallAppend = 64 << 10
)

// logBudget divides a store's limits on Raft log among its ranges.
type logBudget struct {
	// For all ranges together, maxRetained limits the applied log that is kept for followers, and maxBacklog the unapplied log.
	maxRetained, maxBacklog uint64

	// update sets the fields below at every tick.
	ranges int
	// exceeded is true while the store retains more than maxRetained.
	exceeded bool
	// backlogLimit is the most unapplied log that one range may have.
	backlogLimit uint64
}

// update recomputes the limits from the size of all logs together, and of their unapplied parts.
func (b *logBudget) update(ranges int, logBytes, unappliedBytes uint64) {
	b.ranges, b.exceeded, b.backlogLimit = max(1, ranges), logBytes > unappliedBytes+b.maxRetained, rangeBacklogBytes
	if unappliedBytes > b.maxBacklog {
		b.backlogLimit = min(rangeBacklogBytes, b.maxBacklog/uint64(b.ranges))
	}
}

// retentionLimit is the most log that one range retains for a follower. A responsive follower gets more than the range's
// share, but only while the store is within its budget, because a follower with a hung disk also responds.
func (b *logBudget) retentionLimit(responsive bool) int64 {
	if responsive && !b.exceeded {
		return rangeBacklogBytes
	}
	return min(absentRetainedBytes, int64(b.maxRetained)/int64(b.ranges))
}

// worthRetaining reports whether a follower should catch up from the log, and not by a pull. A pull copies about grownBytes,
// the range's growth since the follower fell behind. That is far less than logBytes once overwritten versions are compacted.
func (b *logBudget) worthRetaining(responsive bool, logBytes, grownBytes int64) bool {
	return logBytes <= b.retentionLimit(responsive) && (responsive || logBytes <= smallLog || logBytes <= pullFactor*grownBytes)
}

// diskCost returns the most disk space that entries will take.
func diskCost(entries []*pb.Entry) (bytes int64) {
	for _, e := range entries {
		bytes += storage.LogCost * int64(storage.EntrySize(e))
	}
	return bytes
}

// hasRoomFor reports whether a follower has the disk space to accept an append (K2). Writes are admitted only if they fit
// on every replica, so it normally has. But admission did not allow for entries that the follower missed, or that pile up
// while it is stuck. If those do not fit, the follower drops them, and later catches up by a pull.
func (r *Replica) hasRoomFor(m *pb.Message, stuck bool) bool {
	cost := diskCost(m.Entries)
	missed := cost > storage.LogCost*smallAppend && m.GetCommit() > r.stored.LastIndex()
	if cost == 0 || cost <= r.store.disk.Allowance() || !missed && !stuck {
		return true
	}
	r.noRoom.CompareAndSwap(nil, new("the disk has no room for the entries that the replica lacks"))
	return false
}
