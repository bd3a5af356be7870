package keyspace

import (
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/keyspace/auth"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// usualReplyBytes, and as much again as the request, is what a write first reserves for its reply.
const usualReplyBytes = 32 << 10

// submitMetered submits a write whose reply holds keys. The caller's meter pays
// for the reply first. A write that needs more changes nothing and says how
// much, so the meter's error, too, means that nothing has been written (K4).
func (k *Keyspace) submitMetered(ctx context.Context, need auth.Need, c *wire.Command) (result *wire.Result, err error) {
	// Measuring c itself would move every put's command to the heap.
	for paid, limit := int64(0), int64(usualReplyBytes+proto.Size(&wire.Command{Op: c.Op})); ; {
		if err := statemachine.Charge(ctx, int(limit-paid)); err != nil {
			return nil, err
		}
		err = k.gate.Do(ctx, need, func(epoch uint64) (err error) {
			result, err = k.Submit(ctx, &wire.Command{AccessEpoch: epoch, MaxReplyBytes: limit, Op: c.Op})
			return err
		})
		if result.GetFailure() != wire.Failure_LARGE_REPLY {
			return result, err
		}
		if result.ReplyBytes > statemachine.MaxWriteReply {
			return nil, status.Errorf(codes.ResourceExhausted, "flotilla: nothing was written, because the reply would take %d MiB and a write's may take %d MiB; "+
				"leave out prev_kv, read the keys in a call of their own, or write fewer keys at a time", (result.ReplyBytes-1)>>20+1, statemachine.MaxWriteReply>>20)
		}
		// The keys may grow before the next attempt.
		paid, limit, result = limit, min(result.ReplyBytes+result.ReplyBytes/8, statemachine.MaxWriteReply), nil
	}
}

// Size implements statemachine.Source.
func (v *view) Size(ctx context.Context, r *pb.RangeRequest) (keys, bytes int64, _ error) {
	revision := v.revision
	if r.Revision > 0 {
		revision = r.Revision
	}
	query := &wire.ReadRequest{Revision: revision, Query: &wire.ReadRequest_Size{Size: r}}
	span := statemachine.SpanOf(r.Key, r.RangeEnd)
	// Like Part, this stops at the range in which the limit is passed.
	stops := r.Limit > 0 && r.SortTarget == pb.RangeRequest_KEY && r.SortOrder != pb.RangeRequest_DESCEND
	for more := !span.Empty(); more && (!stops || keys < r.Limit); {
		answer, err := v.readRange(ctx, span, query)
		if errors.Is(err, rpctypes.ErrGRPCCompacted) {
			return 0, 0, errOvertaken
		} else if err != nil {
			return 0, 0, err
		}
		keys, bytes = keys+answer.PartKeys, bytes+answer.PartBytes
		span, more = beyond(span, answer.Desc)
	}
	return keys, bytes, nil
}

// refuseLarge tells another node what to reserve before it asks again.
func refuseLarge(ctx context.Context, state *statemachine.State, request *wire.ReadRequest) (*wire.ReadResponse, error) {
	refusal := &wire.ReadResponse{Refusal: wire.Failure_LARGE_REPLY}
	if request.GetPart() == nil {
		return refusal, nil
	}
	query := proto.CloneOf(request)
	query.Query = &wire.ReadRequest_Size{Size: request.GetPart()}
	size, err := state.Answer(ctx, query)
	refusal.PartBytes = size.GetPartBytes()
	return refusal, err
}
