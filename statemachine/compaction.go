package statemachine

import (
	"cmp"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// These bound one sweep step to a few milliseconds. All replicas must use the same values.
const (
	sweepKeys     = 32768
	sweepVersions = 4096
)

// Compacted returns the compaction point, which is -1 in a new store.
func (s *State) Compacted() int64 { return s.header.Compaction.GetPoint() }

// Swept returns the compaction point up to which history has been removed.
func (s *State) Swept() int64 { return s.header.Compaction.GetSwept() }

// NeedsSweep reports whether the range may have history to remove after a compaction at point. A range with no
// write since its last sweep has none, and need not be woken.
func (s *State) NeedsSweep(point int64) bool {
	c := s.header.Compaction
	return c.GetSwept() < point && (c.GetSwept() < c.GetTarget() || s.view.Tree().Totals().MaxRev >= max(c.GetSwept(), 1))
}

// PrefetchSweep caches the pages that the next step of a sweep to point will read. Writes wait while a step is applied, so the leader calls
// this first, to keep disk reads out of that wait.
func (s *State) PrefetchSweep(point int64) {
	c := s.header.Compaction
	_, _, _ = planSweep(s.view.Tree().Impatient().View, c.GetCursor(), sweepTarget(c, point)) // An error will recur in the step.
}

// sweepTarget returns the target of the sweep in progress, or else that of a new sweep to point.
func sweepTarget(c *wire.Compaction, point int64) int64 {
	if c.GetTarget() != c.GetSwept() {
		return c.GetTarget()
	}
	return max(c.GetSwept(), min(point, c.GetPoint()))
}

// Hash sums the digests of the versions up to revision that survive a compaction at compacted. It does not depend on how far the sweep has
// come, and the hashes of ranges add up to that of the store.
func (s *State) Hash(span Span, revision, compacted int64) (sum uint64, _ error) {
	defer s.pin()()
	start, end := span.inTree()
	tree := s.view.Tree()
	all, err := tree.SpanTotals(start, end)
	if err != nil {
		return 0, readError(err)
	}
	// Subtracting from the sum of all versions means that only the keys with versions to leave out are read.
	sum = all.Sum
	subtract := func(v mst.Version) error { sum -= v.Digest; return nil }
	mayHaveOthers := func(t *mst.Totals) bool {
		return t.MaxRev > revision || s.Swept() < compacted && mayHaveObsolete(t, compacted)
	}
	err = tree.Select(start, end, mayHaveOthers, func(item mst.Item) error {
		from, to, err := kept(&item, compacted, revision)
		if err != nil {
			return err
		}
		return cmp.Or(item.Versions(0, min(from, to), subtract), item.Versions(to, item.Len(), subtract))
	})
	return sum, readError(err)
}

// kept returns the positions [from, to), in a key's history, of the versions up to revision that a compaction at point keeps.
func kept(item *mst.Item, point, revision int64) (from, to int, err error) {
	if from, err = obsolete(item, point); err == nil {
		to, err = item.Through(revision)
	}
	return from, to, err
}

// mayHaveObsolete is false if a set of keys has no version below point, or only one live version each.
func mayHaveObsolete(t *mst.Totals, point int64) bool { return t.Versions > t.Live && t.MinRev < point }

// obsolete returns how many of a key's oldest versions no read or watch at or
// above point needs. A deletion at the point itself is kept, for watches.
func obsolete(item *mst.Item, point int64) (int, error) {
	below, err := item.Through(point - 1)
	if below == 0 || err != nil {
		return 0, err
	}
	if v, _, err := item.At(point); err != nil || v.Rev == point || v.Kind == mst.Tombstone {
		return below, err
	}
	return below - 1, nil
}

// compactor moves the compaction point, and sweeps away the history below it.
type compactor struct {
	batch        *storage.Batch
	header       *wire.Header
	sweepStarted bool
}

// compact raises the compaction point to revision. It removes nothing.
func (w *compactor) compact(revision, current int64) wire.Failure {
	switch {
	case revision <= w.header.Compaction.GetPoint():
		return wire.Failure_COMPACTED
	case revision > current:
		return wire.Failure_FUTURE_REVISION
	}
	w.header.Compaction.Point = revision
	return wire.Failure_NO_FAILURE
}

// sweep removes a bounded amount of compacted history (A1).
func (w *compactor) sweep(target int64) {
	c := w.header.Compaction
	if c.Target = sweepTarget(c, target); c.Target == c.Swept {
		return
	}
	if len(c.Cursor) == 0 {
		w.sweepStarted = true
	}
	drops, cursor, err := planSweep(w.batch.Index(), c.Cursor, c.Target)
	if err != nil {
		return // Apply reports the batch's failed read.
	}
	for _, d := range drops {
		w.batch.DropOldest(d.key, d.versions)
	}
	if c.Cursor = nil; cursor == "" {
		c.Swept = c.Target
	} else {
		c.Cursor = []byte(clientKey(cursor))
	}
}

// drop is how many of a key's oldest versions a sweep step removes.
type drop struct {
	key      string
	versions int
}

// planSweep returns what a step that starts at the key from removes, and the tree key at which the next step starts, or "" if none follows.
// A step covers at most sweepKeys keys, and removes at most sweepVersions versions.
func planSweep(index mst.View, from []byte, point int64) (drops []drop, next string, err error) {
	start, end := Span{Start: from}.inTree()
	if next, err = index.KeyAfter(start, end, sweepKeys-1); err != nil {
		return nil, "", err
	} else if next != "" {
		end = next + "\x00"
	}
	left := sweepVersions
	err = index.Select(start, end, func(t *mst.Totals) bool { return mayHaveObsolete(t, point) }, func(item mst.Item) error {
		want, err := obsolete(&item, point)
		n := min(want, left)
		if left -= n; n > 0 {
			drops = append(drops, drop{item.Key(), n})
		}
		if n < want {
			next = item.Key()
			return mst.Stop
		}
		return err
	})
	return drops, next, err
}
