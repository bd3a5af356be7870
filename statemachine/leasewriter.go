package statemachine

import (
	"bytes"
	"slices"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// leaseWriter writes a range's lease records, and tracks where each lease may have keys.
//
// A lease may have keys in range 1, and in the spans for which it is registered.
// Range 1's record of the lease lists all those spans, so that a revocation knows
// which ranges to lock. Any other range keeps only the lease's ID and the spans
// that lie in that range, so that it can apply a put without asking range 1.
type leaseWriter struct {
	batch *storage.Batch
	table leaseTable
}

func (w *leaseWriter) save(l *wire.Lease) {
	w.table.put(l)
	w.batch.SetRecord(leaseRecord(l.Id), wire.Canonical(l))
}

func (w *leaseWriter) drop(id int64) {
	w.table.remove(id)
	w.batch.DeleteRecord(leaseRecord(id))
}

// checkAttach returns a failure unless a put may give key this lease, which is zero for none.
// A lease that is Revoking still passes: other ranges cannot see that flag, and a put must fare the same in every range.
func (w *leaseWriter) checkAttach(id int64, key []byte) wire.Failure {
	switch first := isFirstRange(w.batch); {
	case id == 0:
	case first && w.table.get(id) == nil:
		return wire.Failure_LEASE_NOT_FOUND
	case !first && !registered(w.table.get(id), key):
		return wire.Failure_LEASE_UNREGISTERED
	}
	return wire.Failure_NO_FAILURE
}

// applyDecision drops the leases that a cross-range commit revoked. Where the commit gave a lease to a key in one of ranges, it registers
// the lease for that range's span.
func (w *leaseWriter) applyDecision(d *wire.Decision, ranges []*wire.Descriptor) {
	for _, id := range d.RevokedLeases {
		w.drop(id)
	}
	for _, c := range d.Changes {
		// A put with ignore_lease may name a lease that range 1 has already dropped.
		if c.Kv.Lease == 0 || isFirstRange(w.batch) && w.table.get(c.Kv.Lease) == nil {
			continue
		}
		for _, desc := range ranges {
			if desc.ID() != wire.FirstRange && desc.Contains(c.Kv.Key) {
				w.register(c.Kv.Lease, &wire.KeySpan{Start: desc.Start, End: desc.End})
			}
		}
	}
}

func (w *leaseWriter) register(id int64, spans ...*wire.KeySpan) {
	w.setSpans(id, union(slices.Concat(w.table.get(id).GetSpans(), spans)))
}

func (w *leaseWriter) setSpans(id int64, spans []*wire.KeySpan) {
	l := w.table.get(id)
	w.save(&wire.Lease{Id: id, Ttl: l.GetTtl(), Deadline: l.GetDeadline(), Revoking: l.GetRevoking(), Spans: spans})
}

// split updates the left half's lease records for a split that the batch has yet to make, and returns the right half's.
func (w *leaseWriter) split(left, right *wire.Descriptor) (records []*wire.Lease) {
	if left.ID() == wire.FirstRange {
		half := &wire.KeySpan{Start: right.Start, End: right.End}
		for _, l := range slices.Collect(w.table.all()) {
			if w.hasKeysFrom(l.Id, right.Start) {
				w.register(l.Id, half)
				records = append(records, &wire.Lease{Id: l.Id, Spans: []*wire.KeySpan{half}})
			}
		}
		return records
	}
	for _, l := range slices.Collect(w.table.all()) {
		spans := clip(l.Spans, right)
		if len(spans) == 0 {
			continue
		}
		records = append(records, &wire.Lease{Id: l.Id, Spans: spans})
		if kept := clip(l.Spans, left); len(kept) > 0 {
			w.setSpans(l.Id, kept)
		} else {
			w.drop(l.Id)
		}
	}
	return records
}

func (w *leaseWriter) hasKeysFrom(id int64, start []byte) (has bool) {
	_ = w.batch.LeaseKeys(id, treeKey(start), func(string) error { has = true; return mst.Stop }) // Apply reports a failed read.
	return has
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
