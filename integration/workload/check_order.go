package workload

import (
	"fmt"
	"slices"
	"time"

	"github.com/anishathalye/porcupine"
)

// searchSteps bounds porcupine's search. A timer would not: simulated time stands still meanwhile.
const searchSteps = 20_000_000

type claimKind string

const (
	wrote claimKind = "wrote"
	read  claimKind = "read at"
	// mayHaveWritten made one of its revisions, or none.
	mayHaveWritten claimKind = "may have written"
	// awaited took effect at or after its revision.
	awaited claimKind = "awaited"
	// ended is the end of the round, by when every revision has been made.
	ended claimKind = "ended at"
)

// claim places a call on the timeline.
type claim struct {
	call
	kind      claimKind
	revisions []int64
	what      any
}

// over is the model's state after the round's end. Before, the state is the store's revision.
const over = int64(-1)

func (t timeline) step(now int64, c claim) (ok bool, _ int64) {
	if now == over {
		return c.kind == mayHaveWritten, over
	}
	here, revision := t.index(now), c.revisions[0]
	switch c.kind {
	case read:
		return revision >= now && t.index(revision) == here, revision
	case awaited:
		return now >= revision, now
	case ended:
		return here == len(t)-1, over
	default:
		if here+1 == len(t) {
			return false, now
		}
		return slices.Contains(c.revisions, t[here+1].revision), t[here+1].revision
	}
}

// checkOrder has porcupine look for one order of all calls that real time allows (R1).
func (c *checker) checkOrder(picture string) {
	var last time.Duration
	for _, made := range c.claims {
		if last = max(last, made.began); made.returned != never {
			last = max(last, made.returned)
		}
	}
	c.claim(call{began: last + 1, returned: last + 2}, ended, c.timeline[len(c.timeline)-1].revision, "the end of the round")
	operations := make([]porcupine.Operation, len(c.claims))
	for i, made := range c.claims {
		operations[i] = porcupine.Operation{ClientId: made.client, Input: made, Call: int64(made.began), Return: int64(min(made.returned, last+3))}
	}
	steps := 0
	model := porcupine.Model{
		Init: func() any { return c.start.revision },
		Step: func(now, input, _ any) (bool, any) {
			if steps++; steps > searchSteps {
				return false, now
			}
			return c.timeline.step(now.(int64), input.(claim))
		},
		DescribeOperation: func(input, _ any) string {
			made := input.(claim)
			return fmt.Sprintf("%s %v: %v", made.kind, made.revisions, made.what)
		},
	}
	if !porcupine.CheckOperations(model, operations) {
		if steps > searchSteps {
			c.fail("R1: the search for an order gave up after %d steps", searchSteps)
		} else {
			c.fail("R1: no order of the calls agrees with real time")
		}
	}
	if len(c.violations) > 0 {
		steps = 0
		_, found := porcupine.CheckOperationsVerbose(model, operations, 0)
		c.violations = append(c.violations, porcupine.VisualizePath(model, found, picture))
	}
}
