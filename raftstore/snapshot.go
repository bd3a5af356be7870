package raftstore

import (
	"context"
	"errors"
	"fmt"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

var errOfferOvertaken = errors.New("the snapshot offer is out of date")

// offeredSnapshot takes a leader's word that this replica is behind its log (A6).
// The RawNode sees the offer only once the replica has caught up with it, and
// then answers with its commit index, which is all that the leader waits for.
func (g *group) offeredSnapshot(from wire.StoreID, offer *wire.RaftMessage) {
	m, status := offer.Message, g.node.BasicStatus()
	if m.GetTerm() < status.GetTerm() {
		return
	}
	if m.GetSnapshot().GetMetadata().GetIndex() <= status.GetCommit() {
		g.step(m)
		return
	}
	r, s := g.replica, g.store
	r.offer = heldMessage{from, offer}
	if !r.pulling.CompareAndSwap(false, true) {
		return
	}
	s.spawn(func() {
		defer r.pulling.Store(false)
		if err := r.catchUp(from, m); errors.Is(err, storage.ErrNoRoom) {
			r.noRoom.Store(new(err.Error())) // The health verdict reports it.
			wait.Sleep(s.ctx, noRoomRetry)
		} else if err != nil && !errors.Is(err, errOfferOvertaken) && s.ctx.Err() == nil {
			r.log.Info("catching up did not succeed, and will be tried again", "from", from, "error", err)
		}
	})
}

// catchUp pulls the state that a leader has offered.
func (r *Replica) catchUp(from wire.StoreID, offer *pb.Message) error {
	s := r.store
	// Waiting beats the leader's next offer by far, and each replica waits only once.
	select {
	case s.pulls <- struct{}{}:
		defer func() { <-s.pulls }()
	case <-s.ctx.Done():
		return ErrUnavailable
	}
	return r.replace(s.ctx, func(ctx context.Context) (*storage.Stage, error) {
		// The wait may have been long. A needless pull could even set the replica back.
		view := r.stored.View()
		if r.Leadership().Term > offer.GetTerm() || view != nil && view.State().AppliedIndex >= offer.GetSnapshot().GetMetadata().GetIndex() {
			return nil, errOfferOvertaken
		}
		return s.puller.Pull(ctx, r.stored, from)
	})
}

// answerOffer tells a leader at once that its offer has been overtaken, by a pull or by a split.
func (g *group) answerOffer() {
	offer := g.replica.offer
	g.replica.offer = heldMessage{}
	if offer.RaftMessage != nil && offer.Message.GetSnapshot().GetMetadata().GetIndex() <= g.applied {
		g.step(offer.Message)
	}
}

// Replace stops applying, calls pull for a sealed stage, and installs that in
// place of the replica's state. The replica appends and votes meanwhile (A5).
func (r *Replica) Replace(ctx context.Context, pull func(context.Context) (*storage.Stage, error)) error {
	if !r.pulling.CompareAndSwap(false, true) {
		return fmt.Errorf("%w: it is being replaced already", ErrBusy)
	}
	defer r.pulling.Store(false)
	r.Wake()
	return r.replace(ctx, pull)
}

func (r *Replica) replace(ctx context.Context, pull func(context.Context) (*storage.Stage, error)) error {
	return r.store.withClaim(ctx, r.RangeID(), waitTurn, func(ctx context.Context) error { return r.replaceClaimed(ctx, pull) })
}

func (r *Replica) replaceClaimed(ctx context.Context, pull func(context.Context) (*storage.Stage, error)) error {
	s := r.store
	if s.Replica(r.RangeID()) != r {
		return ErrUnavailable
	}
	applier := r.applier
	applier.pause()
	defer func() {
		if r.applier == applier && s.Replica(r.RangeID()) == r {
			applier.resume()
		}
	}()
	stage, err := pull(ctx)
	if err != nil {
		return err
	}
	defer stage.Abort()
	return s.restart(r.RangeID(), func() error {
		// First, because installing makes the replica sound while its old state may be wrong.
		r.forget()
		return s.install(ctx, stage, stage.Absorbed())
	})
}

// install installs a stage while the replicas that it absorbs stand still.
func (s *Store) install(ctx context.Context, stage *storage.Stage, absorbed []*storage.Replica) error {
	if len(absorbed) == 0 {
		_, err := stage.Install(ctx)
		return err
	}
	id := absorbed[0].RangeID()
	return s.withClaim(ctx, id, interrupt, func(context.Context) error {
		return s.restart(id, func() error { return s.install(ctx, stage, absorbed[1:]) })
	})
}
