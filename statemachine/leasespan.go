package statemachine

import (
	"bytes"
	"slices"

	"github.com/flotilla-kv/flotilla/wire"
)

// A lease holds keys in range 1, and in the spans that it is registered for.
// Range 1's record of the lease lists them all, so that a revocation knows
// which ranges to lock. Any other range has a record with only the lease's ID
// and the spans within its own, so that a put needs no word from range 1.

// checkLease returns an error unless key may be attached to the lease. One that is
// being revoked takes keys until its round, in range 1 as in the ranges that cannot know.
func (a *Applier) checkLease(id int64, key []byte) wire.Failure {
	switch first := a.desc.ID() == wire.FirstRange; {
	case first && a.state.Lease(id) == nil:
		return wire.Failure_LEASE_NOT_FOUND
	case !first && !a.state.Registered(id, key):
		return wire.Failure_LEASE_UNREGISTERED
	}
	return wire.Failure_NO_FAILURE
}

// Registered reports whether a lease is registered for a span that holds key.
func (s *State) Registered(id int64, key []byte) bool {
	return slices.ContainsFunc(s.Lease(id).GetSpans(), func(span *wire.KeySpan) bool { return Span{span.Start, span.End}.Contains(key) })
}

// settleLeases drops the leases that a round revoked, and registers those that
// it attached keys to in the given ranges.
func (a *Applier) settleLeases(d *wire.Decision, ranges []*wire.Descriptor) {
	for _, id := range d.RevokedLeases {
		a.dropLease(id)
	}
	for _, c := range d.Changes {
		// A put that keeps its key's lease may outlive that lease's record in range 1.
		if c.Kv.Lease == 0 || a.desc.ID() == wire.FirstRange && a.state.Lease(c.Kv.Lease) == nil {
			continue
		}
		for _, desc := range ranges {
			if desc.ID() != wire.FirstRange && desc.Contains(c.Kv.Key) {
				a.register(c.Kv.Lease, &wire.KeySpan{Start: desc.Start, End: desc.End})
			}
		}
	}
}

func (a *Applier) register(id int64, spans ...*wire.KeySpan) {
	a.setSpans(id, union(slices.Concat(a.state.Lease(id).GetSpans(), spans)))
}

func (a *Applier) setSpans(id int64, spans []*wire.KeySpan) {
	l := a.state.Lease(id)
	a.setLease(&wire.Lease{Id: id, Ttl: l.GetTtl(), Deadline: l.GetDeadline(), Revoking: l.GetRevoking(), Spans: spans})
}

// divideLeases returns the lease records for the right half of a split, and updates the left's.
func (a *Applier) divideLeases(left, right *wire.Descriptor) (records []*wire.Lease) {
	if left.ID() == wire.FirstRange {
		half := &wire.KeySpan{Start: right.Start, End: right.End}
		boundary, last := treeKey(right.Start), int64(0)
		for at := range a.state.attached.from(firstAttachment) {
			if at.treeKey >= boundary && at.lease != last && a.state.Lease(at.lease) != nil {
				last = at.lease
				a.register(at.lease, half)
				records = append(records, &wire.Lease{Id: at.lease, Spans: []*wire.KeySpan{half}})
			}
		}
		return records
	}
	for _, l := range slices.Collect(a.state.Leases()) {
		moved := clip(l.Spans, right)
		if len(moved) == 0 {
			continue
		}
		records = append(records, &wire.Lease{Id: l.Id, Spans: moved})
		if kept := clip(l.Spans, left); len(kept) > 0 {
			a.setSpans(l.Id, kept)
		} else {
			a.dropLease(l.Id)
		}
	}
	return records
}

func clip(spans []*wire.KeySpan, desc *wire.Descriptor) (clipped []*wire.KeySpan) {
	for _, s := range spans {
		if part := (Span{s.Start, s.End}).Within(desc); !part.Empty() {
			clipped = append(clipped, &wire.KeySpan{Start: part.Start, End: part.End})
		}
	}
	return clipped
}

// union sorts spans, and joins those that touch.
func union(spans []*wire.KeySpan) (joined []*wire.KeySpan) {
	slices.SortFunc(spans, func(a, b *wire.KeySpan) int { return bytes.Compare(a.Start, b.Start) })
	for _, s := range spans {
		n := len(joined) - 1
		switch {
		case n < 0 || len(joined[n].End) > 0 && bytes.Compare(s.Start, joined[n].End) > 0:
			joined = append(joined, &wire.KeySpan{Start: s.Start, End: s.End})
		case endsAfter(s.End, joined[n].End):
			joined[n].End = s.End
		}
	}
	return joined
}
