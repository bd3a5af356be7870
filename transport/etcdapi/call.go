package etcdapi

import (
	"context"
	"sync/atomic"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/internal/quota"
)

var errTooManyRequests = rpctypes.ErrGRPCRequestTooManyRequests

type callPhase int

const (
	// callOpened has no handler yet, and may never get one.
	callOpened callPhase = iota
	// callReceiving has a handler, which waits for its only request.
	callReceiving
	callRunning
	callEnded
)

// call is the memory that one call holds, from its headers until its handler has
// returned and its replies are sent. Memory for a reply is first reserved, while
// the reply is built, and then unsent, until the client has read it. A call is
// also its handler's context, which spares each put and get two allocations.
type call struct {
	context.Context
	conn *connection
	id   uint64
	// base is what the call costs with no request.
	base int64
	// opened is when a stream's handler started.
	opened int64
	// moved is when its request or its reply last made progress.
	moved atomic.Int64
	// snapshot is set once it has begun to send one.
	snapshot atomic.Bool

	// The connection's lock guards the rest.
	phase     callPhase
	streaming bool
	// interrupt ends a gRPC handler's wait for a request that has been refused.
	interrupt statusWriter
	refused   bool
	// dropped is set once nothing more can be sent.
	dropped bool
	// request is what the call holds of its connection's requests, base included.
	request int64
	// The call holds reserved+unsent of its connection's replies.
	// charged is the size of the reply being built, as far as that is known.
	reserved, unsent, charged int64
	// trustedUntil is how long a stream's client counts as one that reads.
	trustedUntil int64
}

type callKey struct{}

func callOf(ctx context.Context) *call { return ctx.Value(callKey{}).(*call) }

func (c *call) Value(key any) any {
	switch key.(type) {
	case callKey:
		return c
	case quota.ClientKey:
		return c.conn.client
	}
	return c.Context.Value(key)
}

func (c *call) touch() { c.moved.Store(c.conn.memory.now()) }

// start says that the call has a handler, which must call end.
func (c *call) start(streaming bool, interrupt statusWriter) error {
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	if c.refused {
		return errTooManyRequests
	}
	if c.phase, c.streaming, c.interrupt = callReceiving, streaming, interrupt; streaming {
		c.phase, c.opened = callRunning, c.conn.memory.now()
	}
	return nil
}

// takeRequest counts more of the request, if there is room. It needs the connection's lock.
func (c *call) takeRequest(bytes int64) bool {
	m := c.conn.memory
	if c.request > 0 && c.request+bytes <= c.base+smallBytes {
		// The call has paid for a small request, so a keep-alive or a new watch ends no open stream.
		m.requests.Force(&c.conn.requests, bytes)
	} else if !m.requests.Take(&c.conn.requests, bytes) {
		m.refused.Store(&demand{c, c.request + bytes})
		m.wake()
		return false
	}
	c.request += bytes
	c.touch()
	return true
}

// keepRequest gives back all but so much of the request's memory. It needs the connection's lock.
func (c *call) keepRequest(bytes int64) {
	if extra := c.request - bytes; extra > 0 {
		c.conn.memory.requests.Give(&c.conn.requests, extra)
		c.request = bytes
	}
}

// receive counts bytes of a request as they arrive. With no room for them it
// refuses the call, unless that has begun to act on its only request.
func (c *call) receive(bytes int) error {
	c.conn.mu.Lock()
	if c.phase == callEnded || c.dropped || !c.refused && c.takeRequest(int64(bytes)) {
		c.conn.mu.Unlock()
		return nil
	}
	interrupt := c.interrupt
	if c.refused || c.phase == callRunning && !c.streaming {
		interrupt = nil
	}
	c.refused = true
	c.keepRequest(c.base)
	c.conn.mu.Unlock()
	if interrupt != nil {
		_ = interrupt.WriteStatus(statusOf(errTooManyRequests)) // a client that has left cannot be told
	}
	return errTooManyRequests
}

// received says that the only request is whole. It stays counted while the handler runs.
func (c *call) received() error {
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	if c.refused {
		return errTooManyRequests
	}
	c.phase = callRunning
	return nil
}

// consumed gives back what one of a stream's requests took. Its size on the wire
// is not known exactly, but what is left cannot be more than the stream's window.
func (c *call) consumed(bytes int) {
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	c.keepRequest(min(max(c.request-int64(bytes), c.base), c.base+streamWindow))
}

// end says that the handler has returned.
func (c *call) end() {
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	c.phase = callEnded
	c.keepRequest(c.base)
	c.setReplies(0, c.unsent)
}

// drop says that the client will read no more.
func (c *call) drop() {
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	c.dropLocked()
}

func (c *call) dropLocked() {
	if c.dropped = true; c.phase == callOpened {
		c.phase = callEnded
	}
	c.setReplies(c.reserved, 0)
}

// setReplies changes what the call holds, room or no room, and forgets a call
// that is over. It needs the connection's lock.
func (c *call) setReplies(reserved, unsent int64) {
	conn, m := c.conn, c.conn.memory
	if more := reserved + unsent - c.reserved - c.unsent; more != 0 {
		if c.streaming {
			m.streamed.Add(more)
		}
		if m.replies.Force(&conn.replies, more); more < 0 && m.short.Load() {
			m.wake()
		}
	}
	if c.reserved, c.unsent = reserved, unsent; c.phase == callEnded && unsent == 0 {
		c.keepRequest(0)
		if delete(conn.calls, c.id); len(conn.calls) == 0 {
			conn.socket.SetBusy(false)
		}
	}
}
