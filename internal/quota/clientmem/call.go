package clientmem

import (
	"context"
	"sync/atomic"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/quota"
)

// ErrTooManyRequests is what a client gets when there is no memory for its call.
var ErrTooManyRequests = rpctypes.ErrGRPCRequestTooManyRequests

// StatusWriter ends a gRPC call from outside its handler.
type StatusWriter interface{ WriteStatus(*status.Status) error }

type callPhase int

const (
	// In callOpened there is no handler yet, and there may never be one.
	callOpened callPhase = iota
	// In callReceiving the handler waits for the call's only request.
	callReceiving
	callRunning
	callEnded
)

// Call is the memory that one call holds, from its headers until its handler has
// returned and its replies are sent. Memory for a reply is first reserved, while
// the reply is built, and then unsent, until the client has read it. A Call is
// also its handler's context, which saves each Put and Range two allocations.
type Call struct {
	context.Context
	conn *Connection
	id   uint64
	// base is the memory that the call takes before any request arrives: CallBytes plus its headers.
	base int64
	// opened is when a stream's handler started.
	opened int64
	// moved is when the call's request or reply last made progress.
	moved atomic.Int64
	// snapshot is set once the call has begun to send a snapshot file.
	snapshot atomic.Bool

	// Connection.mu guards the rest.
	phase     callPhase
	streaming bool
	// interrupt ends a gRPC handler's wait for a request that has been refused.
	interrupt StatusWriter
	refused   bool
	// dropped is set once nothing more can be sent.
	dropped bool
	// request is how many bytes the call holds in the Requests pool, base included.
	request int64
	// The call holds reserved+unsent bytes in the Replies pool. charged is the size of the reply being built, as far as that is known.
	reserved, unsent, charged int64
	// trustedUntil is the time until which a stream may use the memory kept for clients that are seen to read. See streams.go.
	trustedUntil int64
}

type callKey struct{}

// CallOf returns the call that a handler's context belongs to.
func CallOf(ctx context.Context) *Call { return ctx.Value(callKey{}).(*Call) }

// Value implements context.Context.
func (c *Call) Value(key any) any {
	switch key.(type) {
	case callKey:
		return c
	case quota.ClientKey:
		return c.conn.client
	}
	return c.Context.Value(key)
}

// Touch records that the request or the reply has made progress.
func (c *Call) Touch() { c.moved.Store(c.conn.budget.now()) }

// Start records that the call has a handler, which must call End. interrupt may be nil.
func (c *Call) Start(streaming bool, interrupt StatusWriter) error {
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	if c.refused {
		return ErrTooManyRequests
	}
	if c.phase, c.streaming, c.interrupt = callReceiving, streaming, interrupt; streaming {
		c.phase, c.opened = callRunning, c.conn.budget.now()
	}
	return nil
}

// takeRequest charges the call for more bytes of its request, and reports whether there was room. The caller holds Connection.mu.
func (c *Call) takeRequest(bytes int64) bool {
	b := c.conn.budget
	if c.request > 0 && c.request+bytes <= c.base+SmallBytes {
		// CallBytes already covers a small request. Never refuse one, or a keep-alive or a new watch could end an open stream.
		b.Requests.Force(&c.conn.requests, bytes)
	} else if !b.Requests.Take(&c.conn.requests, bytes) {
		b.refused.Store(&demand{c, c.request + bytes})
		b.changed.Ring()
		return false
	}
	c.request += bytes
	c.Touch()
	return true
}

// keepRequest frees the request's memory down to the given amount. The caller holds Connection.mu.
func (c *Call) keepRequest(bytes int64) {
	if extra := c.request - bytes; extra > 0 {
		c.conn.budget.Requests.Give(&c.conn.requests, extra)
		c.request = bytes
	}
}

// Receive counts bytes of a request as they arrive. If there is no room it returns an error, and also
// ends the call, unless the handler is already acting on a unary request.
func (c *Call) Receive(bytes int) error {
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
		_ = interrupt.WriteStatus(status.Convert(ErrTooManyRequests)) // a client that has left cannot be told
	}
	return ErrTooManyRequests
}

// Received records that a unary request is complete. It stays counted while the handler runs.
func (c *Call) Received() error {
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	if c.refused {
		return ErrTooManyRequests
	}
	c.phase = callRunning
	return nil
}

// Consumed frees the memory of one request that a stream's handler has read. bytes is only an estimate of its size
// on the wire, so to keep errors from adding up, what stays counted is capped at the stream's flow-control window.
func (c *Call) Consumed(bytes int) {
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	c.keepRequest(min(max(c.request-int64(bytes), c.base), c.base+StreamWindow))
}

// End records that the handler has returned.
func (c *Call) End() {
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	c.phase = callEnded
	c.keepRequest(c.base)
	c.setReplies(0, c.unsent)
}

// Drop records that the client will read no more.
func (c *Call) Drop() {
	c.conn.mu.Lock()
	defer c.conn.mu.Unlock()
	c.dropLocked()
}

func (c *Call) dropLocked() {
	if c.dropped = true; c.phase == callOpened {
		c.phase = callEnded
	}
	c.setReplies(c.reserved, 0)
}

// setReplies sets the call's reply memory, even past a limit. It removes a call that has ended and has
// nothing unsent from its connection. The caller holds Connection.mu.
func (c *Call) setReplies(reserved, unsent int64) {
	conn, b := c.conn, c.conn.budget
	if more := reserved + unsent - c.reserved - c.unsent; more != 0 {
		if c.streaming {
			b.streamed.Add(more)
		}
		if b.Replies.Force(&conn.replies, more); more < 0 && b.short.Load() {
			b.changed.Ring()
		}
	}
	if c.reserved, c.unsent = reserved, unsent; c.phase == callEnded && unsent == 0 {
		c.keepRequest(0)
		if delete(conn.calls, c.id); len(conn.calls) == 0 {
			conn.socket.SetBusy(false)
		}
	}
}
