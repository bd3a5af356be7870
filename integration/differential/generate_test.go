package differential

import (
	"bytes"
	"fmt"
	"math"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"
)

// everything, as both key and range end, names all keys.
var everything = []byte{0}

func pick[T any](p *pair, choices ...T) T { return choices[p.IntN(len(choices))] }

func (p *pair) oneIn(n int) bool { return p.IntN(n) == 0 }

// key draws from few enough keys that requests meet.
func (p *pair) key() []byte {
	switch {
	case p.oneIn(150):
		return nil
	case p.oneIn(8):
		return []byte(pick(p, "\x00", "a", "a/", "a/1\x00", "a/10", "b", "é", "\xff", "\xff\xff"))
	}
	return fmt.Appendf(nil, "%c/%d", 'a'+p.IntN(3), p.IntN(8))
}

// span is one key, a prefix, an interval (perhaps empty or inverted), or open-ended.
func (p *pair) span() (key, end []byte) {
	switch p.IntN(10) {
	case 0, 1, 2:
		return p.key(), nil
	case 3, 4:
		prefix := pick(p, "a", "b/", "c/", "a/1")
		return []byte(prefix), []byte(clientv3.GetPrefixRangeEnd(prefix))
	case 5, 6, 7:
		key, end = p.key(), p.key()
		// Whether etcd permits a span that holds no key depends on the shape of its tree of permissions.
		if p.user != "" && p.user != "root" && inverted(key, end) && !bytes.Equal(end, everything) {
			return key, nil
		}
		return key, end
	case 8:
		return p.key(), everything
	}
	return everything, everything
}

// value is never that of another key, since a tie in a sort by value cannot be seen under keys_only.
func (p *pair) value(key []byte) []byte {
	switch {
	case string(key) == "b/0" && p.oneIn(2):
		return nil
	case p.oneIn(8):
		return append([]byte("again "), key...)
	}
	p.values++
	return fmt.Appendf(nil, "%c%d%*s", p.IntN(200), p.values, pick(p, 0, 0, 0, 0, 5, 300, 5000), "")
}

// revision is usually recent, and sometimes far back, in the future or negative.
func (p *pair) revision() int64 {
	current := p.revisions.current()
	switch p.IntN(12) {
	case 0:
		return current + 1 + p.Int64N(3)
	case 1:
		return pick[int64](p, -1, 1, math.MaxInt64)
	case 2, 3:
		return 1 + p.Int64N(current)
	}
	return max(1, current-p.Int64N(25))
}

func (p *pair) sometimesRevision(n int) int64 {
	if p.oneIn(n) {
		return p.revision()
	}
	return 0
}

func (p *pair) lease() int64 {
	if len(p.leases) > 0 && p.oneIn(2) {
		return pick(p, p.leases...)
	}
	if p.oneIn(60) {
		return 404
	}
	return 0
}

// streamRequest never has a sort target without an order: etcd then sorts each chunk, and skips or repeats keys.
func (p *pair) streamRequest() *pb.RangeRequest {
	r := p.rangeRequest()
	if r.SortOrder == pb.RangeRequest_NONE {
		r.SortTarget = pb.RangeRequest_KEY
	}
	return r
}

func (p *pair) rangeRequest() *pb.RangeRequest {
	r := &pb.RangeRequest{
		Revision:     p.sometimesRevision(4),
		Limit:        pick[int64](p, 0, 0, 0, 0, 1, 1, 2, 5, 11, -1, math.MaxInt64),
		KeysOnly:     p.oneIn(5),
		CountOnly:    p.oneIn(10),
		Serializable: p.oneIn(6),
	}
	r.Key, r.RangeEnd = p.span()
	if p.oneIn(3) {
		r.SortOrder, r.SortTarget = pb.RangeRequest_SortOrder(p.IntN(3)), pb.RangeRequest_SortTarget(p.IntN(5))
	}
	if p.oneIn(5) {
		r.MinModRevision, r.MaxModRevision = p.sometimesRevision(3), p.sometimesRevision(3)
		r.MinCreateRevision, r.MaxCreateRevision = p.sometimesRevision(3), p.sometimesRevision(3)
	}
	return r
}

func (p *pair) putRequest() *pb.PutRequest {
	r := &pb.PutRequest{Key: p.key(), PrevKv: p.oneIn(3), IgnoreValue: p.oneIn(15), IgnoreLease: p.oneIn(15)}
	if !r.IgnoreValue || p.oneIn(8) {
		r.Value = p.value(r.Key)
	}
	if !r.IgnoreLease || p.oneIn(8) {
		r.Lease = p.lease()
	}
	return r
}

func (p *pair) deleteRequest() *pb.DeleteRangeRequest {
	r := &pb.DeleteRangeRequest{Key: p.key(), PrevKv: p.oneIn(2)}
	if p.oneIn(4) {
		r.Key, r.RangeEnd = p.span()
	}
	return r
}

func (p *pair) txnRequest(depth int) *pb.TxnRequest {
	r := &pb.TxnRequest{}
	for range pick(p, 0, 1, 1, 1, 2, 3) {
		r.Compare = append(r.Compare, p.comparison())
	}
	readOnly := p.oneIn(6)
	r.Success, r.Failure = p.ops(depth, readOnly), p.ops(depth, readOnly)
	if upsetsEtcd(r) {
		return p.txnRequest(depth)
	}
	return r
}

// upsetsEtcd reports whether a Txn might meet one of two faults in etcd's check for repeated keys, which takes an
// open-ended delete for an inverted interval. etcd panics if a put with ignore_value or ignore_lease then finds its
// key gone. And whether it refuses a put at such an interval's start depends on the shape of a search tree.
func upsetsEtcd(r *pb.TxnRequest) bool {
	var invertedAt []string
	var puts []*pb.PutRequest
	walk(r, func(part proto.Message) {
		switch part := part.(type) {
		case *pb.DeleteRangeRequest:
			if inverted(part.Key, part.RangeEnd) {
				invertedAt = append(invertedAt, string(part.Key))
			}
		case *pb.PutRequest:
			puts = append(puts, part)
		}
	})
	return len(invertedAt) > 0 && slices.ContainsFunc(puts, func(put *pb.PutRequest) bool {
		return put.IgnoreValue || put.IgnoreLease || slices.Contains(invertedAt, string(put.Key))
	})
}

func inverted(key, end []byte) bool { return len(end) > 0 && bytes.Compare(end, key) <= 0 }

func (p *pair) ops(depth int, readOnly bool) (ops []*pb.RequestOp) {
	for range p.IntN(5 - depth) {
		switch kind := p.IntN(10); {
		case readOnly || kind < 3:
			ops = append(ops, op(p.rangeRequest()))
		case kind < 4:
			ops = append(ops, op(p.deleteRequest()))
		case kind < 6 && depth < 2:
			ops = append(ops, op(p.txnRequest(depth+1)))
		default:
			ops = append(ops, op(p.putRequest()))
		}
	}
	return ops
}

func op(request proto.Message) *pb.RequestOp {
	switch request := request.(type) {
	case *pb.RangeRequest:
		return &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: request}}
	case *pb.PutRequest:
		return &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: request}}
	case *pb.DeleteRangeRequest:
		return &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: request}}
	}
	return &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: request.(*pb.TxnRequest)}}
}

// comparison aims at or beside what the key holds, so that every result goes both ways.
func (p *pair) comparison() *pb.Compare {
	c := &pb.Compare{Key: p.key(), Result: pb.Compare_CompareResult(p.IntN(4)), Target: pb.Compare_CompareTarget(p.IntN(5))}
	if p.oneIn(5) {
		c.Key, c.RangeEnd = p.span()
	}
	held, near := p.peek(c.Key), pick[int64](p, 0, 0, 0, -1, 1)
	switch c.Target {
	case pb.Compare_VERSION:
		c.TargetUnion = &pb.Compare_Version{Version: held.GetVersion() + near}
	case pb.Compare_CREATE:
		c.TargetUnion = &pb.Compare_CreateRevision{CreateRevision: held.GetCreateRevision() + near}
	case pb.Compare_MOD:
		c.TargetUnion = &pb.Compare_ModRevision{ModRevision: held.GetModRevision() + near}
	case pb.Compare_VALUE:
		c.TargetUnion = &pb.Compare_Value{Value: pick(p, held.GetValue(), held.GetValue(), p.value(c.Key))}
	case pb.Compare_LEASE:
		c.TargetUnion = &pb.Compare_Lease{Lease: pick(p, held.GetLease(), p.lease())}
	}
	if p.oneIn(20) {
		c.TargetUnion = nil
	}
	return c
}

// peek reads a key from etcd alone. It returns nil for a missing one.
func (p *pair) peek(key []byte) *mvccpb.KeyValue {
	request := &pb.RangeRequest{Key: key}
	found := p.call(route{node: p.clusters.want.Nodes[0], token: p.tokens["root"].want}, methodFor(request), request)
	if reply, ok := found.reply.(*pb.RangeResponse); ok && len(reply.Kvs) > 0 {
		return reply.Kvs[0]
	}
	return nil
}

func (p *pair) writeRequest() proto.Message {
	switch kind := p.IntN(10); {
	case kind < 5:
		return p.putRequest()
	case kind < 6:
		return p.deleteRequest()
	}
	return p.txnRequest(0)
}

func (p *pair) kvRequest() proto.Message {
	if p.oneIn(3) {
		return p.rangeRequest()
	}
	return p.writeRequest()
}

// compact moves the compaction point, or tries to, and reads on both sides of it.
func (p *pair) compact() (point int64, moved bool) {
	p.Helper()
	request := &pb.CompactionRequest{Revision: p.revision(), Physical: p.oneIn(8)}
	moved = p.doMethod(methodFor(request), request) != nil
	for _, revision := range []int64{request.Revision - 1, request.Revision} {
		p.do(&pb.RangeRequest{Key: everything, RangeEnd: everything, Revision: revision})
	}
	return request.Revision, moved
}

func put(key, value string, lease int64) *pb.PutRequest {
	return &pb.PutRequest{Key: []byte(key), Value: []byte(value), Lease: lease}
}

func get(key, end string) *pb.RangeRequest {
	return &pb.RangeRequest{Key: []byte(key), RangeEnd: []byte(end)}
}

func del(key, end string) *pb.DeleteRangeRequest {
	return &pb.DeleteRangeRequest{Key: []byte(key), RangeEnd: []byte(end), PrevKv: true}
}

func txn(requests ...proto.Message) *pb.TxnRequest {
	r := &pb.TxnRequest{}
	for _, request := range requests {
		r.Success = append(r.Success, op(request))
	}
	return r
}
