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
