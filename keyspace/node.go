package keyspace

import (
	"context"
	"log/slog"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// LocalReplicas is this node's replicas. See raftstore.Store for the methods.
type LocalReplicas interface {
	ID() wire.StoreID
	// Replica returns nil if the node has none of the range.
	Replica(wire.RangeID) Replica
	Replicas() []Replica
	LeaderChanges() <-chan struct{}
	TakeChanged() []wire.RangeID
	Watermark() *raftstore.Watermark
}

// Replica is this node's member of one range. See raftstore.Replica for the methods.
type Replica interface {
	RangeID() wire.RangeID
	State() (*statemachine.State, error)
	Changed() <-chan struct{}
	Leadership() raftstore.Leadership
	Wake()
	Propose(term uint64, entry *wire.Entry, done func(*wire.Results, error))
	Stage(*wire.Command) (unpin func())
	ReadIndex(context.Context) (*statemachine.State, error)
	ReportTerm() *wire.TermReport
	ConfirmLeadership(ctx context.Context, term uint64, caller *wire.TermReport) error
	// Flush makes the applied state durable.
	Flush(context.Context) error
}

// Peers is how a node reaches the others.
type Peers interface {
	// Stores lists the other nodes, reachable or not.
	Stores() []wire.StoreID
	// Keyspace returns a client for a store. It fails at once if the store cannot be reached.
	Keyspace(wire.StoreID) (wire.KeyspaceClient, error)
}

// rpc calls one method of a store's peerService. It returns errRetry if nothing was sent.
// Other errors are gRPC statuses, and Unavailable means that no answer came.
type rpc[Request, Reply any] func(context.Context, *node, wire.StoreID, Request) (Reply, error)

var (
	locateRPC  = newRPC(wire.KeyspaceServer.Locate, wire.KeyspaceClient.Locate)
	flushRPC   = newRPC(wire.KeyspaceServer.Flush, wire.KeyspaceClient.Flush)
	holdRPC    = newRPC(wire.KeyspaceServer.Hold, wire.KeyspaceClient.Hold)
	readRPC    = newRPC(wire.KeyspaceServer.Read, wire.KeyspaceClient.Read)
	recordsRPC = newRPC(wire.KeyspaceServer.Records, wire.KeyspaceClient.Records)
	clockRPC   = newRPC(wire.KeyspaceServer.Clock, wire.KeyspaceClient.Clock)
	awaitRPC   = newRPC(wire.KeyspaceServer.AwaitRevision, wire.KeyspaceClient.AwaitRevision)
	commitRPC  = newRPC(wire.KeyspaceServer.Commit, wire.KeyspaceClient.Commit)
	resolveRPC = newRPC(wire.KeyspaceServer.Resolve, wire.KeyspaceClient.Resolve)
)

// newRPC returns an rpc that calls this node directly, and any other through its client.
func newRPC[Request, Reply any](
	local func(wire.KeyspaceServer, context.Context, Request) (Reply, error),
	remote func(wire.KeyspaceClient, context.Context, Request, ...grpc.CallOption) (Reply, error),
) rpc[Request, Reply] {
	return func(ctx context.Context, n *node, store wire.StoreID, request Request) (none Reply, _ error) {
		if store == n.id {
			return local(n.self, ctx, request)
		}
		client, err := n.peers.Keyspace(store)
		if err != nil {
			return none, errRetry
		}
		return remote(client, ctx, request)
	}
}

// Local adapts s to LocalReplicas.
func Local(s *raftstore.Store) LocalReplicas { return localStore{s} }

type (
	localStore   struct{ *raftstore.Store }
	localReplica struct{ *raftstore.Replica }
)

func (s localStore) Replica(id wire.RangeID) Replica {
	if r := s.Store.Replica(id); r != nil {
		return localReplica{r}
	}
	return nil
}

func (s localStore) Replicas() []Replica {
	return slicesx.Map(s.Store.Replicas(), func(r *raftstore.Replica) Replica { return localReplica{r} })
}

func (r localReplica) Flush(ctx context.Context) error { return r.Storage().Flush(ctx) }

// node is the environment that all parts of a Keyspace run in: the local
// replicas, the peers, and the lifetime of background work.
type node struct {
	id       wire.StoreID
	replicas LocalReplicas
	peers    Peers
	// self answers the calls that this node addresses to itself.
	self    wire.KeyspaceServer
	log     *slog.Logger
	started time.Time

	// ctx ends when the Keyspace closes.
	ctx   context.Context
	tasks *wait.Tasks
}

// local returns this node's replica of a range and its state, or nils if it has none that serves.
func (n *node) local(id wire.RangeID) (Replica, *statemachine.State) {
	if replica := n.replicas.Replica(id); replica != nil {
		if state, err := replica.State(); err == nil {
			return replica, state
		}
	}
	return nil, nil
}

// stores lists all nodes, including this one.
func (n *node) stores() []wire.StoreID { return append(n.peers.Stores(), n.id) }

// waitFor returns nil once ready is closed, or an error after requestTimeout.
func (n *node) waitFor(ctx context.Context, ready <-chan struct{}) error {
	select {
	case <-ready:
		return nil
	default:
	}
	select {
	case <-ready:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-n.ctx.Done():
		return rpctypes.ErrGRPCStopped
	case <-time.After(requestTimeout):
		return rpctypes.ErrGRPCNoLeader
	}
}

// awaitState waits until the replica's state is ready. It returns nil if that takes longer than limit.
func awaitState(ctx context.Context, replica Replica, limit time.Duration, ready func(*statemachine.State) bool) *statemachine.State {
	timeout := time.NewTimer(limit)
	defer timeout.Stop()
	for {
		changed := replica.Changed()
		state, err := replica.State()
		if err != nil {
			return nil
		}
		if ready(state) {
			return state
		}
		select {
		case <-changed:
		case <-timeout.C:
			return nil
		case <-ctx.Done():
			return nil
		}
	}
}
