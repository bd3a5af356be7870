package statemachine

import (
	"bytes"
	"slices"
	"sort"
)

// SpanSet is sorted spans that neither touch nor overlap.
type SpanSet []Span

// NewSpanSet returns the union of spans, which it sorts.
func NewSpanSet(spans []Span) (set SpanSet) {
	slices.SortFunc(spans, func(a, b Span) int { return bytes.Compare(a.Start, b.Start) })
	for _, s := range spans {
		last := len(set) - 1
		switch {
		case s.Empty():
		case last < 0 || !set[last].Contains(s.Start) && !bytes.Equal(set[last].End, s.Start):
			set = append(set, s)
		case endsAfter(s.End, set[last].End):
			set[last].End = s.End
		}
	}
	return set
}

// Covers reports whether the set holds every key that key and rangeEnd stand for.
func (set SpanSet) Covers(key, rangeEnd []byte) bool {
	i := sort.Search(len(set), func(i int) bool { return bytes.Compare(set[i].Start, key) > 0 }) - 1
	if i < 0 || !set[i].Contains(key) {
		return false
	}
	return len(rangeEnd) == 0 || !endsAfter(SpanOf(key, rangeEnd).End, set[i].End)
}
