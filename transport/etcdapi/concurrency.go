package etcdapi

import (
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/keyspace/concurrency"
	"github.com/flotilla-kv/flotilla/wire/electionpb"
	"github.com/flotilla-kv/flotilla/wire/lockpb"
)

// The text is etcd's, which jetcd matches.
var errNoLeaderKey = errors.New(`"leader" field must be provided`)

// concurrencyService is etcd's Lock and Election services.
type concurrencyService struct {
	lockpb.UnsafeLockServer
	electionpb.UnsafeElectionServer
	queues   *concurrency.Queues
	store    Keyspace
	stopping context.Context
}

// withoutCode strips the code from an error, as etcd's Lock and Election services
// do. It keeps Unavailable, which tells the client to try another node.
func withoutCode(err error) error {
	if failure, ok := status.FromError(err); err != nil && ok && failure.Code() != codes.Unavailable {
		return errors.New(failure.Message())
	}
	return err
}

// acquire also stops waiting at shutdown, which waits for every unary call.
func (s concurrencyService) acquire(ctx context.Context, name []byte, lease int64, value []byte) (concurrency.Entry, *pb.ResponseHeader, error) {
	ctx, release := endingWith(ctx, s.stopping)
	defer release()
	entry, header, err := s.queues.Acquire(ctx, name, lease, value)
	return entry, header, withoutCode(causeOr(ctx, err))
}

func (s concurrencyService) Lock(ctx context.Context, r *lockpb.LockRequest) (*lockpb.LockResponse, error) {
	entry, header, err := s.acquire(ctx, r.Name, r.Lease, nil)
	return &lockpb.LockResponse{Header: header, Key: entry.Key}, err
}

func (s concurrencyService) Unlock(ctx context.Context, r *lockpb.UnlockRequest) (*lockpb.UnlockResponse, error) {
	deleted, err := s.queues.KV.DeleteRange(ctx, &pb.DeleteRangeRequest{Key: r.Key})
	return &lockpb.UnlockResponse{Header: deleted.GetHeader()}, withoutCode(err)
}

func (s concurrencyService) Campaign(ctx context.Context, r *electionpb.CampaignRequest) (*electionpb.CampaignResponse, error) {
	entry, _, err := s.acquire(ctx, r.Name, r.Lease, r.Value)
	leader := &electionpb.LeaderKey{Name: r.Name, Key: entry.Key, Rev: entry.Revision, Lease: entry.Lease}
	return &electionpb.CampaignResponse{Header: entry.Joined, Leader: leader}, err
}

func entryOf(leader *electionpb.LeaderKey) concurrency.Entry {
	return concurrency.Entry{Key: leader.Key, Revision: leader.Rev, Lease: leader.Lease}
}

func (s concurrencyService) Proclaim(ctx context.Context, r *electionpb.ProclaimRequest) (*electionpb.ProclaimResponse, error) {
	if r.Leader == nil {
		return nil, errNoLeaderKey
	}
	header, err := s.queues.Proclaim(ctx, entryOf(r.Leader), r.Value)
	return &electionpb.ProclaimResponse{Header: header}, withoutCode(err)
}

func (s concurrencyService) Resign(ctx context.Context, r *electionpb.ResignRequest) (*electionpb.ResignResponse, error) {
	if r.Leader == nil {
		return nil, errNoLeaderKey
	}
	header, err := s.queues.Leave(ctx, entryOf(r.Leader))
	return &electionpb.ResignResponse{Header: header}, withoutCode(err)
}

func (s concurrencyService) Leader(ctx context.Context, r *electionpb.LeaderRequest) (*electionpb.LeaderResponse, error) {
	kv, header, err := s.queues.Leader(ctx, r.Name)
	return &electionpb.LeaderResponse{Header: header, Kv: kv}, withoutCode(err)
}

func (s concurrencyService) Observe(r *electionpb.LeaderRequest, client electionpb.Election_ObserveServer) error {
	send := func(kv *mvccpb.KeyValue, header *pb.ResponseHeader) error {
		if header == nil {
			header = s.store.Header(kv.ModRevision)
		}
		return client.Send(&electionpb.LeaderResponse{Header: header, Kv: kv})
	}
	for {
		if err := s.queues.ObserveLeader(client.Context(), r.Name, send); err != nil {
			return withoutCode(err)
		}
	}
}
