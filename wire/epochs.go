package wire

import (
	"errors"
	"fmt"
)

// MaxEpochs bounds the epoch history that one message may carry.
const MaxEpochs = 1024

var (
	// ErrMalformedHistory means that a history's epochs or indexes do not increase.
	ErrMalformedHistory = errors.New("malformed epoch history")
	// errOversizedHistory means that a history has more than MaxEpochs steps.
	errOversizedHistory = errors.New("oversized epoch history")
)

// History is a checked epoch history, oldest first.
type History []*EpochStart

// DecodeHistory checks the history of any message that carries one (F5).
func DecodeHistory(steps []*EpochStart) (History, error) {
	if len(steps) > MaxEpochs {
		return nil, fmt.Errorf("%w: %d epochs, and the limit is %d", errOversizedHistory, len(steps), MaxEpochs)
	}
	var previous *EpochStart
	for _, step := range steps {
		if step.GetEpoch() <= previous.GetEpoch() || step.GetIndex() <= previous.GetIndex() {
			return nil, fmt.Errorf("%w: epoch %d at index %d follows epoch %d at index %d", ErrMalformedHistory,
				step.GetEpoch(), step.GetIndex(), previous.GetEpoch(), previous.GetIndex())
		}
		previous = step
	}
	return steps, nil
}

// EpochAt returns the epoch that wrote index, or zero if the history does not reach back that far.
func (h History) EpochAt(index uint64) uint64 {
	for i := len(h) - 1; i >= 0; i-- {
		if h[i].Index <= index {
			return h[i].Epoch
		}
	}
	return 0
}
