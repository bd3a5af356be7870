package watch

import (
	"maps"
	"slices"
)

// syncedSet is the synced watchers, and the spans that the hub must read for them.
type syncedSet struct {
	index index
	// count is the number of watchers, and wantPrevKV the number that want previous values.
	count, wantPrevKV int
	// cover and added together contain every span in the index, and perhaps more.
	cover, added []span
	// removed counts the spans that have left the index since cover was last rebuilt.
	removed int
}

func (s *syncedSet) add(w *watcher) {
	s.tally(w, +1)
	if s.index.add(w) {
		s.added = append(s.added, w.span)
	}
}

func (s *syncedSet) remove(w *watcher) {
	s.tally(w, -1)
	if s.index.remove(w) {
		s.removed++
	}
}

func (s *syncedSet) tally(w *watcher, delta int) {
	s.count += delta
	if w.prevKV {
		s.wantPrevKV += delta
	}
}

// currentCover returns the spans to read. The cover grows at once but shrinks only
// after many removals, so that adding or removing a watcher takes amortized constant time.
func (s *syncedSet) currentCover(source Source) []span {
	switch {
	case 2*s.removed >= len(s.index.groups):
		s.cover, s.removed = coverOf(slices.Collect(maps.Keys(s.index.groups)), source.RangeStarts()), 0
	case len(s.added) > 0:
		s.cover = coverOf(append(s.added, s.cover...), source.RangeStarts())
	}
	s.added = nil
	return s.cover
}

// invalidateCover makes the next currentCover rebuild the cover.
func (s *syncedSet) invalidateCover() { s.removed = len(s.index.groups) }

// maxExactSpans is how many separate reads the hub will make to avoid reading
// changes that nobody watches.
const maxExactSpans = 8

// coverOf returns a few disjoint spans, in order, that contain all of spans. It
// never bridges a gap in which a range starts, so that an unwatched range is not
// read, and its outage delays no watcher. rangeStarts is sorted.
func coverOf(spans []span, rangeStarts []string) []span {
	slices.SortFunc(spans, span.compare)
	exact := join(spans, func(end, start string) bool { return before(start, end) })
	if len(exact) <= maxExactSpans {
		return exact
	}
	return join(exact, func(end, start string) bool {
		i, _ := slices.BinarySearch(rangeStarts, end)
		return i == len(rangeStarts) || rangeStarts[i] > start
	})
}

// join merges each pair of neighbours in the sorted spans for which bridge returns true.
func join(spans []span, bridge func(end, start string) bool) []span {
	var joined []span
	for _, next := range spans {
		if last := len(joined) - 1; last >= 0 && bridge(joined[last].end, next.start) {
			joined[last].end = laterEnd(joined[last].end, next.end)
		} else {
			joined = append(joined, next)
		}
	}
	return joined
}
