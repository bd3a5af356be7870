package raftstore

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// Replica is this store's member of one range. It is safe for concurrent use.
type Replica struct {
	store  *Store
	stored *storage.Replica
	log    *slog.Logger

	state      atomic.Pointer[statemachine.State]
	leadership atomic.Pointer[Leadership]
	pulling    atomic.Bool
	// noRoom says why the replica last took neither the log nor a state. Applying anything clears it.
	noRoom atomic.Pointer[string]
	// bypassed is true while the replica is unfit, and follows a leader that is fitter (K2).
	bypassed  atomic.Bool
	changed   wait.Signal
	proposals proposals
	checks    checks

	// offer is the last snapshot offer that is still unanswered. It belongs to the scheduler.
	offer heldMessage
	// applier belongs to whoever holds the range's claim.
	applier *applier

	mu sync.Mutex
	// nextRead collects the readers that no ReadIndex has been sent for.
	nextRead *readBatch
}

// Leadership is who leads a range, as one replica sees it.
type Leadership struct {
	Term uint64
	// Leader is zero when none is known.
	Leader wire.StoreID
	// Serving is true if this replica leads and takes proposals.
	Serving bool
}

// RangeID returns the range that the replica belongs to.
func (r *Replica) RangeID() wire.RangeID { return r.stored.RangeID() }

// Storage returns the replica's handle in storage.
func (r *Replica) Storage() *storage.Replica { return r.stored }

// State returns the newest applied state, or ErrUnavailable.
func (r *Replica) State() (*statemachine.State, error) {
	state := r.state.Load()
	if state == nil || !r.sound() || r.bypassed.Load() || state.View().State().Desc.Replica(r.stored.ID()) == nil {
		return nil, ErrUnavailable
	}
	return state, nil
}

func (r *Replica) sound() bool { return r.stored.QuarantineCause() == "" }

// Changed returns a channel that is closed when State or Leadership next changes.
func (r *Replica) Changed() <-chan struct{} { return r.changed.Next() }

// Leadership returns who leads the range, as far as this replica knows.
func (r *Replica) Leadership() Leadership { return *r.leadership.Load() }

// publish sets the replica's Leadership and returns the one before.
func (r *Replica) publish(now Leadership) Leadership {
	before := r.Leadership()
	if now != before {
		r.leadership.Store(new(now))
		r.changed.Raise()
		r.store.announce(r.RangeID())
	}
	return before
}

// Wake makes a sleeping replica tick again, so that it notices a missing leader or that it is wrong.
func (r *Replica) Wake() {
	r.store.scheduler.post(func() {
		if g := r.group(); g != nil {
			g.wake()
		}
	})
}

// group returns the replica's running group, or nil. Only the scheduler may call it.
func (r *Replica) group() *group {
	if g := r.store.scheduler.groups[r.RangeID()]; g != nil && g.replica == r {
		return g
	}
	return nil
}

// inGroup returns what call returns on the scheduler's goroutine, or
// ErrUnavailable if the replica is not running.
func (r *Replica) inGroup(ctx context.Context, call func(*group) error) error {
	result, err := ask(ctx, &r.store.scheduler, func() error {
		g := r.group()
		if g == nil {
			return ErrUnavailable
		}
		g.touch()
		return call(g)
	})
	if err != nil {
		return err
	}
	return result
}

// until waits for done, which it asks again whenever the replica changes.
func (r *Replica) until(ctx context.Context, done func() bool) error {
	for {
		changed := r.Changed()
		if done() {
			return nil
		}
		if _, err := await(ctx, r.store, changed); err != nil {
			return err
		}
	}
}

// Status describes the replica without waking it.
func (r *Replica) Status() *wire.ReplicaStatus {
	status, err := ask(r.store.ctx, &r.store.scheduler, r.status)
	if err != nil {
		return r.storedStatus()
	}
	return status
}

// Statuses describes every replica at once, by range ID, and wakes none.
func (s *Store) Statuses(ctx context.Context) ([]*wire.ReplicaStatus, error) {
	replicas := s.Replicas()
	return ask(ctx, &s.scheduler, func() []*wire.ReplicaStatus {
		statuses := make([]*wire.ReplicaStatus, len(replicas))
		for i, r := range replicas {
			statuses[i] = r.status()
		}
		return statuses
	})
}

func (r *Replica) status() *wire.ReplicaStatus {
	status := r.storedStatus()
	if g := r.group(); g != nil {
		status.Quiescent, status.Alarm, status.Stuck = g.asleep, g.alarm, g.checkup.stuck()
		for _, member := range g.caughtUp() {
			if g.fitnessOf(member) == wire.Fitness_FITNESS_GOOD {
				status.CaughtUpStores = append(status.CaughtUpStores, member.StoreId)
			}
		}
	}
	return status
}

func (r *Replica) storedStatus() *wire.ReplicaStatus {
	leadership := r.Leadership()
	status := &wire.ReplicaStatus{
		RangeId:         uint64(r.RangeID()),
		ReplicaId:       uint64(r.stored.ID()),
		Term:            leadership.Term,
		LeaderStore:     uint64(leadership.Leader),
		Serving:         leadership.Serving,
		Pulling:         r.pulling.Load(),
		QuarantineCause: r.stored.QuarantineCause(),
	}
	if view := r.stored.View(); view != nil {
		status.Desc, status.AppliedIndex = view.State().Desc, view.State().AppliedIndex
	}
	status.CommitIndex = max(r.stored.HardState().GetCommit(), status.AppliedIndex)
	status.LastIndex = r.stored.LastIndex()
	return status
}

// forget drops all that the replica has derived from storage, and fails its proposals.
func (r *Replica) forget() {
	r.state.Store(nil)
	r.proposals.abandon()
	r.checks.release()
	r.changed.Raise()
}
