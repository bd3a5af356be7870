package mst

import (
	"iter"
	"math"
)

// View reads a Tree or an Editor. The view of an editor, and any iteration
// over it, is valid until the next edit; the items it yields stay valid.
type View struct {
	root *node
}

// Get returns the item with the given key, or nil.
func (v View) Get(key string) *Item {
	var p path
	return v.descend(key, &p)
}

// path holds, for each level, the entry that leads to a key or precedes it.
type path [maxLevel + 1]int32

// descend returns the item with the given key, or nil. It fills in p, unless
// the key is below all others.
func (v View) descend(key string, p *path) *Item {
	for n, known := v.root, uint32(0); n != nil; {
		var i int
		var equal bool
		i, equal, known = n.step(key, known)
		p[n.level] = int32(i)
		switch {
		case n.level == 0 && equal:
			return n.item(i)
		case n.level == 0 || i < 0:
			return nil
		}
		n = n.child(i)
	}
	return nil
}

// span is the keys in [start, end). The zero span is every key.
type span struct{ start, end string }

// clip returns the entries [lo, hi) that may hold keys of s.
func (n *node) clip(s span) (lo, hi int) {
	hi = len(n.entries)
	if s.start != "" {
		i, equal := n.find(s.start)
		if n.level == 0 && !equal {
			i++
		}
		lo = max(i, 0)
	}
	if s.end != "" {
		i, equal := n.find(s.end)
		if hi = i; !equal {
			hi++
		}
	}
	return lo, hi
}

// within drops the bounds that cannot cut child i of those that clip chose.
func (s span) within(i, lo, hi int) span {
	if i > lo {
		s.start = ""
	}
	if i < hi-1 {
		s.end = ""
	}
	return s
}

// Ascend yields the items of a span in key order, deleted keys included.
func (v View) Ascend(start, end string) iter.Seq[*Item] {
	return v.changedAfter(start, end, math.MinInt64)
}

// changedAfter yields, in key order, the items of a span that have a version
// above rev. It visits no subtree that has none.
func (v View) changedAfter(start, end string, rev int64) iter.Seq[*Item] {
	return func(yield func(*Item) bool) { v.root.walk(span{start, end}, rev, false, yield) }
}

// Descend yields the items that Ascend does, in reverse.
func (v View) Descend(start, end string) iter.Seq[*Item] {
	return func(yield func(*Item) bool) { v.root.walk(span{start, end}, math.MinInt64, true, yield) }
}

func (n *node) walk(s span, after int64, reverse bool, yield func(*Item) bool) bool {
	if n == nil || n.totals.MaxRev <= after {
		return true
	}
	lo, hi := n.clip(s)
	for step := range hi - lo {
		i := lo + step
		if reverse {
			i = hi - 1 - step
		}
		if n.level == 0 {
			if it := n.item(i); it.latest.Rev > after && !yield(it) {
				return false
			}
		} else if !n.child(i).walk(s.within(i, lo, hi), after, reverse, yield) {
			return false
		}
	}
	return true
}

// LostItems yields, in key order, the items whose latest version is lost. It
// visits no subtree that has none.
func (v View) LostItems() iter.Seq[*Item] {
	return func(yield func(*Item) bool) { v.root.walkLost(yield) }
}

func (n *node) walkLost(yield func(*Item) bool) bool {
	if n == nil || n.totals.Lost == 0 {
		return true
	}
	for i := range n.entries {
		if n.level == 0 {
			if it := n.item(i); it.latest.Kind == Lost && !yield(it) {
				return false
			}
		} else if !n.child(i).walkLost(yield) {
			return false
		}
	}
	return true
}

// Totals sums up every item, in constant time.
func (v View) Totals() Totals { return v.root.totalsOf(span{}) }

// SpanTotals sums up the items of a span, in logarithmic time.
func (v View) SpanTotals(start, end string) Totals { return v.root.totalsOf(span{start, end}) }

func (n *node) totalsOf(s span) (t Totals) {
	if n == nil {
		return t
	}
	if s == (span{}) {
		return n.totals
	}
	lo, hi := n.clip(s)
	for i := lo; i < hi; i++ {
		if n.level == 0 {
			t.add(n.item(i).totals())
		} else {
			t.add(n.child(i).totalsOf(s.within(i, lo, hi)))
		}
	}
	return t
}

// CountAt returns how many keys of a span were live at rev. Beyond the span's
// two edges it visits only the subtrees that changed after rev.
func (v View) CountAt(start, end string, rev int64) int64 {
	return v.root.countAt(span{start, end}, rev)
}

func (n *node) countAt(s span, rev int64) (count int64) {
	if n == nil {
		return 0
	}
	if n.totals.MaxRev <= rev {
		return n.totalsOf(s).Live
	}
	lo, hi := n.clip(s)
	for i := lo; i < hi; i++ {
		if n.level > 0 {
			count += n.child(i).countAt(s.within(i, lo, hi), rev)
		} else if v, ok := n.item(i).At(rev); ok && v.Kind != Tombstone {
			count++
		}
	}
	return count
}

// Middle returns the key that divides the bytes of a span most evenly into
// the items below it and the rest. Neither part is empty; it returns false
// for a span of fewer than two keys.
func (v View) Middle(start, end string) (string, bool) {
	total := v.SpanTotals(start, end)
	if total.Keys < 2 {
		return "", false
	}
	// Find the item that straddles half of the bytes.
	n, s, left := v.root, span{start, end}, total.Bytes/2
	for n.level > 0 {
		lo, hi := n.clip(s)
		i := lo
		for ; i < hi-1; i++ {
			size := n.child(i).totalsOf(s.within(i, lo, hi)).Bytes
			if left < size {
				break
			}
			left -= size
		}
		n, s = n.child(i), s.within(i, lo, hi)
	}
	i, hi := n.clip(s)
	for ; i < hi-1 && left >= n.entryTotals(i).Bytes; i++ {
		left -= n.entryTotals(i).Bytes
	}
	middle := n.item(i)
	if left*2 > middle.totals().Bytes || middle == v.lowest(start, end) {
		if next := v.lowest(middle.key+"\x00", end); next != nil {
			middle = next
		}
	}
	return middle.key, true
}

// lowest returns the first item of a span, or nil.
func (v View) lowest(start, end string) *Item {
	for it := range v.Ascend(start, end) {
		return it
	}
	return nil
}
