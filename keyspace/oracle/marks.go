package oracle

import "github.com/flotilla-kv/flotilla/wire"

// keptOracles is how many former oracles' marks are kept. One is too few, because leadership can pass
// through several nodes as they are stopped one after another.
const keptOracles = 4

// Marks is every range's mark as of the newest answer that a node has had.
// Marks only rise, so they also serve a read at an earlier answer's revision.
// It is not safe for concurrent use.
type Marks struct {
	termMarks
	// earlier holds the last marks of former oracles, the oldest first.
	earlier []termMarks
}

// termMarks is one oracle's marks as of its answer at revision. A range with no entry in the map has floor as its mark.
type termMarks struct {
	revision, floor int64
	above           map[wire.RangeID]int64
}

// Since returns the revision of the newest answer. The next request asks only for marks above it.
func (m *Marks) Since() int64 { return m.revision }

// Update applies the answer to a request that was built from Since.
func (m *Marks) Update(answer *wire.ClockResponse) {
	if m.above == nil || answer.Floor != m.floor {
		m.earlier = append(m.earlier[max(len(m.earlier)+1-keptOracles, 0):], m.termMarks)
		m.above = map[wire.RangeID]int64{}
	}
	m.revision, m.floor = answer.Revision, answer.Floor
	for _, mark := range answer.Marks {
		m.above[wire.RangeID(mark.RangeId)] = mark.Revision
	}
}

// Of returns a range's mark. If granted is false, this oracle has granted the range nothing: the mark
// is the floor, and no entry in flight will bring the range up to it.
func (m *termMarks) Of(id wire.RangeID) (mark int64, granted bool) {
	if mark, granted = m.above[id]; granted {
		return mark, true
	}
	return m.floor, false
}

// FinalThrough returns the newest revision at which a replica of a range is known to be final. The
// replica must have applied through the revision applied, and must not be locked.
func (m *Marks) FinalThrough(id wire.RangeID, applied int64) int64 {
	final := applied
	consult := func(k *termMarks) {
		if mark, _ := k.Of(id); applied >= mark {
			final = max(final, k.revision)
		}
	}
	consult(&m.termMarks)
	for i := range m.earlier {
		consult(&m.earlier[i])
	}
	return final
}
