package etcdapi

import (
	"cmp"
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

type kvService struct {
	pb.UnsafeKVServer
	store  Store
	auth   Auth
	memory *replyMemory
}

func (s *kvService) Range(ctx context.Context, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	if err := checkRange(r); err != nil {
		return nil, err
	}
	if len(r.RangeEnd) == 0 {
		return s.store.Range(ctx, r)
	}
	ctx, reservation := s.memory.reserve(ctx)
	defer reservation.release()
	return s.store.Range(ctx, r)
}

func (s *kvService) RangeStream(r *pb.RangeRequest, client pb.KV_RangeStreamServer) error {
	if err := checkRangeStream(r); err != nil {
		return err
	}
	return s.store.RangeStream(client.Context(), r, client.Send)
}

func (s *kvService) Put(ctx context.Context, r *pb.PutRequest) (*pb.PutResponse, error) {
	if err := checkPut(r); err != nil {
		return nil, err
	}
	if len(r.Key)+len(r.Value) > maxWriteBytes {
		return nil, rpctypes.ErrGRPCRequestTooLarge
	}
	return s.store.Put(ctx, r)
}

func (s *kvService) DeleteRange(ctx context.Context, r *pb.DeleteRangeRequest) (*pb.DeleteRangeResponse, error) {
	if err := cmp.Or(checkDelete(r), checkWriteSize(r)); err != nil {
		return nil, err
	}
	return s.store.DeleteRange(ctx, r)
}

func (s *kvService) Txn(ctx context.Context, r *pb.TxnRequest) (*pb.TxnResponse, error) {
	if err := checkTxn(r); err != nil {
		return nil, err
	}
	ctx, reservation := s.memory.reserve(ctx)
	defer reservation.release()
	return s.store.Txn(ctx, r)
}

func (s *kvService) Compact(ctx context.Context, r *pb.CompactionRequest) (*pb.CompactionResponse, error) {
	if err := s.auth.ConfirmRoot(ctx); err != nil {
		return nil, err
	}
	return s.store.Compact(ctx, r)
}
