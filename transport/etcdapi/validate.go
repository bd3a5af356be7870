package etcdapi

import (
	"maps"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/keyspace"
	"github.com/flotilla-kv/flotilla/statemachine"
)

var (
	errTxnTooDeep   = status.Errorf(codes.InvalidArgument, "flotilla: txn request is nested more than %d deep", maxTxnDepth)
	errStreamSort   = status.Error(codes.Unimplemented, "RangeStream does not support custom sort orders")
	errStreamFilter = status.Error(codes.Unimplemented, "RangeStream does not support revision filters")
)

func checkRange(r *pb.RangeRequest) error {
	switch {
	case len(r.GetKey()) == 0:
		return rpctypes.ErrGRPCEmptyKey
	case r.SortOrder < pb.RangeRequest_NONE || r.SortOrder > pb.RangeRequest_DESCEND,
		r.SortTarget < pb.RangeRequest_KEY || r.SortTarget > pb.RangeRequest_VALUE:
		return rpctypes.ErrGRPCInvalidSortOption
	}
	return nil
}

func checkRangeStream(r *pb.RangeRequest) error {
	if err := checkRange(r); err != nil {
		return err
	}
	byKey := r.SortTarget == pb.RangeRequest_KEY && r.SortOrder == pb.RangeRequest_ASCEND
	switch {
	case r.SortOrder != pb.RangeRequest_NONE && !byKey:
		return errStreamSort
	case statemachine.Filtered(r):
		return errStreamFilter
	}
	return nil
}

func checkPut(r *pb.PutRequest) error {
	switch {
	case len(r.GetKey()) == 0:
		return rpctypes.ErrGRPCEmptyKey
	case r.IgnoreValue && len(r.Value) > 0:
		return rpctypes.ErrGRPCValueProvided
	case r.IgnoreLease && r.Lease != 0:
		return rpctypes.ErrGRPCLeaseProvided
	}
	return nil
}

func checkDelete(r *pb.DeleteRangeRequest) error {
	if len(r.GetKey()) == 0 {
		return rpctypes.ErrGRPCEmptyKey
	}
	return nil
}

func checkWriteSize(r proto.Message) error {
	if proto.Size(r) > maxWriteBytes {
		return rpctypes.ErrGRPCRequestTooLarge
	}
	return nil
}

func checkTxn(r *pb.TxnRequest) error {
	if err := checkTxnShape(r, maxTxnOps, 1); err != nil {
		return err
	}
	for _, branch := range [][]*pb.RequestOp{r.Success, r.Failure} {
		// One plain operation cannot conflict, and is what most Txns hold.
		if len(branch) > 1 || len(branch) == 1 && branch[0].GetRequestTxn() != nil {
			if _, err := writesOf(branch); err != nil {
				return err
			}
		}
	}
	if readOnly, _ := keyspace.Classify(r); readOnly {
		return nil
	}
	return checkWriteSize(r)
}

// checkTxnShape checks each operation alone. As in etcd, the longest of a Txn's three
// lists counts against the allowance of operations, and nested Txns get what is left.
func checkTxnShape(r *pb.TxnRequest, allowance, depth int) error {
	allowance -= max(len(r.GetCompare()), len(r.GetSuccess()), len(r.GetFailure()))
	if allowance < 0 {
		return rpctypes.ErrGRPCTooManyOps
	}
	if depth > maxTxnDepth {
		return errTxnTooDeep
	}
	for _, compare := range r.GetCompare() {
		if len(compare.GetKey()) == 0 {
			return rpctypes.ErrGRPCEmptyKey
		}
	}
	for _, branch := range [][]*pb.RequestOp{r.GetSuccess(), r.GetFailure()} {
		for _, op := range branch {
			if err := checkOp(op, allowance, depth); err != nil {
				return err
			}
		}
	}
	return nil
}

func checkOp(op *pb.RequestOp, allowance, depth int) error {
	switch op := op.GetRequest().(type) {
	case *pb.RequestOp_RequestRange:
		return checkRange(op.RequestRange)
	case *pb.RequestOp_RequestPut:
		return checkPut(op.RequestPut)
	case *pb.RequestOp_RequestDeleteRange:
		return checkDelete(op.RequestDeleteRange)
	case *pb.RequestOp_RequestTxn:
		return checkTxnShape(op.RequestTxn, allowance, depth+1)
	}
	return rpctypes.ErrGRPCKeyNotFound
}

// writes is everything that a branch of a Txn might put or delete.
type writes struct {
	puts    map[string]struct{}
	deletes []statemachine.SpanSet
}

// writesOf returns what a branch may write, and fails if it puts a key twice, or puts a key that it
// deletes. It misses the same cases as etcd, since clients may rely on them: a delete is not compared
// with the puts of nested Txns before it, and a delete that runs to the end of the key space is ignored.
func writesOf(branch []*pb.RequestOp) (writes, error) {
	var direct []statemachine.Span
	for _, op := range branch {
		if r := op.GetRequestDeleteRange(); r != nil {
			direct = append(direct, deletionOf(r))
		}
	}
	all := writes{puts: map[string]struct{}{}, deletes: []statemachine.SpanSet{statemachine.NewSpanSet(direct)}}
	for _, op := range branch {
		if nested := op.GetRequestTxn(); nested != nil {
			if err := all.addNested(nested); err != nil {
				return writes{}, err
			}
		}
	}
	for _, op := range branch {
		if r := op.GetRequestPut(); r != nil {
			if err := all.addPut(string(r.Key)); err != nil {
				return writes{}, err
			}
		}
	}
	return all, nil
}

// addNested adds the writes of a nested Txn. Its two branches may write the same keys, since only one will run.
func (w *writes) addNested(txn *pb.TxnRequest) error {
	success, err := writesOf(txn.Success)
	if err != nil {
		return err
	}
	failure, err := writesOf(txn.Failure)
	if err != nil {
		return err
	}
	maps.Copy(success.puts, failure.puts)
	for key := range success.puts {
		if err := w.addPut(key); err != nil {
			return err
		}
	}
	w.deletes = append(w.deletes, statemachine.NewSpanSet(slices.Concat(append(success.deletes, failure.deletes...)...)))
	return nil
}

func (w *writes) addPut(key string) error {
	_, taken := w.puts[key]
	if taken || slices.ContainsFunc(w.deletes, func(d statemachine.SpanSet) bool { return d.Covers([]byte(key), nil) }) {
		return rpctypes.ErrGRPCDuplicateKey
	}
	w.puts[key] = struct{}{}
	return nil
}

// deletionOf returns the span that r deletes. To match etcd's check it takes range_end literally, so "to the last key" is an empty span.
func deletionOf(r *pb.DeleteRangeRequest) statemachine.Span {
	if len(r.RangeEnd) == 0 {
		return statemachine.SpanOf(r.Key, nil)
	}
	return statemachine.Span{Start: r.Key, End: r.RangeEnd}
}
