package antientropy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// ErrStaleTerm means that a pull's target has seen a newer term than its source (F6).
var ErrStaleTerm = errors.New("term is out of date")

// Puller copies to a local replica what differs from a replica on another store.
type Puller struct {
	peers     peers
	repairs   *repairLog
	scrubSoon wait.Bell
	log       *slog.Logger
	// nextTieBreak is the earliest time for another breakTie.
	nextTieBreak rangeMap[time.Time]
}

// Pull returns a sealed stage that makes target equal to the replica on another store. It is used for a first copy, for catching up and for
// repair (A6). After an error the replica is unchanged, and the next pull usually resumes this one (I5).
func (p *Puller) Pull(ctx context.Context, target *storage.Replica, from wire.StoreID) (sealed *storage.Stage, err error) {
	progress := p.repairs.begin(target, from)
	defer func() { p.repairs.end(progress, err == nil) }()

	req := &wire.PullOpen{RangeId: uint64(target.RangeID())}
	source, err := p.openFor(ctx, target, from, req, progress)
	if own := soundView(target); err != nil && own != nil {
		if from, req.AllowDisputed = p.breakTie(ctx, own); req.AllowDisputed {
			p.repairs.end(progress, false)
			progress = p.repairs.begin(target, from)
			source, err = p.openFor(ctx, target, from, req, progress)
		}
	}
	if err != nil {
		return nil, err
	}
	defer source.close(ctx)
	state := source.offer.State
	stage, err := target.Stage(state.Desc)
	if err != nil {
		return nil, err
	}
	resumed := stage.Resume()
	if err = stage.Fits(source.offer.RecordBytes); err == nil {
		err = source.diff(ctx, stage.Base(), func(batch []mst.Difference) error { return transfer{source, stage}.copyKeys(ctx, batch) })
	}
	if err == nil && source.offer.Term < target.HardState().GetTerm() {
		// An election changes nothing that was applied, so the copy is valid if the source has reached the new term too.
		var again *remote
		if again, err = p.openFor(ctx, target, from, req, progress); err == nil {
			again.close(ctx)
		}
	}
	if err == nil {
		err = stage.Seal(state, storage.RootOf(source.treeRoot, state))
	}
	if !resumable(err) {
		stage.Discard()
	}
	if err != nil {
		stage.Abort()
		return nil, err
	}
	if source.sentUnreadable || resumed { // Look for unreadable records, which an earlier pull may have copied too.
		p.scrubSoon.Ring()
	}
	return stage, nil
}

// resumable reports whether what a pull has copied is worth keeping after err. It is not if
// the fault may lie in the copy, or if the store needs the room (K2).
func resumable(err error) bool {
	return !slices.ContainsFunc([]error{storage.ErrMismatch, mst.ErrDamaged, storage.ErrGone, storage.ErrNoRoom},
		func(target error) bool { return errors.Is(err, target) })
}

// openFor pins a state on another store, and checks that target may take it.
func (p *Puller) openFor(ctx context.Context, target *storage.Replica, from wire.StoreID, req *wire.PullOpen, progress *progress) (*remote, error) {
	source, err := p.peers.open(ctx, from, req, progress)
	if err != nil {
		return nil, err
	}
	if err := checkOffer(source.offer, target); err != nil {
		source.close(ctx)
		return nil, err
	}
	return source, nil
}

// checkOffer fails if target must not take the offered state.
func checkOffer(offer *wire.PullOffer, target *storage.Replica) error {
	switch state, term := offer.State, target.HardState().GetTerm(); {
	case offer.Term < term:
		return fmt.Errorf("%w: the source is at term %d, and the replica at %d", ErrStaleTerm, offer.Term, term)
	case state.AppliedIndex+1 < target.FirstIndex():
		return fmt.Errorf("the source has applied entry %d, and the replica's log starts at %d", state.AppliedIndex, target.FirstIndex())
	case state.Desc.Replica(target.ID()) == nil:
		return fmt.Errorf("the source does not count replica %d as a member", target.ID())
	}
	return nil
}
