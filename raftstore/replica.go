package raftstore

import (
	"cmp"
	"context"
	"log/slog"
	"sync/atomic"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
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
	changed    wait.Signal

	proposals proposals
	reads     readQueue
	checks    atomic.Pointer[checkViews]

	// pulling is true while the replica copies another's state.
	pulling atomic.Bool
	// noRoom says why the disk could not take an append or a pull. Applying any entry clears it.
	noRoom atomic.Pointer[string]
	// bypassed is true while the replica is unfit and its leader is fitter (K2). The State method then
	// fails, so the node sends requests to the leader, as if it had no replica.
	bypassed atomic.Bool

	// snapshotOffer is the last MsgSnap that is still unanswered. Only the scheduler uses it.
	snapshotOffer *pb.Message
	// applier belongs to the replica's current group. Only the holder of the range lock uses this field.
	applier *applier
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

// Storage returns the engine that holds the store's replicas.
func (s *Store) Storage() *storage.Engine { return s.disk }

// Storage returns the replica's handle in storage.
func (r *Replica) Storage() *storage.Replica { return r.stored }

// State returns the newest applied state, or ErrUnavailable.
func (r *Replica) State() (*statemachine.State, error) {
	state := r.state.Load()
	if state == nil || r.quarantined() || r.bypassed.Load() || state.View().State().Desc.Replica(r.stored.ID()) == nil {
		return nil, ErrUnavailable
	}
	return state, nil
}

func (r *Replica) quarantined() bool { return r.stored.QuarantineCause() != "" }

// Changed returns a channel that is closed when State or Leadership next changes.
func (r *Replica) Changed() <-chan struct{} { return r.changed.Next() }

// Leadership returns who leads the range, as far as this replica knows.
func (r *Replica) Leadership() Leadership { return *r.leadership.Load() }

// publish sets the replica's Leadership, wakes the waiters if it has changed, and returns the previous value.
func (r *Replica) publish(now Leadership) Leadership {
	before := r.Leadership()
	if now != before {
		r.leadership.Store(new(now))
		r.announce()
	}
	return before
}

func (r *Replica) setBypassed(bypassed bool) {
	if r.bypassed.Swap(bypassed) != bypassed {
		r.announce()
	}
}

// announce wakes the waiters on both Changed and Store.LeaderChanges.
func (r *Replica) announce() {
	r.changed.Raise()
	r.store.changes.add(r.RangeID())
}

// Resume lets a suspended replica serve and apply again.
func (r *Replica) Resume() {
	r.stored.Resume()
	r.announce()
	r.Wake()
}

// Wake makes a quiescent replica tick again, so that it notices a missing leader or its own quarantine.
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

// inGroup runs call on the scheduler's goroutine, or returns ErrUnavailable if the replica has no running group.
func (r *Replica) inGroup(ctx context.Context, call func(*group) error) error {
	result, err := ask(ctx, r.store, func() error {
		g := r.group()
		if g == nil {
			return ErrUnavailable
		}
		g.markDirty()
		return call(g)
	})
	return cmp.Or(err, result)
}

// waitUntil waits for done to return true. It calls done again whenever the replica changes.
func (r *Replica) waitUntil(ctx context.Context, done func() bool) error {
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

// Status describes the replica. A quiescent replica stays quiescent.
func (r *Replica) Status() *wire.ReplicaStatus {
	status, err := ask(r.store.ctx, r.store, r.status)
	if err != nil {
		return r.storedStatus()
	}
	return status
}

// Statuses describes every replica in one call to the scheduler, in order of range ID. Quiescent replicas stay quiescent.
func (s *Store) Statuses(ctx context.Context) ([]*wire.ReplicaStatus, error) {
	replicas := s.Replicas()
	return ask(ctx, s, func() []*wire.ReplicaStatus { return slicesx.Map(replicas, (*Replica).status) })
}

// status must run on the scheduler's goroutine.
func (r *Replica) status() *wire.ReplicaStatus {
	status, g := r.storedStatus(), r.group()
	if g == nil {
		return status
	}
	status.Quiescent, status.Alarm, status.Stuck = g.quiescent, g.alarm, g.fitness.stuck()
	if l := g.leader; l != nil {
		for _, f := range l.followers.caughtUp() {
			if g.fitnessOf(f) == wire.Fitness_FITNESS_GOOD {
				status.CaughtUpStores = append(status.CaughtUpStores, f.StoreId)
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
		status.MissingRecords = view.MissingRecords()
	}
	status.CommitIndex = max(r.stored.HardState().GetCommit(), status.AppliedIndex)
	status.LastIndex = r.stored.LastIndex()
	return status
}

// unload drops all that the replica has derived from storage, and fails its proposals.
func (r *Replica) unload() {
	r.state.Store(nil)
	r.proposals.abandon()
	r.checks.Store(&checkViews{})
	r.changed.Raise()
}
