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
func Sleep(ctx context.Context, d time.Duration) bool { return For(ctx, time.After(d)) }

// For reports whether it received from ready before ctx ended.
func For[T any](ctx context.Context, ready <-chan T) bool {
	select {
	case <-ready:
		return true
	case <-ctx.Done():
		return false
	}
}

// AtMost is Sleep, except that a receive from wake cuts it short.
func AtMost(ctx context.Context, d time.Duration, wake <-chan struct{}) bool {
	select {
	case <-wake:
	case <-time.After(d):
	case <-ctx.Done():
		return false
	}
	return true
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

// Next returns a channel that the next Raise closes. An earlier Raise is not remembered, so call Next before checking the state.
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

// EndingWith returns a child of ctx that also ends when other does, with its cause.
func EndingWith(ctx, other context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	disarm := context.AfterFunc(other, func() { cancel(context.Cause(other)) })
	return ctx, func() {
		disarm()
		cancel(nil)
	}
}

// CauseOr returns the cause of ctx in place of a non-nil err, if ctx has ended. The cause matters
// because clients reconnect after "server stopped", but not after "canceled".
func CauseOr(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}
