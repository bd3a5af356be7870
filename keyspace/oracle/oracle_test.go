package oracle

import (
	"math/rand/v2"
	"testing"

	"github.com/flotilla-kv/flotilla/wire"
)

// R2, R3: across failovers and lost answers, no revision is granted twice, and
// every node's marks are at or above all that a range has been granted.
func TestGrantsAndMarks(t *testing.T) {
	const ranges = 5
	random := rand.New(rand.NewPCG(1, 0))
	logged := int64(7)
	c, highest := NewAllocator(logged), logged
	var granted [ranges]int64
	var nodes [3]Marks
	for range 20_000 {
		if random.IntN(50) == 0 {
			c = NewAllocator(logged)
		}
		node := &nodes[random.IntN(len(nodes))]
		request := &wire.ClockRequest{Since: node.Since()}
		for range random.IntN(3) {
			request.Asks = append(request.Asks, &wire.ClockRequest_Ask{RangeId: random.Uint64N(ranges), Count: random.Uint32N(4) * 500})
		}
		if ceiling, short := c.Shortfall(Asked(request)); short {
			logged = ceiling
			c.Raise(ceiling)
		}
		before := c.Revision()
		answer := c.Answer(request)
		if answer.Revision != before+Asked(request) || answer.Revision > logged {
			t.Fatalf("%v took the oracle from %d to %d, under a ceiling of %d", request, before, answer.Revision, logged)
		}
		for i, stamp := range Stamps(request, answer) {
			ask := request.Asks[i]
			if stamp.First <= highest || stamp.Last-stamp.First+1 != int64(ask.Count) {
				t.Fatalf("%v got %v after revision %d", ask, stamp, highest)
			}
			if highest = stamp.Last; ask.Count > 0 {
				granted[ask.RangeId] = stamp.Last
			}
		}
		if random.IntN(10) == 0 {
			continue
		}
		node.Update(answer)
		for id, last := range granted {
			if mark, _ := node.Of(wire.RangeID(id)); mark != max(last, answer.Floor) {
				t.Fatalf("range %d has mark %d; its last block ended at %d, and the floor is %d", id, mark, last, answer.Floor)
			}
		}
	}
}

// R2: a replica is final only up to an answer whose mark it has reached, and a new oracle takes none of that back.
func TestFinalThroughOutlastsAnOracle(t *testing.T) {
	const idle, busy = wire.RangeID(1), wire.RangeID(2)
	var marks Marks
	marks.Update(&wire.ClockResponse{Floor: 5, Revision: 20, Marks: []*wire.ClockResponse_Mark{{RangeId: uint64(busy), Revision: 20}}})
	marks.Update(&wire.ClockResponse{Floor: 100, Revision: 100})
	marks.Update(&wire.ClockResponse{Floor: 200, Revision: 210})
	for _, c := range []struct {
		id            wire.RangeID
		applied, want int64
	}{{idle, 4, 4}, {idle, 5, 20}, {busy, 19, 19}, {busy, 20, 20}, {idle, 150, 150}, {idle, 200, 210}} {
		if got := marks.FinalThrough(c.id, c.applied); got != c.want {
			t.Errorf("range %d, applied to %d, is final through %d, want %d", c.id, c.applied, got, c.want)
		}
	}
}
