package raftstore

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"sync"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// claims lets one goroutine at a time create, replace or delete a range's replica.
type claims struct {
	mu   sync.Mutex
	held map[wire.RangeID]*claim
}

type claim struct {
	released chan struct{}
	// interrupt ends the holder's context, which cuts a pull short.
	interrupt context.CancelFunc
}

// patience says how claim treats the present holder.
type patience bool

const (
	waitTurn  patience = true
	interrupt patience = false
)

// withClaim runs work while it holds a range's claim. Work's context ends if another caller interrupts it.
func (s *Store) withClaim(ctx context.Context, id wire.RangeID, how patience, work func(context.Context) error) error {
	if !s.enter() {
		return ErrUnavailable
	}
	defer s.tasks.Done()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.ctx, cancel)()
	mine := &claim{released: make(chan struct{}), interrupt: cancel}
	for holder := s.claims.take(id, mine); holder != nil; holder = s.claims.take(id, mine) {
		if how == interrupt {
			holder.interrupt()
		}
		if _, err := await(ctx, s, holder.released); err != nil {
			return err
		}
	}
	defer func() {
		s.scheduler.post(func() { s.scheduler.release(id) })
		s.claims.giveUp(id)
	}()
	return work(ctx)
}

// take returns the present holder, or nil if mine now is.
func (c *claims) take(id wire.RangeID, mine *claim) *claim {
	c.mu.Lock()
	defer c.mu.Unlock()
	holder := c.held[id]
	if holder == nil {
		c.held[id] = mine
	}
	return holder
}

func (c *claims) giveUp(id wire.RangeID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	close(c.held[id].released)
	delete(c.held, id)
}

// restart stops a range's group, if it has one, lets change do as it likes with
// the range's storage, and runs whatever replica is there afterwards. The
// caller holds the range's claim.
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
		r.forget()
		s.announce(id)
		r = nil
	}
	if stored != nil {
		s.startGroup(stored, r)
	}
	return err
}

// stopGroup returns once nothing of the replica's run can touch its storage any more.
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

// startGroup begins a run of the replica that stored holds. r is nil the first time.
func (s *Store) startGroup(stored *storage.Replica, r *Replica) {
	if r == nil {
		r = &Replica{store: s, stored: stored, log: s.log.With("range", stored.RangeID())}
		r.leadership.Store(&Leadership{Term: stored.HardState().GetTerm()})
	}
	g := &group{
		store: s, scheduler: &s.scheduler, replica: r, stored: stored, rangeID: stored.RangeID(), id: stored.ID(),
		strangers: map[wire.ReplicaID]wire.StoreID{},
	}
	g.applier = &applier{group: g, replica: r, work: wait.NewBell()}
	r.applier = g.applier
	s.scheduler.post(g.start)
	g.applier.resume()
	s.mu.Lock()
	s.replicas[g.rangeID] = r
	s.mu.Unlock()
	s.announce(g.rangeID)
}

// create makes an uninitialized replica (C1) because a peer has written to it.
// An older replica of the range must then have been removed, and goes first.
func (s *Store) create(id wire.RangeID, replica wire.ReplicaID) {
	err := s.withClaim(s.ctx, id, waitTurn, func(context.Context) error {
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

// Collect deletes a replica (D1 to D3) if evidence, a committed descriptor,
// proves that it was removed from its range or that its range was merged away.
// It returns nil if the replica is gone, and ErrChangeRefused if it must stay for now.
func (s *Store) Collect(ctx context.Context, id wire.RangeID, replica wire.ReplicaID, evidence *wire.Descriptor) error {
	if r := s.Replica(id); r == nil || r.stored.ID() != replica {
		return nil
	} else if !s.collectable(ctx, r.stored, evidence) {
		return fmt.Errorf("%w: range %d may still need replica %d", ErrChangeRefused, id, replica)
	}
	return s.withClaim(ctx, id, interrupt, func(context.Context) error {
		r := s.Replica(id)
		if r == nil || r.stored.ID() != replica {
			return nil
		}
		r.log.Info("deleting a replica that its range no longer has", "replica", replica)
		return s.restart(id, r.stored.Discard)
	})
}

func (s *Store) collectable(ctx context.Context, stored *storage.Replica, evidence *wire.Descriptor) bool {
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
	// The range was merged away, but the left neighbour here may have yet to apply that (L8).
	for _, other := range s.Replicas() {
		if view := other.stored.View(); view != nil {
			if left := view.State().Desc; bytes.Equal(left.End, desc.Start) && left.Generation < evidence.Generation && other.sound() {
				// If the boundary has been made anew, a neighbour that is past the merge looks the same.
				return bytes.Equal(evidence.Start, desc.Start) && other.current(ctx)
			}
		}
	}
	return true
}

// current reports whether the replica soon proves to have applied all that was committed.
func (r *Replica) current(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, resendTicks*tickInterval)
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
	return s.withClaim(s.ctx, wire.FirstRange, waitTurn, func(context.Context) error {
		return s.restart(wire.FirstRange, func() error {
			_, err := s.disk.Bootstrap(cluster, rand.Uint64(), state)
			return err
		})
	})
}
