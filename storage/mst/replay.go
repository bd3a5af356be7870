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
		for len(heap) > 0 && yield(heap[0]) {
			next, ok := cursorAt(heap[0].Item, int(heap[0].Index)+1, through)
			if last := len(heap) - 1; ok {
				heap[0] = next
			} else {
				heap[0], heap = heap[last], heap[:last]
			}
			heap.sink(0)
		}
	}
}

// cursorAt reports false if the item has no such version up to through.
func cursorAt(it *Item, index int, through int64) (Change, bool) {
	if index == it.Len() {
		return Change{}, false
	}
	c := changeAt(it, index)
	return c, c.rev <= through
}

// cursors is a heap, with the earliest first. Going down it misses the cache at
// each level, so it is wider than container/heap's.
type cursors []Change

const arity = 4

func (h cursors) sink(i int) {
	for first := arity*i + 1; first < len(h); first = arity*i + 1 {
		least := first
		for child := first + 1; child < min(first+arity, len(h)); child++ {
			if h[child].compare(h[least]) < 0 {
				least = child
			}
		}
		if h[least].compare(h[i]) >= 0 {
			return
		}
		h[i], h[least] = h[least], h[i]
		i = least
	}
}
