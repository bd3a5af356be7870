package storage

import (
	"bytes"
	"iter"
	"slices"
	"sort"
)

// rowSet is the rows that a salvage keeps. Nearly all lie in sound leaves of the file, and for those it keeps only a reference to the leaf,
// so its memory grows with pages and not with rows (I2). Its methods must run under guard.
type rowSet struct {
	// leaves may overlap, if some are stale copies.
	leaves []page
	// furthest[i] is the index of the leaf with the highest last key among leaves[:i+1].
	furthest []int32
	// others are single rows, from leaves that were damaged or of which only a part is kept.
	others []write
}

func lastKey(leaf page) []byte { return leaf.Key(leaf.Count() - 1) }

// add takes the rows of a run.
func (s *rowSet) add(r run) {
	if r.leaf != nil {
		s.leaves = append(s.leaves, r.leaf)
	} else {
		s.others = append(s.others, r.rows...)
	}
}

// sort must be called after the last add, and before from.
func (s *rowSet) sort() {
	slices.SortStableFunc(s.others, func(a, b write) int { return bytes.Compare(a.key, b.key) })
	slices.SortStableFunc(s.leaves, func(a, b page) int { return bytes.Compare(a.Key(0), b.Key(0)) })
	s.furthest = make([]int32, len(s.leaves))
	for i := 1; i < len(s.leaves); i++ {
		if s.furthest[i] = s.furthest[i-1]; bytes.Compare(lastKey(s.leaves[i]), lastKey(s.leaves[s.furthest[i]])) > 0 {
			s.furthest[i] = int32(i)
		}
	}
}

// from yields the rows from start on, in key order. Of several with one key it yields an intact record, or else the first.
func (s *rowSet) from(start []byte) iter.Seq[write] {
	return func(yield func(write) bool) {
		merged := s.mergeFrom(start)
		best, more := merged.next()
		for more {
			var w write
			if w, more = merged.next(); !more || !bytes.Equal(w.key, best.key) {
				if !yield(best) {
					return
				}
				best = w
			} else if holdsRecord(w.key) && Record(w.value).intact() {
				best = w
			}
		}
	}
}

// rowMerger yields the rows of a set in key order, with duplicates.
type rowMerger struct {
	start  []byte
	leaves []page       // those not yet opened
	open   []leafCursor // those that may hold the next row
	others []write
}

type leafCursor struct {
	leaf page
	next int
}

func (s *rowSet) mergeFrom(start []byte) *rowMerger {
	leaf := sort.Search(len(s.leaves), func(i int) bool { return bytes.Compare(lastKey(s.leaves[s.furthest[i]]), start) >= 0 })
	other := sort.Search(len(s.others), func(i int) bool { return bytes.Compare(s.others[i].key, start) >= 0 })
	return &rowMerger{start: start, leaves: s.leaves[leaf:], others: s.others[other:]}
}

func (m *rowMerger) next() (w write, ok bool) {
	least := -1
	for i := 0; i < len(m.open) || m.openLeaf(w.key); i++ {
		if c := m.open[i]; least < 0 || bytes.Compare(c.leaf.Key(c.next), w.key) < 0 {
			least, w = i, write{c.leaf.Key(c.next), c.leaf.Value(c.next)}
		}
	}
	if len(m.others) > 0 && (least < 0 || bytes.Compare(m.others[0].key, w.key) < 0) {
		w, m.others = m.others[0], m.others[1:]
		return w, true
	}
	if least >= 0 {
		if m.open[least].next++; m.open[least].next == m.open[least].leaf.Count() {
			m.open = slices.Delete(m.open, least, least+1)
		}
	}
	return w, least >= 0
}

// openLeaf opens the next leaf that has rows from m.start on. If key is set, it opens none that begins above key.
func (m *rowMerger) openLeaf(key []byte) bool {
	for len(m.leaves) > 0 && (key == nil || bytes.Compare(m.leaves[0].Key(0), key) <= 0) {
		leaf := m.leaves[0]
		m.leaves = m.leaves[1:]
		if first := sort.Search(leaf.Count(), func(i int) bool { return bytes.Compare(leaf.Key(i), m.start) >= 0 }); first < leaf.Count() {
			m.open = append(m.open, leafCursor{leaf, first})
			return true
		}
	}
	return false
}
