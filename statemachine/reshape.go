package statemachine

import (
	"bytes"
	"context"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// Reshapes reports whether e may split or merge its range, and so needs a batch of its own.
func Reshapes(e *wire.Entry) bool {
	return e.Control.GetSplit() != nil || e.Control.GetOutcome().GetCommit().GetMerge()
}

// SplitOff returns the range that the applied entry split off, or nil.
func (a *Applier) SplitOff() *wire.Descriptor { return a.splitOff }

// Absorbed returns the range that the applied entry merged into this one, or zero.
func (a *Applier) Absorbed() wire.RangeID { return a.absorbed }

// Mergeable reports whether left may absorb right: they are neighbours, with
// voters on the same stores and no replica change in progress (L8).
func Mergeable(left, right *wire.Descriptor) bool {
	changing := func(r *wire.Replica) bool { return r.Role != wire.Replica_VOTER }
	apart := func(r *wire.Replica) bool { return changing(r) || right.On(r.Store()) == nil }
	return len(left.End) > 0 && bytes.Equal(left.End, right.Start) && len(left.Replicas) == len(right.Replicas) &&
		!slices.ContainsFunc(left.Replicas, apart) && !slices.ContainsFunc(right.Replicas, changing)
}

func (a *Applier) split(s *wire.Split) wire.Failure {
	switch {
	case s.RightRangeId <= uint64(wire.FirstRange) || s.RightRangeId == a.desc.RangeId:
		return wire.Failure_UNKNOWN_COMMAND
	case !a.desc.Contains(s.Key) || len(s.Key) == 0:
		return wire.Failure_WRONG_RANGE
	case a.desc.Joint():
		// The new range's log would hold nothing that ends the joint change.
		return wire.Failure_ABORTED
	}
	left := proto.CloneOf(a.desc)
	left.Generation++
	if bytes.Equal(s.Key, left.Start) {
		if s.Manual && !left.ManualStart {
			left.ManualStart, a.desc = true, left
			a.batch.SetDescriptor(left)
		}
		return wire.Failure_NO_FAILURE
	}
	right := proto.CloneOf(left)
	right.RangeId, right.Start, right.ManualStart = s.RightRangeId, s.Key, s.Manual
	left.End = s.Key

	header := a.state.header
	if !a.state.Sharded() {
		header.Revision++
		a.sharding().Sharded, a.sharding().Ceiling = true, header.Revision
	}
	leases := a.divideLeases(left, right)
	a.keepKeys(left)
	born := a.batch.Split(left, right)
	born.SetMachine(encode(&wire.Header{Revision: header.Revision, Compaction: header.Compaction, Sharding: &wire.Sharding{Sharded: true}}))
	for _, l := range leases {
		born.SetRecord(leaseRecord(l.Id), encode(l))
	}
	a.desc, a.splitOff, a.state.backlog = left, right, new(mst.Backlog)
	return wire.Failure_NO_FAILURE
}

// merge absorbs the frozen range to the right.
func (a *Applier) merge(ctx context.Context, id wire.RangeID) error {
	right, err := a.neighbour(ctx, id)
	if err != nil {
		return fmt.Errorf("merge range %d: %w", id, err)
	}
	merged := proto.CloneOf(a.desc)
	merged.End, merged.Generation = right.Desc().End, max(merged.Generation, right.Desc().Generation)+1
	if merged.ID() != wire.FirstRange {
		for l := range right.Leases() {
			a.register(l.Id, l.Spans...)
		}
	}
	a.absorbKeys(right)
	a.batch.Merge(right.view, merged)
	a.desc, a.absorbed, a.state.backlog = merged, id, new(mst.Backlog)
	return nil
}
