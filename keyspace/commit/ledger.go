// Package commit decides the rounds of the cross-range commit. It only reads, through
// LockedRanges: the caller locks ranges, takes revisions from the oracle, logs the
// decision in range 1 and delivers the outcomes.
//
// One coordinator runs one round at a time, so rounds cannot deadlock.
//
// Invariants:
//   - A request is evaluated only if the round holds every key that it names,
//     and range 1 as well if it names a lease.
//   - A round commits exactly if range 1 logged its decision in the round's
//     term. Once it has ended, anything else is an abort, for good.
//   - The range that a merge absorbs is never unlocked.
package commit

import (
	"slices"
	"sync/atomic"

	"github.com/flotilla-kv/flotilla/wire"
)

// Ledger numbers the rounds of one term. Only Ended may be called concurrently.
type Ledger struct {
	term, begun uint64
	ended       atomic.Uint64
}

// NewLedger returns the ledger of the coordinator that serves in term.
func NewLedger(term uint64) *Ledger { return &Ledger{term: term} }

// Begin starts the next round.
func (l *Ledger) Begin() *Round {
	l.begun++
	return &Round{ID: &wire.Round{Term: l.term, Number: l.begun}}
}

// End notes that the round's decision has been applied in range 1, or never will be.
func (l *Ledger) End(r *Round) { l.ended.Store(r.ID.Number) }

// Ended reports whether the round is over. If so, any later read of range 1's state shows whether it committed.
func (l *Ledger) Ended(id *wire.Round) bool {
	return id.GetTerm() < l.term || id.GetTerm() == l.term && id.GetNumber() <= l.ended.Load()
}

// Outcome returns the entry that unlocks a range after a round has ended. d is the round's decision, or
// nil if it was aborted. The result is nil for the range that a merge absorbs, which must stay locked.
func Outcome(id *wire.Round, d *wire.Decision, locked wire.RangeID) *wire.Outcome {
	i := slices.IndexFunc(d.GetParticipants(), func(desc *wire.Descriptor) bool { return desc.ID() == locked })
	switch {
	case i < 0:
		// The round was aborted, or this range's lock came too late for it.
		return &wire.Outcome{Round: id}
	case d.Merge && i == 0:
		return &wire.Outcome{Round: id, Commit: d}
	case d.Merge:
		return nil
	}
	share := &wire.Decision{Revision: d.Revision, RevokedLeases: d.RevokedLeases}
	for _, c := range d.Changes {
		if d.Participants[i].Contains(c.Kv.Key) {
			share.Changes = append(share.Changes, c)
		}
	}
	return &wire.Outcome{Round: id, Commit: share}
}
