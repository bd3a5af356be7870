package statemachine

import (
	"bytes"

	"github.com/flotilla-kv/flotilla/wire"
)

// Span is the keys in [Start, End). An empty End is unbounded.
type Span struct{ Start, End []byte }

// SpanOf returns the keys that etcd means by key and range_end.
func SpanOf(key, rangeEnd []byte) Span {
	switch {
	case len(rangeEnd) == 0:
		return Span{key, successor(key)}
	case len(rangeEnd) == 1 && rangeEnd[0] == 0:
		return Span{Start: key}
	}
	return Span{key, rangeEnd}
}

// Contains reports whether key lies in s.
func (s Span) Contains(key []byte) bool {
	return bytes.Compare(s.Start, key) <= 0 && (len(s.End) == 0 || bytes.Compare(key, s.End) < 0)
}

// Empty reports whether no key lies in s.
func (s Span) Empty() bool { return !s.Contains(s.Start) }

// Within returns the part of s that a range owns.
func (s Span) Within(desc *wire.Descriptor) Span {
	if bytes.Compare(s.Start, desc.Start) < 0 {
		s.Start = desc.Start
	}
	if endsAfter(s.End, desc.End) {
		s.End = desc.End
	}
	return s
}

func endsAfter(end, other []byte) bool {
	return len(other) > 0 && (len(end) == 0 || bytes.Compare(end, other) > 0)
}

// successor returns the first key after key.
func successor(key []byte) []byte {
	return append(key[:len(key):len(key)], 0)
}
