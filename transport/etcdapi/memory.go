package etcdapi

import (
	"context"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/statemachine"
)

const (
	// Replies of largeReplyBytes are built a few at a time, and those of
	// hugeReplyBytes one at a time. Neither starts while maxUnsentBytes of
	// such replies wait for their clients.
	largeReplyBytes = 1 << 20
	largeBuilders   = 8
	hugeReplyBytes  = 16 << 20
	maxUnsentBytes  = 256 << 20
	maxReplyBytes   = 2<<30 - 1
	// replyPatience is how long a read waits for its turn.
	replyPatience = 30 * time.Second
)

var errReplyTooLarge = status.Error(codes.ResourceExhausted, "flotilla: the reply would be larger than 2 GiB; set a limit, or use RangeStream")

// replyMemory makes large reads take turns, so that many at once need no more
// memory than a few. A read that has a turn never waits for one that has none.
type replyMemory struct {
	large, huge chan struct{}

	mu     sync.Mutex
	unsent int
	// roomy is closed while unsent is under its limit.
	roomy chan struct{}
}

func newReplyMemory() *replyMemory {
	m := &replyMemory{large: make(chan struct{}, largeBuilders), huge: make(chan struct{}, 1), roomy: make(chan struct{})}
	close(m.roomy)
	return m
}

// hold counts an encoded reply until the result is called, once or more.
func (m *replyMemory) hold(bytes int) (release func()) {
	if bytes < largeReplyBytes {
		return func() {}
	}
	m.addUnsent(bytes)
	return sync.OnceFunc(func() { m.addUnsent(-bytes) })
}

func (m *replyMemory) addUnsent(bytes int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	wasFull := m.unsent >= maxUnsentBytes
	m.unsent += bytes
	switch full := m.unsent >= maxUnsentBytes; {
	case full && !wasFull:
		m.roomy = make(chan struct{})
	case wasFull && !full:
		close(m.roomy)
	}
}

// reservation is one read's share of replyMemory.
type reservation struct {
	memory *replyMemory
	ctx    context.Context

	mu          sync.Mutex // a read of several ranges charges from several goroutines
	bytes       int
	large, huge bool
	released    bool
}

// reserve returns the context for a read that may be large.
func (m *replyMemory) reserve(ctx context.Context) (context.Context, *reservation) {
	r := &reservation{memory: m, ctx: ctx}
	return statemachine.WithMeter(ctx, r.charge), r
}

func (r *reservation) charge(bytes int) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.bytes += bytes
	switch {
	case r.released:
		return context.Canceled
	case r.bytes > maxReplyBytes:
		return errReplyTooLarge
	}
	if r.bytes >= largeReplyBytes && !r.large {
		if err := r.takeTurn(r.memory.large, &r.large); err != nil {
			return err
		}
	}
	if r.bytes >= hugeReplyBytes && !r.huge {
		return r.takeTurn(r.memory.huge, &r.huge)
	}
	return nil
}

func (r *reservation) takeTurn(turns chan<- struct{}, taken *bool) error {
	ctx, cancel := context.WithTimeoutCause(r.ctx, replyPatience, rpctypes.ErrGRPCRequestTooManyRequests)
	defer cancel()
	select {
	case turns <- struct{}{}:
		*taken = true
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	r.memory.mu.Lock()
	roomy := r.memory.roomy
	r.memory.mu.Unlock()
	select {
	case <-roomy:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (r *reservation) release() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.released = true
	if r.huge {
		<-r.memory.huge
	}
	if r.large {
		<-r.memory.large
	}
}
