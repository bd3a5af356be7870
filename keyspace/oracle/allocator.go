// Package oracle is the logic of the revision oracle, which orders the writes of
// many ranges. It does no I/O.
//
// An Allocator lives on range 1's leader for one term. It grants blocks of
// revisions, and remembers the end of the last block that it granted to each
// range: that range's mark. Marks is a node's copy of them.
//
// Invariants:
//   - No revision is granted above the ceiling, which range 1's log holds. A
//     new oracle starts at the ceiling, so no revision is granted twice (R3).
//   - A range's mark is at or above every block ever granted to it, by this
//     oracle or an earlier one. Since a range refuses a block at or below the
//     last it applied, a replica that has applied through the mark holds the
//     final state at the oracle's revision (R2).
//   - Only a grant raises the revision; reading the oracle does not (R4).
package oracle

import (
	"container/list"
	"fmt"

	"github.com/flotilla-kv/flotilla/wire"
)

// headroom is how many revisions each rise of the ceiling reserves ahead, and so about how far the
// revision jumps when range 1 gets a new leader.
const headroom = 1 << 14

// Allocator grants revisions. It is not safe for concurrent use.
type Allocator struct {
	// floor is the inherited ceiling, and the mark of every range with no grant in this term.
	// Invariant: floor <= revision <= ceiling.
	floor, revision, ceiling int64
	// recent holds a *mark for each range with a grant in this term, in rising order of revision.
	recent list.List
	marks  map[wire.RangeID]*list.Element
}

type mark struct {
	id       wire.RangeID
	revision int64
}

// NewAllocator returns the allocator of a term that inherited ceiling.
func NewAllocator(ceiling int64) *Allocator {
	return &Allocator{floor: ceiling, revision: ceiling, ceiling: ceiling, marks: map[wire.RangeID]*list.Element{}}
}

// Revision returns the last revision granted.
func (a *Allocator) Revision() int64 { return a.revision }

// Shortfall reports whether the ceiling is too low to grant count revisions,
// and if so the ceiling to log.
func (a *Allocator) Shortfall(count int64) (ceiling int64, short bool) {
	return a.revision + count + headroom, a.revision+count > a.ceiling
}

// Raise records a ceiling that has been logged in this term.
func (a *Allocator) Raise(ceiling int64) { a.ceiling = max(a.ceiling, ceiling) }

// Grant takes the next count revisions, and makes the last the mark of each range. If count is zero,
// nothing changes. It panics if the ceiling is too low, so check Shortfall first.
func (a *Allocator) Grant(count int64, ranges ...wire.RangeID) (last int64) {
	if _, short := a.Shortfall(count); short {
		panic(fmt.Sprintf("oracle: %d revisions after %d pass the ceiling %d", count, a.revision, a.ceiling))
	}
	if count == 0 {
		return a.revision
	}
	a.revision += count
	for _, id := range ranges {
		if a.marks[id] == nil {
			a.marks[id] = a.recent.PushBack(&mark{id: id})
		}
		a.marks[id].Value.(*mark).revision = a.revision
		a.recent.MoveToBack(a.marks[id])
	}
	return a.revision
}

// Answer grants a request's blocks, and tells the caller the marks it lacks.
func (a *Allocator) Answer(req *wire.ClockRequest) *wire.ClockResponse {
	for _, ask := range req.Asks {
		a.Grant(int64(ask.Count), wire.RangeID(ask.RangeId))
	}
	answer := &wire.ClockResponse{Revision: a.revision, Floor: a.floor}
	for e := a.recent.Back(); e != nil; e = e.Prev() {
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
