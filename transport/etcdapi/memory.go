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
	// streamed is the part of replies that streams hold.
	streamed atomic.Int64
	log      *slog.Logger
	started  time.Time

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
			m.tryStreams()
			m.grant()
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

// closeStalled makes room for every waiting stream, for the oldest other waiter that this can help, and for the last refused request.
func (m *clientMemory) closeStalled() {
	var replies, streams, requests stalls
	m.mu.Lock()
	for c := range m.connections {
		reply, stream, request := c.stalled()
		replies.add(c, reply)
		streams.add(c, stream)
		requests.add(c, request)
	}
	for place := m.waiting.Front(); place != nil; place = place.Next() {
		w := place.Value.(*waiter)
		if !w.call.withinShare(w.bytes) {
			continue
		}
		if excess := w.call.streamExcess(w.bytes); excess > 0 {
			streams.makeRoom(w.demand, excess)
		} else if excess := m.replies.Excess(&w.call.conn.replies, w.bytes); excess > 0 && replies.chosen == 0 {
			// Such a reply may be huge and short-lived, so the next waiter may need nobody closed.
			replies.makeRoom(w.demand, excess)
		}
	}
	m.mu.Unlock()
	if d := m.refused.Swap(nil); d != nil {
		requests.makeRoom(*d, m.requests.Excess(&d.call.conn.requests, d.bytes))
	}
	for _, c := range slices.Concat(streams.losers(), replies.losers(), requests.losers()) {
		m.log.Warn("closed a client connection that had stalled, because others need its memory", "remote", c.socket.RemoteAddr().String(),
			"unread_bytes", replies.bytes[c], "unfinished_request_bytes", requests.bytes[c])
		c.close()
	}
}

// stalls is how much of one kind of memory each connection holds without progress.
type stalls struct {
	bytes map[*connection]int64
	// worst is the connections that hold most first. So many of them are chosen to be closed.
	worst  []*connection
	chosen int
	// spare is what closing those frees, less what has been promised to others.
	spare int64
}

func (s *stalls) add(c *connection, bytes int64) {
	if bytes == 0 {
		return
	}
	if s.bytes == nil {
		s.bytes = map[*connection]int64{}
	}
	s.bytes[c] = bytes
}

func (s *stalls) losers() []*connection { return s.worst[:s.chosen] }

// makeRoom chooses the fewest connections that free excess for d, and none if that cannot
// be done. It spares those that have stalled about as much as d's own connection has.
func (s *stalls) makeRoom(d demand, excess int64) {
	if s.worst == nil {
		s.worst = slices.SortedFunc(maps.Keys(s.bytes), func(a, b *connection) int { return cmp.Compare(s.bytes[b], s.bytes[a]) })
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
