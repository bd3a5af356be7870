package etcdapi

import (
	"cmp"
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/internal/quota/clientmem"
	"github.com/flotilla-kv/flotilla/keyspace"
	"github.com/flotilla-kv/flotilla/statemachine"
)

type kvService struct {
	pb.UnsafeKVServer
	store Keyspace
	auth  Auth
}

func (s *kvService) Range(ctx context.Context, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	if err := checkRange(r); err != nil {
		return nil, err
	}
	return s.store.Range(ctx, r)
}

func (s *kvService) RangeStream(r *pb.RangeRequest, client pb.KV_RangeStreamServer) error {
	if err := checkRangeStream(r); err != nil {
		return err
	}
	ctx, c := client.Context(), clientmem.CallOf(client.Context())
	send := func(chunk *pb.RangeStreamResponse) error {
		last := chunk.RangeResponse.Header != nil
		if err := client.Send(chunk); err != nil || last {
			return err
		}
		return c.EnsureMessage(ctx, keyspace.MaxChunkBytes)
	}
	// Only the first chunk is charged to c, so Retry never repeats an attempt that has already sent something.
	return c.Retry(ctx, func() error { return s.store.RangeStream(statemachine.WithMeter(ctx, c.Charge), r, send) })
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
	return s.store.Txn(ctx, r)
}

func (s *kvService) Compact(ctx context.Context, r *pb.CompactionRequest) (*pb.CompactionResponse, error) {
	if err := s.auth.ConfirmRoot(ctx); err != nil {
		return nil, err
	}
	return s.store.Compact(ctx, r)
}
