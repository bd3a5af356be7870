package storage

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// stageBatchBytes is how many bytes of changes a stage collects before it hands them to the flusher.
const stageBatchBytes = 256 << 10

// Stage builds a new state for a range, starting from what the store holds in its span, for a
// snapshot, a catch-up or a repair. Added records go straight to the store's file, with a detached
// tree that lists them. Install then makes that tree the replica's in one commit.
//
// A stage is for one goroutine, and must end in Install or Abort. Its replica,
// and those that it absorbs, must not apply meanwhile, or it fails with ErrStale.
type Stage struct {
	replica  *Replica
	desc     *wire.Descriptor
	sources  map[*Replica]*View // the views of the replica and of those that it absorbs, when the stage began
	absorbed []*Replica
	// own is what the sources hold in the span. base is what the stage started from: own, or the tree of a resumed pull.
	own, base mst.Tree
	pin       *pin // keeps the pages of own and base
	editor    *mst.Editor
	stored    *detachedTree

	// changes are those that have yet to be enqueued.
	changes     []change
	changeBytes int
	added       int64            // bytes of records
	state       *wire.RangeState // set by Seal
}

// Stage reserves the span of d, a descriptor of the replica's range that is no
// older than its own. See ErrOverlap (L6), ErrStale and ErrDeleted.
func (r *Replica) Stage(d *wire.Descriptor) (*Stage, error) {
	st, err := r.reserve(d)
	if err != nil {
		return nil, err
	}
	if st.own, err = st.ownTree(); err != nil {
		st.Abort()
		return nil, err
	}
	e := r.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	st.base, st.editor, st.pin.trees = st.own, st.own.Edit(), append(st.pin.trees, st.own)
	return st, nil
}

func (r *Replica) reserve(d *wire.Descriptor) (*Stage, error) {
	if d.ID() != r.rangeID || len(d.End) > 0 && bytes.Compare(d.Start, d.End) >= 0 {
		return nil, r.rangeError(fmt.Errorf("cannot stage the descriptor %v", d))
	}
	e := r.engine
	e.lifecycleMu.Lock()
	defer e.lifecycleMu.Unlock()
	e.mu.Lock()
	defer e.mu.Unlock()
	own := r.latest
	if err := r.stageableFrom(own); err != nil {
		return nil, err
	}
	// From an older descriptor the replica would replay a split or a merge whose other half is gone.
	if own != nil && d.Generation < own.state.Desc.Generation {
		return nil, r.rangeError(ErrStale)
	}
	for other := range e.stages {
		if other.replica == r || other.desc.Overlaps(d) {
			return nil, r.rangeError(fmt.Errorf("%w: range %d is being staged", ErrOverlap, other.desc.ID()))
		}
	}
	st := &Stage{replica: r, desc: d, sources: map[*Replica]*View{r: own}, pin: &pin{serial: math.MaxUint64}}
	for _, other := range e.replicas {
		if v := other.latest; other != r && v != nil && v.state.Desc.Overlaps(d) {
			if !d.Absorbed(v.state.Desc) {
				return nil, r.rangeError(fmt.Errorf("%w: range %d", ErrOverlap, other.rangeID))
			}
			st.sources[other], st.absorbed = v, append(st.absorbed, other)
		}
	}
	slices.SortFunc(st.absorbed, func(a, b *Replica) int { return bytes.Compare(a.latest.state.Desc.Start, b.latest.state.Desc.Start) })
	for _, v := range st.sources {
		if v != nil {
			st.pin.trees = append(st.pin.trees, v.keys)
		}
	}
	e.stages[st], e.pins[st.pin] = struct{}{}, struct{}{}
	return st, nil
}

// ownTree returns the replica's records outside KV, and the KV keys in the span that it and the absorbed replicas hold.
func (st *Stage) ownTree() (tree mst.Tree, err error) {
	e := st.replica.engine
	if tree = e.cache.New(e.Identity().TreeSeed); st.sources[st.replica] != nil {
		tree = st.sources[st.replica].keys
	}
	for _, other := range st.absorbed {
		v := st.sources[other]
		if tree, err = replaceSpan(tree, v.keys, v.state.Desc); err != nil {
			return tree, err
		}
	}
	_, outsideKV, err := cut(tree, KVPrefix, kvEnd)
	if err != nil {
		return tree, err
	}
	return replaceSpan(outsideKV, tree, st.desc)
}

// Resume, as a stage's first call, continues from what an interrupted stage of the same span had added, even before a restart. It reports
// whether there was such a stage. It also makes Abort keep this stage's work for the next (I5).
func (st *Stage) Resume() (resumed bool) {
	r, e := st.replica, st.replica.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	if resumed = r.partial != nil && sameSpan(r.partial.resumable, st.desc); resumed {
		t := r.partial
		st.stored, r.partial = t, nil
		st.base, st.editor, st.pin.trees = t.tree, t.tree.Edit(), append(st.pin.trees, t.tree)
	} else {
		e.dropPartial(r)
		st.stored = e.newDetached(r.rangeID, st.base)
		st.stored.resumable = st.desc
		e.enqueue(nil)
	}
	return resumed
}

func sameSpan(a, b *wire.Descriptor) bool {
	return bytes.Equal(a.Start, b.Start) && bytes.Equal(a.End, b.End)
}

// Absorbed returns the local replicas whose ranges the descriptor shows to have
// been merged away, in key order. Install deletes them.
func (st *Stage) Absorbed() []*Replica { return st.absorbed }

// Base returns what the stage started with.
func (st *Stage) Base() mst.Tree { return st.base }

// Tree returns what the stage holds now. It stays readable for a few seconds after the next change.
func (st *Stage) Tree() (mst.Tree, error) {
	tree, err := st.editor.Tree()
	if err != nil {
		return tree, err
	}
	e := st.replica.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := st.check(); err != nil {
		return tree, err
	}
	if st.stored == nil {
		st.stored = e.newDetached(st.replica.rangeID, tree)
	}
	st.stored.tree = tree
	e.backlog.noteTree(st.stored)
	e.enqueue(st.changes)
	st.changes, st.changeBytes = nil, 0
	return tree, nil
}

func (st *Stage) note(c change) {
	const changeBytes = 64
	st.changes, st.changeBytes = append(st.changes, c), st.changeBytes+changeBytes+len(c.record)
}

// enqueueIfFull hands the changes to the flusher once they reach stageBatchBytes. It waits while too much is unflushed.
func (st *Stage) enqueueIfFull(ctx context.Context) error {
	if st.changeBytes < stageBatchBytes {
		return st.editor.Err()
	}
	if err := st.replica.engine.awaitRoom(ctx); err != nil {
		return err
	}
	_, err := st.Tree()
	return err
}

// Add checks a record and puts it in the stage, in place of any version of its
// key with the same Rev and Op. It keeps the slice. It waits while too much is unflushed.
func (st *Stage) Add(ctx context.Context, record Record) error {
	if !record.intact() {
		return ErrDamaged
	}
	return st.AddDamaged(ctx, record)
}

// AddDamaged is Add for what View.DamagedRecord returns.
func (st *Stage) AddDamaged(ctx context.Context, record Record) error {
	key, v, err := record.Header()
	if err != nil {
		return err
	}
	r, at := st.replica, record.location()
	if !strings.Contains(key, "\x00") || at != locate(r.rangeID, key, v) || isKV(key) && !st.desc.Contains(record.key()[len(KVPrefix):]) {
		return r.rangeError(recordError(errors.New("the record is not this range's"), key, v))
	}
	if err := st.charge(ctx, record); err != nil {
		return err
	}
	// Do not overwrite this replica's own copy with a damaged one.
	keepOwn := false
	if !record.intact() {
		if keepOwn, err = holds(st.own.View, key, v); err != nil {
			return err
		}
	}
	if err := st.remove(key, v, v.Digest); err != nil {
		return err
	}
	if st.editor.Insert(key, v); !keepOwn {
		st.note(change{at: at, record: record})
	}
	return st.enqueueIfFull(ctx)
}

// SetRecord adds a key outside KV that the stage lacks.
func (st *Stage) SetRecord(ctx context.Context, key string, value []byte) error {
	record, _ := newRecord(st.replica.rangeID, key, mst.Version{}, value)
	return st.Add(ctx, record)
}

// Remove takes from the stage the version of key that has the Rev and Op of v, if there is one.
func (st *Stage) Remove(ctx context.Context, key string, v mst.Version) error {
	if err := st.remove(key, v, 0); err != nil {
		return err
	}
	return st.enqueueIfFull(ctx)
}

// remove takes from the stage the version of key that has v's Rev and Op, unless its digest is unlessDigest.
func (st *Stage) remove(key string, v mst.Version, unlessDigest uint64) error {
	st.state = nil
	item, err := st.editor.Get(key)
	if err != nil {
		return err
	}
	held, found, err := item.Find(v.Rev, v.Op)
	if !found || held.Digest == unlessDigest {
		return err
	}
	// The replica needs its own records until Install, which has those that the stage lacks purged.
	own, err := holds(st.own.View, key, held)
	if err != nil {
		return err
	}
	const editBytes = 64
	if st.changeBytes += editBytes; !own {
		st.note(change{at: locate(st.replica.rangeID, key, held)})
	}
	st.editor.Remove(key, v.Rev, v.Op)
	return nil
}

// check returns an error if the stage has ended or is stale. The caller holds Engine.mu.
func (st *Stage) check() error {
	if _, open := st.replica.engine.stages[st]; !open {
		return st.replica.rangeError(ErrStale)
	}
	for r, v := range st.sources {
		if err := r.stageableFrom(v); err != nil {
			return err
		}
	}
	return nil
}

// stageableFrom returns an error unless v is the replica's state, and is not about to be replaced. The caller holds Engine.mu.
func (r *Replica) stageableFrom(v *View) error {
	if r.engine.pages.rebuilding.Load() == r {
		return r.rangeError(errRebuilding)
	}
	return r.unchangedSince(v)
}

// Seal readies the stage for Install, if its tree and state together have the given View.Root. Otherwise it returns ErrMismatch (A6), and
// the stage may be corrected.
func (st *Stage) Seal(state *wire.RangeState, root mst.Hash) error {
	d := state.GetDesc()
	tree, err := st.Tree()
	if err != nil {
		return err
	}
	sameRange := d.ID() == st.desc.ID() && d.Generation >= st.desc.Generation && sameSpan(d, st.desc)
	if !sameRange || state.AppliedIndex == 0 || RootOf(tree.Root(), state) != root {
		return st.replica.rangeError(ErrMismatch)
	}
	st.state = state
	return nil
}

// SealRestored readies the stage to restore the replica's own state, if its
// records now add up to the View.Tally. Otherwise it returns ErrMismatch.
func (st *Stage) SealRestored() error {
	own := st.sources[st.replica]
	if own == nil || tallyOf(st.editor.Totals()) != own.tally {
		return st.replica.rangeError(ErrMismatch)
	}
	return st.SealAsIs(own.state)
}

// SealAsIs readies the stage for Install with whatever it holds.
func (st *Stage) SealAsIs(state *wire.RangeState) error {
	tree, err := st.Tree()
	if err != nil {
		return err
	}
	return st.Seal(state, RootOf(tree.Root(), state))
}

// Install makes a sealed stage the replica's state, and lifts any quarantine (C2). It keeps the
// log if that holds the applied index and term, and otherwise drops it (C3). It returns ErrStale
// for an index below the truncated one. The stage ends either way. After an error nothing has
// changed, or else the engine has stopped.
func (st *Stage) Install(ctx context.Context) (*View, error) {
	defer st.Abort()
	r, e := st.replica, st.replica.engine
	if st.state == nil {
		return nil, r.rangeError(errors.New("the stage is not sealed"))
	}
	if err := e.Flush(ctx); err != nil {
		return nil, err
	}
	x, err := e.indexOf(st.stored.tree, st.pin)
	var buckets []string
	if err == nil {
		buckets, err = bucketsOf(x.keys)
	}
	if err != nil {
		st.Discard() // A stage's pages are not repaired, so resuming this one would fail again.
		return nil, err
	}
	e.lifecycleMu.Lock()
	defer e.lifecycleMu.Unlock()
	e.mu.Lock()
	err = st.check()
	if err == nil && !r.log.hold(st.state.AppliedIndex) {
		err = r.rangeError(fmt.Errorf("%w: its log starts after index %d", ErrStale, st.state.AppliedIndex))
	}
	if err != nil {
		e.mu.Unlock()
		return nil, err
	}
	defer r.log.release()
	view, quarantine := r.newView(st.state, x, buckets), r.quarantine.Load()
	if view.installs++; r.latest != nil {
		e.drop(e.newDetached(r.rangeID, r.latest.keys), r.rangeID)
	}
	r.latest, r.liftedQuarantine = view, quarantine
	damaged := r.QuarantineCause() != ""
	if damaged {
		e.scrubDue.note() // Stored in the same commit as the state.
	}
	for _, other := range st.absorbed {
		e.forget(other, r.rangeID)
	}
	e.dropPartial(r)
	e.forgetTree(st.stored)
	st.stored = nil
	e.enqueueNewRoots(nil, slices.Collect(maps.Keys(st.sources))...)
	e.mu.Unlock()
	if err := e.finishStep(view.serial, []*View{view}, st.absorbed); err != nil {
		return nil, err
	}
	r.quarantine.CompareAndSwap(quarantine, nil) // Only now, since readers could see the old view until finishStep.
	if r.Resume(); damaged {
		e.scrubDue.note() // A scrub that began meanwhile may have skipped the replica.
	}
	return view, nil
}

// Discard is Abort that keeps nothing for Resume.
func (st *Stage) Discard() { st.end(false) }

// Abort ends the stage and frees its span. It does nothing to one that has ended.
func (st *Stage) Abort() {
	keep := false
	if st.stored != nil && st.stored.resumable != nil {
		_, err := st.Tree()
		keep = err == nil
	}
	st.end(keep)
}

func (st *Stage) end(keep bool) {
	r, e := st.replica, st.replica.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.stages, st)
	delete(e.pins, st.pin)
	switch {
	case st.stored == nil:
	case keep && !r.deleted.Load():
		r.partial = st.stored
	default:
		e.drop(st.stored, r.rangeID)
		e.enqueue(nil)
	}
	st.stored = nil
}
