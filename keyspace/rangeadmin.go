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

// rangeAdmin splits and merges ranges, and records the results in range 1's directory.
type rangeAdmin struct {
	node   *node
	router *router
	reader *reader
}

// Split makes key the start of a range, if it is not already. A manual
// boundary is not merged automatically. No data moves.
func (a *rangeAdmin) Split(ctx context.Context, key []byte, manual bool) error {
	if len(key) == 0 {
		return errEmptyBoundary
	}
	if r := a.router.find(key); r != nil {
		// A split flushes the store while its range waits. Flushing now shortens that wait.
		_ = flushAll(ctx, a.node, nil, r.desc, nil)
	}
	var halves []*wire.Descriptor
	var split *wire.Split
	err := a.router.retry(ctx, key, requestTimeout, func(ctx context.Context) error {
		if split == nil {
			id, err := a.NewRangeID(ctx)
			if err != nil {
				return err
			}
			split = &wire.Split{Key: key, RightRangeId: uint64(id), Manual: manual}
		}
		reply, err := a.router.find(key).leader().apply(ctx, nil, &wire.Control{Kind: &wire.Control_Split{Split: split}})
		if errors.Is(err, rpctypes.ErrGRPCLeaderChanged) {
			// The split may have happened. Repeating it is harmless, but needs a new range ID.
			split = nil
			return errRetry
		}
		halves = []*wire.Descriptor{reply.GetControl().GetDesc(), reply.GetControl().GetRight()}
		return err
	})
	if err != nil {
		return err
	}
	return a.Publish(ctx, slices.DeleteFunc(halves, func(d *wire.Descriptor) bool { return d == nil }))
}

// NewRangeID returns an ID that no range has had.
func (a *rangeAdmin) NewRangeID(ctx context.Context) (wire.RangeID, error) {
	allocated, err := a.applyInFirstRange(ctx, &wire.Control{Kind: &wire.Control_AllocateRangeId{AllocateRangeId: true}})
	return wire.RangeID(allocated.GetRangeId()), err
}

// Merge removes the boundary at key. The two ranges must have their replicas
// on the same nodes, all of them up. No data moves.
func (a *rangeAdmin) Merge(ctx context.Context, key []byte) error {
	if len(key) == 0 {
		return errEmptyBoundary
	}
	var left *wire.Descriptor
	err := a.router.retry(ctx, key, requestTimeout, func(ctx context.Context) error {
		pair, err := a.neighbors(ctx, key)
		if err != nil {
			return err
		}
		left = pair[0]
		if !statemachine.Mergeable(left, pair[1]) {
			return status.Errorf(codes.FailedPrecondition, "flotilla: ranges %d and %d do not have their replicas on the same nodes", left.RangeId, pair[1].RangeId)
		}
		// Flush before the ranges are locked. That keeps them locked for less time, and not at all if a node is down.
		if err := flushAll(ctx, a.node, left, pair[1], nil); err != nil {
			return status.Errorf(codes.FailedPrecondition, "flotilla: a replica of range %d or %d is down or behind", left.RangeId, pair[1].RangeId)
		}
		reply, err := a.router.firstLeader().commit(ctx, &wire.CommitRequest{Merge: pair})
		if err != nil {
			return err
		}
		return refusalError(reply.Results[0].Failure)
	})
	if err != nil {
		return err
	}
	merged, err := a.descriptors(ctx, statemachine.SpanOf(left.Start, nil))
	if err != nil {
		return err
	}
	return a.Publish(ctx, merged)
}

// neighbors returns the ranges that end and start at key.
func (a *rangeAdmin) neighbors(ctx context.Context, key []byte) ([]*wire.Descriptor, error) {
	// Scan from the last known range start below key. If the routes are stale that is further left than needed, which is harmless.
	var from []byte
	for _, r := range *a.router.table.Load() {
		if bytes.Compare(r.desc.Start, key) < 0 {
			from = r.desc.Start
		}
	}
	ranges, err := a.descriptors(ctx, statemachine.Span{Start: from, End: statemachine.SpanOf(key, nil).End})
	if err != nil {
		return nil, err
	}
	if n := len(ranges); n >= 2 && bytes.Equal(ranges[n-1].Start, key) {
		return ranges[n-2:], nil
	}
	return nil, status.Errorf(codes.NotFound, "flotilla: no range starts at %.256q", key)
}

// descriptors returns the current descriptors of the ranges that overlap a span.
func (a *rangeAdmin) descriptors(ctx context.Context, span statemachine.Span) (ranges []*wire.Descriptor, _ error) {
	v, err := a.reader.now(ctx)
	if err != nil {
		return nil, err
	}
	for more := true; more; {
		answer, err := v.readRange(ctx, span, &wire.ReadRequest{Revision: v.revision})
		if err != nil {
			return nil, err
		}
		desc := answer.Desc
		// A change of replicas takes no revision, so a final replica may not have applied it yet. Ask the leader for a newer descriptor.
		if fresh, err := ask(ctx, a.router.leaderOf(desc.ID()), readRPC, &wire.ReadRequest{RangeId: desc.RangeId, Span: &wire.KeySpan{Start: span.Start}}); err == nil && fresh.Desc.Generation > desc.Generation {
			desc = fresh.Desc
		}
		ranges = append(ranges, desc)
		span, more = beyond(span, desc)
	}
	return ranges, nil
}

// flushAll has every replica of right flush its state to disk. If left is not nil, each of those
// stores must also hold left. If round is not nil, it must have locked each replica of right.
func flushAll(ctx context.Context, n *node, left, right *wire.Descriptor, round *wire.Round) error {
	ctx, cancel := context.WithTimeout(ctx, 3*flushTimeout)
	defer cancel()
	var group errgroup.Group
	for _, replica := range right.Replicas {
		group.Go(func() error {
			answer, err := flushRPC(ctx, n, replica.Store(), &wire.FlushRequest{Left: left, Right: right, Round: round})
			return errors.Join(err, refusalError(answer.GetRefusal()))
		})
	}
	return group.Wait()
}

// Publish enters descriptors in the directory, unless it has newer ones for their keys.
func (a *rangeAdmin) Publish(ctx context.Context, ranges []*wire.Descriptor) error {
	for _, desc := range ranges {
		a.router.learn(desc)
	}
	_, err := a.applyInFirstRange(ctx, &wire.Control{Kind: &wire.Control_Publish{Publish: &wire.Directory{Ranges: ranges}}})
	return err
}

// applyInFirstRange logs a control in range 1. It retries after an unknown outcome, so the control must be safe to apply twice.
func (a *rangeAdmin) applyInFirstRange(ctx context.Context, c *wire.Control) (result *wire.ControlResult, err error) {
	err = a.router.retry(ctx, nil, requestTimeout, func(ctx context.Context) error {
		reply, err := a.router.find(nil).leader().apply(ctx, nil, c)
		if errors.Is(err, rpctypes.ErrGRPCLeaderChanged) {
			return errRetry
		}
		result = reply.GetControl()
		return err
	})
	return result, err
}
