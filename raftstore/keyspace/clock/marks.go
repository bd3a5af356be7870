package clock

import "github.com/flotilla-kv/flotilla/transport/wire"

// Marks is every range's mark as of the newest answer that a node has had.
// Marks only rise, so they also serve a read at an earlier answer's revision.
// It is not safe for concurrent use.
type Marks struct {
	revision, floor int64
	above           map[wire.RangeID]int64
}

// Since returns the value for the next request's field of that name.
func (m *Marks) Since() int64 { return m.revision }

// Update takes in the answer to a request that was built from Since.
func (m *Marks) Update(answer *wire.ClockResponse) {
	if m.above == nil || answer.Floor != m.floor {
		m.above = map[wire.RangeID]int64{}
	}
	m.revision, m.floor = answer.Revision, answer.Floor
	for _, mark := range answer.Marks {
		m.above[wire.RangeID(mark.RangeId)] = mark.Revision
	}
}

// Of returns a range's mark. If granted is false the mark is only inherited,
// and no entry that reaches it is on its way.
func (m *Marks) Of(id wire.RangeID) (mark int64, granted bool) {
	if mark, granted = m.above[id]; granted {
		return mark, true
	}
	return m.floor, false
}
