package raftstore

import (
	"errors"
	"testing"
)

// R6: a write that a merge overtakes can be sent to the merged range. Any other that is abandoned may still be applied.
func TestOnlyAMergeRefusesAbandonedProposals(t *testing.T) {
	for merged, want := range map[bool]error{false: ErrUnknownOutcome, true: ErrNotLeader} {
		var pending proposals
		var got error
		pending.add(&proposal{done: func(o outcome) { got = o.err }})
		pending.merged.Store(merged)
		if pending.abandon(); !errors.Is(got, want) {
			t.Errorf("merged=%v: got %v, want %v", merged, got, want)
		}
	}
}
