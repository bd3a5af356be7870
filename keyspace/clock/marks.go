package clock

import "github.com/flotilla-kv/flotilla/wire"

// keptClocks is for how many earlier clocks Marks keeps the last answer: leadership
// can pass through several nodes as they are stopped one after another.
const keptClocks = 4

// Marks is every range's mark as of the newest answer that a node has had.
// Marks only rise, so they also serve a read at an earlier answer's revision.
// It is not safe for concurrent use.
type Marks struct {
	knowledge
	// earlier is what former clocks said last, the oldest first.
	earlier []knowledge
}

// knowledge is what one clock has said, up to its answer at revision.
type knowledge struct {
	revision, floor int64
	above           map[wire.RangeID]int64
}

// Since returns the value for the next request's field of that name.
func (m *Marks) Since() int64 { return m.revision }

// Update takes in the answer to a request that was built from Since.
func (m *Marks) Update(answer *wire.ClockResponse) {
	if m.above == nil || answer.Floor != m.floor {
		m.earlier = append(m.earlier[max(len(m.earlier)+1-keptClocks, 0):], m.knowledge)
		m.above = map[wire.RangeID]int64{}
	}
	m.revision, m.floor = answer.Revision, answer.Floor
	for _, mark := range answer.Marks {
		m.above[wire.RangeID(mark.RangeId)] = mark.Revision
	}
}

// Of returns a range's mark. If granted is false the mark is only inherited,
// and no entry that reaches it is on its way.
func (m *knowledge) Of(id wire.RangeID) (mark int64, granted bool) {
	if mark, granted = m.above[id]; granted {
		return mark, true
	}
	return m.floor, false
}

// FinalThrough returns the newest revision at which a replica of a range is known
// to be final, given that it has applied so far and is not locked.
func (m *Marks) FinalThrough(id wire.RangeID, applied int64) int64 {
	final := applied
	consult := func(k *knowledge) {
		if mark, _ := k.Of(id); applied >= mark {
			final = max(final, k.revision)
		}
	}
	consult(&m.knowledge)
	for i := range m.earlier {
		consult(&m.earlier[i])
	}
	return final
}
