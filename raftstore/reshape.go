package raftstore

import (
	"context"
	"errors"
	"fmt"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// commit commits an apply batch. A split or a merge changes the range on the
// right as well, whose group must stand still meanwhile (L7, L8).
func (r *Replica) commit(ctx context.Context, batch *storage.Batch, machine *statemachine.Applier) (view *storage.View, err error) {
	born := machine.SplitOff()
	right := max(born.ID(), machine.Absorbed())
	if right == 0 {
		return batch.Commit(ctx)
	}
	s := r.store
	err = s.withClaim(ctx, right, interrupt, func(context.Context) error {
		return s.restart(right, func() (err error) {
			view, err = batch.Commit(ctx)
			return err
		})
	})
	if err == nil && born != nil {
		// Without this the new range would wait out an election timeout. The others
		// follow the leader, since it may have handed over while the split was applied.
		leads := r.Leadership().Leader == s.id
		s.scheduler.post(func() {
			if g := s.scheduler.groups[right]; g != nil && leads {
				g.campaignAfter(0, campaignStagger, campaignRounds)
			} else if g != nil {
				g.campaignInTurn(2*campaignStagger, 0)
			}
		})
	}
	return view, err
}

// neighbour returns the state of the local replica that r is about to absorb.
// If that has been lost, r cannot merge, and must take the merged range from a peer.
func (r *Replica) neighbour(ctx context.Context, id wire.RangeID) (*statemachine.State, error) {
	right := r.store.Replica(id)
	if right != nil && right.stored.Suspended() != nil {
		return nil, ErrUnavailable // Its fault may pass.
	}
	if right == nil || right.stored.View() == nil || !right.sound() {
		reason := fmt.Sprintf("range %d, which it must absorb, is missing or wrong on this node", id)
		return nil, errors.Join(errors.New(reason), r.stored.Quarantine(reason))
	}
	if state := right.state.Load(); state != nil {
		return state, nil
	}
	return statemachine.Open(ctx, right.stored.View())
}
