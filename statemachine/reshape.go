package statemachine

import (
	"bytes"
	"context"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// Mergeable reports whether left may absorb right: they are neighbours on the same stores, and all their replicas are voters (L8).
func Mergeable(left, right *wire.Descriptor) bool {
	changing := func(r *wire.Replica) bool { return r.Role != wire.Replica_VOTER }
	apart := func(r *wire.Replica) bool { return changing(r) || right.On(r.Store()) == nil }
	return len(left.End) > 0 && bytes.Equal(left.End, right.Start) && len(left.Replicas) == len(right.Replicas) &&
		!slices.ContainsFunc(left.Replicas, apart) && !slices.ContainsFunc(right.Replicas, changing)
}

// reshaper applies a split or a merge. A batch holds at most one.
type reshaper struct {
	batch     *storage.Batch
	header    *wire.Header
	leases    *leaseWriter
	neighbour func(context.Context, wire.RangeID) (*State, error)

	splitOff *wire.Descriptor
	absorbed wire.RangeID
}

func (w *reshaper) split(s *wire.Split) wire.Failure {
	desc := w.batch.State().Desc
	switch {
	case s.RightRangeId <= uint64(wire.FirstRange) || s.RightRangeId == desc.RangeId:
		return wire.Failure_UNKNOWN_COMMAND
	case !desc.Contains(s.Key) || len(s.Key) == 0:
		return wire.Failure_WRONG_RANGE
	case desc.Joint():
		// The new range would stay in the joint configuration, since its log has no entry that leaves it.
		return wire.Failure_ABORTED
	}
	left := proto.CloneOf(desc)
	left.Generation++
	if bytes.Equal(s.Key, left.Start) {
		if s.Manual && !left.ManualStart {
			left.ManualStart = true
			w.batch.SetDescriptor(left)
		}
		return wire.Failure_NO_FAILURE
	}
	right := proto.CloneOf(left)
	right.RangeId, right.Start, right.ManualStart = s.RightRangeId, s.Key, s.Manual
	left.End = s.Key

	header := w.header
	if sharding := editSharding(header); !sharding.Sharded {
		header.Revision++
		sharding.Sharded, sharding.Ceiling = true, header.Revision
	}
	leases := w.leases.split(left, right)
	rightBatch := w.batch.Split(left, right)
	rightBatch.SetMachine(wire.Canonical(&wire.Header{Revision: header.Revision, Compaction: header.Compaction, Sharding: &wire.Sharding{Sharded: true}}))
	for _, l := range leases {
		rightBatch.SetRecord(leaseRecord(l.Id), wire.Canonical(l))
	}
	w.splitOff = right
	return wire.Failure_NO_FAILURE
}

// merge absorbs the range to the right, which the merge's round keeps locked.
func (w *reshaper) merge(ctx context.Context, id wire.RangeID) error {
	right, err := w.neighbour(ctx, id)
	if err != nil {
		return fmt.Errorf("merge range %d: %w", id, err)
	}
	merged := proto.CloneOf(w.batch.State().Desc)
	merged.End, merged.Generation = right.Desc().End, max(merged.Generation, right.Desc().Generation)+1
	if merged.ID() != wire.FirstRange {
		for l := range right.Leases() {
			w.leases.register(l.Id, l.Spans...)
		}
	}
	l, r := w.header.Compaction, right.header.Compaction
	w.header.Compaction = &wire.Compaction{Point: max(l.Point, r.Point), Target: max(l.Target, r.Target), Swept: min(l.Swept, r.Swept)}
	w.batch.Merge(right.view, merged)
	w.absorbed = id
	return nil
}
