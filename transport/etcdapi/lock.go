package etcdapi

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/wire/lockpb"
)

type lockService struct {
	lockpb.UnsafeLockServer
	*queues
}

func (s lockService) Lock(ctx context.Context, r *lockpb.LockRequest) (*lockpb.LockResponse, error) {
	t, header, err := s.acquire(ctx, r.Name, r.Lease, nil)
	if err != nil {
		return nil, asEtcd(err)
	}
	return &lockpb.LockResponse{Header: header, Key: t.key}, nil
}

func (s lockService) Unlock(ctx context.Context, r *lockpb.UnlockRequest) (*lockpb.UnlockResponse, error) {
	deleted, err := s.kv.DeleteRange(ctx, &pb.DeleteRangeRequest{Key: r.Key})
	if err != nil {
		return nil, asEtcd(err)
	}
	return &lockpb.UnlockResponse{Header: deleted.Header}, nil
}
