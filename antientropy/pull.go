package antientropy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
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

// Pull returns a sealed stage that makes target equal to the replica on another
// store. It is used for a first copy, for catching up and for repair (A6). After an error
// nothing has changed.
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
	if err != nil {
		stage.Abort()
		return nil, err
	}
	if source.sentUnreadable {
		p.scrubSoon.Ring()
	}
	return stage, nil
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

// transfer makes keys in a stage equal to a remote's.
type transfer struct {
	*remote
	stage *storage.Stage
}

// copyKeys first assumes that each key has only fallen behind: it lacks the newest
// versions, and holds some that have since been compacted. That takes no list
// of versions, so its cost does not depend on the length of the history.
func (t transfer) copyKeys(ctx context.Context, keys []mst.Difference) error {
	var wants []*wire.PullWant
	for _, d := range keys {
		if d.Versions == 0 {
			continue
		}
		want := &wire.PullWant{Key: []byte(d.Key)}
		// A record at revision 0 has no history: the remote's is taken, whichever is newer.
		if d.Local != nil && d.Local.Latest().Rev > 0 {
			want.After = refOf(d.Local.Latest())
		}
		wants = append(wants, want)
	}
	if err := t.copyTo(ctx, t.stage, wants); err != nil {
		return err
	}
	var diverged []*mst.Item
	tree := t.stage.Tree()
	for _, d := range keys {
		if d.Local == nil {
			continue
		}
		item := tree.Get(d.Key)
		surplus, ok := compacted(item, d)
		if !ok {
			diverged = append(diverged, item)
		}
		for i := range surplus {
			t.remove(item, i)
		}
	}
	return t.align(ctx, diverged)
}

// compacted returns how many of the item's oldest versions must go for it to
// equal the remote one, or false if no number will do.
func compacted(item *mst.Item, remote mst.Difference) (int, bool) {
	if uint64(item.Len()) < remote.Versions {
		return 0, false
	}
	surplus, sum := item.Len()-int(remote.Versions), item.Sum()
	for i := range surplus {
		sum -= item.Index(i).Digest
	}
	if sum != remote.Sum {
		return 0, false
	}
	return surplus, true
}

// align compares whole histories, for keys that have gaps or have diverged.
func (t transfer) align(ctx context.Context, items []*mst.Item) error {
	alignments := make([]alignment, len(items))
	wants := make([]*wire.PullWant, len(items))
	for i, item := range items {
		alignments[i].item, wants[i] = item, &wire.PullWant{Key: []byte(item.Key())}
	}
	if err := t.list(ctx, wants, func(i int, v mst.Version) { alignments[i].see(v) }); err != nil {
		return err
	}
	var missing []*wire.PullWant
	for _, a := range alignments {
		// Removal is cheap only at the ends of a history, so the tail goes newest first.
		for i := a.item.Len() - 1; i >= a.next; i-- {
			t.remove(a.item, i)
		}
		for _, i := range a.extra {
			t.remove(a.item, i)
		}
		missing = append(missing, a.missing...)
	}
	return t.copyTo(ctx, t.stage, missing)
}

func (t transfer) remove(item *mst.Item, i int) {
	t.stage.Remove(item.Key(), item.Index(i))
	t.progress.removed.Add(1)
}

// alignment compares an item with a remote history as that is listed.
type alignment struct {
	item    *mst.Item
	next    int              // the first local version not yet accounted for
	extra   []int            // local versions before next that the remote lacks
	missing []*wire.PullWant // runs of remote versions that the item lacks
	last    *wire.VersionRef // the remote version seen last
	inRun   bool             // last is missing
}

func (a *alignment) see(remote mst.Version) {
	held := false
	for ; a.next < a.item.Len() && a.item.Index(a.next).Compare(remote) <= 0; a.next++ {
		if held = a.item.Index(a.next).Digest == remote.Digest; !held {
			a.extra = append(a.extra, a.next)
		}
	}
	if !held {
		if !a.inRun {
			a.missing = append(a.missing, &wire.PullWant{Key: []byte(a.item.Key()), After: a.last})
		}
		a.missing[len(a.missing)-1].Limit++
	}
	a.last, a.inRun = refOf(remote), !held
}
