package etcdapi

import (
	"bytes"
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/flotilla-kv/flotilla/wire/electionpb"
)

// etcd's words, which jetcd matches.
var (
	errNotElected     = errors.New("election: not leader")
	errNobodyElected  = errors.New("election: no leader")
	errNoLeaderKeySet = errors.New(`"leader" field must be provided`)
)

type electionService struct {
	electionpb.UnsafeElectionServer
	*queues
}

func (s electionService) Campaign(ctx context.Context, r *electionpb.CampaignRequest) (*electionpb.CampaignResponse, error) {
	t, _, err := s.acquire(ctx, r.Name, r.Lease, r.Value)
	if err != nil {
		return nil, asEtcd(err)
	}
	return &electionpb.CampaignResponse{
		Header: t.joined,
		Leader: &electionpb.LeaderKey{Name: r.Name, Key: t.key, Rev: t.revision, Lease: t.lease},
	}, nil
}

func ticketOf(leader *electionpb.LeaderKey) ticket {
	return ticket{key: leader.Key, revision: leader.Rev, lease: leader.Lease}
}

func (s electionService) Proclaim(ctx context.Context, r *electionpb.ProclaimRequest) (*electionpb.ProclaimResponse, error) {
	if r.Leader == nil {
		return nil, errNoLeaderKeySet
	}
	header, err := s.proclaim(ctx, ticketOf(r.Leader), r.Value)
	if err != nil {
		return nil, asEtcd(err)
	}
	return &electionpb.ProclaimResponse{Header: header}, nil
}

func (s electionService) Resign(ctx context.Context, r *electionpb.ResignRequest) (*electionpb.ResignResponse, error) {
	if r.Leader == nil {
		return nil, errNoLeaderKeySet
	}
	header, err := s.leave(ctx, ticketOf(r.Leader))
	if err != nil {
		return nil, asEtcd(err)
	}
	return &electionpb.ResignResponse{Header: header}, nil
}

func (s electionService) Leader(ctx context.Context, r *electionpb.LeaderRequest) (*electionpb.LeaderResponse, error) {
	first, err := s.kv.Range(ctx, oneOf(r.Name, pb.RangeRequest_ASCEND))
	if err != nil {
		return nil, asEtcd(err)
	}
	if len(first.Kvs) == 0 {
		return nil, errNobodyElected
	}
	return &electionpb.LeaderResponse{Header: first.Header, Kv: first.Kvs[0]}, nil
}

func (s electionService) Observe(r *electionpb.LeaderRequest, client electionpb.Election_ObserveServer) error {
	for {
		if err := s.observeTerm(r.Name, client); err != nil {
			return asEtcd(err)
		}
	}
}

// observeTerm reports the current or next leader's values until it leaves office.
func (s electionService) observeTerm(name []byte, client electionpb.Election_ObserveServer) error {
	ctx, query := client.Context(), oneOf(name, pb.RangeRequest_ASCEND)
	first, err := s.kv.Range(ctx, query)
	if err != nil {
		return err
	}
	var leader []byte
	request := &pb.WatchCreateRequest{Key: query.Key, RangeEnd: query.RangeEnd, StartRevision: first.Header.Revision + 1}
	if len(first.Kvs) > 0 {
		leader = first.Kvs[0].Key
		if err := client.Send(&electionpb.LeaderResponse{Header: first.Header, Kv: first.Kvs[0]}); err != nil {
			return err
		}
	}
	return s.watches.follow(ctx, request, func(event *mvccpb.Event) error {
		if leader == nil {
			leader = event.Kv.Key
		}
		switch {
		case !bytes.Equal(event.Kv.Key, leader):
			return nil
		case event.Type == mvccpb.Event_DELETE:
			return errEnough
		}
		return client.Send(&electionpb.LeaderResponse{Header: s.kv.store.Header(event.Kv.ModRevision), Kv: event.Kv})
	})
}
