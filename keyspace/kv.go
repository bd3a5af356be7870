package keyspace

import (
	"context"
	"errors"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/keyspace/auth"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// A stream's chunks start small, since nothing is known of the values, and grow towards chunkBytes.
const (
	firstChunkKeys = 10
	maxChunkKeys   = 4096
	chunkBytes     = 1 << 20
	// MaxChunkBytes bounds each chunk but the first, which is metered like any read.
	MaxChunkBytes = 4 << 20
)

// Put is etcd's call. Like the other KV calls, it takes a request that has
// been validated, and checks the permissions of the caller in ctx.
func (k *Keyspace) Put(ctx context.Context, r *pb.PutRequest) (*pb.PutResponse, error) {
	result, err := k.submitAs(ctx, auth.ToPut(r), &wire.Command{Op: &wire.Command_Put{Put: r}})
	if err != nil {
		return nil, err
	}
	return &pb.PutResponse{Header: k.Header(result.Revision), PrevKv: result.PrevKv}, nil
}

// DeleteRange is etcd's call.
func (k *Keyspace) DeleteRange(ctx context.Context, r *pb.DeleteRangeRequest) (*pb.DeleteRangeResponse, error) {
	result, err := k.submitAs(ctx, auth.ToDelete(r), &wire.Command{Op: &wire.Command_DeleteRange{DeleteRange: r}})
	if err != nil {
		return nil, err
	}
	k.fill(result.DeleteRange.Header)
	return result.DeleteRange, nil
}

// Txn is etcd's call.
func (k *Keyspace) Txn(ctx context.Context, r *pb.TxnRequest) (resp *pb.TxnResponse, err error) {
	if readOnly, serializable := classify(r); readOnly {
		err = k.readAs(ctx, auth.ToTxn(r), serializable, statemachine.TxnSpans(r), func(v *view) (err error) {
			resp, err = statemachine.ReadTxn(ctx, v, r)
			return err
		})
	} else {
		var result *wire.Result
		result, err = k.submitAs(ctx, auth.ToTxn(r), &wire.Command{Op: &wire.Command_Txn{Txn: r}})
		resp = result.GetTxn()
	}
	if err != nil {
		return nil, err
	}
	k.fill(resp.Header)
	return resp, nil
}

// ReadOnly reports whether Txn answers txn without a write.
func ReadOnly(txn *pb.TxnRequest) bool {
	readOnly, _ := classify(txn)
	return readOnly
}

func classify(txn *pb.TxnRequest) (readOnly, serializable bool) {
	serializable = true
	for _, branch := range [][]*pb.RequestOp{txn.Success, txn.Failure} {
		for _, op := range branch {
			r := op.GetRequestRange()
			if r == nil {
				return false, false
			}
			serializable = serializable && r.Serializable
		}
	}
	return true, serializable
}

// Range is etcd's call.
func (k *Keyspace) Range(ctx context.Context, r *pb.RangeRequest) (resp *pb.RangeResponse, err error) {
	err = k.readAs(ctx, auth.ToRange(r), r.Serializable, keysOf(r), func(v *view) (err error) {
		resp, err = statemachine.Range(ctx, v, r)
		return err
	})
	if err != nil {
		return nil, err
	}
	k.fill(resp.Header)
	return resp, nil
}

func keysOf(r *pb.RangeRequest) keys {
	return func(yield func(key, rangeEnd []byte) bool) { yield(r.Key, r.RangeEnd) }
}

// RangeStream is etcd's call, for a request with no sort and no filter. All
// chunks are of one revision, and only the last has the header and the count.
func (k *Keyspace) RangeStream(ctx context.Context, r *pb.RangeRequest, send func(*pb.RangeStreamResponse) error) error {
	page := &pb.RangeRequest{Key: r.Key, RangeEnd: r.RangeEnd, Revision: r.Revision, KeysOnly: r.KeysOnly, CountOnly: r.CountOnly}
	if page.Limit = firstChunkKeys; r.Limit > 0 {
		page.Limit = min(page.Limit, r.Limit)
	}
	var from *view
	var chunk *pb.RangeResponse
	err := k.readAs(ctx, auth.ToRange(r), r.Serializable, keysOf(r), func(v *view) (err error) {
		from = v
		chunk, err = statemachine.Range(ctx, v, page)
		return err
	})
	if err != nil {
		return err
	}
	header, count, left := k.fill(chunk.Header), chunk.Count, chunk.Count
	if r.Limit > 0 {
		left = min(left, r.Limit)
	}
	more := left < count && !r.CountOnly
	if from.one[0] != nil {
		// A slow client must not keep one state alive.
		from = &view{k: k, moment: from.moment, patience: requestTimeout}
	}
	for left -= int64(len(chunk.Kvs)); left > 0 && chunk.More; left -= int64(len(chunk.Kvs)) {
		sent := int64(len(chunk.Kvs))
		page.Key = statemachine.SpanOf(chunk.Kvs[sent-1].Key, nil).End
		page.Limit = min(max(sent*chunkBytes/int64(proto.Size(chunk)), 1), 4*sent, maxChunkKeys, left)
		if err := send(&pb.RangeStreamResponse{RangeResponse: &pb.RangeResponse{Kvs: chunk.Kvs}}); err != nil {
			return err
		}
		if chunk, err = readChunk(ctx, from, page); errors.Is(err, errOvertaken) {
			return rpctypes.ErrGRPCCompacted
		} else if err != nil {
			return err
		}
	}
	return send(&pb.RangeStreamResponse{RangeResponse: &pb.RangeResponse{Header: header, Kvs: chunk.Kvs, Count: count, More: more}})
}

var errChunkTooLarge = errors.New("the chunk is too large")

// readChunk lowers the page's limit until its values fit: they may be far larger than the last chunk's.
func readChunk(ctx context.Context, from *view, page *pb.RangeRequest) (*pb.RangeResponse, error) {
	for ; ; page.Limit = max(page.Limit/8, 1) {
		var size atomic.Int64
		metered := statemachine.WithMeter(ctx, func(bytes int) error {
			if size.Add(int64(bytes)) > MaxChunkBytes && page.Limit > 1 {
				return errChunkTooLarge
			}
			return nil
		})
		if chunk, err := statemachine.Range(metered, from, page); !errors.Is(err, errChunkTooLarge) {
			return chunk, err
		}
	}
}

// submitAs submits c for the caller in ctx.
func (k *Keyspace) submitAs(ctx context.Context, need auth.Need, c *wire.Command) (*wire.Result, error) {
	if err := k.WaitOpen(ctx); err != nil {
		return nil, err
	}
	if statemachine.ReadsForReply(c) {
		return k.submitMetered(ctx, need, c)
	}
	return k.gate.Submit(ctx, need, c)
}

// readAs reads for the caller in ctx.
func (k *Keyspace) readAs(ctx context.Context, need auth.Need, serializable bool, touched keys, do func(*view) error) error {
	if err := k.WaitOpen(ctx); err != nil {
		return err
	}
	return k.gate.Do(ctx, need, func(epoch uint64) error { return k.read(ctx, epoch, serializable, touched, do) })
}

func addsData(c *wire.Command) bool {
	return c.GetPut() != nil || c.GetGrantLease() != nil || statemachine.AnyPut(c.GetTxn(), func(*pb.PutRequest) bool { return true })
}
