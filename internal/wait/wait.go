// Package wait has the ways in which the product's goroutines wait: for time
// to pass (Sleep), for work (Bell), and for a change of shared state (Signal).
// Tasks waits for goroutines to end.
//
// Whoever wakes a waiter never blocks. A wake-up carries no value, so the waiter
// looks again at the state that it cares about.
package wait

import (
	"context"
	"sync/atomic"
	"time"
)

// Sleep reports whether d passed before ctx ended.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// Bell wakes the one goroutine that receives from it, now or when it next does.
type Bell chan struct{}

// NewBell returns a bell that has not rung.
func NewBell() Bell { return make(Bell, 1) }

// Ring wakes the receiver. Several rings before it receives count as one.
func (b Bell) Ring() {
	select {
	case b <- struct{}{}:
	default:
	}
}

// Signal wakes everyone who waits on it, and allocates nothing while nobody does.
// The zero value is ready.
type Signal struct{ next atomic.Pointer[chan struct{}] }

// Next returns a channel that the next Raise closes. Earlier ones are forgotten,
// so call Next before looking at the state.
func (s *Signal) Next() <-chan struct{} {
	for {
		if next := s.next.Load(); next != nil {
			return *next
		}
		s.next.CompareAndSwap(nil, new(make(chan struct{})))
	}
}

// Raise wakes everyone who has called Next.
func (s *Signal) Raise() {
	if next := s.next.Swap(nil); next != nil {
		close(*next)
	}
}
