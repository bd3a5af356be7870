package raftstore

import (
	"context"
	"errors"
	"fmt"
	"time"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// noRoomRetry is the pause after a pull has failed for lack of disk space.
const noRoomRetry = 3 * time.Second

var errStaleOffer = errors.New("the snapshot offer is out of date")

func snapshotIndex(offer *pb.Message) uint64 { return offer.GetSnapshot().GetMetadata().GetIndex() }

// startCatchUp starts a pull from the leader that has offered a snapshot, unless one is running (A6).
// The group that starts after the pull answers the offer. Only the scheduler may call it.
func (r *Replica) startCatchUp(from wire.StoreID, offer *pb.Message) {
	s := r.store
	r.snapshotOffer = offer
	if !r.pulling.CompareAndSwap(false, true) {
		return
	}
	s.tasks.Go(func() {
		defer r.pulling.Store(false)
		if err := r.catchUp(from, offer); errors.Is(err, storage.ErrNoRoom) {
			r.noRoom.Store(new(err.Error())) // The health verdict reports it.
			wait.Sleep(s.ctx, noRoomRetry)
		} else if err != nil && !errors.Is(err, errStaleOffer) && s.ctx.Err() == nil {
			r.log.Info("catching up did not succeed, and will be tried again", "from", from, "error", err)
		}
	})
}

// catchUp pulls the state that a leader has offered.
func (r *Replica) catchUp(from wire.StoreID, offer *pb.Message) error {
	s := r.store
	// Wait for a free pull slot: giving up until the leader's next offer is much slower. Each replica has at most one such waiter.
	select {
	case s.pulls <- struct{}{}:
		defer func() { <-s.pulls }()
	case <-s.ctx.Done():
		return ErrUnavailable
	}
	return r.replace(s.ctx, waitForHolder, func(ctx context.Context) (*storage.Stage, error) {
		// The offer may have gone stale during the wait for the slot and the lock. A needless pull could install an older state.
		view := r.stored.View()
		if r.Leadership().Term > offer.GetTerm() || view != nil && view.State().AppliedIndex >= snapshotIndex(offer) {
			return nil, errStaleOffer
		}
		return s.puller.Pull(ctx, r.stored, from)
	})
}

// Replace stops applying, calls pull for a sealed stage, and installs that in
// place of the replica's state. The replica appends and votes meanwhile (A5).
func (r *Replica) Replace(ctx context.Context, pull func(context.Context) (*storage.Stage, error)) error {
	if !r.pulling.CompareAndSwap(false, true) {
		return fmt.Errorf("%w: it is being replaced already", ErrBusy)
	}
	defer r.pulling.Store(false)
	r.Wake()
	return r.replace(ctx, waitForHolder, pull)
}

func (r *Replica) replace(ctx context.Context, mode lockMode, pull func(context.Context) (*storage.Stage, error)) error {
	s, id := r.store, r.RangeID()
	return s.withLock(ctx, id, mode, func(ctx context.Context) error {
		if s.Replica(id) != r {
			return ErrUnavailable
		}
		applier := r.applier
		applier.pause()
		defer func() {
			if r.applier == applier && s.Replica(id) == r { // No restart took place.
				applier.resume()
			}
		}()
		stage, err := pull(ctx)
		if err != nil {
			return err
		}
		defer stage.Abort()
		return s.restart(id, func() error {
			// Installing lifts a quarantine, so unload first, or a reader could be served from the old, damaged state.
			r.unload()
			return s.install(ctx, stage, stage.Absorbed())
		})
	})
}

// install installs a stage while the groups of absorbed are stopped. Those are local replicas whose ranges were merged away.
func (s *Store) install(ctx context.Context, stage *storage.Stage, absorbed []*storage.Replica) error {
	if len(absorbed) == 0 {
		_, err := stage.Install(ctx)
		return err
	}
	return s.lockAndRestart(ctx, absorbed[0].RangeID(), preemptHolder, func() error { return s.install(ctx, stage, absorbed[1:]) })
}
