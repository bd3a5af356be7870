package antientropy

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// tieBreakPause separates attempts that decide nothing, since each walks two trees.
const tieBreakPause = 30 * time.Second

var (
	// errStopDiff ends a diff once its answer is known.
	errStopDiff  = errors.New("the diff was stopped early")
	errNoDispute = errors.New("the replica's root is not in dispute")
)

// breakTie lets a replica that is behind the log decide a dispute among the others. Copying either side would only repeat that side's vote,
// but the replica's own older records are evidence. It returns the one store whose state can descend from those records, if all the others
// contradict them (A4).
func (p *Puller) breakTie(ctx context.Context, own *storage.View) (winner wire.StoreID, ok bool) {
	id := own.Replica().RangeID()
	if !time.Now().After(p.nextTieBreak.get(id)) {
		return 0, false
	}
	// Each side is pinned only while it is read, since an idle pin could expire during the walk of another side.
	withSide := func(store wire.StoreID, read func(*remote) error) error {
		side, err := p.peers.open(ctx, store, &wire.PullOpen{RangeId: uint64(id), AnyState: true}, &progress{})
		if err != nil {
			return err
		}
		defer side.close(ctx)
		if !side.offer.Disputed {
			return errNoDispute
		}
		return read(side)
	}
	sides := slices.DeleteFunc(p.peers.others(own.State().Desc), func(member *wire.Replica) bool {
		return withSide(member.Store(), func(*remote) error { return nil }) != nil
	})
	if len(sides) < 2 {
		return 0, false
	}
	var agreeing []wire.StoreID
	for _, member := range sides {
		switch err := withSide(member.Store(), func(side *remote) error { return side.descendsFrom(ctx, own) }); {
		case err == nil:
			agreeing = append(agreeing, member.Store())
		case !errors.Is(err, errStopDiff):
			return 0, false
		}
	}
	if len(agreeing) != 1 {
		p.nextTieBreak.update(id, func(next *time.Time) { *next = time.Now().Add(tieBreakPause) })
		return 0, false
	}
	p.log.Warn("taking the only side of a dispute that agrees with this replica's records", "range", id, "source", agreeing[0])
	return agreeing[0], true
}

// descendsFrom returns errStopDiff if no log could have led from the earlier view to the remote's state.
func (r *remote) descendsFrom(ctx context.Context, earlier *storage.View) error {
	lineage, err := statemachine.NewLineage(earlier.State(), r.offer.State)
	if err != nil {
		return err
	}
	return r.diff(ctx, earlier.Tree(), func(keys []mst.Difference) error {
		// Only clients' keys have a history, and only those in both spans can be compared across a split or a merge.
		keys = slices.DeleteFunc(keys, func(d mst.Difference) bool {
			return !isKV(d.Key) || !earlier.State().Desc.Contains(clientKey(d.Key)) || !r.offer.State.Desc.Contains(clientKey(d.Key))
		})
		checks := make([]statemachine.KeyLineage, len(keys))
		for i, d := range keys {
			if checks[i], err = lineage.Key(d.Local); err != nil {
				return err
			}
		}
		err := r.list(ctx, wholeHistories(keys), func(i int, v mst.Version) error { return checks[i].See(v) })
		if err == nil && slices.ContainsFunc(checks, func(k statemachine.KeyLineage) bool { return !k.Holds() }) {
			return errStopDiff
		}
		return err
	})
}

func wholeHistories(keys []mst.Difference) []*wire.PullWant {
	wants := make([]*wire.PullWant, len(keys))
	for i, d := range keys {
		wants[i] = &wire.PullWant{Key: []byte(d.Key)}
	}
	return wants
}
