package etcdapi

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/keyspace/watch"
	"github.com/flotilla-kv/flotilla/wire"
)

// Store is all the ranges, seen as one store.
type Store interface {
	// These check the caller's permissions for the keys, and fill in headers.
	Range(context.Context, *pb.RangeRequest) (*pb.RangeResponse, error)
	RangeStream(context.Context, *pb.RangeRequest, func(*pb.RangeStreamResponse) error) error
	Put(context.Context, *pb.PutRequest) (*pb.PutResponse, error)
	DeleteRange(context.Context, *pb.DeleteRangeRequest) (*pb.DeleteRangeResponse, error)
	Txn(context.Context, *pb.TxnRequest) (*pb.TxnResponse, error)

	// The rest check nothing.
	Compact(context.Context, *pb.CompactionRequest) (*pb.CompactionResponse, error)
	HashKV(context.Context, *pb.HashKVRequest) (*pb.HashKVResponse, error)
	// Header is for the given revision, or for the newest one known if that is zero.
	Header(revision int64) *pb.ResponseHeader
	// Leader is that of range 1, or zero.
	Leader() (_ wire.StoreID, term uint64)
	WaitOpen(context.Context) error
	Revision(ctx context.Context, linearizable bool) (revision, compacted int64, _ error)
	WaitRevision(ctx context.Context, after int64) (int64, error)
	Changes(context.Context, *wire.ChangesRequest) (*wire.Changes, error)
	HoldHistory(ctx context.Context, after int64)
	RangeStarts() []string
	Cluster(ctx context.Context, fresh bool) (*wire.Cluster, error)
	Access(ctx context.Context, fresh bool) (*wire.Access, error)
	Submit(context.Context, *wire.Command) (*wire.Result, error)
}

// Auth is the Auth service, and the checks for calls that the store does not check itself.
type Auth interface {
	pb.AuthServer
	RequireUser(context.Context) error
	// RequireRoot works without a quorum, and ConfirmRoot is for calls that need one.
	RequireRoot(context.Context) error
	ConfirmRoot(context.Context) error
	// RequireRescuer is RequireRoot that also takes a login made without a quorum (K3).
	RequireRescuer(context.Context) error
	// KeepToken keeps the caller's token from expiring until release is called.
	KeepToken(context.Context) (release func())
	// PermitWatch checks a new watch, and returns the check for its later deliveries.
	PermitWatch(ctx context.Context, key, rangeEnd []byte) (func(context.Context) error, error)
}

// Controller is what concerns other nodes.
type Controller interface {
	RemoveMember(context.Context, wire.StoreID) error
	MoveLeader(context.Context, wire.StoreID) error
	// Alarms returns those that the nodes have raised by themselves.
	Alarms(context.Context) []*pb.AlarmMember
}

// Node is what concerns this node alone.
type Node interface {
	// FirstRange describes the node's replica of range 1, and is nil if it has none.
	FirstRange() *wire.ReplicaStatus
	Usage() (fileBytes, usedBytes, freeDiskBytes int64)
	Defragment(context.Context) error
	// Alarms returns those that the node has raised by itself.
	Alarms() []pb.AlarmType
}

func hasLeader(store Store) bool {
	leader, _ := store.Leader()
	return leader != 0
}

// headerAt is Store.Header for a revision that may be zero.
func headerAt(store Store, revision int64) *pb.ResponseHeader {
	header := store.Header(revision)
	header.Revision = revision
	return header
}

// history is the store as the watch hub sees it.
type history struct{ Store }

// Position is read locally while there is no leader, so that watches can be
// made and cancelled then, as in etcd. An error would end all of a stream's.
func (h history) Position(ctx context.Context) (watch.Position, error) {
	if err := h.WaitOpen(ctx); err != nil {
		return watch.Position{}, err
	}
	revision, compacted, err := h.Revision(ctx, hasLeader(h.Store))
	if err != nil && ctx.Err() == nil {
		revision, compacted, err = h.Revision(ctx, false)
	}
	return watch.Position{Revision: revision, Compacted: compacted}, err
}
