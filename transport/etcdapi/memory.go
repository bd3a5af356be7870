package etcdapi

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
	// grantInterval lets memory that comes back in many small pieces gather.
	grantInterval = time.Millisecond
	// stallCheckInterval is how often stalled connections are looked for while memory is short.
	stallCheckInterval = 250 * time.Millisecond
)

// clientMemory is what a node's clients may hold of its memory (K4). A call waits
// for room for its reply, and is refused if there is none for its request. Either
// shortage closes connections that have stalled, since gRPC cannot take back one reply.
type clientMemory struct {
	replies, requests quota.Pool
	log               *slog.Logger
	started           time.Time

	// short is set while anybody waits, and changed then wakes run.
	short   atomic.Bool
	changed chan struct{}
	// refused is the last request that found no room.
	refused atomic.Pointer[demand]

	// mu is taken before any connection's.
	mu          sync.Mutex
	connections map[*connection]struct{}
	waiting     list.List // of *waiter, oldest first
}

// demand is memory that a call lacks.
type demand struct {
	call  *call
	bytes int64
}

type waiter struct {
	demand
	granted chan struct{}
}

func newClientMemory(limits Limits, log *slog.Logger) *clientMemory {
	m := &clientMemory{log: log, started: time.Now(), changed: make(chan struct{}, 1), connections: map[*connection]struct{}{}}
	m.replies.Size, m.requests.Size = limits.ReplyBytes, limits.RequestBytes
	return m
}

// now is a time that fits in an atomic.
func (m *clientMemory) now() int64 { return int64(time.Since(m.started)) }

func (m *clientMemory) wake() {
	select {
	case m.changed <- struct{}{}:
	default:
	}
}

// await returns once c has reserved so many bytes for its reply.
func (m *clientMemory) await(ctx context.Context, c *call, bytes int64) error {
	w := &waiter{demand{c, bytes}, make(chan struct{})}
	m.mu.Lock()
	place := m.waiting.PushBack(w)
	m.short.Store(true)
	m.mu.Unlock()
	m.wake()
	select {
	case <-w.granted:
		return nil
	case <-ctx.Done():
		m.mu.Lock()
		defer m.mu.Unlock()
		m.waiting.Remove(place)
		return context.Cause(ctx)
	}
}

// run hands out memory as it comes back, until ctx ends. It sleeps while there is enough.
func (m *clientMemory) run(ctx context.Context) {
	var check <-chan time.Time
	for wait.Sleep(ctx, grantInterval) {
		select {
		case <-m.changed:
		case <-check:
			check = nil
			m.closeStalled()
		case <-ctx.Done():
			return
		}
		if (m.grant() || m.refused.Load() != nil) && check == nil {
			check = time.After(stallCheckInterval)
		}
	}
}

// grant serves each waiter that fits, so that none waits for a larger one. It reports whether any is left.
func (m *clientMemory) grant() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	for place := m.waiting.Front(); place != nil; {
		w, next := place.Value.(*waiter), place.Next()
		if w.call.reserve(w.bytes) {
			m.waiting.Remove(place)
			close(w.granted)
		}
		place = next
	}
	m.short.Store(m.waiting.Len() > 0)
	return m.waiting.Len() > 0
}

// closeStalled makes room for the oldest waiter that this can help, and for the last refused request.
func (m *clientMemory) closeStalled() {
	m.mu.Lock()
	replies, requests := map[*connection]int64{}, map[*connection]int64{}
	for c := range m.connections {
		if reply, request := c.stalled(); reply > 0 || request > 0 {
			replies[c], requests[c] = reply, request
		}
	}
	var losers []*connection
	readers := rankStalled(replies)
	for place := m.waiting.Front(); place != nil && losers == nil; place = place.Next() {
		if w := place.Value.(*waiter); w.call.withinShare(w.bytes) {
			losers = readers.toClose(w.call.conn, m.replies.Excess(&w.call.conn.replies, w.bytes))
		}
	}
	m.mu.Unlock()
	if d := m.refused.Swap(nil); d != nil {
		losers = append(losers, rankStalled(requests).toClose(d.call.conn, m.requests.Excess(&d.call.conn.requests, d.bytes))...)
	}
	for _, c := range losers {
		m.log.Warn("closed a client connection that had stalled, because others need its memory", "remote", c.socket.RemoteAddr().String(),
			"unread_bytes", replies[c], "unfinished_request_bytes", requests[c])
		c.close()
	}
}

// stalls is how much of one pool each connection holds without progress.
type stalls struct {
	bytes map[*connection]int64
	worst []*connection
}

func rankStalled(bytes map[*connection]int64) stalls {
	return stalls{bytes, slices.SortedFunc(maps.Keys(bytes), func(a, b *connection) int { return cmp.Compare(bytes[b], bytes[a]) })}
}

// toClose returns the fewest connections that free enough for the asker, and none
// if that cannot be done. One that has stalled about as much has no better claim.
func (s stalls) toClose(asker *connection, needed int64) []*connection {
	for i, c := range s.worst {
		if needed <= 0 || s.bytes[c] <= 2*s.bytes[asker] {
			break
		}
		if needed -= s.bytes[c]; needed <= 0 {
			return s.worst[: i+1 : i+1]
		}
	}
	return nil
}
