package quota

import (
	"context"
	"sync/atomic"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// A connection may have maxLogins logins in progress. Only maxQueuedLogins of them at a time wait in the node's queue for bcrypt.
const maxLogins, maxQueuedLogins = 512, 4

// Client is one connection's share of the write queues and of the password checks.
type Client struct {
	writes Account
	logins atomic.Int64
	queued chan struct{}
}

// NewClient returns a client that holds nothing.
func NewClient() *Client { return &Client{queued: make(chan struct{}, maxQueuedLogins)} }

// ClientKey is the context key of the caller's *Client.
type ClientKey struct{}

// Writes returns the caller's account with the write queues, or nil for the node's own work.
func Writes(ctx context.Context) *Account {
	if c, ok := ctx.Value(ClientKey{}).(*Client); ok {
		return &c.writes
	}
	return nil
}

// AwaitLogin waits until the caller may add a login to the shared queue, so that
// one connection's flood of logins does not delay other connections.
func AwaitLogin(ctx context.Context) (done func(), _ error) {
	c, ok := ctx.Value(ClientKey{}).(*Client)
	if !ok {
		return func() {}, nil
	}
	defer c.logins.Add(-1)
	if c.logins.Add(1) > maxLogins-maxQueuedLogins {
		return nil, rpctypes.ErrGRPCRequestTooManyRequests
	}
	select {
	case c.queued <- struct{}{}:
		return func() { <-c.queued }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
