package raftstore

import (
	"context"
	"errors"

	"github.com/flotilla-kv/flotilla/storage"
)

// keptChecks is how many check entries' views a replica keeps, so that a comparison can finish after later ones have begun.
const keptChecks = 3

// ErrNoCheck means that the replica did not apply a check entry at that index, or has forgotten it.
var ErrNoCheck = errors.New("replica holds no check at that index")

// checkViews holds a replica's views at its latest check entries (A3), the newest first. Unused places are nil.
type checkViews [keptChecks]*storage.View

// addCheck keeps view as the newest check, and drops the oldest. It must not be called concurrently.
func (r *Replica) addCheck(view *storage.View) {
	views := checkViews{view}
	copy(views[1:], r.checks.Load()[:])
	r.checks.Store(&views)
}

// Check starts a consistency check. It logs an entry at which every replica keeps its view, and returns the entry's index.
func (r *Replica) Check(ctx context.Context) (uint64, error) {
	return r.proposeAndWait(ctx, kindCheck, nil)
}

// CheckedAt waits until the replica has applied the check entry at index, and returns its view there.
func (r *Replica) CheckedAt(ctx context.Context, index uint64) (*storage.View, error) {
	err := r.waitUntil(ctx, func() bool {
		state := r.state.Load()
		return r.quarantined() || state != nil && state.View().State().AppliedIndex >= index
	})
	if err != nil {
		return nil, err
	}
	for _, view := range r.checks.Load() {
		if view != nil && view.State().AppliedIndex == index {
			return view, nil
		}
	}
	return nil, ErrNoCheck
}

// LastCheck returns the replica's view at its latest check entry, or nil.
func (r *Replica) LastCheck() *storage.View { return r.checks.Load()[0] }
