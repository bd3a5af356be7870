// Package clock orders the writes of many ranges. It does no I/O.
//
// A Clock lives on range 1's leader for one term. It grants blocks of
// revisions, and remembers the last block it granted to each range: that
// range's mark. Marks is a node's copy of them.
//
// Invariants:
//   - No revision is granted above the ceiling, which range 1's log holds. A
//     new clock starts at the ceiling, so no revision is granted twice (R3).
//   - A range's mark is at or above every block ever granted to it, by this
//     clock or an earlier one. Since a range refuses a block at or below the
//     last it applied, a replica that has applied through the mark holds the
//     final state at the clock's revision (R2).
//   - Only a grant raises the revision; reading the clock does not (R4).
package clock

import (
	"container/list"
	"fmt"

	"github.com/flotilla-kv/flotilla/wire"
)

// headroom is how many revisions one log entry reserves ahead, and so about
// how far the revision jumps when the clock moves.
const headroom = 1 << 14

// Clock grants revisions. It is not safe for concurrent use.
type Clock struct {
	// Invariant: floor <= revision <= ceiling.
	floor, revision, ceiling int64
	// recent holds a *mark for each range with a grant, the highest last.
	recent list.List
	marks  map[wire.RangeID]*list.Element
}

type mark struct {
	id       wire.RangeID
	revision int64
}

// New returns the clock of a term that inherited ceiling.
func New(ceiling int64) *Clock {
	return &Clock{floor: ceiling, revision: ceiling, ceiling: ceiling, marks: map[wire.RangeID]*list.Element{}}
}

// Revision returns the last revision granted.
func (c *Clock) Revision() int64 { return c.revision }

// Shortfall reports whether the ceiling is too low to grant count revisions,
// and if so the ceiling to log.
func (c *Clock) Shortfall(count int64) (ceiling int64, short bool) {
	return c.revision + count + headroom, c.revision+count > c.ceiling
}

// Raise takes note of a ceiling that has been logged in the clock's term.
func (c *Clock) Raise(ceiling int64) { c.ceiling = max(c.ceiling, ceiling) }

// Grant takes the next count revisions, and makes the last the mark of each
// range. An empty block moves nothing. The caller has ruled out a Shortfall.
func (c *Clock) Grant(count int64, ranges ...wire.RangeID) (last int64) {
	if _, short := c.Shortfall(count); short {
		panic(fmt.Sprintf("clock: %d revisions after %d pass the ceiling %d", count, c.revision, c.ceiling))
	}
	if count == 0 {
		return c.revision
	}
	c.revision += count
	for _, id := range ranges {
		if c.marks[id] == nil {
			c.marks[id] = c.recent.PushBack(&mark{id: id})
		}
		c.marks[id].Value.(*mark).revision = c.revision
		c.recent.MoveToBack(c.marks[id])
	}
	return c.revision
}

// Answer grants a request's blocks, and tells the caller the marks it lacks.
func (c *Clock) Answer(req *wire.ClockRequest) *wire.ClockResponse {
	for _, ask := range req.Asks {
		c.Grant(int64(ask.Count), wire.RangeID(ask.RangeId))
	}
	answer := &wire.ClockResponse{Revision: c.revision, Floor: c.floor}
	for e := c.recent.Back(); e != nil; e = e.Prev() {
		m := e.Value.(*mark)
		if m.revision <= req.Since {
			break
		}
		answer.Marks = append(answer.Marks, &wire.ClockResponse_Mark{RangeId: uint64(m.id), Revision: m.revision})
	}
	return answer
}

// Asked returns how many revisions a request takes.
func Asked(req *wire.ClockRequest) (count int64) {
	for _, ask := range req.Asks {
		count += int64(ask.Count)
	}
	return count
}

// Stamps returns the stamp for each of a request's asks.
func Stamps(req *wire.ClockRequest, answer *wire.ClockResponse) []*wire.Stamp {
	stamps := make([]*wire.Stamp, len(req.Asks))
	last := answer.Revision - Asked(req)
	for i, ask := range req.Asks {
		stamps[i] = &wire.Stamp{First: last + 1, Last: last + int64(ask.Count), AccessEpoch: answer.AccessEpoch, Compaction: answer.Compaction}
		last = stamps[i].Last
	}
	return stamps
}
