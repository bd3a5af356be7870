package keyspace

import (
	"bytes"
	"context"
	"errors"
	"slices"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

var errEmptyBoundary = status.Error(codes.InvalidArgument, "flotilla: a range boundary cannot be the empty key")

// Split makes key the start of a range, if it is not already. A manual
// boundary is not merged automatically. No data moves.
func (k *Keyspace) Split(ctx context.Context, key []byte, manual bool) error {
	if len(key) == 0 {
		return errEmptyBoundary
	}
	if r := k.routes.find(key); r != nil {
		// A split flushes the store while its range waits, so leave it little to write.
		_ = k.flushAll(ctx, nil, r.desc, nil)
	}
	var halves []*wire.Descriptor
	var split *wire.Split
	err := k.persist(ctx, key, requestTimeout, func(ctx context.Context) error {
		if split == nil {
			id, err := k.NewRangeID(ctx)
			if err != nil {
				return err
			}
			split = &wire.Split{Key: key, RightRangeId: uint64(id), Manual: manual}
		}
		reply, err := k.routes.find(key).leader().try(ctx, nil, &wire.Control{Kind: &wire.Control_Split{Split: split}})
		if errors.Is(err, rpctypes.ErrGRPCLeaderChanged) {
			// A second split at the key does no harm, but this one's ID may be in use.
			split = nil
			return errAgain
		}
		halves = []*wire.Descriptor{reply.GetControl().GetDesc(), reply.GetControl().GetRight()}
		return err
	})
	if err != nil {
		return err
	}
	return k.Publish(ctx, slices.DeleteFunc(halves, func(d *wire.Descriptor) bool { return d == nil }))
}

// NewRangeID returns an ID that no range has had.
func (k *Keyspace) NewRangeID(ctx context.Context) (wire.RangeID, error) {
	allocated, err := k.control(ctx, nil, &wire.Control{Kind: &wire.Control_AllocateRangeId{AllocateRangeId: true}})
	return wire.RangeID(allocated.GetRangeId()), err
}

// Merge removes the boundary at key. The two ranges must have their replicas
// on the same nodes, all of them up. No data moves.
func (k *Keyspace) Merge(ctx context.Context, key []byte) error {
	if len(key) == 0 {
		return errEmptyBoundary
	}
	var left *wire.Descriptor
	err := k.persist(ctx, key, requestTimeout, func(ctx context.Context) error {
		pair, err := k.around(ctx, key)
		if err != nil {
			return err
		}
		left = pair[0]
		if !statemachine.Mergeable(left, pair[1]) {
			return status.Errorf(codes.FailedPrecondition, "flotilla: ranges %d and %d do not have their replicas on the same nodes", left.RangeId, pair[1].RangeId)
		}
		// Done ahead, this keeps the freeze short, and spares it when a node is down.
		if err := k.flushAll(ctx, left, pair[1], nil); err != nil {
			return status.Errorf(codes.FailedPrecondition, "flotilla: a replica of range %d or %d is down or behind", left.RangeId, pair[1].RangeId)
		}
		reply, err := k.askCoordinator(ctx, &wire.CommitRequest{Merge: pair})
		if err != nil {
			return err
		}
		return refusalError(reply.Results[0].Failure)
	})
	if err != nil {
		return err
	}
	merged, err := k.ranges(ctx, statemachine.SpanOf(left.Start, nil))
	if err != nil {
		return err
	}
	return k.Publish(ctx, merged)
}

// around returns the ranges that end and start at key.
func (k *Keyspace) around(ctx context.Context, key []byte) ([]*wire.Descriptor, error) {
	// The routes say where the left one starts, or a range before it.
	var from []byte
	for _, r := range *k.routes.table.Load() {
		if bytes.Compare(r.desc.Start, key) < 0 {
			from = r.desc.Start
		}
	}
	ranges, err := k.ranges(ctx, statemachine.Span{Start: from, End: statemachine.SpanOf(key, nil).End})
	if err != nil {
		return nil, err
	}
	if n := len(ranges); n >= 2 && bytes.Equal(ranges[n-1].Start, key) {
		return ranges[n-2:], nil
	}
	return nil, status.Errorf(codes.NotFound, "flotilla: no range starts at %.256q", key)
}

// ranges returns the descriptors of the ranges over a span, as of a moment after the call.
func (k *Keyspace) ranges(ctx context.Context, span statemachine.Span) (ranges []*wire.Descriptor, _ error) {
	v, err := k.now(ctx)
	if err != nil {
		return nil, err
	}
	for more := true; more; {
		answer, err := v.readRange(ctx, span, &wire.ReadRequest{Revision: v.revision})
		if err != nil {
			return nil, err
		}
		desc := answer.Desc
		// A replica change takes no revision, so the leader may know of a later one.
		if fresh, err := ask(ctx, k.routes.outletOf(desc.ID()), Peer.Read, &wire.ReadRequest{RangeId: desc.RangeId, Span: &wire.KeySpan{Start: span.Start}}); err == nil && fresh.Desc.Generation > desc.Generation {
			desc = fresh.Desc
		}
		ranges = append(ranges, desc)
		span, more = beyond(span, desc)
	}
	return ranges, nil
}

// flushAll returns nil if every store has the ranges, and the right one flushed: frozen by round, if that is set.
func (k *Keyspace) flushAll(ctx context.Context, left, right *wire.Descriptor, round *wire.Round) error {
	ctx, cancel := context.WithTimeout(ctx, 3*flushPatience)
	defer cancel()
	var group errgroup.Group
	for _, replica := range right.Replicas {
		group.Go(func() error {
			peer, err := k.peer(replica.Store())
			if err != nil {
				return err
			}
			answer, err := peer.Flush(ctx, &wire.FlushRequest{Left: left, Right: right, Round: round})
			return errors.Join(err, refusalError(answer.GetRefusal()))
		})
	}
	return group.Wait()
}

// Directory returns range 1's list of the ranges, in key order. It is a hint:
// a change shows in it only once it has been published.
func (k *Keyspace) Directory(ctx context.Context) ([]*wire.Descriptor, error) {
	answer, err := k.records(ctx, &wire.RecordsRequest{Kind: wire.RecordsRequest_DIRECTORY, Linearizable: true})
	return answer.GetDirectory(), err
}

// Publish enters descriptors in the directory, unless it has newer ones for their keys.
func (k *Keyspace) Publish(ctx context.Context, ranges []*wire.Descriptor) error {
	for _, desc := range ranges {
		k.routes.learn(desc)
	}
	_, err := k.control(ctx, nil, &wire.Control{Kind: &wire.Control_Publish{Publish: &wire.Directory{Ranges: ranges}}})
	return err
}
