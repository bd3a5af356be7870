package etcdapi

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
)

const (
	// sessionTTL is the lease, in seconds, of a caller that brings none.
	sessionTTL = 60
	// joinTimeout outlasts the store's own timeouts, which may not run once its disk has failed. A stop waits for it.
	joinTimeout = 15 * time.Second
	// leaveTimeout bounds the removal of a caller that gave up waiting.
	leaveTimeout = 5 * time.Second
	leavePause   = 50 * time.Millisecond
)

// The text is that of clientv3's concurrency package.
var errSessionExpired = errors.New("mutex: session is expired")

// queues implements both locks and elections. A queue is the keys under
// "name/", in order of create revision. Each is named after its lease, as
// clientv3's concurrency package does it, so the two kinds of caller can mix.
// All but abandon runs as the caller, with the caller's permissions.
type queues struct {
	kv       *kvService
	leases   Leases
	watches  *watchService
	stopping context.Context
}

// asEtcd takes the code off a store's error, as etcd's lock and election
// services do, unless the code tells the client to try another node.
func asEtcd(err error) error {
	if failure, ok := status.FromError(err); ok && failure.Code() != codes.Unavailable {
		return errors.New(failure.Message())
	}
	return err
}

// ticket is a place in a queue.
type ticket struct {
	key      []byte
	revision int64 // the key's create revision
	lease    int64
	joined   *pb.ResponseHeader
}

// held compares true while the ticket's key is the one that it created.
func (t ticket) held() []*pb.Compare {
	return []*pb.Compare{{Key: t.key, Target: pb.Compare_CREATE, TargetUnion: &pb.Compare_CreateRevision{CreateRevision: t.revision}}}
}

func (t ticket) put(value []byte) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: t.key, Value: value, Lease: t.lease}}}
}

func rangeOp(r *pb.RangeRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: r}}
}

// oneOf asks for the first key of a queue in the given order.
func oneOf(name []byte, order pb.RangeRequest_SortOrder) *pb.RangeRequest {
	return &pb.RangeRequest{
		Key: slices.Concat(name, []byte{'/'}), RangeEnd: slices.Concat(name, []byte{'/' + 1}),
		SortTarget: pb.RangeRequest_CREATE, SortOrder: order, Limit: 1,
	}
}

// acquire joins a queue, or finds the lease's place in it, and waits to be
// first. The header is that of the reply which showed that it is.
func (q *queues) acquire(ctx context.Context, name []byte, lease int64, value []byte) (ticket, *pb.ResponseHeader, error) {
	ctx, release := endingWith(ctx, q.stopping)
	defer release()
	// If the caller's leaving cut this short, nobody would know whether its key is queued.
	joining, cancel := context.WithTimeout(context.WithoutCancel(ctx), joinTimeout)
	t, first, err := q.join(joining, name, lease, value)
	cancel()
	if err != nil || first {
		return t, t.joined, causeOr(ctx, err)
	}
	header, err := q.awaitTurn(ctx, name, t)
	if err != nil {
		q.abandon(ctx, t)
	}
	return t, header, causeOr(ctx, err)
}

// abandon removes a waiter that has failed, which would otherwise come to hold
// the lock without knowing. The cause may be that it has lost its permissions.
//
// It does not outwait a lost quorum: by then the caller may have taken up the same key
// through another node, and hold the lock. The lease ends the key instead.
func (q *queues) abandon(ctx context.Context, t ticket) {
	ctx, cancel := context.WithTimeout(auth.AsNode(context.WithoutCancel(ctx)), leaveTimeout)
	defer cancel()
	for {
		if _, err := q.leave(ctx, t); status.Code(err) != codes.Unavailable || !wait.Sleep(ctx, leavePause) {
			return
		}
	}
}

func (q *queues) join(ctx context.Context, name []byte, lease int64, value []byte) (t ticket, first bool, err error) {
	if lease == 0 {
		granted, err := q.leases.LeaseGrant(ctx, &pb.LeaseGrantRequest{TTL: sessionTTL})
		if err != nil {
			return t, false, err
		}
		lease = granted.ID
	}
	t = ticket{key: fmt.Appendf(nil, "%s/%x", name, lease), lease: lease}
	head := rangeOp(oneOf(name, pb.RangeRequest_ASCEND))
	joined, err := q.kv.Txn(ctx, &pb.TxnRequest{
		Compare: t.held(), // with no revision yet: the key does not exist
		Success: []*pb.RequestOp{head, t.put(value)},
		Failure: []*pb.RequestOp{head, rangeOp(&pb.RangeRequest{Key: t.key})},
	})
	if err != nil {
		return t, false, err
	}
	t.joined = joined.Header
	ahead := joined.Responses[0].GetResponseRange().Kvs
	if joined.Succeeded {
		t.revision = joined.Header.Revision
		return t, len(ahead) == 0, nil
	}
	own := joined.Responses[1].GetResponseRange().Kvs[0]
	t.revision = own.CreateRevision
	if !slices.Equal(own.Value, value) {
		_, err = q.proclaim(ctx, t, value)
	}
	return t, ahead[0].CreateRevision == t.revision, err
}

// awaitTurn watches only the key just ahead, so that a release wakes one waiter.
func (q *queues) awaitTurn(ctx context.Context, name []byte, t ticket) (*pb.ResponseHeader, error) {
	previous := oneOf(name, pb.RangeRequest_DESCEND)
	previous.MaxCreateRevision, previous.KeysOnly = t.revision-1, true
	for {
		look, err := q.kv.Txn(ctx, &pb.TxnRequest{Compare: t.held(), Success: []*pb.RequestOp{rangeOp(previous)}})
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
		err = q.watches.follow(ctx, &pb.WatchCreateRequest{Key: ahead[0].Key, StartRevision: look.Header.Revision + 1}, untilDeleted)
		if err != nil {
			return nil, err
		}
	}
}

func untilDeleted(event *mvccpb.Event) error {
	if event.Type == mvccpb.Event_DELETE {
		return errEnough
	}
	return nil
}

func (q *queues) proclaim(ctx context.Context, t ticket, value []byte) (*pb.ResponseHeader, error) {
	changed, err := q.kv.Txn(ctx, &pb.TxnRequest{Compare: t.held(), Success: []*pb.RequestOp{t.put(value)}})
	if err == nil && !changed.Succeeded {
		err = errNotElected
	}
	return changed.GetHeader(), err
}

func (q *queues) leave(ctx context.Context, t ticket) (*pb.ResponseHeader, error) {
	remove := &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: &pb.DeleteRangeRequest{Key: t.key}}}
	left, err := q.kv.Txn(ctx, &pb.TxnRequest{Compare: t.held(), Success: []*pb.RequestOp{remove}})
	return left.GetHeader(), err
}
