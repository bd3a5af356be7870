package raftstore

import (
	"sync/atomic"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/statemachine"
)

// Watermark is the highest revision and access epoch that any of a node's replicas has applied. Both stay zero
// until the store first splits; before that, callers read them from range 1's state.
// They only rise. The zero value is ready, and it is safe for concurrent use.
type Watermark struct {
	revision    atomic.Int64
	accessEpoch atomic.Uint64
	raised      wait.Signal
}

// Revision returns the highest revision that a replica has applied.
func (w *Watermark) Revision() int64 { return w.revision.Load() }

// AccessEpoch returns the highest access epoch in the stamps of the entries applied since the node started.
func (w *Watermark) AccessEpoch() uint64 { return w.accessEpoch.Load() }

// Raised returns a channel that is closed when Revision next rises.
func (w *Watermark) Raised() <-chan struct{} { return w.raised.Next() }

// noteAccessEpoch raises AccessEpoch. Call it before the writes of the entry that carries epoch become readable.
func (w *Watermark) noteAccessEpoch(epoch uint64) { raise(&w.accessEpoch, epoch) }

// NoteState raises Revision to the revision of state, which readers must already be able to see.
func (w *Watermark) NoteState(state *statemachine.State) {
	if state.Sharded() && raise(&w.revision, state.Revision()) {
		w.raised.Raise()
	}
}

// raise sets a to value if that is higher, and reports whether it was.
func raise[T int64 | uint64](a interface {
	Load() T
	CompareAndSwap(old, value T) bool
}, value T) bool {
	for old := a.Load(); old < value; old = a.Load() {
		if a.CompareAndSwap(old, value) {
			return true
		}
	}
	return false
}

// Watermark returns the watermark of the store's replicas.
func (s *Store) Watermark() *Watermark { return &s.watermark }
