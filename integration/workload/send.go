package workload

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
)

// send makes the call that r stands for.
func (r request) send(ctx context.Context, kv pb.KVClient) (_ reply, revision int64, _ error) {
	txn := &pb.TxnRequest{Success: r.ops(r.then), Failure: r.ops(r.otherwise)}
	for _, g := range r.guards {
		txn.Compare = append(txn.Compare, &pb.Compare{
			Key: []byte(g.keys.start), RangeEnd: []byte(g.keys.end),
			Target: pb.Compare_MOD, Result: pb.Compare_LESS, TargetUnion: &pb.Compare_ModRevision{ModRevision: g.before},
		})
	}
	if len(r.guards) == 0 && len(r.then) == 1 {
		res, header, err := sendAlone(ctx, kv, txn.Success[0])
		return reply{true, []result{res}}, header.GetRevision(), err
	}
	resp, err := kv.Txn(ctx, txn)
	out := reply{succeeded: resp.GetSucceeded()}
	for _, op := range resp.GetResponses() {
		switch {
		case op.GetResponseRange() != nil:
			out.results = append(out.results, rangeResult(op.GetResponseRange()))
		case op.GetResponsePut() != nil:
			out.results = append(out.results, putResult(op.GetResponsePut()))
		default:
			out.results = append(out.results, deleteResult(op.GetResponseDeleteRange()))
		}
	}
	return out, resp.GetHeader().GetRevision(), err
}

func sendAlone(ctx context.Context, kv pb.KVClient, op *pb.RequestOp) (result, *pb.ResponseHeader, error) {
	switch {
	case op.GetRequestRange() != nil:
		resp, err := kv.Range(ctx, op.GetRequestRange())
		return rangeResult(resp), resp.GetHeader(), err
	case op.GetRequestPut() != nil:
		resp, err := kv.Put(ctx, op.GetRequestPut())
		return putResult(resp), resp.GetHeader(), err
	default:
		resp, err := kv.DeleteRange(ctx, op.GetRequestDeleteRange())
		return deleteResult(resp), resp.GetHeader(), err
	}
}

func (r request) ops(steps []step) (ops []*pb.RequestOp) {
	for _, s := range steps {
		key, end, op := []byte(s.keys.start), []byte(s.keys.end), &pb.RequestOp{}
		switch s.verb {
		case get:
			op.Request = &pb.RequestOp_RequestRange{RequestRange: &pb.RangeRequest{
				Key: key, RangeEnd: end, Revision: s.revision, Limit: s.limit, Serializable: r.serializable,
			}}
		case put:
			op.Request = &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: key, Value: []byte(s.value), Lease: s.lease, PrevKv: true}}
		default:
			op.Request = &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: &pb.DeleteRangeRequest{Key: key, RangeEnd: end, PrevKv: true}}
		}
		ops = append(ops, op)
	}
	return ops
}

func rangeResult(r *pb.RangeResponse) result { return result{r.GetCount(), recordsOf(r.GetKvs()...)} }

func deleteResult(r *pb.DeleteRangeResponse) result {
	return result{r.GetDeleted(), recordsOf(r.GetPrevKvs()...)}
}

func putResult(r *pb.PutResponse) result {
	if r.GetPrevKv() == nil {
		return result{}
	}
	return result{1, recordsOf(r.PrevKv)}
}

func recordsOf(kvs ...*mvccpb.KeyValue) (records []record) {
	for _, kv := range kvs {
		records = append(records, record{
			string(kv.GetKey()), string(kv.GetValue()), kv.GetCreateRevision(), kv.GetModRevision(), kv.GetVersion(), kv.GetLease(),
		})
	}
	return records
}
