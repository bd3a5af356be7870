package keyspace_test

import (
	"context"
	"io"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/keyspace"
	"github.com/flotilla-kv/flotilla/wire"
)

var errNoAnswer = status.Error(codes.Unavailable, "no answer")

// simPeers is the network as one run of a node sees it.
type simPeers struct {
	from      *simNode
	startedIn int
}

func (p simPeers) Stores() (stores []wire.StoreID) {
	for _, n := range p.from.sim.nodes {
		if n != p.from {
			stores = append(stores, n.id)
		}
	}
	return stores
}

func (p simPeers) Keyspace(store wire.StoreID) (wire.KeyspaceClient, error) {
	to := p.from.sim.nodes[store-p.from.sim.nodes[0].id]
	if link := (simLink{p, to, to.serving()}); link.up() {
		return link, nil
	}
	return nil, errNoAnswer
}

type simLink struct {
	simPeers
	to     *simNode
	callee *keyspace.Keyspace
}

func (l simLink) up() (up bool) {
	l.from.sim.locked(func() { up = l.from.run == l.startedIn && l.callee != nil && l.to.keyspace == l.callee })
	return up
}

// call may lose the request or the reply. A request can arrive after its caller has given up.
func call[Request, Reply proto.Message](ctx context.Context, l simLink, method func(wire.KeyspaceServer, context.Context, Request) (Reply, error), request Request) (none Reply, _ error) {
	s := l.from.sim
	request = proto.CloneOf(request)
	var reply Reply
	err, done := errNoAnswer, make(chan struct{})
	s.tasks.Go(func() {
		defer close(done)
		if s.travel(); s.unlucky(150) || !l.up() {
			return
		}
		answer, failure := method(l.callee.Service(), s.ctx, request)
		if s.travel(); !s.unlucky(150) && l.up() {
			reply, err = proto.CloneOf(answer), failure
		}
	})
	select {
	case <-done:
		return reply, err
	case <-ctx.Done():
		return none, status.FromContextError(ctx.Err()).Err()
	}
}

func (l simLink) Locate(ctx context.Context, r *wire.KeySpan, _ ...grpc.CallOption) (*wire.Locations, error) {
	return call(ctx, l, wire.KeyspaceServer.Locate, r)
}

func (l simLink) Flush(ctx context.Context, r *wire.FlushRequest, _ ...grpc.CallOption) (*wire.FlushResponse, error) {
	return call(ctx, l, wire.KeyspaceServer.Flush, r)
}

func (l simLink) Hold(ctx context.Context, r *wire.HoldRequest, _ ...grpc.CallOption) (*wire.HoldResponse, error) {
	return call(ctx, l, wire.KeyspaceServer.Hold, r)
}

func (l simLink) Propose(ctx context.Context, r *wire.ProposeRequest, _ ...grpc.CallOption) (wire.Keyspace_ProposeClient, error) {
	stream := simReplies{replies: make(chan *wire.ProposeResponse, len(r.Proposals)), ended: make(chan struct{})}
	deliver := func(reply *wire.ProposeResponse) error {
		if l.from.sim.travel(); l.from.sim.unlucky(150) || !l.up() || ctx.Err() != nil {
			return errNoAnswer
		}
		stream.replies <- proto.CloneOf(reply)
		return nil
	}
	go func() {
		defer close(stream.ended)
		_, _ = call(ctx, l, func(p wire.KeyspaceServer, served context.Context, r *wire.ProposeRequest) (*wire.ProposeResponse, error) {
			return nil, p.Propose(r, keyspace.ReplyStream{Ctx: served, Deliver: deliver})
		}, r)
	}()
	return stream, nil
}

// simReplies is the caller's end of a Propose call.
type simReplies struct {
	wire.Keyspace_ProposeClient
	replies chan *wire.ProposeResponse
	ended   chan struct{}
}

func (s simReplies) Recv() (*wire.ProposeResponse, error) {
	select {
	case reply := <-s.replies:
		return reply, nil
	case <-s.ended:
	}
	if len(s.replies) > 0 {
		return <-s.replies, nil
	}
	return nil, io.EOF
}

func (l simLink) Read(ctx context.Context, r *wire.ReadRequest, _ ...grpc.CallOption) (*wire.ReadResponse, error) {
	return call(ctx, l, wire.KeyspaceServer.Read, r)
}

func (l simLink) Records(ctx context.Context, r *wire.RecordsRequest, _ ...grpc.CallOption) (*wire.RecordsResponse, error) {
	return call(ctx, l, wire.KeyspaceServer.Records, r)
}

func (l simLink) Clock(ctx context.Context, r *wire.ClockRequest, _ ...grpc.CallOption) (*wire.ClockResponse, error) {
	return call(ctx, l, wire.KeyspaceServer.Clock, r)
}

func (l simLink) AwaitRevision(ctx context.Context, r *wire.AwaitRequest, _ ...grpc.CallOption) (*wire.AwaitResponse, error) {
	return call(ctx, l, wire.KeyspaceServer.AwaitRevision, r)
}

func (l simLink) Commit(ctx context.Context, r *wire.CommitRequest, _ ...grpc.CallOption) (*wire.Results, error) {
	return call(ctx, l, wire.KeyspaceServer.Commit, r)
}

func (l simLink) Resolve(ctx context.Context, r *wire.ResolveRequest, _ ...grpc.CallOption) (*wire.ResolveResponse, error) {
	return call(ctx, l, wire.KeyspaceServer.Resolve, r)
}
