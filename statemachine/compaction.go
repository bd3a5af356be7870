package statemachine

import (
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

// Hash sums the digests of the versions up to revision that a compaction at
// the given point keeps. It does not depend on how far the sweep has come, and
// the hashes of ranges add up to that of the store.
func (s *State) Hash(span Span, revision, compacted int64) (sum uint64, _ error) {
	start, end := span.inTree()
	tree := s.view.Tree()
	if all, err := tree.SpanTotals(start, end); err != nil || all.MaxRev <= revision && s.Swept() >= compacted {
		return all.Sum, readError(err)
	}
	err := tree.Ascend(start, end, func(item mst.Item) error {
		from, to, err := kept(&item, compacted, revision)
		if err != nil {
			return err
		}
		return item.Versions(from, to, func(v mst.Version) error { sum += v.Digest; return nil })
	})
	return sum, readError(err)
}

// kept returns the numbers [from, to) of a key's versions up to revision that a compaction at point keeps.
func kept(item *mst.Item, point, revision int64) (from, to int, err error) {
	if from, err = obsolete(item, point); err == nil {
		to, err = item.Through(revision)
	}
	return from, to, err
}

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
	if c.Target == c.Swept {
		c.Target = max(c.Swept, min(target, c.Point))
	}
	if c.Target == c.Swept {
		return
	}
	if len(c.Cursor) == 0 {
		w.sweepStarted = true
	}
	type drop struct {
		key string
		n   int
	}
	var (
		drops          []drop
		keys, versions int
		finished       = true
	)
	start, end := Span{Start: c.Cursor}.inTree()
	_ = w.batch.Index().Ascend(start, end, func(item mst.Item) error { // See Applier.Apply.
		want, err := obsolete(&item, c.Target)
		n := min(want, sweepVersions-versions)
		if n > 0 {
			drops = append(drops, drop{item.Key(), n})
		}
		keys, versions = keys+1, versions+n
		if n < want || keys == sweepKeys {
			c.Cursor, finished = []byte(clientKey(item.Key())), false
			return mst.Stop
		}
		return err
	})
	for _, d := range drops {
		w.batch.DropOldest(d.key, d.n)
	}
	if finished {
		c.Swept, c.Cursor = c.Target, nil
	}
}
