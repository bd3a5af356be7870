package statemachine

import (
	"context"
	"math"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/wire"
)

// MaxWriteReply is the largest reply that a write may have, as Source.Size counts it (K4).
const MaxWriteReply = 128 << 20

// ReadsForReply reports whether the reply to c can hold keys or values.
func ReadsForReply(c *wire.Command) bool {
	return c.GetPut().GetPrevKv() || c.GetDeleteRange().GetPrevKv() || txnReadsForReply(c.GetTxn())
}

func txnReadsForReply(txn *pb.TxnRequest) bool {
	reads := func(op *pb.RequestOp) bool {
		return op.GetRequestRange() != nil || op.GetRequestPut().GetPrevKv() || op.GetRequestDeleteRange().GetPrevKv() ||
			txnReadsForReply(op.GetRequestTxn())
	}
	return slices.ContainsFunc(txn.GetSuccess(), reads) || slices.ContainsFunc(txn.GetFailure(), reads)
}

// Size implements Source.
func (rd *Reader) Size(_ context.Context, r *pb.RangeRequest) (keys, bytes int64, _ error) {
	revision := rd.revision
	if r.Revision > 0 {
		revision = r.Revision
	}
	if revision < rd.compacted {
		return 0, 0, rpctypes.ErrGRPCCompacted
	}
	span := SpanOf(r.Key, r.RangeEnd)
	if span.Empty() || r.CountOnly {
		return 0, 0, nil
	}
	start, end := span.inTree()
	items := rd.index.Ascend(start, end)
	if r.SortTarget == pb.RangeRequest_KEY && r.SortOrder == pb.RangeRequest_DESCEND {
		items = rd.index.Descend(start, end)
	}
	candidates := matching(items, r, revision)
	byValue := r.SortTarget == pb.RangeRequest_VALUE
	if r.SortTarget != pb.RangeRequest_KEY && !byValue && r.Limit > 0 {
		candidates = slices.Values(lowest(r, candidates, int(min(r.Limit, math.MaxInt32))))
	}
	var largest int64
	for p := range candidates {
		cost := int64(p.cost(!r.KeysOnly || byValue))
		keys, bytes, largest = keys+1, bytes+cost, max(largest, cost)
		if keys == r.Limit && !byValue {
			break
		}
	}
	if 0 < r.Limit && r.Limit < keys {
		// The index cannot tell which values sort first.
		return r.Limit, min(bytes, r.Limit*largest), nil
	}
	return keys, bytes, nil
}

// Size implements Source. Part reads a key from the source even if the draft hides it, so both count.
func (d *draft) Size(ctx context.Context, r *pb.RangeRequest) (keys, bytes int64, err error) {
	if len(d.changes) == 0 || r.CountOnly {
		return d.Source.Size(ctx, r)
	}
	changed := d.within(r.Key, r.RangeEnd)
	wider := cloneRange(r)
	wider.Limit = widen(r.Limit, int64(len(changed)))
	keys, bytes, err = d.Source.Size(ctx, wider)
	for _, c := range changed {
		if !IsDeletion(c.kv) {
			keys, bytes = keys+1, bytes+int64(keyOverhead+len(c.kv.Key)+len(c.kv.Value))
		}
	}
	return keys, bytes, err
}
