package keyspace_test

import (
	"context"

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

func (p simPeers) Peer(store wire.StoreID) (keyspace.Peer, error) {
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
func call[Request, Reply proto.Message](ctx context.Context, l simLink, method func(keyspace.Peer, context.Context, Request) (Reply, error), request Request) (none Reply, _ error) {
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

func (l simLink) Locate(ctx context.Context, r *wire.KeySpan) (*wire.Locations, error) {
	return call(ctx, l, keyspace.Peer.Locate, r)
}

func (l simLink) Flush(ctx context.Context, r *wire.FlushRequest) (*wire.FlushResponse, error) {
	return call(ctx, l, keyspace.Peer.Flush, r)
}

func (l simLink) Hold(ctx context.Context, r *wire.HoldRequest) (*wire.HoldResponse, error) {
	return call(ctx, l, keyspace.Peer.Hold, r)
}

func (l simLink) Propose(ctx context.Context, r *wire.ProposeRequest, deliver func(*wire.ProposeResponse) error) error {
	_, err := call(ctx, l, func(p keyspace.Peer, served context.Context, r *wire.ProposeRequest) (*wire.ProposeResponse, error) {
		return nil, p.Propose(served, r, func(reply *wire.ProposeResponse) error {
			if l.from.sim.travel(); l.from.sim.unlucky(150) || !l.up() || ctx.Err() != nil {
				return errNoAnswer
			}
			return deliver(proto.CloneOf(reply))
		})
	}, r)
	return err
}

func (l simLink) Read(ctx context.Context, r *wire.ReadRequest) (*wire.ReadResponse, error) {
	return call(ctx, l, keyspace.Peer.Read, r)
}

func (l simLink) Records(ctx context.Context, r *wire.RecordsRequest) (*wire.RecordsResponse, error) {
	return call(ctx, l, keyspace.Peer.Records, r)
}

func (l simLink) Clock(ctx context.Context, r *wire.ClockRequest) (*wire.ClockResponse, error) {
	return call(ctx, l, keyspace.Peer.Clock, r)
}

func (l simLink) AwaitRevision(ctx context.Context, r *wire.AwaitRequest) (*wire.AwaitResponse, error) {
	return call(ctx, l, keyspace.Peer.AwaitRevision, r)
}

func (l simLink) Commit(ctx context.Context, r *wire.CommitRequest) (*wire.Results, error) {
	return call(ctx, l, keyspace.Peer.Commit, r)
}

func (l simLink) Resolve(ctx context.Context, r *wire.ResolveRequest) (*wire.ResolveResponse, error) {
	return call(ctx, l, keyspace.Peer.Resolve, r)
}
