package peer

import (
	"context"
	"errors"
	"io"

	"github.com/flotilla-kv/flotilla/keyspace"
	"github.com/flotilla-kv/flotilla/wire"
)

// ServeForwarding lets members call this node's keyspace. It must come before Serve.
func ServeForwarding(n *Network, service keyspace.Peer) {
	wire.RegisterKeyspaceServer(n, keyspaceServer{Peer: service})
}

type keyspaceServer struct {
	keyspace.Peer
	wire.UnsafeKeyspaceServer
}

func (s keyspaceServer) Propose(r *wire.ProposeRequest, stream wire.Keyspace_ProposeServer) error {
	return s.Peer.Propose(stream.Context(), r, stream.Send)
}

// Forwarding returns the other nodes' keyspaces.
func Forwarding(n *Network) keyspace.Peers { return forwarding{n} }

type forwarding struct{ *Network }

func (f forwarding) Peer(store wire.StoreID) (keyspace.Peer, error) {
	conn, err := f.Conn(store)
	if err != nil {
		return nil, err
	}
	return keyspaceClient{wire.NewKeyspaceClient(conn)}, nil
}

type keyspaceClient struct{ client wire.KeyspaceClient }

func (c keyspaceClient) Locate(ctx context.Context, r *wire.KeySpan) (*wire.Locations, error) {
	return c.client.Locate(ctx, r)
}

func (c keyspaceClient) Flush(ctx context.Context, r *wire.FlushRequest) (*wire.FlushResponse, error) {
	return c.client.Flush(ctx, r)
}

func (c keyspaceClient) Hold(ctx context.Context, r *wire.HoldRequest) (*wire.HoldResponse, error) {
	return c.client.Hold(ctx, r)
}

func (c keyspaceClient) Propose(ctx context.Context, r *wire.ProposeRequest, deliver func(*wire.ProposeResponse) error) error {
	stream, err := c.client.Propose(ctx, r)
	for err == nil {
		var reply *wire.ProposeResponse
		if reply, err = stream.Recv(); err == nil {
			err = deliver(reply)
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

func (c keyspaceClient) Read(ctx context.Context, r *wire.ReadRequest) (*wire.ReadResponse, error) {
	return c.client.Read(ctx, r)
}

func (c keyspaceClient) Records(ctx context.Context, r *wire.RecordsRequest) (*wire.RecordsResponse, error) {
	return c.client.Records(ctx, r)
}

func (c keyspaceClient) Clock(ctx context.Context, r *wire.ClockRequest) (*wire.ClockResponse, error) {
	return c.client.Clock(ctx, r)
}

func (c keyspaceClient) AwaitRevision(ctx context.Context, r *wire.AwaitRequest) (*wire.AwaitResponse, error) {
	return c.client.AwaitRevision(ctx, r)
}

func (c keyspaceClient) Commit(ctx context.Context, r *wire.CommitRequest) (*wire.Results, error) {
	return c.client.Commit(ctx, r)
}

func (c keyspaceClient) Resolve(ctx context.Context, r *wire.ResolveRequest) (*wire.ResolveResponse, error) {
	return c.client.Resolve(ctx, r)
}
