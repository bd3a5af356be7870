package statemachine

import (
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/flotilla-kv/flotilla/wire"
)

// MaxWriteReply is the largest reply that a write may have, as Source.Size counts it (K4).
const MaxWriteReply = 128 << 20

// maxUnsizedReply limits the reply to a command with no MaxReplyBytes. Above it the reply is dropped, but the writes apply.
const maxUnsizedReply = 256 << 20

// Evaluation computes the changes and the reply of a Put, DeleteRange or Txn, and writes nothing. The Applier and
// the commit coordinator both use it.
type Evaluation struct {
	Source Source
	// Next is the revision that the changes take.
	Next int64
	// CheckLease returns a failure unless key may be attached to the lease.
	CheckLease func(id int64, key []byte) wire.Failure

	// skipReply leaves out the reads that only the reply needs.
	skipReply bool
	// readOnly lifts maxUnsizedReply, since the caller's meter limits the reply to a read.
	readOnly bool
}

// Run evaluates c into res, and returns its changes in order. If the command fails, res says so. An error means
// that the source could not be read.
func (e Evaluation) Run(ctx context.Context, c *wire.Command, res *wire.Result) ([]*wire.Change, error) {
	v := evaluator{Evaluation: e, overlay: overlay{Source: e.Source, next: e.Next}, maxReplyBytes: c.MaxReplyBytes}
	var err error
	switch op := c.Op.(type) {
	case *wire.Command_Put:
		res.PrevKv, err = v.put(ctx, op.Put)
	case *wire.Command_DeleteRange:
		res.DeleteRange, err = v.deleteRange(ctx, op.DeleteRange)
	case *wire.Command_Txn:
		if res.Txn, err = v.txn(ctx, op.Txn); err == nil {
			res.Txn.Header = v.header()
		}
	default:
		err = &commandError{failure: wire.Failure_UNKNOWN_COMMAND}
	}
	changes := v.overlay.changes
	failed, isOutcome := errors.AsType[*commandError](err)
	switch {
	case isOutcome:
		res.Revision, res.Failure, res.Lost = e.Source.Revision(), failed.failure, failed.lost
		return nil, nil
	case err != nil:
		return nil, err
	case v.oversized():
		res.PrevKv, res.DeleteRange, res.Txn = nil, nil, nil
		res.Revision, res.Failure, res.ReplyBytes = e.Source.Revision(), wire.Failure_LARGE_REPLY, v.replyBytes
		return nil, nil
	case v.replyErr != nil:
		// Replicas that skip the reply apply the changes, so this one must too.
		res.PrevKv, res.DeleteRange, res.Txn = nil, nil, nil
		res.Failure, res.Lost = v.replyErr.failure, v.replyErr.lost
		if len(changes) > 0 && res.Failure == wire.Failure_VALUE_LOST {
			res.Failure = wire.Failure_REPLY_LOST
		}
	}
	res.Revision = v.overlay.Revision()
	return changes, nil
}

// ReadTxn answers a Txn that holds no Put and no DeleteRange.
func ReadTxn(ctx context.Context, src Source, txn *pb.TxnRequest) (*pb.TxnResponse, error) {
	var res wire.Result
	if _, err := (Evaluation{Source: remoteSource{src}, readOnly: true}).Run(ctx, &wire.Command{Op: &wire.Command_Txn{Txn: txn}}, &res); err != nil {
		return nil, err
	}
	return res.Txn, Err(&res)
}

type evaluator struct {
	Evaluation
	overlay overlay
	// replyErr is the error of a read that only the reply needed.
	replyErr                  *commandError
	replyBytes, maxReplyBytes int64
}

func (v *evaluator) oversized() bool { return v.maxReplyBytes > 0 && v.replyBytes > v.maxReplyBytes }

func (v *evaluator) header() *pb.ResponseHeader {
	return &pb.ResponseHeader{Revision: v.overlay.Revision()}
}

// txn runs operations against the overlay, but compares against the source: even nested compares see the state before the request.
func (v *evaluator) txn(ctx context.Context, txn *pb.TxnRequest) (*pb.TxnResponse, error) {
	resp := &pb.TxnResponse{Header: &pb.ResponseHeader{}, Succeeded: true}
	branch := txn.Success
	for _, c := range txn.Compare {
		ok, err := holds(ctx, v.Source, c)
		if err != nil {
			return nil, err
		}
		if !ok {
			resp.Succeeded, branch = false, txn.Failure
			break
		}
	}
	resp.Responses = make([]*pb.ResponseOp, len(branch))
	for i, op := range branch {
		var err error
		if resp.Responses[i], err = v.operation(ctx, op); err != nil {
			return nil, err
		}
	}
	return resp, nil
}

func (v *evaluator) operation(ctx context.Context, op *pb.RequestOp) (*pb.ResponseOp, error) {
	switch op := op.Request.(type) {
	case *pb.RequestOp_RequestRange:
		resp, err := v.rangeKeys(ctx, op.RequestRange)
		return &pb.ResponseOp{Response: &pb.ResponseOp_ResponseRange{ResponseRange: resp}}, err
	case *pb.RequestOp_RequestPut:
		prev, err := v.put(ctx, op.RequestPut)
		resp := &pb.PutResponse{Header: v.header(), PrevKv: prev}
		return &pb.ResponseOp{Response: &pb.ResponseOp_ResponsePut{ResponsePut: resp}}, err
	case *pb.RequestOp_RequestDeleteRange:
		resp, err := v.deleteRange(ctx, op.RequestDeleteRange)
		return &pb.ResponseOp{Response: &pb.ResponseOp_ResponseDeleteRange{ResponseDeleteRange: resp}}, err
	case *pb.RequestOp_RequestTxn:
		resp, err := v.txn(ctx, op.RequestTxn)
		return &pb.ResponseOp{Response: &pb.ResponseOp_ResponseTxn{ResponseTxn: resp}}, err
	}
	return nil, errKeyNotFound
}

func (v *evaluator) rangeKeys(ctx context.Context, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	// Inside a Txn, etcd also checks a negative revision against the compaction point.
	if r.Revision != 0 {
		if err := checkRevision(v.Source, r.Revision); err != nil {
			return nil, err
		}
	}
	src := v.Source
	if r.Revision <= 0 {
		src = &v.overlay
	}
	resp, err := v.readForReply(ctx, src, r)
	if resp != nil {
		resp.Header.Revision = v.overlay.Revision()
	}
	return resp, err
}

// readForReply makes a read that only the reply needs. It returns nil if the reply is skipped, lost or too large.
func (v *evaluator) readForReply(ctx context.Context, src Source, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	if v.maxReplyBytes > 0 {
		// Replicas that skip the reply measure it too, or they would apply what the others refuse.
		_, bytes, err := src.Size(ctx, partFor(r))
		if err != nil {
			return nil, err
		}
		v.replyBytes += bytes
	} else if v.replyBytes > maxUnsizedReply && !v.readOnly {
		v.replyErr = &commandError{failure: wire.Failure_REPLY_TOO_LARGE}
	}
	if v.skipReply || v.replyErr != nil || v.oversized() {
		return nil, nil
	}
	resp, err := Range(ctx, src, r)
	if unlisted, ok := errors.AsType[*unlistedError](err); ok {
		err = lostError([]byte(clientKey(unlisted.record.Key)))
	}
	if lost := asLost(err); lost != nil {
		v.replyErr = lost
		return nil, nil
	}
	if v.maxReplyBytes == 0 {
		for _, kv := range resp.GetKvs() {
			v.replyBytes += int64(keyOverhead + len(kv.Key) + len(kv.Value))
		}
	}
	return resp, err
}

// previous returns the keys that a write is about to replace. They have values only if forReply is set and the
// reply is still being built.
func (v *evaluator) previous(ctx context.Context, key, rangeEnd []byte, forReply bool) ([]*mvccpb.KeyValue, error) {
	if forReply {
		resp, err := v.readForReply(ctx, &v.overlay, &pb.RangeRequest{Key: key, RangeEnd: rangeEnd})
		// A command that will be refused for its reply's size need not list the keys of a span.
		if resp != nil || err != nil || v.oversized() && len(rangeEnd) > 0 {
			return resp.GetKvs(), err
		}
	}
	part, err := v.overlay.Part(ctx, &pb.RangeRequest{Key: key, RangeEnd: rangeEnd, KeysOnly: true})
	return part.GetKvs(), err
}

func (v *evaluator) put(ctx context.Context, p *pb.PutRequest) (prevKV *mvccpb.KeyValue, err error) {
	if p.Lease != 0 {
		if f := v.CheckLease(p.Lease, p.Key); f != wire.Failure_NO_FAILURE {
			return nil, &commandError{failure: f}
		}
	}
	var found []*mvccpb.KeyValue
	if p.IgnoreValue {
		var part *pb.RangeResponse
		part, err = v.overlay.Part(ctx, &pb.RangeRequest{Key: p.Key})
		found = part.GetKvs()
	} else {
		found, err = v.previous(ctx, p.Key, nil, p.PrevKv)
	}
	if err != nil {
		return nil, err
	}

	kv := &mvccpb.KeyValue{Key: p.Key, Value: p.Value, Lease: p.Lease, CreateRevision: v.Next, Version: 1}
	if len(found) == 0 {
		if p.IgnoreValue || p.IgnoreLease {
			return nil, errKeyNotFound
		}
		v.overlay.add(kv)
		return nil, nil
	}
	prev := found[0]
	kv.CreateRevision, kv.Version = prev.CreateRevision, prev.Version+1
	if p.IgnoreValue {
		kv.Value = prev.Value
	}
	if p.IgnoreLease {
		kv.Lease = prev.Lease
	}
	v.overlay.add(kv)
	if !p.PrevKv {
		return nil, nil
	}
	return prev, nil
}

func (v *evaluator) deleteRange(ctx context.Context, d *pb.DeleteRangeRequest) (*pb.DeleteRangeResponse, error) {
	found, err := v.previous(ctx, d.Key, d.RangeEnd, d.PrevKv)
	if err != nil {
		return nil, err
	}
	for i, prev := range found {
		v.overlay.add(&mvccpb.KeyValue{Key: prev.Key}).Adjacent = i > 0
	}
	resp := &pb.DeleteRangeResponse{Header: v.header(), Deleted: int64(len(found))}
	if d.PrevKv {
		resp.PrevKvs = found
	}
	return resp, nil
}
