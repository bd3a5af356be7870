package controller

import (
	"bytes"
	"context"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// adminHandler carries out admin requests on range 1's leader.
type adminHandler struct {
	leader   *leaderState
	nodes    *Surveyor
	observer *observer
	executor *executor
	// membership is held from checking a change of the member list until the change is applied.
	membership *semaphore.Weighted
}

func (h *adminHandler) handle(ctx context.Context, req *wire.AdminRequest) (err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(h.leader.ctx, cancel)()
	switch kind := req.Kind.(type) {
	case *wire.AdminRequest_Register:
		err = h.changeMembers(ctx, func(first *statemachine.State) error { return h.register(ctx, first, kind.Register) })
	case *wire.AdminRequest_RemoveStore:
		err = h.removeMember(ctx, wire.StoreID(kind.RemoveStore), req.Retry)
	case *wire.AdminRequest_LeadStore:
		err = h.transferLeadership(ctx, wire.StoreID(kind.LeadStore))
	case *wire.AdminRequest_Move:
		err = h.moveReplica(ctx, kind.Move, req.Retry)
	case *wire.AdminRequest_MergeKey:
		err = h.merge(ctx, kind.MergeKey, req.Retry)
	default:
		return status.Error(codes.Unimplemented, "unknown admin request")
	}
	if err != nil && (h.leader.state() == nil || h.leader.ctx.Err() != nil) {
		return errDeposed
	}
	return err
}

// transferLeadership makes the voter on store the leader of range 1.
func (h *adminHandler) transferLeadership(ctx context.Context, store wire.StoreID) error {
	if store == h.nodes.self {
		return nil
	}
	first, _ := h.nodes.inspectRange(ctx, wire.FirstRange, h.nodes.allStores())
	if first == nil {
		return errDeposed
	}
	if target := first.Desc.On(store); target == nil || target.Role == wire.Replica_LEARNER || !slices.Contains(first.Ready, store) {
		return rpctypes.ErrGRPCBadLeaderTransferee
	}
	return h.nodes.sendOrder(ctx, h.nodes.self, &wire.PlacementOrder{RangeId: uint64(wire.FirstRange), TransferTarget: uint64(store)})
}

func (h *adminHandler) moveReplica(ctx context.Context, req *wire.ReplicaMove, retry bool) error {
	move := placement.Move{Range: wire.RangeID(req.RangeId), From: wire.StoreID(req.FromStore), To: wire.StoreID(req.ToStore), Reason: placement.Manual}
	return h.runWhenIdle(ctx, func(c placement.Cluster) (placement.Action, func() error, error) {
		rng := placement.ByID(c.Ranges)[move.Range]
		if rng == nil {
			return nil, nil, status.Errorf(codes.NotFound, "there is no range %d", move.Range)
		}
		if _, done := move.Next(rng); done && retry {
			return nil, nil, nil
		}
		if err := placement.CheckMove(c, rng, move); err != nil {
			return nil, nil, status.Errorf(codes.FailedPrecondition, "range %d: %v", move.Range, err)
		}
		return move, func() error {
			h.executor.pin(move.Range)
			return h.executor.move(move, rng)
		}, nil
	})
}

func (h *adminHandler) merge(ctx context.Context, key []byte, retry bool) error {
	return h.runWhenIdle(ctx, func(c placement.Cluster) (placement.Action, func() error, error) {
		i := slices.IndexFunc(c.Ranges, func(rng *placement.Range) bool { return bytes.Equal(rng.Desc.Start, key) })
		switch {
		case i < 0 && retry:
			return nil, nil, nil
		case i <= 0:
			return nil, nil, status.Error(codes.NotFound, "no boundary lies at that key; `flotilla range list` shows where ranges start")
		}
		left, right := c.Ranges[i-1], c.Ranges[i]
		merge := placement.Merge{Left: left.Desc.ID(), Right: right.Desc.ID(), Key: key}
		return merge, func() error { return h.executor.colocateAndMerge(merge, left, right) }, nil
	})
}

// runWhenIdle runs an operator's action once its ranges are idle, and waits for the result. If ctx ends,
// the action goes on. prepare returns the action and its work, or no action if there is nothing to do.
func (h *adminHandler) runWhenIdle(ctx context.Context, prepare func(placement.Cluster) (placement.Action, func() error, error)) error {
	pause := backoff{next: 10 * time.Millisecond, limit: 500 * time.Millisecond}
	for waitingSince := time.Now(); ; {
		first := h.leader.state()
		if first == nil {
			return errDeposed
		}
		cluster, _ := h.observer.observe(ctx, first)
		if ctx.Err() == nil && placement.Whole(cluster.Ranges) {
			action, work, err := prepare(cluster)
			if action == nil {
				return err
			}
			ranges := slices.DeleteFunc(cluster.Ranges, func(r *placement.Range) bool { return !slices.Contains(action.Ranges(), r.Desc.ID()) })
			if slices.ContainsFunc(ranges, func(r *placement.Range) bool { return r.Running != nil }) {
				waitingSince = time.Now() // Time spent behind a running action does not count; that action has its own timeout.
			} else if !slices.ContainsFunc(ranges, unstable) {
				if result := h.executor.tryStart(action, work); result != nil {
					return h.await(ctx, action, result)
				}
			}
		}
		if time.Since(waitingSince) > leaderTimeout {
			return status.Error(codes.FailedPrecondition, "a range has no leader or is between configurations; see `flotilla status`")
		}
		if !pause.wait(ctx) {
			return status.FromContextError(ctx.Err()).Err()
		}
	}
}

// unstable reports whether a range has no leader, or is in the middle of a replica change.
func unstable(rng *placement.Range) bool {
	return rng.Leader == 0 || slices.ContainsFunc(rng.Desc.Replicas, func(r *wire.Replica) bool { return r.Role != wire.Replica_VOTER })
}

func (h *adminHandler) await(ctx context.Context, action placement.Action, result <-chan error) error {
	select {
	case err := <-result:
		if err != nil {
			return status.Errorf(codes.Aborted, "failed to %s: %s", h.executor.describe(action), status.Convert(err).Message())
		}
		return nil
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}
