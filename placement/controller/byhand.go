package controller

import (
	"bytes"
	"context"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/wire"
)

// abdicate hands range 1, and with it the reign, to the voter on store.
func (r *reign) abdicate(ctx context.Context, store wire.StoreID) error {
	if store == r.id {
		return nil
	}
	first, _ := r.inspect(ctx, wire.FirstRange, r.everyone())
	if first == nil {
		return errNotController
	}
	if heir := first.Desc.On(store); heir == nil || heir.Role == wire.Replica_LEARNER || !slices.Contains(first.Ready, store) {
		return rpctypes.ErrGRPCBadLeaderTransferee
	}
	return r.HandleOrder(ctx, &wire.PlacementOrder{RangeId: uint64(wire.FirstRange), TransferTarget: uint64(store)})
}

func (r *reign) moveByHand(ctx context.Context, req *wire.ReplicaMove, retry bool) error {
	move := placement.Move{Range: wire.RangeID(req.RangeId), From: wire.StoreID(req.FromStore), To: wire.StoreID(req.ToStore), Reason: placement.ByHand}
	return r.byHand(ctx, func(c placement.Cluster) (placement.Action, func() error, error) {
		i := slices.IndexFunc(c.Ranges, func(rng *placement.Range) bool { return rng.Desc.ID() == move.Range })
		if i < 0 {
			return nil, nil, status.Errorf(codes.NotFound, "there is no range %d", move.Range)
		}
		rng := c.Ranges[i]
		if _, done := move.Next(rng); done && retry {
			return nil, nil, nil
		}
		if err := placement.CheckMove(c, rng, move); err != nil {
			return nil, nil, status.Errorf(codes.FailedPrecondition, "range %d: %v", move.Range, err)
		}
		return move, func() error {
			r.mu.Lock()
			r.pinned[move.Range] = time.Now()
			r.mu.Unlock()
			return r.move(move, rng)
		}, nil
	})
}

func (r *reign) mergeByHand(ctx context.Context, key []byte, retry bool) error {
	return r.byHand(ctx, func(c placement.Cluster) (placement.Action, func() error, error) {
		i := slices.IndexFunc(c.Ranges, func(rng *placement.Range) bool { return bytes.Equal(rng.Desc.Start, key) })
		switch {
		case i < 0 && retry:
			return nil, nil, nil
		case i <= 0:
			return nil, nil, status.Error(codes.NotFound, "no boundary lies at that key; `flotilla range list` shows where ranges start")
		}
		left, right := c.Ranges[i-1], c.Ranges[i]
		merge := placement.Merge{Left: left.Desc.ID(), Right: right.Desc.ID(), Key: key}
		return merge, func() error {
			for {
				moves := placement.Alignments(left, right)
				if len(moves) == 0 {
					return r.perform(merge, left)
				}
				if err := r.move(moves[0], right); err != nil {
					return err
				}
				if right, _ = r.inspect(r.ctx, merge.Right, r.everyone()); right == nil {
					return errOutdated
				}
			}
		}, nil
	})
}

// byHand carries out an operator's action once its ranges are at rest. prepare
// returns the action and the work, or neither if there is nothing to do. The
// work outlives ctx.
func (r *reign) byHand(ctx context.Context, prepare func(placement.Cluster) (placement.Action, func() error, error)) error {
	pause := backoff{next: 10 * time.Millisecond, limit: 500 * time.Millisecond}
	for restlessSince := time.Now(); ; {
		members, ok := r.members()
		if !ok {
			return errNotController
		}
		cluster, _ := r.look(ctx, members)
		if ctx.Err() == nil && placement.Whole(cluster.Ranges) {
			action, work, err := prepare(cluster)
			if action == nil {
				return err
			}
			busy, restless := condition(cluster.Ranges, action)
			if !busy && !restless && r.claim(action) {
				return r.await(ctx, action, work)
			}
			if busy {
				restlessSince = time.Now()
			}
		}
		if time.Since(restlessSince) > controllerWait {
			return status.Error(codes.FailedPrecondition, "a range has no leader or is between configurations; see `flotilla status`")
		}
		if !pause.wait(ctx) {
			return status.FromContextError(ctx.Err()).Err()
		}
	}
}

// condition reports whether any of the action's ranges has another action under
// way, and whether any lacks a leader or has more than plain voters.
func condition(ranges []*placement.Range, action placement.Action) (busy, restless bool) {
	for _, rng := range ranges {
		if slices.Contains(action.Ranges(), rng.Desc.ID()) {
			busy = busy || rng.Doing != nil
			restless = restless || rng.Leader == 0 ||
				slices.ContainsFunc(rng.Desc.Replicas, func(r *wire.Replica) bool { return r.Role != wire.Replica_VOTER })
		}
	}
	return busy, restless
}

// await runs a claimed action's work, and waits for it while ctx lasts.
func (r *reign) await(ctx context.Context, action placement.Action, work func() error) error {
	result := make(chan error, 1)
	if !r.spawn(func() {
		err := work()
		r.release(action, err)
		result <- err
	}) {
		return errNotController
	}
	select {
	case err := <-result:
		if err != nil {
			return status.Errorf(codes.Aborted, "failed to %s: %s", r.describe(action), status.Convert(err).Message())
		}
		return nil
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}
