package etcdapi

import (
	"errors"
	"slices"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/must"
)

type ops = []*pb.RequestOp

func put(key string) *pb.RequestOp { return putValue(key, nil) }

func putValue(key string, value []byte) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: []byte(key), Value: value}}}
}

func rangeOp(r *pb.RangeRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: r}}
}

func del(key, end string) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: &pb.DeleteRangeRequest{Key: []byte(key), RangeEnd: []byte(end)}}}
}

func nest(success, failure ops) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: &pb.TxnRequest{Success: success, Failure: failure}}}
}

func nestedTimes(n int) ops {
	var branch ops
	for range n {
		branch = ops{nest(branch, nil)}
	}
	return branch
}

func TestCheckTxn(t *testing.T) {
	gets := func(n int) ops { return slices.Repeat(ops{rangeOp(anyKey)}, n) }
	large := make([]byte, maxWriteBytes)
	for name, c := range map[string]struct {
		branch ops
		want   error
	}{
		"at the limit":             {gets(maxTxnOps), nil},
		"over the limit":           {gets(maxTxnOps + 1), rpctypes.ErrGRPCTooManyOps},
		"nested gets the rest":     {append(gets(99), nest(gets(28), gets(28))), nil},
		"nested over the rest":     {append(gets(99), nest(nil, gets(29))), rpctypes.ErrGRPCTooManyOps},
		"deep":                     {nestedTimes(maxTxnDepth - 1), nil},
		"too deep":                 {nestedTimes(maxTxnDepth), errTxnTooDeep},
		"no request":               {ops{{}}, rpctypes.ErrGRPCKeyNotFound},
		"no key":                   {ops{put("")}, rpctypes.ErrGRPCEmptyKey},
		"bad sort":                 {ops{rangeOp(&pb.RangeRequest{Key: []byte("k"), SortOrder: 3})}, rpctypes.ErrGRPCInvalidSortOption},
		"two puts":                 {ops{put("a"), put("a")}, rpctypes.ErrGRPCDuplicateKey},
		"put, then delete":         {ops{put("b"), del("a", "c")}, rpctypes.ErrGRPCDuplicateKey},
		"put at a delete's end":    {ops{put("c"), del("a", "c")}, nil},
		"put in a covering delete": {ops{del("a", "z"), del("b", "c"), put("d")}, rpctypes.ErrGRPCDuplicateKey},
		"open-ended delete":        {ops{del("a", "\x00"), put("a")}, nil},
		"two deletes":              {ops{del("a", ""), del("a", "c")}, nil},
		"both arms":                {ops{nest(ops{put("a")}, ops{put("a")})}, nil},
		"put or delete":            {ops{nest(ops{put("a")}, ops{del("a", "")})}, nil},
		"inside one arm":           {ops{nest(nil, ops{put("a"), put("a")})}, rpctypes.ErrGRPCDuplicateKey},
		"siblings":                 {ops{nest(ops{put("a")}, nil), nest(nil, ops{put("a")})}, rpctypes.ErrGRPCDuplicateKey},
		"nested delete":            {ops{put("a"), nest(nil, ops{nest(ops{del("a", "")}, nil)})}, rpctypes.ErrGRPCDuplicateKey},
		"large write":              {ops{putValue("k", large)}, rpctypes.ErrGRPCRequestTooLarge},
		"large read":               {ops{rangeOp(&pb.RangeRequest{Key: large})}, nil},
	} {
		for _, txn := range []*pb.TxnRequest{{Success: c.branch}, {Failure: c.branch}} {
			if got := checkTxn(txn); !errors.Is(got, c.want) {
				t.Errorf("%s: got %v, want %v", name, got, c.want)
			}
		}
	}
}

func TestSizeLimits(t *testing.T) {
	kv := pb.NewKVClient(serve(t, &fakeNode{}, Options{}).dial())
	for size, want := range map[int]codes.Code{maxWriteBytes - 1: codes.OK, maxWriteBytes: codes.InvalidArgument, maxMessageBytes: codes.ResourceExhausted} {
		if _, err := kv.Put(t.Context(), &pb.PutRequest{Key: []byte("k"), Value: make([]byte, size)}); status.Code(err) != want {
			t.Errorf("a value of %d bytes: got %v, want %v", size, err, want)
		}
	}
}

func FuzzCheckTxn(f *testing.F) {
	f.Add(must.Get(proto.Marshal(&pb.TxnRequest{Success: ops{put("a"), del("b", "\x00"), nest(ops{put("c")}, ops{{}})}})))
	f.Fuzz(func(t *testing.T, encoded []byte) {
		var txn pb.TxnRequest
		if proto.Unmarshal(encoded, &txn) != nil {
			return
		}
		if err := checkTxn(&txn); err != nil && status.Code(err) != codes.InvalidArgument {
			t.Errorf("got %v", err)
		}
	})
}
