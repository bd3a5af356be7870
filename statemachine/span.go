package statemachine

import (
	"bytes"
	"iter"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/wire"
)

// Span is the keys in [Start, End). An empty End is unbounded.
type Span struct{ Start, End []byte }

// SpanOf returns the keys that etcd means by key and range_end.
func SpanOf(key, rangeEnd []byte) Span {
	switch {
	case len(rangeEnd) == 0:
		return Span{key, successor(key)}
	case len(rangeEnd) == 1 && rangeEnd[0] == 0:
		return Span{Start: key}
	}
	return Span{key, rangeEnd}
}

// Contains reports whether key lies in s.
func (s Span) Contains(key []byte) bool {
	return bytes.Compare(s.Start, key) <= 0 && (len(s.End) == 0 || bytes.Compare(key, s.End) < 0)
}

// Empty reports whether no key lies in s.
func (s Span) Empty() bool { return !s.Contains(s.Start) }

// Within returns the part of s that a range owns.
func (s Span) Within(desc *wire.Descriptor) Span {
	if bytes.Compare(s.Start, desc.Start) < 0 {
		s.Start = desc.Start
	}
	if endsAfter(s.End, desc.End) {
		s.End = desc.End
	}
	return s
}

func endsAfter(end, other []byte) bool {
	return len(other) > 0 && (len(end) == 0 || bytes.Compare(end, other) > 0)
}

// TxnSpans yields the key and range_end of every compare and operation in
// both branches of txn, nested ones too.
func TxnSpans(txn *pb.TxnRequest) iter.Seq2[[]byte, []byte] {
	return func(yield func(key, rangeEnd []byte) bool) { yieldSpans(txn, yield) }
}

func yieldSpans(txn *pb.TxnRequest, yield func(key, rangeEnd []byte) bool) bool {
	for _, c := range txn.GetCompare() {
		if !yield(c.Key, c.RangeEnd) {
			return false
		}
	}
	for _, branch := range [][]*pb.RequestOp{txn.GetSuccess(), txn.GetFailure()} {
		for _, op := range branch {
			more := true
			switch op := op.Request.(type) {
			case *pb.RequestOp_RequestRange:
				more = yield(op.RequestRange.Key, op.RequestRange.RangeEnd)
			case *pb.RequestOp_RequestPut:
				more = yield(op.RequestPut.Key, nil)
			case *pb.RequestOp_RequestDeleteRange:
				more = yield(op.RequestDeleteRange.Key, op.RequestDeleteRange.RangeEnd)
			case *pb.RequestOp_RequestTxn:
				more = yieldSpans(op.RequestTxn, yield)
			}
			if !more {
				return false
			}
		}
	}
	return true
}

// successor returns the first key after key.
func successor(key []byte) []byte {
	return append(key[:len(key):len(key)], 0)
}

// AnyPut reports whether either branch of txn, or a nested one, has a put that matches.
func AnyPut(txn *pb.TxnRequest, matches func(*pb.PutRequest) bool) bool {
	for _, branch := range [][]*pb.RequestOp{txn.GetSuccess(), txn.GetFailure()} {
		for _, op := range branch {
			if put := op.GetRequestPut(); put != nil && matches(put) || AnyPut(op.GetRequestTxn(), matches) {
				return true
			}
		}
	}
	return false
}
