package watch

import (
	"slices"
	"strings"
)

// span is the keys in [start, end). An empty end is unbounded.
type span struct{ start, end string }

// spanOf reads etcd's way of naming keys, and reports whether it names any.
func spanOf(key, rangeEnd []byte) (span, bool) {
	switch start, end := string(key), string(rangeEnd); end {
	case "":
		return oneKey(key), true
	case "\x00":
		return span{start, ""}, true
	default:
		return span{start, end}, start < end
	}
}

func oneKey(key []byte) span {
	end := string(key) + "\x00"
	return span{end[:len(key)], end}
}

func (s span) isOneKey() bool {
	rest, follows := strings.CutPrefix(s.end, s.start)
	return follows && rest == "\x00"
}

func before(key, end string) bool { return end == "" || key < end }

func laterEnd(a, b string) string {
	if a == "" || b == "" {
		return ""
	}
	return max(a, b)
}

func (s span) overlaps(other span) bool {
	return before(s.start, other.end) && before(other.start, s.end)
}

func (s span) compare(other span) int {
	if order := strings.Compare(s.start, other.start); order != 0 {
		return order
	}
	return strings.Compare(s.end, other.end)
}

// maxExactSpans is how many separate reads the hub will make to avoid reading
// changes that nobody watches.
const maxExactSpans = 8

// coverOf returns a few disjoint spans, in order, that hold all of spans. It
// never bridges a gap in which a range starts, so that a range which nobody
// watches is not read, and cannot hold anyone up. rangeStarts is sorted.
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

// join merges the neighbours among sorted spans for which bridge is true.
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
