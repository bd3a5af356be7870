package statemachine

import "github.com/flotilla-kv/flotilla/wire"

// pastCount is how many keys of a span were live at a revision that the range
// has passed. That holds for as long as the range keeps its descriptor.
type pastCount struct {
	desc            *wire.Descriptor
	start, end      string
	revision, count int64
}

// count returns how many keys of a span of the tree were live at revision.
// Counting in the past visits all that has changed since, so each page of a
// list starts from the count of the one before.
func (rd *Reader) count(start, end string, revision int64) (count int64) {
	s := rd.state
	if s == nil || revision >= rd.index.Totals().MaxRev {
		return rd.index.CountAt(start, end, revision)
	}
	if last := s.lastCount.Load(); last != nil && last.desc == s.Desc() && last.revision == revision && last.end == end && last.start < start {
		count = last.count - rd.index.CountAt(last.start, start, revision)
	} else {
		count = rd.index.CountAt(start, end, revision)
	}
	s.lastCount.Store(&pastCount{s.Desc(), start, end, revision, count})
	return count
}
