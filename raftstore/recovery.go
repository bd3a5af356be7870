package raftstore

import (
	"context"
	"slices"

	pb "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// The methods in this file bypass consensus, for `flotilla recover`. They are
// safe only once the missing stores can never come back.

// indexJump is added to a revived range's applied index, to put it above any index that the lost replicas reached.
const indexJump = 1 << 32

// Settle lifts a replica's quarantine without a repair, and replaces the unreadable records that it needs to open its state.
// With how.CommitLog it also commits the whole log, and waits until that is applied or the replica is quarantined again.
// With how.Prevail or how.Concede it only ends a dispute, for or against this replica.
func (r *Replica) Settle(ctx context.Context, how *wire.Settlement) error {
	if how.Prevail {
		return r.stored.SetDispute(ctx, nil)
	}
	if how.Concede {
		defer r.Wake()
		return r.stored.Quarantine("an operator has chosen another replica's side of a dispute")
	}
	r.stored.AcceptLosses()
	edit := func(state *wire.RangeState) (err error) {
		if how.SkipRevisions {
			state.Machine, err = statemachine.SkipRevisionsAfter(state.Machine, r.stored.LastIndex())
		}
		return err
	}
	// Even a replica that is not quarantined may have unreadable records, and Revive would stop at them.
	if err := r.rewrite(ctx, how.RootPassword, edit); err != nil {
		return err
	}
	if !how.CommitLog {
		return nil
	}
	var last uint64
	err := r.store.lockAndRestart(ctx, r.RangeID(), preemptHolder, func() error {
		hard, synced := r.stored.HardState(), make(chan struct{})
		last = r.stored.LastIndex()
		r.stored.Append(&pb.HardState{Term: hard.Term, Vote: hard.Vote, Commit: &last}, nil, func() { close(synced) })
		_, err := await(r.store.ctx, r.store, synced)
		return err
	})
	if err != nil {
		return err
	}
	return r.waitUntil(ctx, func() bool { return r.quarantined() || r.stored.View().State().AppliedIndex >= last })
}

// Revive starts a range again with this store as its only voter.
func (s *Store) Revive(ctx context.Context, revival *wire.Revival) error {
	id := revival.Desc.ID()
	s.create(id, revival.Desc.On(s.id).ID())
	r := s.Replica(id)
	if r == nil {
		return ErrUnavailable
	}
	r.log.Warn("reviving the range from this replica alone", "term", revival.Term)
	return r.rewrite(ctx, nil, func(state *wire.RangeState) (err error) {
		// No log has an entry with this index and term, so every survivor that installs this state discards its own log.
		state.Desc, state.AppliedIndex, state.AppliedTerm = revival.Desc, state.AppliedIndex+indexJump, revival.Term
		state.Terms = append(slices.Clip(state.Terms), &wire.TermStart{Term: state.AppliedTerm, Index: state.AppliedIndex})
		state.Machine, err = statemachine.Revive(state.Machine, revival)
		return err
	})
}

// rewrite reinstalls the replica's own records, with the unreadable ones outside KV replaced, after edit has changed its RangeState.
// rootPassword is the hash that root gets if the access record is lost.
func (r *Replica) rewrite(ctx context.Context, rootPassword []byte, edit func(*wire.RangeState) error) error {
	return r.replace(ctx, preemptHolder, func(ctx context.Context) (*storage.Stage, error) {
		view, state := r.stored.View(), &wire.RangeState{}
		if view != nil {
			state = proto.CloneOf(view.State())
		}
		if err := edit(state); err != nil {
			return nil, err
		}
		stage, err := r.stored.Stage(state.Desc)
		if err != nil {
			return nil, err
		}
		if view != nil {
			err = statemachine.ReplaceUnreadable(ctx, view, stage, rootPassword)
		}
		if err == nil {
			err = stage.SealAsIs(state)
		}
		if err != nil {
			stage.Abort()
			return nil, err
		}
		return stage, nil
	})
}
