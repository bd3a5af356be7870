package etcdapi

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/wait"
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
	unsent      atomic.Int64
	// sent is raised when unsent falls.
	sent wait.Signal
}

func newReplyMemory() *replyMemory {
	return &replyMemory{large: make(chan struct{}, largeBuilders), huge: make(chan struct{}, 1)}
}

// hold counts an encoded reply until the result is called, once or more.
func (m *replyMemory) hold(bytes int) (release func()) {
	if bytes < largeReplyBytes {
		return func() {}
	}
	m.unsent.Add(int64(bytes))
	return sync.OnceFunc(func() {
		m.unsent.Add(-int64(bytes))
		m.sent.Raise()
	})
}

// reservation is one read's share of replyMemory.
type reservation struct {
	memory *replyMemory
	ctx    context.Context

	// busy guards the rest, since a read of several ranges charges from several
	// goroutines. It is no mutex because it is held while waiting for a turn.
	busy        chan struct{}
	bytes       int
	large, huge bool
	released    bool
}

// reserve returns the context for a read that may be large.
func (m *replyMemory) reserve(ctx context.Context) (context.Context, *reservation) {
	r := &reservation{memory: m, ctx: ctx, busy: make(chan struct{}, 1)}
	return statemachine.WithMeter(ctx, r.charge), r
}

func (r *reservation) charge(bytes int) error {
	r.busy <- struct{}{}
	defer func() { <-r.busy }()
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
	for {
		sent := r.memory.sent.Next()
		if r.memory.unsent.Load() < maxUnsentBytes {
			return nil
		}
		select {
		case <-sent:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (r *reservation) release() {
	r.busy <- struct{}{}
	defer func() { <-r.busy }()
	r.released = true
	if r.huge {
		<-r.memory.huge
	}
	if r.large {
		<-r.memory.large
	}
}
