package clientmem

import (
	"context"
	"sync"

	"github.com/flotilla-kv/flotilla/internal/quota"
)

// Connection is one client connection's open calls, and its accounts with the Budget.
type Connection struct {
	budget            *Budget
	socket            *quota.Conn
	client            *quota.Client
	replies, requests quota.Account

	// mu also guards the mutable fields of each Call.
	mu sync.Mutex
	// calls holds each call until its handler has ended and its replies are sent. It is nil after Close.
	calls map[uint64]*Call
	// sweepAt is the number of open calls at which Open next runs sweep.
	sweepAt int
}

// Connect starts to account for a new connection's memory. The caller must close the result.
func (b *Budget) Connect(socket *quota.Conn) *Connection {
	c := &Connection{budget: b, socket: socket, client: quota.NewClient(), calls: map[uint64]*Call{}}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.connections[c] = struct{}{}
	return c
}

// Open admits a call, and returns its context. The id is unique within the connection.
func (c *Connection) Open(ctx context.Context, id uint64, headerBytes int) (context.Context, error) {
	opened := &Call{Context: ctx, conn: c, id: id, base: int64(CallBytes + headerBytes)}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.calls == nil {
		return nil, context.Canceled
	}
	if len(c.calls) >= c.sweepAt {
		c.sweep()
	}
	if !opened.takeRequest(opened.base) {
		return nil, ErrTooManyRequests
	}
	if c.calls[id] = opened; len(c.calls) == 1 {
		c.socket.SetBusy(true)
	}
	return opened, nil
}

// Find returns an open call, or nil.
func (c *Connection) Find(id uint64) *Call {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.calls[id]
}

// Close closes the socket and frees the memory of unsent replies, because gRPC discards their buffers without calling Free.
func (c *Connection) Close() {
	_ = c.socket.Close() // It may be closed already.
	c.mu.Lock()
	for _, call := range c.calls {
		call.dropLocked()
	}
	c.calls = nil
	c.mu.Unlock()
	c.budget.mu.Lock()
	defer c.budget.mu.Unlock()
	delete(c.budget.connections, c)
}

// sweep forgets the calls that gRPC has ended without a handler, as for an unknown method. The caller holds c.mu.
func (c *Connection) sweep() {
	for _, call := range c.calls {
		if call.phase == callOpened && call.Err() != nil {
			call.dropLocked()
		}
	}
	c.sweepAt = 2*len(c.calls) + 16
}

// stalled returns the bytes of replies that are not being read, the part of
// them that streams sent, and the bytes of requests that are not being finished.
func (c *Connection) stalled() (replies, streams, requests int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sweep()
	since := c.budget.now() - int64(StallTime)
	for _, call := range c.calls {
		if call.moved.Load() > since {
			continue
		}
		if replies += call.unsent; call.streaming {
			streams += call.unsent
		}
		if call.phase != callRunning {
			requests += call.request
		} else if call.streaming && call.request > call.base+CallBytes {
			requests += call.request - call.base
		}
	}
	return replies, streams, requests
}
