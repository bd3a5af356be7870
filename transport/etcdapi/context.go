package etcdapi

import (
	"context"
	"sync"
)

// trigger is like wait.Signal, but hands out contexts. The zero value is ready.
type trigger struct {
	mu     sync.Mutex
	ctx    context.Context
	cancel context.CancelCauseFunc
}

// next returns a context that the next fire ends. Call it before checking the state.
func (t *trigger) next() context.Context {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ctx == nil || t.ctx.Err() != nil {
		t.ctx, t.cancel = context.WithCancelCause(context.Background())
	}
	return t.ctx
}

func (t *trigger) fire(cause error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.cancel != nil {
		t.cancel(cause)
	}
}

// endingWith returns a child of ctx that also ends when other does, with its cause.
func endingWith(ctx, other context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	disarm := context.AfterFunc(other, func() { cancel(context.Cause(other)) })
	return ctx, func() {
		disarm()
		cancel(nil)
	}
}

// causeOr replaces an error with the cause of ctx, if that has ended.
// Clients reconnect after "server stopped", but not after "canceled".
func causeOr(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}
