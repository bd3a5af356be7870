// Package concurrency implements etcd's locks and elections on keys, leases and watches.
//
// Both are a queue: the keys under "name/", in order of create revision. Each key is
// named after its lease, as in clientv3's concurrency package, so callers of both can mix.
package concurrency

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/keyspace/auth"
	"github.com/flotilla-kv/flotilla/keyspace/watch"
	"github.com/flotilla-kv/flotilla/wire/electionpb"
)

const (
	// sessionTTL is the lease, in seconds, of a caller that brings none.
	sessionTTL = 60
	// joinTimeout bounds the write that joins a queue, and so a shutdown's wait for that write. The
	// store's own timeouts may not fire once its disk has failed.
	joinTimeout = 15 * time.Second
	// leaveTimeout bounds the removal of a caller that gave up waiting.
	leaveTimeout = 5 * time.Second
	leavePause   = 50 * time.Millisecond
)

// entry is a caller's key in a queue, with its create revision and its lease.
type entry = electionpb.LeaderKey

// exists compares true while the entry's key is the one that was queued.
func exists(e *entry) []*pb.Compare {
	return []*pb.Compare{{Key: e.Key, Target: pb.Compare_CREATE, TargetUnion: &pb.Compare_CreateRevision{CreateRevision: e.Rev}}}
}

func putOp(e *entry, value []byte) *pb.RequestOp {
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

// acquire adds e to the queue e.Name, unless e's lease is already in it, fills in e's key and revision, and waits until
// e is first. joined is the header of the write that joined, and turn that of the reply which showed e to be first.
func (s *Service) acquire(ctx context.Context, e *entry, value []byte) (joined, turn *pb.ResponseHeader, err error) {
	ctx, release := wait.EndingWith(ctx, s.Stopping)
	defer release()
	// This write ignores cancellation, or nobody would know whether the key was queued.
	joining, cancel := context.WithTimeout(context.WithoutCancel(ctx), joinTimeout)
	joined, first, err := s.join(joining, e, value)
	cancel()
	if turn = joined; err == nil && !first {
		if turn, err = s.awaitTurn(ctx, e); err != nil {
			s.abandon(ctx, e)
		}
	}
	return joined, turn, withoutCode(wait.CauseOr(ctx, err))
}

// abandon removes a waiter that has failed, which would otherwise come to hold
// the lock without knowing. The cause may be that it has lost its permissions.
//
// It gives up after leaveTimeout: later, the caller may have reused the same key through
// another node, and hold the lock. The key then ends with its lease.
func (s *Service) abandon(ctx context.Context, e *entry) {
	ctx, cancel := context.WithTimeout(auth.AsNode(context.WithoutCancel(ctx)), leaveTimeout)
	defer cancel()
	for {
		if _, err := s.Resign(ctx, &electionpb.ResignRequest{Leader: e}); status.Code(err) != codes.Unavailable || !wait.Sleep(ctx, leavePause) {
			return
		}
	}
}

func (s *Service) join(ctx context.Context, e *entry, value []byte) (_ *pb.ResponseHeader, first bool, err error) {
	if e.Lease == 0 {
		granted, err := s.GrantLease(ctx, &pb.LeaseGrantRequest{TTL: sessionTTL})
		if err != nil {
			return nil, false, err
		}
		e.Lease = granted.ID
	}
	e.Key = fmt.Appendf(nil, "%s/%x", e.Name, e.Lease)
	head := rangeOp(firstOf(e.Name, pb.RangeRequest_ASCEND))
	joined, err := s.KV.Txn(ctx, &pb.TxnRequest{
		Compare: exists(e), // with no revision yet: the key does not exist
		Success: []*pb.RequestOp{head, putOp(e, value)},
		Failure: []*pb.RequestOp{head, rangeOp(&pb.RangeRequest{Key: e.Key})},
	})
	if err != nil {
		return nil, false, err
	}
	ahead := joined.Responses[0].GetResponseRange().Kvs
	if joined.Succeeded {
		e.Rev = joined.Header.Revision
		return joined.Header, len(ahead) == 0, nil
	}
	own := joined.Responses[1].GetResponseRange().Kvs[0]
	e.Rev = own.CreateRevision
	if !slices.Equal(own.Value, value) {
		_, err = s.Proclaim(ctx, &electionpb.ProclaimRequest{Leader: e, Value: value})
	}
	return joined.Header, ahead[0].CreateRevision == e.Rev, err
}

// awaitTurn watches only the key just ahead, so that a release wakes one waiter.
func (s *Service) awaitTurn(ctx context.Context, e *entry) (*pb.ResponseHeader, error) {
	previous := firstOf(e.Name, pb.RangeRequest_DESCEND)
	previous.MaxCreateRevision, previous.KeysOnly = e.Rev-1, true
	for {
		look, err := s.KV.Txn(ctx, &pb.TxnRequest{Compare: exists(e), Success: []*pb.RequestOp{rangeOp(previous)}})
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
		err = s.follow(ctx, &pb.WatchCreateRequest{Key: ahead[0].Key, StartRevision: look.Header.Revision + 1}, untilDeleted)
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

// errStop makes follow return nil.
var errStop = errors.New("stop following")

// follow passes each event of a watch to handle, until that returns an error. It also
// returns nil when compaction overtakes the watch, so that the caller reads the keys again.
func (s *Service) follow(ctx context.Context, r *pb.WatchCreateRequest, handle eventHandler) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	caller, _ := peer.FromContext(ctx)
	stream := s.Watches.Open(caller.Addr.String(), watch.Client{})
	if err := stream.Create(ctx, r, s.Auth); err != nil {
		fail(err)
	}
	if err := stream.Run(ctx, handle); !errors.Is(err, errStop) {
		return err
	}
	return nil
}

// eventHandler is a watch.Sender that keeps no copy of a reply, and so need not reserve memory for one.
type eventHandler func(*mvccpb.Event) error

func (eventHandler) ReserveMessage(int64) bool                 { return true }
func (eventHandler) AwaitMessage(context.Context, int64) error { return nil }

func (handle eventHandler) Send(reply *watch.Reply) error {
	switch {
	case reply.CompactRevision != 0:
		return errStop
	case reply.Canceled:
		return cmp.Or(reply.Cause, errors.New(reply.CancelReason))
	}
	for _, event := range reply.Events {
		if err := handle(&event.Event); err != nil {
			return err
		}
	}
	return nil
}
