// Package concurrency implements etcd's locks and elections on keys, leases and watches.
//
// Both are a queue: the keys under "name/", in order of create revision. Each key is
// named after its lease, as in clientv3's concurrency package, so callers of both can mix.
package concurrency

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/keyspace/auth"
	"github.com/flotilla-kv/flotilla/keyspace/watch"
)

const (
	// sessionTTL is the lease, in seconds, of a caller that brings none.
	sessionTTL = 60
	// joinTimeout is a backstop for the store's own timeouts, which may not fire once
	// its disk has failed. A shutdown waits for it.
	joinTimeout = 15 * time.Second
	// leaveTimeout bounds the removal of a caller that gave up waiting.
	leaveTimeout = 5 * time.Second
	leavePause   = 50 * time.Millisecond
)

// These texts are etcd's, and some clients match them.
var (
	errSessionExpired = errors.New("mutex: session is expired")
	errNotLeader      = errors.New("election: not leader")
	errNoLeader       = errors.New("election: no leader")
)

// Queues works with the caller's permissions, except when it removes a failed waiter.
type Queues struct {
	KV         pb.KVServer
	GrantLease func(context.Context, *pb.LeaseGrantRequest) (*pb.LeaseGrantResponse, error)
	Watches    *watch.Hub
	Auth       watch.Authorizer
}

// Entry is a caller's key in a queue.
type Entry struct {
	Key      []byte
	Revision int64 // the key's create revision
	Lease    int64
	// Joined is the header of the write that queued the key, or found it queued.
	Joined *pb.ResponseHeader
}

// exists compares true while the entry's key is the one that was queued.
func (e Entry) exists() []*pb.Compare {
	return []*pb.Compare{{Key: e.Key, Target: pb.Compare_CREATE, TargetUnion: &pb.Compare_CreateRevision{CreateRevision: e.Revision}}}
}

func (e Entry) put(value []byte) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: e.Key, Value: value, Lease: e.Lease}}}
}

func rangeOp(r *pb.RangeRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: r}}
}

// firstOf asks for the first key of a queue in the given order.
func firstOf(name []byte, order pb.RangeRequest_SortOrder) *pb.RangeRequest {
	return &pb.RangeRequest{
		Key: slices.Concat(name, []byte{'/'}), RangeEnd: slices.Concat(name, []byte{'/' + 1}),
		SortTarget: pb.RangeRequest_CREATE, SortOrder: order, Limit: 1,
	}
}

// Acquire joins a queue, or finds the lease's place in it, and waits to be
// first. The header is that of the reply which showed that it is.
func (q *Queues) Acquire(ctx context.Context, name []byte, lease int64, value []byte) (Entry, *pb.ResponseHeader, error) {
	// This write ignores cancellation, or nobody would know whether the key was queued.
	joining, cancel := context.WithTimeout(context.WithoutCancel(ctx), joinTimeout)
	e, first, err := q.join(joining, name, lease, value)
	cancel()
	if err != nil || first {
		return e, e.Joined, err
	}
	header, err := q.awaitTurn(ctx, name, e)
	if err != nil {
		q.abandon(ctx, e)
	}
	return e, header, err
}

// abandon removes a waiter that has failed, which would otherwise come to hold
// the lock without knowing. The cause may be that it has lost its permissions.
//
// It gives up after leaveTimeout: later, the caller may have reused the same key through
// another node, and hold the lock. The key then ends with its lease.
func (q *Queues) abandon(ctx context.Context, e Entry) {
	ctx, cancel := context.WithTimeout(auth.AsNode(context.WithoutCancel(ctx)), leaveTimeout)
	defer cancel()
	for {
		if _, err := q.Leave(ctx, e); status.Code(err) != codes.Unavailable || !wait.Sleep(ctx, leavePause) {
			return
		}
	}
}

func (q *Queues) join(ctx context.Context, name []byte, lease int64, value []byte) (e Entry, first bool, err error) {
	if lease == 0 {
		granted, err := q.GrantLease(ctx, &pb.LeaseGrantRequest{TTL: sessionTTL})
		if err != nil {
			return e, false, err
		}
		lease = granted.ID
	}
	e = Entry{Key: fmt.Appendf(nil, "%s/%x", name, lease), Lease: lease}
	head := rangeOp(firstOf(name, pb.RangeRequest_ASCEND))
	joined, err := q.KV.Txn(ctx, &pb.TxnRequest{
		Compare: e.exists(), // with no revision yet: the key does not exist
		Success: []*pb.RequestOp{head, e.put(value)},
		Failure: []*pb.RequestOp{head, rangeOp(&pb.RangeRequest{Key: e.Key})},
	})
	if err != nil {
		return e, false, err
	}
	e.Joined = joined.Header
	ahead := joined.Responses[0].GetResponseRange().Kvs
	if joined.Succeeded {
		e.Revision = joined.Header.Revision
		return e, len(ahead) == 0, nil
	}
	own := joined.Responses[1].GetResponseRange().Kvs[0]
	e.Revision = own.CreateRevision
	if !slices.Equal(own.Value, value) {
		_, err = q.Proclaim(ctx, e, value)
	}
	return e, ahead[0].CreateRevision == e.Revision, err
}

// awaitTurn watches only the key just ahead, so that a release wakes one waiter.
func (q *Queues) awaitTurn(ctx context.Context, name []byte, e Entry) (*pb.ResponseHeader, error) {
	previous := firstOf(name, pb.RangeRequest_DESCEND)
	previous.MaxCreateRevision, previous.KeysOnly = e.Revision-1, true
	for {
		look, err := q.KV.Txn(ctx, &pb.TxnRequest{Compare: e.exists(), Success: []*pb.RequestOp{rangeOp(previous)}})
		if err != nil {
			return nil, err
		}
		if !look.Succeeded {
			return nil, errSessionExpired
		}
		ahead := look.Responses[0].GetResponseRange().Kvs
		if len(ahead) == 0 {
			return look.Header, nil
		}
		err = q.follow(ctx, &pb.WatchCreateRequest{Key: ahead[0].Key, StartRevision: look.Header.Revision + 1}, untilDeleted)
		if err != nil {
			return nil, err
		}
	}
}

func untilDeleted(event *mvccpb.Event) error {
	if event.Type == mvccpb.Event_DELETE {
		return errStop
	}
	return nil
}

// Proclaim changes the value of an entry that is still queued.
func (q *Queues) Proclaim(ctx context.Context, e Entry, value []byte) (*pb.ResponseHeader, error) {
	changed, err := q.KV.Txn(ctx, &pb.TxnRequest{Compare: e.exists(), Success: []*pb.RequestOp{e.put(value)}})
	if err == nil && !changed.Succeeded {
		err = errNotLeader
	}
	return changed.GetHeader(), err
}

// Leave removes an entry, if it is still queued.
func (q *Queues) Leave(ctx context.Context, e Entry) (*pb.ResponseHeader, error) {
	remove := &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: &pb.DeleteRangeRequest{Key: e.Key}}}
	left, err := q.KV.Txn(ctx, &pb.TxnRequest{Compare: e.exists(), Success: []*pb.RequestOp{remove}})
	return left.GetHeader(), err
}
