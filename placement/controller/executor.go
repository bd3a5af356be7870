package controller

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	minBackoff, maxBackoff = 50 * time.Millisecond, 30 * time.Second
	// failureMemory is how long a failure counts toward the backoff, and how long plans avoid the store that a move got stuck on.
	failureMemory = 5 * time.Minute
	// pinnedFor is how long rebalancing leaves a range where an operator put it.
	pinnedFor = 10 * time.Minute
)

// executor runs actions, one at a time for each range, and backs off after a failure.
type executor struct {
	leader *leaderState
	nodes  *Surveyor

	mu       sync.Mutex
	running  map[wire.RangeID]placement.Action
	failures map[wire.RangeID]failure
	pinnedAt map[wire.RangeID]time.Time
}

// failure is a range's latest failed action.
type failure struct {
	at      time.Time
	message string
	// backoff doubles with each failure in a row.
	backoff time.Duration
	// target is the store on which a move got stuck, or zero.
	target wire.StoreID
}

func (f failure) backingOff() bool { return time.Since(f.at) < f.backoff }

func newExecutor(leader *leaderState, nodes *Surveyor) *executor {
	return &executor{
		leader: leader, nodes: nodes,
		running: map[wire.RangeID]placement.Action{}, failures: map[wire.RangeID]failure{}, pinnedAt: map[wire.RangeID]time.Time{},
	}
}

// start runs a plan's actions in the background. ranges is what the plan was made from.
func (e *executor) start(plan []placement.Action, ranges []*placement.Range) {
	byID := placement.ByID(ranges)
	for _, action := range plan {
		e.tryStart(action, func() error { return e.execute(action, byID[action.Ranges()[0]]) })
	}
}

// tryStart runs an action's work in the background, and returns a channel for its result.
// It returns nil if another action has one of the ranges, or the term is over.
func (e *executor) tryStart(action placement.Action, work func() error) <-chan error {
	e.mu.Lock()
	defer e.mu.Unlock()
	result := make(chan error, 1)
	busy := slices.ContainsFunc(action.Ranges(), func(id wire.RangeID) bool { return e.running[id] != nil })
	if busy || !e.leader.tasks.Go(func() { result <- e.finish(action, work()) }) {
		return nil
	}
	for _, id := range action.Ranges() {
		e.running[id] = action
	}
	return result
}

func (e *executor) execute(action placement.Action, rng *placement.Range) error {
	ctx, cancel := context.WithTimeout(e.leader.ctx, progressTimeout)
	defer cancel()
	switch a := action.(type) {
	case placement.Move:
		return e.move(a, rng)
	case placement.TransferLeader:
		return e.nodes.sendOrder(ctx, rng.Leader, &wire.PlacementOrder{RangeId: uint64(a.Range), TransferTarget: uint64(a.To)})
	case placement.Split:
		return e.leader.keyspace.Split(ctx, a.Key, false)
	case placement.Merge:
		return e.leader.keyspace.Merge(ctx, a.Key)
	default:
		panic(fmt.Sprintf("unknown action %T", action))
	}
}

// finish frees the action's ranges, records the outcome, and returns err.
func (e *executor) finish(action placement.Action, err error) error {
	what := e.describe(action)
	e.mu.Lock()
	defer e.mu.Unlock()
	defer e.leader.wake.Ring()
	move, _ := action.(placement.Move)
	for _, id := range action.Ranges() {
		delete(e.running, id)
		switch f := e.failures[id]; {
		case err != nil:
			f.at, f.backoff, f.message = time.Now(), min(max(2*f.backoff, minBackoff), maxBackoff), fmt.Sprintf("failed to %s: %v", what, err)
			if errors.Is(err, errStuck) {
				f.target = move.To
			}
			e.failures[id] = f
		case move.Reason != placement.StrayLearner: // Removing a stuck learner must not reset the backoff of the move that added it.
			delete(e.failures, id)
		}
	}
	log := e.leader.log.With("range", action.Ranges()[0], "action", what)
	switch _, routine := action.(placement.TransferLeader); {
	case e.leader.ctx.Err() != nil:
	case routine || errors.Is(err, errOutdated):
		log.Debug("placement", "error", err)
	case err != nil:
		log.Warn("placement failed", "error", err)
	default:
		log.Info("placement done")
	}
	return err
}

func (e *executor) pin(id wire.RangeID) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.pinnedAt[id] = time.Now()
}

func (e *executor) runningActions() map[wire.RangeID]placement.Action {
	e.mu.Lock()
	defer e.mu.Unlock()
	return maps.Clone(e.running)
}

// annotate marks the ranges that are busy, backing off or pinned.
func (e *executor) annotate(ranges []*placement.Range, running map[wire.RangeID]placement.Action) {
	e.mu.Lock()
	defer e.mu.Unlock()
	maps.DeleteFunc(e.failures, func(_ wire.RangeID, f failure) bool { return time.Since(f.at) > failureMemory })
	maps.DeleteFunc(e.pinnedAt, func(_ wire.RangeID, at time.Time) bool { return time.Since(at) > pinnedFor })
	for _, rng := range ranges {
		id := rng.Desc.ID()
		_, rng.Pinned = e.pinnedAt[id]
		rng.Running, rng.BackingOff, rng.FailedTarget = running[id], e.failures[id].backingOff(), e.failures[id].target
	}
}

// activity says, by range, what is running or has just failed.
func (e *executor) activity() map[uint64]string {
	e.mu.Lock()
	defer e.mu.Unlock()
	activity := map[uint64]string{}
	for id, f := range e.failures {
		if f.backingOff() {
			activity[uint64(id)] = f.message
		}
	}
	for id, action := range e.running {
		activity[uint64(id)] = e.describe(action)
	}
	return activity
}

// describe names an action for an operator. It leaves keys out, since they may be secret.
func (e *executor) describe(action placement.Action) string {
	members, _ := e.leader.members()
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
	case placement.TransferLeader:
		return "hand the lead to " + members.name(a.To)
	case placement.Merge:
		return fmt.Sprintf("merge range %d into range %d", a.Right, a.Left)
	default:
		return "split"
	}
}
