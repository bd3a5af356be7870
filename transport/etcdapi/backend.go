package etcdapi

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/keyspace/watch"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// Keyspace is all the ranges, seen as one store.
type Keyspace interface {
	watch.Source

	// These check the caller's permissions for the keys, and fill in headers.
	Range(context.Context, *pb.RangeRequest) (*pb.RangeResponse, error)
	RangeStream(context.Context, *pb.RangeRequest, func(*pb.RangeStreamResponse) error) error
	Put(context.Context, *pb.PutRequest) (*pb.PutResponse, error)
	DeleteRange(context.Context, *pb.DeleteRangeRequest) (*pb.DeleteRangeResponse, error)
	Txn(context.Context, *pb.TxnRequest) (*pb.TxnResponse, error)
	Ingest(context.Context, wire.Puts) error

	// The rest check no permissions.
	Compact(context.Context, *pb.CompactionRequest) (*pb.CompactionResponse, error)
	HashKV(context.Context, *pb.HashKVRequest) (*pb.HashKVResponse, error)
	// Header is for the given revision, or for the newest one known if that is zero.
	Header(revision int64) *pb.ResponseHeader
	Cluster(ctx context.Context, fresh bool) (*wire.Cluster, error)
	Access(ctx context.Context, fresh bool) (*wire.Access, error)
	Submit(context.Context, *wire.Command) (*wire.Result, error)
	HasLeader() bool
}

// Auth is the Auth service, and the checks for calls that the store does not check itself.
type Auth interface {
	pb.AuthServer
	watch.Authorizer
	RequireUser(context.Context) error
	// Without a quorum, RequireRoot uses this node's copy of the permissions, and ConfirmRoot fails.
	RequireRoot(context.Context) error
	ConfirmRoot(context.Context) error
	// RequireRescuer is like RequireRoot, but also accepts the token of a login that was made without a quorum (K3).
	RequireRescuer(context.Context) error
	// KeepToken keeps the caller's token from expiring until release is called.
	KeepToken(context.Context) (release func())
}

// Node is this node's own storage and alarms.
type Node interface {
	// FirstRange describes the node's replica of range 1, and is nil if it has none.
	FirstRange() *wire.ReplicaStatus
	Usage() storage.Usage
	Defragment(context.Context) error
	// Alarms returns the alarms that the node has raised by itself, not through the API.
	Alarms() []pb.AlarmType
}

// headerAt is Keyspace.Header, except that a revision of zero stays zero.
func headerAt(store Keyspace, revision int64) *pb.ResponseHeader {
	header := store.Header(revision)
	header.Revision = revision
	return header
}
