package differential

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/integration/cluster"
)

var rangeStream = sibling(&pb.RangeRequest{}, "RangeStream")

// TestKV guards R2, R3 and R4 on the split store.
func TestKV(t *testing.T) {
	scenario(t, func(p *pair) {
		p.repeat(1200, func() {
			switch {
			case p.oneIn(60):
				p.compact()
			case p.oneIn(12):
				p.doMethod(rangeStream, p.streamRequest())
			default:
				p.do(p.kvRequest())
			}
		})
		p.compareContents()
	})
}

func TestKVEdges(t *testing.T) {
	scenario(t, func(p *pair) {
		p.compareContents()
		p.do(&pb.CompactionRequest{Revision: -1}, &pb.CompactionRequest{}, &pb.CompactionRequest{}, &pb.CompactionRequest{Revision: 2})
		p.split()
		malformedRequests(p)
		repeatedKeys(p)
		operationLimits(p)
		sizeLimits(p)
		longListings(p)
		p.compareContents()
		if cluster.SystemUnderTest() != cluster.Etcd {
			keepingADeletedKey(p)
		}
	})
}

// keepingADeletedKey sends what makes etcd panic to the system under test alone, which must refuse it whole.
func keepingADeletedKey(p *pair) {
	key := []byte("b/1")
	p.do(put("b/1", "kept", 0))
	for _, keep := range []*pb.PutRequest{{Key: key, IgnoreValue: true}, {Key: key, IgnoreLease: true}} {
		request := txn(del("a", "\x00"), keep)
		if err := p.call(p.routes().got, methodFor(request), request).err; status.Code(err) != codes.InvalidArgument {
			p.Errorf("Txn {%v}: %v, want InvalidArgument", request, err)
		}
		p.compareContents()
	}
}

func malformedRequests(p *pair) {
	key := []byte("a/1")
	p.do(put("a/1", "v", 0))
	for _, request := range []proto.Message{
		put("", "v", 0), get("", "z"), del("", "z"), put("a/1", "v", 404),
		&pb.PutRequest{Key: key, Value: key, IgnoreValue: true},
		&pb.PutRequest{Key: key, Lease: 1, IgnoreLease: true},
		&pb.PutRequest{Key: []byte("missing"), IgnoreValue: true},
		&pb.PutRequest{Key: []byte("missing"), IgnoreLease: true},
		&pb.RangeRequest{Key: key, SortOrder: 9},
		&pb.RangeRequest{Key: key, SortTarget: 9},
		&pb.RangeRequest{Key: key, Revision: 1000},
		&pb.TxnRequest{},
		&pb.TxnRequest{Success: []*pb.RequestOp{{}}},
		&pb.TxnRequest{Compare: []*pb.Compare{{}}},
		&pb.TxnRequest{Compare: []*pb.Compare{{Key: key, Result: 9}}},
		&pb.TxnRequest{Compare: []*pb.Compare{{Key: key, Target: 9}}},
		&pb.TxnRequest{Compare: []*pb.Compare{{Key: key, Target: pb.Compare_MOD, TargetUnion: &pb.Compare_Version{Version: 1}}}},
	} {
		notTaken := &pb.TxnRequest{Failure: []*pb.RequestOp{op(request)}}
		p.do(request, txn(request), txn(put("c/7", "first", 0), txn(request)), notTaken)
	}
}

func repeatedKeys(p *pair) {
	write, erase, eraseOnward := put("b/1", "v", 0), del("a", "c"), del("a", "\x00")
	bothArms := &pb.TxnRequest{Success: txn(write).Success, Failure: txn(write).Success}
	for _, request := range []proto.Message{
		txn(write, write), txn(write, erase), txn(erase, write), txn(erase, erase), txn(write, del("b/1", "")),
		txn(bothArms), txn(bothArms, write), txn(txn(write), txn(write)), txn(txn(erase), txn(write)),
		// etcd lets these change a key twice in one revision.
		txn(txn(write), txn(erase)), txn(write, eraseOnward), txn(eraseOnward, write, get("a", "z")),
	} {
		p.do(put("b/1", "before", 0), request, get("a", "z"))
	}
}

func operationLimits(p *pair) {
	puts := func(prefix string, count int) []*pb.RequestOp {
		ops := make([]*pb.RequestOp, count)
		for i := range ops {
			ops[i] = op(put(fmt.Sprintf("%s/%03d", prefix, i), "v", 0))
		}
		return ops
	}
	compares := func(count int) []*pb.Compare { return slices.Repeat([]*pb.Compare{{Key: []byte("missing")}}, count) }
	for _, count := range []int{128, 129} {
		p.do(
			&pb.TxnRequest{Compare: compares(count)},
			&pb.TxnRequest{Failure: puts("a", count)},
			&pb.TxnRequest{Compare: compares(128), Success: puts("a", count), Failure: puts("c", 128)},
			&pb.TxnRequest{Success: append(puts("b", 99), op(&pb.TxnRequest{Success: puts("c", count-100)}))},
		)
	}
	nested := txn(put("a/1", "deep", 0))
	for range 20 {
		nested = txn(nested)
	}
	p.do(nested)
}

func sizeLimits(p *pair) {
	const requestLimit = 1536 << 10
	for _, size := range []int{requestLimit - 1000, requestLimit + 1, 2<<20 + 1} {
		half := strings.Repeat("v", size/2+1)
		p.do(put("a/big", half+half, 0), txn(put("a/big", half, 0), put("c/big", half, 0)), put(half+half, "long key", 0))
	}
	p.compareContents()
	p.do(del("a/big", ""), del("c/big", ""), del("v", "w"))
}

// longListings reads more keys than one RangeStream chunk holds.
func longListings(p *pair) {
	for _, limit := range []int64{0, 1, 10, 11, 30, 254, 1000} {
		request := &pb.RangeRequest{Key: []byte("a"), RangeEnd: []byte("d"), Limit: limit, KeysOnly: limit%2 == 0}
		p.do(request)
		p.doMethod(rangeStream, request)
	}
}
