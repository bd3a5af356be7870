package workload

import (
	"fmt"
	"slices"
)

// checkWatch checks that each reply holds exactly the span's events since the last, up to its header (R5).
func (c *checker) checkWatch(w *watch) {
	what := fmt.Sprintf("the watch of %v from %d, created at %d by %v", w.keys, w.from, w.created, w.call)
	c.checkError(w.call, what)
	next := w.from
	if next == 0 {
		next = w.created + 1
	}
	if next <= c.start.revision {
		return // It was made on a node that had no leader and was still behind the round's start.
	}
	for _, d := range w.deliveries {
		if d.compacted > 0 {
			if d.compacted <= next || d.compacted > c.mayBeCompacted(d.at) {
				c.fail("R4: %s needed revision %d, and was told of a compaction at %d", what, next, d.compacted)
			}
			return
		}
		c.shown = append(c.shown, sighting{d.at, d.revision})
		if want := c.timeline.events(w.keys, next, d.revision); !slices.Equal(d.events, want) {
			c.fail("R5: %s got %v for revisions %d to %d at %v; want %v", what, d.events, next, d.revision, d.at, want)
			return
		}
		for i, e := range d.events {
			want, got := c.timeline.at(e.mod-1).get(e.key), d.previous[i]
			if compacted := got == (record{}) && e.mod <= c.mayBeCompacted(d.at); got != want && !compacted {
				c.fail("R5: %s was told that %v replaced %v; want %v", what, e, got, want)
			}
		}
		next = max(next, d.revision+1)
	}
}

// events returns those of a span from one revision through another.
func (t timeline) events(keys span, from, through int64) (events []record) {
	for _, m := range t[t.index(from):] {
		if m.revision > through {
			break
		}
		for _, e := range m.events {
			if m.revision >= from && keys.holds(e.key) {
				events = append(events, e)
			}
		}
	}
	return events
}
