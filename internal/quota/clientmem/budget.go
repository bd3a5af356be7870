// Package clientmem bounds the memory that client calls hold on a node, and
// shares it among their connections (K4).
//
// A Budget has two pools, for requests and for replies. Each Connection has an
// account with both, and each Call is charged to its connection. A call is refused
// if there is no room for its request, and waits if there is none for its reply.
// Either shortage closes stalled connections, since gRPC cannot discard a single reply.
package clientmem

import (
	"cmp"
	"container/list"
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/flotilla-kv/flotilla/internal/quota"
	"github.com/flotilla-kv/flotilla/internal/wait"
)

const (
	// CallBytes is roughly the memory that an open call takes, including a message of up to SmallBytes.
	CallBytes, SmallBytes = 16 << 10, 2 << 10
	// StreamWindow is the flow-control window that the transport must give each stream.
	StreamWindow = 1 << 20
	// A request or a reply that makes no progress for StallTime is stalled.
	StallTime = 5 * time.Second

	// grantInterval is the least time between two passes over the waiting calls, since memory may be freed in many small pieces.
	grantInterval = time.Millisecond
	// stallCheckInterval is how often stalled connections are looked for while memory is short.
	stallCheckInterval = 250 * time.Millisecond
)

// Budget is the memory that all the clients of a node may hold.
type Budget struct {
	Replies, Requests quota.Pool
	// streamed is how much of the Replies pool is held by streaming calls.
	streamed atomic.Int64
	log      *slog.Logger
	started  time.Time

	// short is set while any call waits for memory. A call that frees some then rings changed, which wakes Run.
	short   atomic.Bool
	changed wait.Bell
	// refused is the last request that found no room.
	refused atomic.Pointer[demand]

	// mu is locked before any Connection.mu.
	mu          sync.Mutex
	connections map[*Connection]struct{}
	waiting     list.List // of *waiter, oldest first
}

// demand is memory that a call needs and has not got.
type demand struct {
	call  *Call
	bytes int64
}

type waiter struct {
	demand
	granted chan struct{}
}

// NewBudget returns a budget with pools of the given sizes. The caller must call Run.
func NewBudget(replyBytes, requestBytes int64, log *slog.Logger) *Budget {
	b := &Budget{log: log, started: time.Now(), changed: wait.NewBell(), connections: map[*Connection]struct{}{}}
	b.Replies.Size, b.Requests.Size = replyBytes, requestBytes
	return b
}

// Stats is what a Budget counts besides its pools.
type Stats struct {
	Connections, WaitingCalls int
	StreamBytes               int64
}

// Stats returns the current counts.
func (b *Budget) Stats() Stats {
	b.mu.Lock()
	defer b.mu.Unlock()
	return Stats{len(b.connections), b.waiting.Len(), b.streamed.Load()}
}

// now is a monotonic time that fits in an atomic.
func (b *Budget) now() int64 { return int64(time.Since(b.started)) }

// await returns once c has reserved that many bytes for its reply.
func (b *Budget) await(ctx context.Context, c *Call, bytes int64) error {
	w := &waiter{demand{c, bytes}, make(chan struct{})}
	b.mu.Lock()
	place := b.waiting.PushBack(w)
	b.short.Store(true)
	b.mu.Unlock()
	b.changed.Ring()
	if wait.For(ctx, w.granted) {
		return nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.waiting.Remove(place)
	return context.Cause(ctx)
}

// Run grants freed memory to waiting calls, until ctx ends. It sleeps while there is no shortage.
func (b *Budget) Run(ctx context.Context) {
	var check <-chan time.Time
	for wait.Sleep(ctx, grantInterval) {
		select {
		case <-b.changed:
		case <-check:
			check = nil
			b.trustSomeStreams()
			b.grant()
			b.closeStalled()
		case <-ctx.Done():
			return
		}
		if (b.grant() || b.refused.Load() != nil) && check == nil {
			check = time.After(stallCheckInterval)
		}
	}
}

// grant serves every waiting call that fits, so that a small one never waits behind a large one. It reports whether any still wait.
func (b *Budget) grant() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	for place := b.waiting.Front(); place != nil; {
		w, next := place.Value.(*waiter), place.Next()
		if w.call.reserve(w.bytes) {
			b.waiting.Remove(place)
			close(w.granted)
		}
		place = next
	}
	b.short.Store(b.waiting.Len() > 0)
	return b.waiting.Len() > 0
}

// closeStalled closes stalled connections to make room for every waiting stream, for the last refused
// request, and for one other waiting call: the oldest for which closing connections would free enough.
func (b *Budget) closeStalled() {
	replies, streams, requests := newStalls(), newStalls(), newStalls()
	b.mu.Lock()
	for c := range b.connections {
		if reply, stream, request := c.stalled(); reply > 0 || request > 0 {
			replies.bytes[c], streams.bytes[c], requests.bytes[c] = reply, stream, request
		}
	}
	for place := b.waiting.Front(); place != nil; place = place.Next() {
		w := place.Value.(*waiter)
		if overShare, excess := w.call.shortage(w.bytes); excess > 0 {
			streams.makeRoom(w.demand, excess)
		} else if excess := b.Replies.Excess(&w.call.conn.replies, w.bytes); excess > 0 && !overShare && replies.chosen == 0 {
			// Make room for only one such call in each pass: its reply may be huge but soon sent, and then leaves room for the next.
			replies.makeRoom(w.demand, excess)
		}
	}
	b.mu.Unlock()
	if d := b.refused.Swap(nil); d != nil {
		requests.makeRoom(*d, b.Requests.Excess(&d.call.conn.requests, d.bytes))
	}
	for _, c := range slices.Concat(streams.victims(), replies.victims(), requests.victims()) {
		b.log.Warn("closed a client connection that had stalled, because others need its memory", "remote", c.socket.RemoteAddr().String(),
			"unread_bytes", replies.bytes[c], "unfinished_request_bytes", requests.bytes[c])
		c.Close()
	}
}

// stalls is how much of one kind of memory each connection holds without progress.
type stalls struct {
	bytes map[*Connection]int64
	// worst is the connections, largest holder first. worst[:chosen] are to be closed.
	worst  []*Connection
	chosen int
	// spare is the memory that closing the chosen connections frees, less what earlier demands will take of it.
	spare int64
}

func newStalls() *stalls { return &stalls{bytes: map[*Connection]int64{}} }

func (s *stalls) victims() []*Connection { return s.worst[:s.chosen] }

// makeRoom chooses the fewest connections whose closing frees excess bytes for d, or none if that
// cannot be done. It chooses only connections with over twice the stalled bytes of d's own.
func (s *stalls) makeRoom(d demand, excess int64) {
	if s.worst == nil {
		s.worst = slices.SortedFunc(maps.Keys(s.bytes), func(x, y *Connection) int { return cmp.Compare(s.bytes[y], s.bytes[x]) })
	}
	chosen, spare := s.chosen, s.spare
	for ; spare < excess; chosen++ {
		if chosen == len(s.worst) || s.bytes[s.worst[chosen]] <= 2*s.bytes[d.call.conn] {
			return
		}
		spare += s.bytes[s.worst[chosen]]
	}
	s.chosen, s.spare = chosen, spare-d.bytes
}
