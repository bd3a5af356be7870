package watch

import (
	"cmp"
	"strings"

	"github.com/flotilla-kv/flotilla/statemachine"
)

// span is the keys in [start, end). An empty end is unbounded.
type span struct{ start, end string }

// spanOf converts etcd's key and range_end, and reports whether they cover any key.
func spanOf(key, rangeEnd []byte) (span, bool) {
	s := statemachine.SpanOf(key, rangeEnd)
	return span{string(s.Start), string(s.End)}, !s.Empty()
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
	return cmp.Or(strings.Compare(s.start, other.start), strings.Compare(s.end, other.end))
}
