package raftstore

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// rangeLock lets one goroutine at a time create, replace or delete a range's replica.
type rangeLock struct {
	released chan struct{}
	// preempt cancels the holder's context, which aborts a pull.
	preempt context.CancelFunc
}

// lockMode says what to do about a range lock's current holder.
type lockMode int

const (
	waitForHolder lockMode = iota
	preemptHolder
)

// withLock runs work under a range's lock. The context passed to work ends if another caller preempts the lock.
func (s *Store) withLock(ctx context.Context, id wire.RangeID, mode lockMode, work func(context.Context) error) error {
	if !s.tasks.Add() {
		return ErrUnavailable
	}
	defer s.tasks.Done()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.ctx, cancel)()
	mine := &rangeLock{released: make(chan struct{}), preempt: cancel}
	for {
		other, taken := s.locks.LoadOrStore(id, mine)
		if !taken {
			break
		}
		holder := other.(*rangeLock)
		if mode == preemptHolder {
			holder.preempt()
		}
		if _, err := await(ctx, s, holder.released); err != nil {
			return err
		}
	}
	defer func() {
		s.scheduler.post(func() { s.scheduler.deliverHeld(id) })
		s.locks.Delete(id)
		close(mine.released)
	}()
	return work(ctx)
}

func (s *Store) lockAndRestart(ctx context.Context, id wire.RangeID, mode lockMode, change func() error) error {
	return s.withLock(ctx, id, mode, func(context.Context) error { return s.restart(id, change) })
}

// restart stops a range's group, if it has one, calls change to modify the range's storage, and starts
// a group for the replica that is there afterwards, if any. The caller holds the range lock.
func (s *Store) restart(id wire.RangeID, change func() error) error {
	r := s.Replica(id)
	if r != nil {
		if err := r.stopGroup(); err != nil {
			return err
		}
	}
	err := change()
	stored := s.disk.Replica(id)
	if r != nil && r.stored != stored {
		s.mu.Lock()
		delete(s.replicas, id)
		s.mu.Unlock()
		r.unload()
		s.changes.add(id)
		r = nil
	}
	if stored != nil {
		s.startGroup(stored, r)
	}
	return err
}

// stopGroup returns once the applier is paused, the group has stopped and its journal writes have finished.
func (r *Replica) stopGroup() error {
	r.applier.pause()
	drained := make(chan struct{})
	g := r.applier.group
	r.store.scheduler.post(func() {
		g.stop()
		r.stored.Append(nil, nil, func() { close(drained) })
	})
	_, err := await(r.store.ctx, r.store, drained)
	return err
}

// startGroup starts a new group for a stored replica. r is nil unless this is a restart.
func (s *Store) startGroup(stored *storage.Replica, r *Replica) {
	if r == nil {
		r = &Replica{store: s, stored: stored, log: s.log.With("range", stored.RangeID())}
		r.checks.Store(&checkViews{})
		r.leadership.Store(&Leadership{Term: stored.HardState().GetTerm()})
	}
	g := newGroup(r)
	r.applier = g.applier
	s.scheduler.post(g.start)
	g.applier.resume()
	s.mu.Lock()
	s.replicas[g.rangeID] = r
	s.mu.Unlock()
	s.changes.add(g.rangeID)
}

// create makes an uninitialized replica (C1 in docs/replication.md), as when a peer has sent it a message.
// A local replica of the same range with a lower ID must have been removed from the range, and is deleted first.
func (s *Store) create(id wire.RangeID, replica wire.ReplicaID) {
	err := s.withLock(s.ctx, id, waitForHolder, func(context.Context) error {
		old := s.Replica(id)
		if old != nil && old.stored.ID() >= replica {
			return nil
		}
		return s.restart(id, func() error {
			if old != nil {
				if err := old.stored.Discard(); err != nil {
					return err
				}
			}
			_, err := s.disk.Create(id, replica)
			return err
		})
	})
	if err != nil {
		s.log.Debug("replica not created", "range", id, "replica", replica, "error", err)
	}
}

// Collect garbage-collects a replica (D1 to D3 in docs/replication.md) if evidence, a committed descriptor,
// proves that it was removed from its range or that its range was merged away.
// It returns nil if the replica is gone, and ErrChangeRefused if it must stay for now.
func (s *Store) Collect(ctx context.Context, id wire.RangeID, replica wire.ReplicaID, evidence *wire.Descriptor) error {
	if r := s.Replica(id); r == nil || r.stored.ID() != replica {
		return nil
	} else if !s.mayCollect(ctx, r.stored, evidence) {
		return fmt.Errorf("%w: range %d may still need replica %d", ErrChangeRefused, id, replica)
	}
	return s.withLock(ctx, id, preemptHolder, func(context.Context) error {
		r := s.Replica(id)
		if r == nil || r.stored.ID() != replica {
			return nil
		}
		r.log.Info("deleting a replica that its range no longer has", "replica", replica)
		return s.restart(id, r.stored.Discard)
	})
}

func (s *Store) mayCollect(ctx context.Context, stored *storage.Replica, evidence *wire.Descriptor) bool {
	if evidence.ID() == stored.RangeID() {
		return evidence.Removed(stored.ID())
	}
	view := stored.View()
	if view == nil {
		return false
	}
	desc := view.State().Desc
	if evidence.GetGeneration() <= desc.Generation || !evidence.Contains(desc.Start) {
		return false
	}
	// The range was merged away. But its local left neighbour needs this replica until it has applied the merge (L8).
	for _, other := range s.Replicas() {
		if view := other.stored.View(); view != nil {
			if left := view.State().Desc; bytes.Equal(left.End, desc.Start) && left.Generation < evidence.Generation && !other.quarantined() {
				// The neighbour may have applied the merge and then a new split at the same key. If it is up to date, that is the case.
				return bytes.Equal(evidence.Start, desc.Start) && other.provesUpToDate(ctx)
			}
		}
	}
	return true
}

// provesUpToDate reports whether a quick ReadIndex shows that the replica has applied all that was committed.
func (r *Replica) provesUpToDate(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, readResendTicks*tickInterval)
	defer cancel()
	_, err := r.ReadIndex(ctx)
	return err == nil
}

// Found starts a new cluster, with this store as the one voter of range 1.
func (s *Store) Found() error {
	cluster := wire.ClusterID(max(rand.Uint64(), 1))
	s.log.Info("founding a cluster", "cluster", cluster)
	state := &wire.RangeState{
		Desc:         wire.FirstDescriptor(s.id),
		AppliedIndex: wire.InitialIndex,
		AppliedTerm:  wire.InitialTerm,
		Machine:      statemachine.Genesis(),
	}
	return s.lockAndRestart(s.ctx, wire.FirstRange, waitForHolder, func() error {
		_, err := s.disk.Bootstrap(cluster, rand.Uint64(), state)
		return err
	})
}
