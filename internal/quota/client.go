package quota

import (
	"context"
	"sync/atomic"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// Of a connection's maxLogins, only loginsInLine are in line for a worker.
const maxLogins, loginsInLine = 512, 4

// Client is one connection's part in what the layers below the client port share out.
type Client struct {
	writes Account
	logins atomic.Int64
	line   chan struct{}
}

// NewClient returns a client that holds nothing.
func NewClient() *Client { return &Client{line: make(chan struct{}, loginsInLine)} }

// ClientKey is the context key of the *Client that pays for the work.
type ClientKey struct{}

// Writes returns the caller's account with the write queues, or nil if it is no client.
func Writes(ctx context.Context) *Account {
	if c, ok := ctx.Value(ClientKey{}).(*Client); ok {
		return &c.writes
	}
	return nil
}

// AwaitLogin waits until the caller has few logins in line, so that a flood of
// them waits behind itself and not in front of other connections.
func AwaitLogin(ctx context.Context) (done func(), _ error) {
	c, ok := ctx.Value(ClientKey{}).(*Client)
	if !ok {
		return func() {}, nil
	}
	defer c.logins.Add(-1)
	if c.logins.Add(1) > maxLogins-loginsInLine {
		return nil, rpctypes.ErrGRPCRequestTooManyRequests
	}
	select {
	case c.line <- struct{}{}:
		return func() { <-c.line }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
