package wire

import (
	"errors"
	"fmt"
)

// MaxTerms bounds the term history that one message may carry.
const MaxTerms = 1024

var (
	// ErrMalformedHistory means that a history's terms or indexes do not increase.
	ErrMalformedHistory = errors.New("malformed term history")
	// errOversizedHistory means that a history has more than MaxTerms steps.
	errOversizedHistory = errors.New("oversized term history")
)

// History is a checked term history, oldest first.
type History []*TermStart

// DecodeHistory checks the history of any message that carries one (F5).
func DecodeHistory(steps []*TermStart) (History, error) {
	if len(steps) > MaxTerms {
		return nil, fmt.Errorf("%w: %d terms, and the limit is %d", errOversizedHistory, len(steps), MaxTerms)
	}
	var previous *TermStart
	for _, step := range steps {
		if step.GetTerm() <= previous.GetTerm() || step.GetIndex() <= previous.GetIndex() {
			return nil, fmt.Errorf("%w: term %d at index %d follows term %d at index %d", ErrMalformedHistory,
				step.GetTerm(), step.GetIndex(), previous.GetTerm(), previous.GetIndex())
		}
		previous = step
	}
	return steps, nil
}

// TermAt returns the term that wrote index, or zero if the history does not reach back that far.
func (h History) TermAt(index uint64) uint64 {
	for i := len(h) - 1; i >= 0; i-- {
		if h[i].Index <= index {
			return h[i].Term
		}
	}
	return 0
}
