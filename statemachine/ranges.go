package statemachine

import (
	"context"
	"slices"

	"github.com/flotilla-kv/flotilla/wire"
)

// Desc returns the range's descriptor.
func (s *State) Desc() *wire.Descriptor { return s.view.State().Desc }

// Sharded reports whether the store has split. From then on revisions come
// from the clock, and Revision is the end of the last block applied.
func (s *State) Sharded() bool { return s.header.Sharding.GetSharded() }

// Ceiling returns, in range 1, the revision above which no clock has granted any.
func (s *State) Ceiling() int64 { return s.header.Sharding.GetCeiling() }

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

// admit decides whether an entry applies at all, and if so takes in its stamp.
func (a *Applier) admit(e *wire.Entry) wire.Failure {
	s, stamp := &a.state, e.Stamp
	switch {
	case stamp == nil && e.Control.GetLock() == nil && (!s.Sharded() || !Ordered(e)):
		return wire.Failure_NO_FAILURE
	case s.Locked():
		return wire.Failure_LOCKED
	case stamp == nil || !s.Sharded() || stamp.Last-stamp.First+1 != int64(BlockSize(e)):
		return wire.Failure_STALE_BLOCK
	case stamp.First <= s.Revision():
		// Readers already take the range to be final up to its last block (R2).
		return wire.Failure_STALE_BLOCK
	case stamp.First <= s.Compacted():
		// Range 1 hears of a compaction without a stamp, so one can overtake a block.
		return wire.Failure_STALE_BLOCK
	}
	s.header.Revision = stamp.Last
	a.compactTo(stamp.Compaction)
	return wire.Failure_NO_FAILURE
}

// number sets the revisions for command i of e.
func (a *Applier) number(e *wire.Entry, i int) {
	a.now = a.state.Revision()
	if e.Stamp != nil {
		a.now = min(e.Stamp.First+int64(i)-1, e.Stamp.Last)
	} else if compact := e.Commands[i].GetCompact(); compact != nil && compact.Revision <= a.state.Ceiling() {
		// Only the clock knows the current revision, and the sender has asked it.
		a.now = max(a.now, compact.Revision)
	}
	a.next = a.now + 1
}

// accessEpoch returns the oldest Access epoch that c, a command of e, may carry.
func (a *Applier) accessEpoch(term uint64, e *wire.Entry, c *wire.Command) uint64 {
	if term <= a.state.access.LostInTerm && c.GetAuth() == nil {
		// It may have been acknowledged under the record that was lost. Only that record's own changes go with it.
		return e.Stamp.GetAccessEpoch()
	}
	return max(a.state.access.Epoch, e.Stamp.GetAccessEpoch())
}

// control applies an entry about the range itself, other than a lock.
func (a *Applier) control(ctx context.Context, term uint64, c *wire.Control) (*wire.Results, error) {
	reply := &wire.Results{Control: &wire.ControlResult{}}
	var err error
	switch kind := c.Kind.(type) {
	case *wire.Control_Split:
		reply.Refusal = a.split(kind.Split)
	case *wire.Control_Outcome:
		err = a.release(ctx, kind.Outcome)
	default:
		err = a.controlFirstRange(ctx, term, c, reply)
	}
	reply.Control.Desc, reply.Control.Right = a.desc, a.splitOff
	return reply, err
}

func (a *Applier) controlFirstRange(ctx context.Context, term uint64, c *wire.Control, reply *wire.Results) error {
	if a.desc.ID() != wire.FirstRange {
		reply.Refusal = wire.Failure_WRONG_RANGE
		return nil
	}
	switch kind := c.Kind.(type) {
	case *wire.Control_RaiseCeiling:
		a.sharding().Ceiling = max(a.state.Ceiling(), kind.RaiseCeiling)
	case *wire.Control_AllocateRangeId:
		sharding := a.sharding()
		sharding.LastRangeId = max(sharding.LastRangeId, uint64(wire.FirstRange)) + 1
		reply.Control.RangeId = sharding.LastRangeId
	case *wire.Control_Decision:
		reply.Refusal = a.decide(term, kind.Decision)
	case *wire.Control_Forget:
		a.forget(kind.Forget.Rounds)
	case *wire.Control_Publish:
		return a.publish(ctx, kind.Publish)
	default:
		reply.Refusal = wire.Failure_UNKNOWN_COMMAND
	}
	return nil
}

// sharding returns that part of the header, for writing.
func (a *Applier) sharding() *wire.Sharding {
	if a.state.header.Sharding == nil {
		a.state.header.Sharding = &wire.Sharding{}
	}
	return a.state.header.Sharding
}
