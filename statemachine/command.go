package statemachine

import (
	"iter"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/wire"
)

// FirstKey returns a key of the range that c must go to. It is empty for range 1's own commands.
func FirstKey(c *wire.Command) []byte {
	switch op := c.Op.(type) {
	case *wire.Command_Put:
		return op.Put.Key
	case *wire.Command_DeleteRange:
		return op.DeleteRange.Key
	case *wire.Command_MarkLost:
		return op.MarkLost.Key
	case *wire.Command_Txn:
		for key := range TxnSpans(op.Txn) {
			return key
		}
	}
	return nil
}

// TouchesKeys reports whether c is about clients' keys. In a clocked store
// such a command needs a stamp, and waits for a lock to be released.
func TouchesKeys(c *wire.Command) bool {
	return takesRevision(c) || c.GetSweep() != nil || c.GetMarkLost() != nil
}

func takesRevision(c *wire.Command) bool {
	switch c.Op.(type) {
	case *wire.Command_Put, *wire.Command_DeleteRange, *wire.Command_Txn, *wire.Command_RevokeLease:
		return true
	}
	return false
}

// Ordered reports whether e must go through its leader's one stamping queue.
// An empty entry does: it is sent to bring its range up to the clock.
func Ordered(e *wire.Entry) bool {
	if c := e.Control; c != nil {
		return c.GetSplit() != nil || c.GetLock() != nil
	}
	return len(e.Commands) == 0 || slices.ContainsFunc(e.Commands, TouchesKeys)
}

// BlockSize returns how many revisions the stamp of an Ordered entry holds.
// Housekeeping takes none, so that it does not raise an idle store's revision.
func BlockSize(e *wire.Entry) int {
	switch {
	case e.Control != nil:
		return max(len(e.Commands), 1)
	case slices.ContainsFunc(e.Commands, takesRevision):
		return len(e.Commands)
	}
	return 0
}

// Reshapes reports whether e may split or merge its range, and so needs a batch of its own.
func Reshapes(e *wire.Entry) bool {
	return e.Control.GetSplit() != nil || e.Control.GetOutcome().GetCommit().GetMerge()
}

// Owns reports whether c belongs in the range.
func Owns(desc *wire.Descriptor, c *wire.Command) bool {
	switch op := c.Op.(type) {
	case *wire.Command_Put:
		return desc.Contains(op.Put.Key)
	case *wire.Command_DeleteRange:
		return covers(desc, op.DeleteRange.Key, op.DeleteRange.RangeEnd)
	case *wire.Command_Txn:
		for key, rangeEnd := range TxnSpans(op.Txn) {
			if !covers(desc, key, rangeEnd) {
				return false
			}
		}
		return true
	case *wire.Command_MarkLost:
		return desc.Contains(op.MarkLost.Key)
	case *wire.Command_Sweep:
		return true
	}
	return desc.ID() == wire.FirstRange
}

func covers(desc *wire.Descriptor, key, rangeEnd []byte) bool {
	if len(rangeEnd) == 0 {
		return desc.Contains(key)
	}
	span := SpanOf(key, rangeEnd)
	return desc.Covers(span.Start, span.End)
}

// ReadsForReply reports whether the reply to c can hold keys or values.
func ReadsForReply(c *wire.Command) bool {
	for op := range txnOps(c.GetTxn()) {
		if op.GetRequestRange() != nil || op.GetRequestPut().GetPrevKv() || op.GetRequestDeleteRange().GetPrevKv() {
			return true
		}
	}
	return c.GetPut().GetPrevKv() || c.GetDeleteRange().GetPrevKv()
}

// AnyPut reports whether txn has a put that matches, in any branch and at any depth.
func AnyPut(txn *pb.TxnRequest, matches func(*pb.PutRequest) bool) bool {
	for op := range txnOps(txn) {
		if put := op.GetRequestPut(); put != nil && matches(put) {
			return true
		}
	}
	return false
}

// txnOps yields the operations in both branches of txn, which may be nil. A
// nested Txn is followed by its own operations.
func txnOps(txn *pb.TxnRequest) iter.Seq[*pb.RequestOp] {
	return func(yield func(*pb.RequestOp) bool) { yieldOps(txn, yield) }
}

func yieldOps(txn *pb.TxnRequest, yield func(*pb.RequestOp) bool) bool {
	for _, branch := range [][]*pb.RequestOp{txn.GetSuccess(), txn.GetFailure()} {
		for _, op := range branch {
			if !yield(op) || !yieldOps(op.GetRequestTxn(), yield) {
				return false
			}
		}
	}
	return true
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
