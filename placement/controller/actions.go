package controller

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// patience is how long a move may go without any sign of progress.
	patience = 15 * time.Second
	// A copy that is slower than slowestCopy bytes a second, after a minute's grace, is stuck.
	slowestCopy = 256 << 10

	shortestRest  = 50 * time.Millisecond
	longestRest   = 30 * time.Second
	setbackMemory = 5 * time.Minute
	// pinnedFor is how long a range stays where an operator put it, even if that is uneven.
	pinnedFor = 10 * time.Minute
)

var (
	errOutdated = errors.New("the range changed meanwhile")
	errStuck    = errors.New("no progress")
)

// setback is a range's latest failed action.
type setback struct {
	at time.Time
	// rest doubles with each failure in a row.
	rest    time.Duration
	shunned wire.StoreID
	what    string
}

func (s setback) resting(now time.Time) bool { return now.Sub(s.at) < s.rest }

// claim reserves the action's ranges, unless another action has one of them.
func (r *reign) claim(action placement.Action) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if slices.ContainsFunc(action.Ranges(), func(id wire.RangeID) bool { return r.doing[id] != nil }) {
		return false
	}
	for _, id := range action.Ranges() {
		r.doing[id] = action
	}
	return true
}

// release ends a claim, and remembers a failure.
func (r *reign) release(action placement.Action, err error) {
	what := r.describe(action)
	r.mu.Lock()
	defer r.mu.Unlock()
	defer r.roundSoon.Ring()
	move, _ := action.(placement.Move)
	for _, id := range action.Ranges() {
		delete(r.doing, id)
		s := r.setbacks[id]
		switch {
		case err != nil:
			s.at, s.rest, s.what = time.Now(), min(max(2*s.rest, shortestRest), longestRest), fmt.Sprintf("failed to %s: %v", what, err)
			if errors.Is(err, errStuck) {
				s.shunned = move.To
			}
			r.setbacks[id] = s
		case move.Reason != placement.StrayLearner:
			delete(r.setbacks, id)
		}
	}
	switch _, routine := action.(placement.Lead); {
	case r.ctx.Err() != nil:
	case routine || errors.Is(err, errOutdated):
		r.opts.Log.Debug("placement", "range", action.Ranges()[0], "action", what, "error", err)
	case err != nil:
		r.opts.Log.Warn("placement failed", "range", action.Ranges()[0], "action", what, "error", err)
	default:
		r.opts.Log.Info("placement done", "range", action.Ranges()[0], "action", what)
	}
}

// describe names an action for an operator. It names no key: keys may be secret.
func (r *reign) describe(action placement.Action) string {
	members, _ := r.members()
	switch a := action.(type) {
	case placement.Move:
		switch from, to := members.name(a.From), members.name(a.To); {
		case a.From == 0:
			return fmt.Sprintf("add a replica on %s (%s)", to, a.Reason)
		case a.To == 0:
			return fmt.Sprintf("remove the replica on %s (%s)", from, a.Reason)
		default:
			return fmt.Sprintf("move a replica from %s to %s (%s)", from, to, a.Reason)
		}
	case placement.Lead:
		return "hand the lead to " + members.name(a.To)
	case placement.Merge:
		return fmt.Sprintf("merge range %d into range %d", a.Right, a.Left)
	default:
		return "split"
	}
}

// activity says, by range, what is under way or has just failed.
func (r *reign) activity() map[uint64]string {
	r.mu.Lock()
	defer r.mu.Unlock()
	activity := map[uint64]string{}
	for id, s := range r.setbacks {
		if s.resting(time.Now()) {
			activity[uint64(id)] = s.what
		}
	}
	for id, action := range r.doing {
		activity[uint64(id)] = r.describe(action)
	}
	return activity
}

// start carries out a planned action in the background. rng is its first range, as the plan saw it.
func (r *reign) start(action placement.Action, rng *placement.Range) {
	if r.claim(action) {
		r.spawn(func() { r.release(action, r.perform(action, rng)) })
	}
}

func (r *reign) perform(action placement.Action, rng *placement.Range) error {
	if move, ok := action.(placement.Move); ok {
		return r.move(move, rng)
	}
	ctx, cancel := context.WithTimeout(r.ctx, patience)
	defer cancel()
	switch a := action.(type) {
	case placement.Lead:
		return r.order(ctx, rng.Leader, &wire.PlacementOrder{RangeId: uint64(a.Range), TransferTarget: uint64(a.To)})
	case placement.Split:
		return r.opts.Keyspace.Split(ctx, a.Key, false)
	case placement.Merge:
		return r.opts.Keyspace.Merge(ctx, a.Key)
	default:
		panic(fmt.Sprintf("unknown action %T", action))
	}
}

// move takes a move step by step from rng, the state it was decided on. After a
// failure the range may be left with a learner, which a later plan uses or removes.
func (r *reign) move(move placement.Move, rng *placement.Range) error {
	stores := storesOf(rng.Desc, move.To)
	ctx, cancel := context.WithTimeoutCause(r.ctx, time.Minute+time.Duration(rng.Bytes/slowestCopy)*time.Second, errStuck)
	defer cancel()
	var (
		decidedOn    = rng.Desc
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
		if members, _ := r.members(); members.leaving(move.To) || !changed && rng.Desc.Generation != decidedOn.Generation {
			return errOutdated
		}
		if step != (placement.Step{}) {
			changed = changed || step.Change != nil
			lastError = r.order(ctx, rng.Leader, &wire.PlacementOrder{RangeId: uint64(move.Range), Change: step.Change, TransferTarget: uint64(step.Heir)})
		}
		if pause.next == 0 || step != (placement.Step{}) && lastError == nil {
			pause = backoff{next: time.Millisecond, limit: 100 * time.Millisecond}
		}
		if !pause.wait(ctx) {
			return context.Cause(ctx)
		}

		now, reports := r.inspect(ctx, move.Range, stores)
		if now != nil && now.Desc.Generation >= rng.Desc.Generation {
			if now.Desc.Generation > rng.Desc.Generation || pulling(reportFrom(reports, move.To)) {
				progressedAt = time.Now()
			}
			rng = now
		}
		if time.Since(progressedAt) > patience {
			return errors.Join(errStuck, lastError)
		}
	}
}

// storesOf lists the stores of a range's replicas, and also, unless it is zero.
func storesOf(desc *wire.Descriptor, also wire.StoreID) []wire.StoreID {
	var stores []wire.StoreID
	for _, replica := range desc.Replicas {
		stores = append(stores, replica.Store())
	}
	if also != 0 && desc.On(also) == nil {
		stores = append(stores, also)
	}
	return stores
}

func pulling(report *wire.NodeReport) bool {
	return slices.ContainsFunc(report.GetReplicas(), func(r *wire.ReplicaReport) bool { return r.GetStatus().GetPulling() })
}
