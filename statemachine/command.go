package statemachine

import (
	"iter"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/wire"
)

// Spans yields the key and range_end of everything that c reads or writes by name.
func Spans(c *wire.Command) iter.Seq2[[]byte, []byte] {
	return func(yield func(key, rangeEnd []byte) bool) { yieldSpans(c, yield) }
}

func yieldSpans(c *wire.Command, yield func(key, rangeEnd []byte) bool) bool {
	switch op := c.Op.(type) {
	case *wire.Command_Put:
		return yield(op.Put.Key, nil)
	case *wire.Command_DeleteRange:
		return yield(op.DeleteRange.Key, op.DeleteRange.RangeEnd)
	case *wire.Command_MarkLost:
		return yield(op.MarkLost.Key, nil)
	case *wire.Command_Ingest:
		return len(op.Ingest.Puts) == 0 || yield(IngestedPuts(c).Span())
	}
	return yieldTxnSpans(c.GetTxn(), yield)
}

// TxnSpans yields the key and range_end of every compare and operation in both branches of txn, at any depth.
func TxnSpans(txn *pb.TxnRequest) iter.Seq2[[]byte, []byte] {
	return func(yield func(key, rangeEnd []byte) bool) { yieldTxnSpans(txn, yield) }
}

func yieldTxnSpans(txn *pb.TxnRequest, yield func(key, rangeEnd []byte) bool) bool {
	yieldCompares := func(txn *pb.TxnRequest) bool {
		return !slices.ContainsFunc(txn.GetCompare(), func(c *pb.Compare) bool { return !yield(c.Key, c.RangeEnd) })
	}
	return yieldCompares(txn) && yieldOps(txn, func(op *pb.RequestOp) bool {
		switch op := op.Request.(type) {
		case *pb.RequestOp_RequestRange:
			return yield(op.RequestRange.Key, op.RequestRange.RangeEnd)
		case *pb.RequestOp_RequestPut:
			return yield(op.RequestPut.Key, nil)
		case *pb.RequestOp_RequestDeleteRange:
			return yield(op.RequestDeleteRange.Key, op.RequestDeleteRange.RangeEnd)
		}
		return yieldCompares(op.GetRequestTxn())
	})
}

// FirstKey returns a key by which to route c, or nil if c names no key.
func FirstKey(c *wire.Command) []byte {
	for key := range Spans(c) {
		return key
	}
	return nil
}

// Owns reports whether the range may apply c. Commands that are not about keys belong in range 1.
func Owns(desc *wire.Descriptor, c *wire.Command) bool {
	switch c.Op.(type) {
	case *wire.Command_Put, *wire.Command_DeleteRange, *wire.Command_Txn, *wire.Command_Ingest, *wire.Command_MarkLost, *wire.Command_Sweep:
		return yieldSpans(c, func(key, rangeEnd []byte) bool {
			if len(rangeEnd) == 0 {
				return desc.Contains(key)
			}
			span := SpanOf(key, rangeEnd)
			return desc.Covers(span.Start, span.End)
		})
	}
	return desc.ID() == wire.FirstRange
}

// TouchesKeys reports whether c is about clients' keys. In a sharded store such a command needs a stamp, and is
// refused while the range is locked.
func TouchesKeys(c *wire.Command) bool {
	return takesRevision(c) || c.GetSweep() != nil || c.GetMarkLost() != nil
}

func takesRevision(c *wire.Command) bool {
	switch c.Op.(type) {
	case *wire.Command_Put, *wire.Command_DeleteRange, *wire.Command_Txn, *wire.Command_Ingest, *wire.Command_RevokeLease:
		return true
	}
	return false
}

// Ordered reports whether e needs a stamp in a sharded store, and so must be proposed in the order of stamps. That
// includes an empty entry, which is sent to advance its range to the oracle's revision.
func Ordered(e *wire.Entry) bool {
	if c := e.Control; c != nil {
		return c.GetSplit() != nil || c.GetLock() != nil
	}
	return len(e.Commands) == 0 || slices.ContainsFunc(e.Commands, TouchesKeys)
}

// BlockSize returns how many revisions the stamp of an Ordered entry holds. Sweeps and empty entries take none, so
// that they do not raise an idle store's revision.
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
