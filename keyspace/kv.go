package keyspace

import (
	"context"
	"errors"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/keyspace/auth"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// A stream's chunks start small, since the size of the values is unknown, and grow towards chunkBytes.
	firstChunkKeys = 10
	maxChunkKeys   = 4096
	chunkBytes     = 1 << 20
	// MaxChunkBytes bounds each chunk of a RangeStream but the first, whose memory is charged to the caller like that of any read.
	MaxChunkBytes = 4 << 20

	// usualReplyBytes plus the size of the request is what a write first reserves for its reply.
	usualReplyBytes = 32 << 10
)

// kvService serves etcd's KV calls. Each takes a request that has been
// validated, and checks the permissions of the caller in its context.
type kvService struct {
	gate      *auth.Gate
	revisions *revisionTracker
	records   *recordCache
	reader    *reader
}

// Put is etcd's call.
func (s *kvService) Put(ctx context.Context, r *pb.PutRequest) (*pb.PutResponse, error) {
	result, err := s.write(ctx, auth.ToPut(r), &wire.Command{Op: &wire.Command_Put{Put: r}})
	if err != nil {
		return nil, err
	}
	return &pb.PutResponse{Header: s.revisions.Header(result.Revision), PrevKv: result.PrevKv}, nil
}

// DeleteRange is etcd's call.
func (s *kvService) DeleteRange(ctx context.Context, r *pb.DeleteRangeRequest) (*pb.DeleteRangeResponse, error) {
	result, err := s.write(ctx, auth.ToDelete(r), &wire.Command{Op: &wire.Command_DeleteRange{DeleteRange: r}})
	if err != nil {
		return nil, err
	}
	s.revisions.fillHeader(result.DeleteRange.Header)
	return result.DeleteRange, nil
}

// Txn is etcd's call.
func (s *kvService) Txn(ctx context.Context, r *pb.TxnRequest) (resp *pb.TxnResponse, err error) {
	if readOnly, serializable := Classify(r); readOnly {
		err = s.read(ctx, auth.ToTxn(r), serializable, statemachine.TxnSpans(r), func(v *view) (err error) {
			resp, err = statemachine.ReadTxn(ctx, v, r)
			return err
		})
	} else {
		var result *wire.Result
		result, err = s.write(ctx, auth.ToTxn(r), &wire.Command{Op: &wire.Command_Txn{Txn: r}})
		resp = result.GetTxn()
	}
	if err != nil {
		return nil, err
	}
	s.revisions.fillHeader(resp.Header)
	return resp, nil
}

// Classify reports whether txn holds only Range operations, and so needs no write, and if so whether all are serializable.
func Classify(txn *pb.TxnRequest) (readOnly, serializable bool) {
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
func (s *kvService) Range(ctx context.Context, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	resp, _, err := s.readPage(ctx, r, r)
	return resp, err
}

// readPage reads page, which is r or its first keys, and also returns the view that it came from.
func (s *kvService) readPage(ctx context.Context, r, page *pb.RangeRequest) (resp *pb.RangeResponse, from *view, err error) {
	keys := func(yield func(key, rangeEnd []byte) bool) { yield(r.Key, r.RangeEnd) }
	err = s.read(ctx, auth.ToRange(r), r.Serializable, keys, func(v *view) (err error) {
		from = v
		resp, err = statemachine.Range(ctx, v, page)
		return err
	})
	if err != nil {
		return nil, nil, err
	}
	s.revisions.fillHeader(resp.Header)
	return resp, from, nil
}

// RangeStream is etcd's call, for a request with no sort and no filter. All
// chunks are of one revision, and only the last has the header and the count.
func (s *kvService) RangeStream(ctx context.Context, r *pb.RangeRequest, send func(*pb.RangeStreamResponse) error) error {
	page := &pb.RangeRequest{Key: r.Key, RangeEnd: r.RangeEnd, Revision: r.Revision, KeysOnly: r.KeysOnly, CountOnly: r.CountOnly}
	if page.Limit = firstChunkKeys; r.Limit > 0 {
		page.Limit = min(page.Limit, r.Limit)
	}
	chunk, from, err := s.readPage(ctx, r, page)
	if err != nil {
		return err
	}
	header, count, left := chunk.Header, chunk.Count, chunk.Count
	if r.Limit > 0 {
		left = min(left, r.Limit)
	}
	more := left < count && !r.CountOnly
	if from.mode == unsplit {
		// An unsplit view pins a whole state, which a slow client would keep in memory. Read later chunks by revision instead.
		from = &view{mode: atRevision, readRevision: from.readRevision, router: from.router, timeout: requestTimeout}
	}
	for left -= int64(len(chunk.Kvs)); left > 0 && chunk.More; left -= int64(len(chunk.Kvs)) {
		sent := int64(len(chunk.Kvs))
		page.Key = statemachine.SpanOf(chunk.Kvs[sent-1].Key, nil).End
		page.Limit = min(max(sent*chunkBytes/int64(proto.Size(chunk)), 1), 4*sent, maxChunkKeys, left)
		if err := send(&pb.RangeStreamResponse{RangeResponse: &pb.RangeResponse{Kvs: chunk.Kvs}}); err != nil {
			return err
		}
		if from.mode == localOnly {
			// The old states may be gone by the time that a slow client asks for more.
			from.states, _ = s.reader.localStates(func(yield func(key, rangeEnd []byte) bool) { yield(page.Key, page.RangeEnd) })
		}
		if chunk, err = readChunk(ctx, from, page); errors.Is(err, errViewCompacted) {
			return rpctypes.ErrGRPCCompacted
		} else if err != nil {
			return err
		}
	}
	return send(&pb.RangeStreamResponse{RangeResponse: &pb.RangeResponse{Header: header, Kvs: chunk.Kvs, Count: count, More: more}})
}

var errChunkTooLarge = errors.New("the chunk is too large")

// readChunk reads page, and lowers its limit until the chunk fits in MaxChunkBytes: values may be far larger than in the last chunk.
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

// read authorizes the caller and runs a read, again if the permissions have changed meanwhile.
func (s *kvService) read(ctx context.Context, need auth.Need, serializable bool, spans keySpans, run func(*view) error) error {
	if err := s.records.WaitOpen(ctx); err != nil {
		return err
	}
	return s.gate.Do(ctx, need, func(epoch uint64) error {
		if serializable {
			return s.reader.readSerializable(ctx, epoch, spans, run)
		}
		return s.reader.readLinearizable(ctx, epoch, run)
	})
}

// write runs a client's write. If the reply can hold keys, its memory is first charged to the meter in ctx. A write whose reply would
// be larger changes nothing and reports the size, and is tried again. So an error from the meter means that nothing was written (K4).
func (s *kvService) write(ctx context.Context, need auth.Need, c *wire.Command) (*wire.Result, error) {
	if err := s.records.WaitOpen(ctx); err != nil {
		return nil, err
	}
	if !statemachine.ReadsForReply(c) {
		return s.gate.Submit(ctx, need, c)
	}
	// Measure a copy: passing c to proto.Size would make every Put's command escape to the heap.
	for paid, limit := int64(0), int64(usualReplyBytes+proto.Size(&wire.Command{Op: c.Op})); ; {
		if err := statemachine.Charge(ctx, int(limit-paid)); err != nil {
			return nil, err
		}
		result, err := s.gate.Submit(ctx, need, &wire.Command{MaxReplyBytes: limit, Op: c.Op})
		if result.GetFailure() != wire.Failure_LARGE_REPLY {
			return result, err
		}
		if result.ReplyBytes > statemachine.MaxWriteReply {
			return nil, status.Errorf(codes.ResourceExhausted, "flotilla: nothing was written, because the reply would take %d MiB and a write's may take %d MiB; "+
				"leave out prev_kv, read the keys in a call of their own, or write fewer keys at a time", (result.ReplyBytes-1)>>20+1, statemachine.MaxWriteReply>>20)
		}
		// Reserve an eighth extra, since the keys may grow before the next attempt.
		paid, limit = limit, min(result.ReplyBytes+result.ReplyBytes/8, statemachine.MaxWriteReply)
	}
}
