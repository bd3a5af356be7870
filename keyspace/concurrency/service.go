package concurrency

import (
	"bytes"
	"cmp"
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/keyspace/watch"
	"github.com/flotilla-kv/flotilla/wire/electionpb"
	"github.com/flotilla-kv/flotilla/wire/lockpb"
)

// These texts are etcd's, and some clients match them.
var (
	errSessionExpired = errors.New("mutex: session is expired")
	errNotLeader      = errors.New("election: not leader")
	errNoLeader       = errors.New("election: no leader")
	errNoLeaderKey    = errors.New(`"leader" field must be provided`)
)

// Service is etcd's Lock and Election services. It works with the caller's
// permissions, except when it removes a failed waiter.
type Service struct {
	lockpb.UnsafeLockServer
	electionpb.UnsafeElectionServer
	KV         pb.KVServer
	GrantLease func(context.Context, *pb.LeaseGrantRequest) (*pb.LeaseGrantResponse, error)
	Header     func(revision int64) *pb.ResponseHeader
	Watches    *watch.Hub
	Auth       watch.Authorizer
	// Stopping ends when the node shuts down. That ends waiting Lock and Campaign calls, which the shutdown would otherwise wait for.
	Stopping context.Context
}

// withoutCode strips the code from an error, as etcd's Lock and Election services
// do. It keeps Unavailable, which tells the client to try another node.
func withoutCode(err error) error {
	if failure, ok := status.FromError(err); err != nil && ok && failure.Code() != codes.Unavailable {
		return errors.New(failure.Message())
	}
	return err
}

// Lock waits until the caller holds a lock.
func (s *Service) Lock(ctx context.Context, r *lockpb.LockRequest) (*lockpb.LockResponse, error) {
	e := &entry{Name: r.Name, Lease: r.Lease}
	_, header, err := s.acquire(ctx, e, nil)
	return &lockpb.LockResponse{Header: header, Key: e.Key}, err
}

// Unlock deletes the key that Lock returned.
func (s *Service) Unlock(ctx context.Context, r *lockpb.UnlockRequest) (*lockpb.UnlockResponse, error) {
	deleted, err := s.KV.DeleteRange(ctx, &pb.DeleteRangeRequest{Key: r.Key})
	return &lockpb.UnlockResponse{Header: deleted.GetHeader()}, withoutCode(err)
}

// Campaign waits until the caller leads an election.
func (s *Service) Campaign(ctx context.Context, r *electionpb.CampaignRequest) (*electionpb.CampaignResponse, error) {
	e := &entry{Name: r.Name, Lease: r.Lease}
	header, _, err := s.acquire(ctx, e, r.Value)
	return &electionpb.CampaignResponse{Header: header, Leader: e}, err
}

// Proclaim changes the value of an entry that is still queued.
func (s *Service) Proclaim(ctx context.Context, r *electionpb.ProclaimRequest) (*electionpb.ProclaimResponse, error) {
	if r.Leader == nil {
		return nil, errNoLeaderKey
	}
	changed, err := s.KV.Txn(ctx, &pb.TxnRequest{Compare: exists(r.Leader), Success: []*pb.RequestOp{putOp(r.Leader, r.Value)}})
	if err == nil && !changed.Succeeded {
		err = errNotLeader
	}
	return &electionpb.ProclaimResponse{Header: changed.GetHeader()}, withoutCode(err)
}

// Resign removes an entry, if it is still queued.
func (s *Service) Resign(ctx context.Context, r *electionpb.ResignRequest) (*electionpb.ResignResponse, error) {
	if r.Leader == nil {
		return nil, errNoLeaderKey
	}
	remove := &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: &pb.DeleteRangeRequest{Key: r.Leader.Key}}}
	left, err := s.KV.Txn(ctx, &pb.TxnRequest{Compare: exists(r.Leader), Success: []*pb.RequestOp{remove}})
	return &electionpb.ResignResponse{Header: left.GetHeader()}, withoutCode(err)
}

// Leader returns the first key of a queue. If there is none, it returns the header with the error.
func (s *Service) Leader(ctx context.Context, r *electionpb.LeaderRequest) (*electionpb.LeaderResponse, error) {
	first, err := s.KV.Range(ctx, firstOf(r.Name, pb.RangeRequest_ASCEND))
	if len(first.GetKvs()) == 0 {
		return &electionpb.LeaderResponse{Header: first.GetHeader()}, cmp.Or(withoutCode(err), errNoLeader)
	}
	return &electionpb.LeaderResponse{Header: first.Header, Kv: first.Kvs[0]}, nil
}

// Observe sends each value of each leader in turn.
func (s *Service) Observe(r *electionpb.LeaderRequest, client electionpb.Election_ObserveServer) error {
	for {
		if err := s.observeLeader(r, client); err != nil {
			return withoutCode(err)
		}
	}
}

// observeLeader sends each value of the current or next leader, and returns nil when it is time to look for a new one.
func (s *Service) observeLeader(r *electionpb.LeaderRequest, client electionpb.Election_ObserveServer) error {
	first, err := s.Leader(client.Context(), r)
	if err == nil {
		err = client.Send(first)
	}
	if err != nil && !errors.Is(err, errNoLeader) {
		return err
	}
	leader, queue := first.Kv.GetKey(), firstOf(r.Name, pb.RangeRequest_ASCEND)
	request := &pb.WatchCreateRequest{Key: queue.Key, RangeEnd: queue.RangeEnd, StartRevision: first.Header.Revision + 1}
	return s.follow(client.Context(), request, func(event *mvccpb.Event) error {
		if leader == nil {
			leader = event.Kv.Key
		}
		switch {
		case !bytes.Equal(event.Kv.Key, leader):
			return nil
		case event.Type == mvccpb.Event_DELETE:
			return errStop
		}
		return client.Send(&electionpb.LeaderResponse{Header: s.Header(event.Kv.ModRevision), Kv: event.Kv})
	})
}
