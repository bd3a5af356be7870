package controller

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// progressTimeout is how long an action may go without any sign of progress.
	progressTimeout = 15 * time.Second
	// minCopyRate is in bytes a second. A move that averages less, not counting its first minute, is stuck.
	minCopyRate = 256 << 10
)

var (
	errOutdated = errors.New("the range changed meanwhile")
	errStuck    = errors.New("no progress")
)

// move runs a move step by step. rng is the range as the plan saw it. A failure
// may leave the range with a learner, which a later plan uses or removes.
func (e *executor) move(move placement.Move, rng *placement.Range) error {
	stores := slicesx.Map(rng.Desc.Replicas, (*wire.Replica).Store)
	if move.To != 0 && rng.Desc.On(move.To) == nil {
		stores = append(stores, move.To)
	}
	ctx, cancel := context.WithTimeoutCause(e.leader.ctx, time.Minute+time.Duration(rng.Bytes/minCopyRate)*time.Second, errStuck)
	defer cancel()
	var (
		plannedFor   = rng.Desc
		progressedAt = time.Now()
		pause        backoff
		lastError    error
		changed      bool
	)
	for {
		step, done := move.Next(rng)
		if done {
			return nil
		}
		if members, _ := e.leader.members(); members.leaving(move.To) || !changed && rng.Desc.Generation != plannedFor.Generation {
			return errOutdated
		}
		if step != (placement.Step{}) {
			changed = changed || step.Change != nil
			lastError = e.nodes.sendOrder(ctx, rng.Leader, &wire.PlacementOrder{RangeId: uint64(move.Range), Change: step.Change, TransferTarget: uint64(step.TransferTarget)})
		}
		if pause.next == 0 || step != (placement.Step{}) && lastError == nil {
			pause = backoff{next: time.Millisecond, limit: 100 * time.Millisecond}
		}
		if !pause.wait(ctx) {
			return context.Cause(ctx)
		}

		now, reports := e.nodes.inspectRange(ctx, move.Range, stores)
		if now != nil && now.Desc.Generation >= rng.Desc.Generation {
			if now.Desc.Generation > rng.Desc.Generation || pulling(placement.ReportFrom(reports, move.To)) {
				progressedAt = time.Now()
			}
			rng = now
		}
		if time.Since(progressedAt) > progressTimeout {
			return errors.Join(errStuck, lastError)
		}
	}
}

// colocateAndMerge moves the right range's replicas to the left one's nodes, and then merges the two.
func (e *executor) colocateAndMerge(merge placement.Merge, left, right *placement.Range) error {
	for right != nil {
		moves := placement.ColocationMoves(left, right)
		if len(moves) == 0 {
			return e.execute(merge, left)
		}
		if err := e.move(moves[0], right); err != nil {
			return err
		}
		right, _ = e.nodes.inspectRange(e.leader.ctx, merge.Right, e.nodes.allStores())
	}
	return errOutdated
}

func pulling(report *wire.NodeReport) bool {
	return slices.ContainsFunc(report.GetReplicas(), func(r *wire.ReplicaReport) bool { return r.GetStatus().GetPulling() })
}
