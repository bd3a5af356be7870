package statemachine

import (
	"github.com/flotilla-kv/flotilla/wire"
)

// admitEntry returns why e must be refused as a whole, or NO_FAILURE. If it admits a stamped entry, it advances h to the stamp's revision
// and compaction point.
func admitEntry(h *wire.Header, e *wire.Entry) wire.Failure {
	stamp, sharded := e.Stamp, h.Sharding.GetSharded()
	switch {
	case stamp == nil && e.Control.GetLock() == nil && (!sharded || !Ordered(e)):
		return wire.Failure_NO_FAILURE
	case h.Sharding.GetLock() != nil:
		return wire.Failure_LOCKED
	case stamp == nil || !sharded || stamp.Last-stamp.First+1 != int64(BlockSize(e)):
		return wire.Failure_STALE_BLOCK
	case stamp.First <= h.Revision:
		// Readers already assume that nothing new appears at or below the last block (R2).
		return wire.Failure_STALE_BLOCK
	case stamp.First <= h.Compaction.GetPoint():
		// A compaction reaches range 1 without a stamp, so it can overtake a stamped entry.
		return wire.Failure_STALE_BLOCK
	}
	h.Revision = stamp.Last
	h.Compaction.Point = max(h.Compaction.Point, stamp.Compaction)
	return wire.Failure_NO_FAILURE
}

// readRevision returns the revision at which command i of e reads. Its changes take the next one.
func readRevision(h *wire.Header, e *wire.Entry, i int) int64 {
	if e.Stamp != nil {
		return min(e.Stamp.First+int64(i)-1, e.Stamp.Last)
	}
	if compact := e.Commands[i].GetCompact(); compact != nil && compact.Revision <= h.Sharding.GetCeiling() {
		// Range 1's revision may lag the store's, so trust the sender, which has checked the compaction against the oracle's revision.
		return max(h.Revision, compact.Revision)
	}
	return h.Revision
}

// editSharding returns h.Sharding, which it creates if need be.
func editSharding(h *wire.Header) *wire.Sharding {
	if h.Sharding == nil {
		h.Sharding = &wire.Sharding{}
	}
	return h.Sharding
}
