package mst

import (
	"cmp"
	"iter"
	"math"
	"slices"
	"sort"
	"sync"
	"sync/atomic"
	"weak"
)

// fewChanges is how many versions a reader sorts for itself.
const fewChanges = 1024

// Change is one version of an item.
type Change struct {
	Item  *Item
	Index uint32 // among the item's versions

	// These repeat the version's, so that ordering changes reads no item.
	op  uint32
	rev int64
}

func changeAt(it *Item, index int) Change {
	v := it.Index(index)
	return Change{it, uint32(index), v.Op, v.Rev}
}

func (c Change) compare(d Change) int {
	if c.rev != d.rev {
		return cmp.Compare(c.rev, d.rev)
	}
	return cmp.Compare(c.op, d.op)
}

// Version returns the version that the change made.
func (c Change) Version() Version { return c.Item.Index(int(c.Index)) }

// in returns the change as v has it: its value may have been lost since.
func (c Change) in(v View) Change {
	if item := v.Get(c.Item.key); item != c.Item {
		i, _ := item.Search(c.rev, c.op)
		c.Item, c.Index = item, uint32(i)
	}
	return c
}

// Backlog reads the history of a growing tree in the order of its revisions.
// The tree is in key order, so finding the next change means visiting all that
// follow. Where those are many, a Backlog sorts them once, for all its readers
// and their later calls. That takes 24 bytes a version, for as long as it is read.
//
// The trees that it is given may differ only by versions above their highest
// revision, and by versions that none of their readers asks for. The zero
// Backlog is ready, and it is safe for concurrent use.
type Backlog struct {
	mu   sync.Mutex
	list weak.Pointer[changeList]
	// inUse keeps the list from the garbage collector for a cycle after each read.
	inUse sync.Pool
	// visits counts the versions looked at.
	visits atomic.Int64
}

// changeList is every version of a span in (after, through], in order.
type changeList struct {
	span
	after, through int64
	changes        []Change
	// made is how many changes it began with.
	made int
}

func (l *changeList) above(revision int64) []Change {
	return l.changes[sort.Search(len(l.changes), func(i int) bool { return l.changes[i].rev > revision }):]
}

// Changes yields the versions above after of a span that has both bounds,
// ordered by revision and operation.
func (b *Backlog) Changes(v View, start, end string, after int64) iter.Seq[Change] {
	keys := span{start, end}
	if !b.knownToBeMany(keys, after) {
		if changes, all := b.collect(v, keys, after, fewChanges); all {
			return slices.Values(changes)
		}
	}
	changes, newest := b.shared(v, keys, after), v.Totals().MaxRev
	return func(yield func(Change) bool) {
		for _, c := range changes {
			b.visits.Add(1)
			if key := c.Item.key; c.rev > newest || start <= key && key < end && !yield(c.in(v)) {
				return
			}
		}
	}
}

// knownToBeMany spares a reader of the list's own span from counting. It does not wait for a sort.
func (b *Backlog) knownToBeMany(keys span, after int64) bool {
	if !b.mu.TryLock() {
		return false
	}
	defer b.mu.Unlock()
	list := b.list.Value()
	return list != nil && list.span == keys && len(list.above(after)) > fewChanges
}

// collect returns the versions above after, in order, unless they are more than limit.
func (b *Backlog) collect(v View, keys span, after int64, limit int) (changes []Change, all bool) {
	defer func() { b.visits.Add(int64(len(changes))) }()
	for it := range v.changedAfter(keys.start, keys.end, after) {
		for i := it.Through(after); i < it.Len(); i++ {
			if len(changes) == limit {
				return changes, false
			}
			changes = append(changes, changeAt(it, i))
		}
	}
	slices.SortFunc(changes, Change.compare)
	return changes, true
}

// shared returns the versions above after, of the keys and perhaps of others.
func (b *Backlog) shared(v View, keys span, after int64) []Change {
	b.mu.Lock()
	defer b.mu.Unlock()
	list, newest := b.list.Value(), v.Totals().MaxRev
	switch {
	case list == nil || len(list.changes) > 2*list.made:
		// Starting again sheds what every reader has passed.
		list = b.begin(v, keys, after)
	case keys.start < list.start || keys.end > list.end || after < list.after:
		// Readers that take turns must not undo each other's work.
		list = b.begin(v, span{min(keys.start, list.start), max(keys.end, list.end)}, min(after, list.after))
	case newest > list.through:
		more, _ := b.collect(v, list.span, list.through, math.MaxInt)
		list.changes, list.through = append(list.changes, more...), newest
	}
	b.inUse.Put(list)
	return list.above(after)
}

func (b *Backlog) begin(v View, keys span, after int64) *changeList {
	changes, _ := b.collect(v, keys, after, math.MaxInt)
	list := &changeList{keys, after, max(after, v.Totals().MaxRev), changes, len(changes)}
	b.list = weak.Make(list)
	return list
}
