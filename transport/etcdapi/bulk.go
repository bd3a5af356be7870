package etcdapi

import (
	"context"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/wire"
)

// maxIngestBytes fits the largest put, with its two lengths.
const maxIngestBytes = maxWriteBytes + 6

// bulkService is Flotilla's own call for bulk loads.
type bulkService struct {
	wire.UnsafeBulkServer
	store Keyspace
}

func (s bulkService) Ingest(ctx context.Context, r *wire.IngestRequest) (*wire.IngestResponse, error) {
	puts := wire.Puts(r.Puts)
	if err := puts.Check(); err != nil {
		return nil, status.Errorf(codes.InvalidArgument, "flotilla: expected 1 to %d puts in key order, but %v", wire.MaxPuts, err)
	}
	if key, value, _ := puts.First(); len(puts) > maxIngestBytes || len(key)+len(value) > maxWriteBytes {
		return nil, rpctypes.ErrGRPCRequestTooLarge
	}
	return &wire.IngestResponse{}, s.store.Ingest(ctx, puts)
}
