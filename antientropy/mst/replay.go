package mst

import "iter"

// Replay yields every version of a span in (after, through], by revision and
// operation. It walks the span once, and keeps a cursor for each key, however long its history.
func (v View) Replay(start, end string, after, through int64) iter.Seq[Change] {
	return func(yield func(Change) bool) {
		heap := make(cursors, 0, v.SpanTotals(start, end).Keys)
		for it := range v.changedAfter(start, end, after) {
			if first, ok := cursorAt(it, it.Through(after), through); ok {
				heap = append(heap, first)
			}
		}
		for i := len(heap) / arity; i >= 0; i-- {
			heap.sink(i)
		}
		for len(heap) > 0 && yield(heap[0].change()) {
			next, ok := cursorAt(heap[0].item, int(heap[0].index)+1, through)
			if last := len(heap) - 1; ok {
				heap[0] = next
			} else {
				heap[0], heap = heap[last], heap[:last]
			}
			heap.sink(0)
		}
	}
}

// cursor is an item's next version. It repeats rev and op, so that ordering cursors reads no item.
type cursor struct {
	item      *Item
	rev       int64
	op, index uint32
}

// cursorAt reports false if the item has no such version up to through.
func cursorAt(it *Item, index int, through int64) (cursor, bool) {
	if index == it.Len() {
		return cursor{}, false
	}
	v := it.Index(index)
	return cursor{it, v.Rev, v.Op, uint32(index)}, v.Rev <= through
}

func (c cursor) change() Change { return Change{Item: c.item, Index: int(c.index), rev: c.rev} }

// cursors is a heap, with the earliest first. Going down it misses the cache at
// each level, so it is wider than container/heap's.
type cursors []cursor

const arity = 4

func (c *cursor) before(other *cursor) bool {
	return c.rev < other.rev || c.rev == other.rev && c.op < other.op
}

func (h cursors) sink(i int) {
	for first := arity*i + 1; first < len(h); first = arity*i + 1 {
		least := first
		for child := first + 1; child < min(first+arity, len(h)); child++ {
			if h[child].before(&h[least]) {
				least = child
			}
		}
		if !h[least].before(&h[i]) {
			return
		}
		h[i], h[least] = h[least], h[i]
		i = least
	}
}
