package keyspace

import (
	"context"

	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// Store is this node's replicas, as in raftstore.
type Store interface {
	ID() wire.StoreID
	// Replica returns nil if the node has none of the range.
	Replica(wire.RangeID) Replica
	Replicas() []Replica
	LeaderChanges() <-chan struct{}
	TakeChanged() []wire.RangeID
	Watermark() *raftstore.Watermark
}

// Replica is this node's member of one range, as in raftstore.
type Replica interface {
	RangeID() wire.RangeID
	State() (*statemachine.State, error)
	Changed() <-chan struct{}
	Leadership() raftstore.Leadership
	Wake()
	Propose(term uint64, entry *wire.Entry, done func(*wire.Results, error))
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
	// Peer fails at once while the store cannot be reached.
	Peer(wire.StoreID) (Peer, error)
}

// Peer is what one node does for another; wire's Keyspace service describes
// it. Errors are gRPC statuses, and Unavailable means that no answer came.
type Peer interface {
	Locate(context.Context, *wire.KeySpan) (*wire.Locations, error)
	Flush(context.Context, *wire.FlushRequest) (*wire.FlushResponse, error)
	Hold(context.Context, *wire.HoldRequest) (*wire.HoldResponse, error)
	Propose(context.Context, *wire.ProposeRequest, func(*wire.ProposeResponse) error) error
	Read(context.Context, *wire.ReadRequest) (*wire.ReadResponse, error)
	Records(context.Context, *wire.RecordsRequest) (*wire.RecordsResponse, error)
	Clock(context.Context, *wire.ClockRequest) (*wire.ClockResponse, error)
	AwaitRevision(context.Context, *wire.AwaitRequest) (*wire.AwaitResponse, error)
	Commit(context.Context, *wire.CommitRequest) (*wire.Results, error)
	Resolve(context.Context, *wire.ResolveRequest) (*wire.ResolveResponse, error)
}

// Local returns s as a Store.
func Local(s *raftstore.Store) Store { return localStore{s} }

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

func (s localStore) Replicas() (replicas []Replica) {
	for _, r := range s.Store.Replicas() {
		replicas = append(replicas, localReplica{r})
	}
	return replicas
}

func (r localReplica) Flush(ctx context.Context) error { return r.Storage().Flush(ctx) }

// local returns this node's replica of a range and its state, or nils if it has none that serves.
func (k *Keyspace) local(id wire.RangeID) (Replica, *statemachine.State) {
	if replica := k.store.Replica(id); replica != nil {
		if state, err := replica.State(); err == nil {
			return replica, state
		}
	}
	return nil, nil
}

func (k *Keyspace) peer(store wire.StoreID) (Peer, error) {
	if store == k.self {
		return k.service, nil
	}
	return k.peers.Peer(store)
}
