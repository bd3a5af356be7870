package etcdapi

import (
	"context"
	"sync"

	"github.com/flotilla-kv/flotilla/internal/quota"
)

// connection is one client connection's open calls, and its accounts with clientMemory.
type connection struct {
	memory            *clientMemory
	socket            *quota.Conn
	client            *quota.Client
	replies, requests quota.Account
	logins            loginRedirector

	// mu guards the calls' own fields too.
	mu sync.Mutex
	// calls holds each call until its handler has ended and its replies are sent. It is nil after close.
	calls map[uint64]*call
	// sweepAt is the number of calls at which to sweep again.
	sweepAt int
}

func (m *clientMemory) connect(socket *quota.Conn) *connection {
	c := &connection{memory: m, socket: socket, client: quota.NewClient(), calls: map[uint64]*call{}}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.connections[c] = struct{}{}
	return c
}

// open admits a call, and returns its context. The id is unique within the connection.
func (c *connection) open(ctx context.Context, id uint64, headerBytes int) (context.Context, error) {
	opened := &call{Context: ctx, conn: c, id: id, base: int64(callBytes + headerBytes)}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.calls == nil {
		return nil, context.Canceled
	}
	if len(c.calls) >= c.sweepAt {
		c.sweep()
	}
	if !opened.takeRequest(opened.base) {
		return nil, errTooManyRequests
	}
	if c.calls[id] = opened; len(c.calls) == 1 {
		c.socket.SetBusy(true)
	}
	return opened, nil
}

// find returns an open call, or nil.
func (c *connection) find(id uint64) *call {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.calls[id]
}

// close gives back at once what waited to be sent. gRPC only leaves it to the collector.
func (c *connection) close() {
	_ = c.socket.Close() // It may be closed already.
	c.mu.Lock()
	for _, call := range c.calls {
		call.dropLocked()
	}
	c.calls = nil
	c.mu.Unlock()
	c.memory.mu.Lock()
	defer c.memory.mu.Unlock()
	delete(c.memory.connections, c)
}

// sweep forgets the calls that gRPC has ended without a handler, as for an unknown method. It needs the lock.
func (c *connection) sweep() {
	for _, call := range c.calls {
		if call.phase == callOpened && call.Err() != nil {
			call.dropLocked()
		}
	}
	c.sweepAt = 2*len(c.calls) + 16
}

// stalled returns the bytes of replies that are not being read, the part of
// them that streams sent, and the bytes of requests that are not being finished.
func (c *connection) stalled() (replies, streams, requests int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sweep()
	since := c.memory.now() - int64(stallTime)
	for _, call := range c.calls {
		if call.moved.Load() > since {
			continue
		}
		if replies += call.unsent; call.streaming {
			streams += call.unsent
		}
		if call.phase != callRunning {
			requests += call.request
		} else if call.streaming && call.request > call.base+callBytes {
			requests += call.request - call.base
		}
	}
	return replies, streams, requests
}
