package statemachine

import (
	"context"
	"errors"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// Whether a damaged value can be read differs between replicas and over time, so it must not decide what an entry
// does (K1). The leader therefore reads the values before it logs a command, and lists the unreadable ones in the command.

// neededSpans returns the keys whose values may decide what c changes.
func neededSpans(c *wire.Command) (spans []Span) {
	add := func(put *pb.PutRequest, txn *pb.TxnRequest) {
		if put.GetIgnoreValue() {
			spans = append(spans, SpanOf(put.Key, nil))
		}
		for _, compare := range txn.GetCompare() {
			if compare.Target == pb.Compare_VALUE {
				spans = append(spans, SpanOf(compare.Key, compare.RangeEnd))
			}
		}
	}
	add(c.GetPut(), c.GetTxn())
	for op := range txnOps(c.GetTxn()) {
		add(op.GetRequestPut(), op.GetRequestTxn())
	}
	return spans
}

// NeedsValues reports whether c's changes may depend on stored values. If so, the leader must call CheckValues on it.
func NeedsValues(c *wire.Command) bool { return len(neededSpans(c)) > 0 }

// CheckValues reads the values that c needs, and sets its ValueCheck.
func (s *State) CheckValues(ctx context.Context, c *wire.Command) error {
	defer s.pin()()
	check := &wire.ValueCheck{}
	for _, span := range neededSpans(c) {
		if span.Empty() {
			continue
		}
		start, end := span.inTree()
		err := s.view.Tree().Ascend(start, end, func(item mst.Item) error {
			_, err := s.view.Value(ctx, item.Key(), item.Latest())
			if unreadable := asUnreadable(err); unreadable != nil {
				check.Unreadable = append(check.Unreadable, unreadable.Version.Digest)
			}
			return ctx.Err()
		})
		if err != nil {
			return readError(err)
		}
	}
	slices.Sort(check.Unreadable)
	check.Unreadable = slices.Compact(check.Unreadable)
	c.ValueCheck = check
	return nil
}

// commandValues reads values for one logged command, with the same result on every replica and in every replay.
type commandValues struct {
	batch   *storage.Batch
	command *wire.Command
	// lossAccepted is set when a value was treated as lost only because an operator accepted its loss.
	lossAccepted bool
}

// Value returns storage.ErrLost only if every replica would. Any other unreadable value is an *unlistedError.
func (v *commandValues) Value(ctx context.Context, treeKey string, version mst.Version) ([]byte, error) {
	if _, listed := slices.BinarySearch(v.command.ValueCheck.GetUnreadable(), version.Digest); listed {
		return nil, storage.ErrLost
	}
	value, err := v.batch.Value(ctx, treeKey, version)
	unreadable := asUnreadable(err)
	switch {
	case unreadable == nil:
		return value, err
	case v.batch.AcceptsLoss():
		v.lossAccepted = true
	case v.command.ValueCheck != nil:
		// The command may have been applied and acknowledged before the damage, so it must not fail now.
		return nil, &unlistedError{unreadable, storage.ToApply}
	case !errors.Is(err, storage.ErrLost):
		// Entries of data format 1 have no ValueCheck. Their command failed only once every voter lacked the value.
		return nil, &unlistedError{unreadable, storage.ToApplyUnlessLost}
	}
	return nil, storage.ErrLost
}

// unlistedError reports a value that this replica cannot read, and that the command does not list as lost. If only
// the reply needs the value, the reply is dropped. If the outcome depends on it, the replica is suspended.
type unlistedError struct {
	record *storage.UnreadableError
	need   storage.Need
}

func (e *unlistedError) Error() string { return e.record.Error() }

func (v *commandValues) StoredValues(count int, at func(i int) (string, mst.Version)) (none [storage.GroupSize][]byte) {
	if len(v.command.ValueCheck.GetUnreadable()) > 0 {
		return none
	}
	return v.batch.StoredValues(count, at)
}

func asUnreadable(err error) *storage.UnreadableError {
	unreadable, _ := errors.AsType[*storage.UnreadableError](err)
	return unreadable
}

// suspendFor suspends the replica if err reports an unreadable record, so that it does not go on without it.
func suspendFor(err error, need storage.Need) error {
	if unreadable := asUnreadable(err); unreadable != nil {
		return unreadable.Suspend(need)
	}
	return err
}
