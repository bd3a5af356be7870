package wait

import (
	"context"
	"sync"
)

// Tasks is a set of goroutines that stop together. Unlike with a sync.WaitGroup,
// any goroutine may try to add one at any time.
type Tasks struct {
	ctx    context.Context
	cancel context.CancelFunc
	// mu keeps Add from racing with Cancel, so that no task is added once Stop has begun to wait.
	mu      sync.RWMutex
	running sync.WaitGroup
}

// NewTasks returns an empty set, and a context that ends with parent or when the set is stopped.
func NewTasks(parent context.Context) (*Tasks, context.Context) {
	ctx, cancel := context.WithCancel(parent)
	return &Tasks{ctx: ctx, cancel: cancel}, ctx
}

// Add counts the caller as a task until it calls Done, or returns false if the context has ended.
func (t *Tasks) Add() bool {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if t.ctx.Err() != nil {
		return false
	}
	t.running.Add(1)
	return true
}

// Done ends a task that Add began.
func (t *Tasks) Done() { t.running.Done() }

// Go runs task in a goroutine, or returns false if the context has ended.
func (t *Tasks) Go(task func()) bool {
	if !t.Add() {
		return false
	}
	go func() {
		defer t.Done()
		task()
	}()
	return true
}

// Cancel ends the context, and does not wait.
func (t *Tasks) Cancel() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.cancel()
}

// Stop ends the context, and waits for all tasks.
func (t *Tasks) Stop() {
	t.Cancel()
	t.running.Wait()
}
