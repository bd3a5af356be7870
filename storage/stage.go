package storage

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// Stage builds a new state for a range, starting from what the store holds in its span, for a
// snapshot, a catch-up or a repair. Added records go straight to the store's file, but as deferred
// deletes, so a crash discards them. Install then makes them live in one commit.
//
// A stage is for one goroutine, and must end in Install or Abort. Its replica,
// and those that it absorbs, must not apply meanwhile, or it fails with ErrStale.
type Stage struct {
	replica  *Replica
	desc     *wire.Descriptor
	sources  map[*Replica]*View // the replica and the absorbed, as they were at the start
	absorbed []*Replica
	base     mst.Tree
	editor   *mst.Editor
	liveness []change // which records Install makes live, and which it removes
	pin      *pin
	added    int64            // bytes of records
	state    *wire.RangeState // set by Seal
}

// Stage reserves the span of d, a descriptor of the replica's range that is no
// older than its own. See ErrOverlap (L6), ErrStale and ErrDeleted.
func (r *Replica) Stage(d *wire.Descriptor) (*Stage, error) {
	if d.ID() != r.rangeID || len(d.End) > 0 && bytes.Compare(d.Start, d.End) >= 0 {
		return nil, r.rangeError(fmt.Errorf("cannot stage the descriptor %v", d))
	}
	e := r.engine
	e.lifecycleMu.Lock()
	defer e.lifecycleMu.Unlock()
	e.mu.Lock()
	defer e.mu.Unlock()
	own := r.latest
	if err := r.unchangedSince(own); err != nil {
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
	st := &Stage{replica: r, desc: d, sources: map[*Replica]*View{r: own}, pin: &pin{serial: e.serial}}
	for _, other := range e.replicas {
		if v := other.latest; other != r && v != nil && v.state.Desc.Overlaps(d) {
			if !d.Absorbed(v.state.Desc) {
				return nil, r.rangeError(fmt.Errorf("%w: range %d", ErrOverlap, other.rangeID))
			}
			st.sources[other], st.absorbed = v, append(st.absorbed, other)
		}
	}
	slices.SortFunc(st.absorbed, func(a, b *Replica) int { return bytes.Compare(a.latest.state.Desc.Start, b.latest.state.Desc.Start) })
	st.base = mst.New(e.Identity().TreeSeed)
	if own != nil {
		st.base = own.tree
	}
	for _, other := range st.absorbed {
		st.base = replaceSpan(st.base, other.latest.tree, other.latest.state.Desc)
	}
	below, _, above := cut(st.base, KVPrefix, kvEnd)
	st.base = replaceSpan(mst.Join(below, above), st.base, d)
	st.editor = st.base.Edit()
	e.stages[st], e.pins[st.pin] = struct{}{}, struct{}{}
	return st, nil
}

// Absorbed returns the local replicas whose ranges the descriptor shows to have
// been merged away, in key order. Install deletes them.
func (st *Stage) Absorbed() []*Replica { return st.absorbed }

// Base returns what the stage started with: the replica's records outside KV,
// and the KV keys in the span that it and the absorbed replicas hold.
func (st *Stage) Base() mst.Tree { return st.base }

// Tree returns what the stage holds now.
func (st *Stage) Tree() mst.Tree { return st.editor.Tree() }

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
	r, e, at := st.replica, st.replica.engine, record.location()
	if !strings.Contains(key, "\x00") || at != locate(r.rangeID, key, v) || isKV(key) && !st.desc.Contains(record.key()[len(KVPrefix):]) {
		return r.rangeError(recordError(errors.New("the record is not this range's"), key, v))
	}
	if err := st.charge(ctx, record); err != nil {
		return err
	}
	if err := e.awaitRoom(ctx); err != nil {
		return err
	}
	live := treeHolds(st.base.View, key, v)
	e.mu.Lock()
	// Do not overwrite this replica's own copy with a damaged one.
	if err = st.check(); err == nil && (!live || record.intact()) {
		e.enqueue([]change{{at: at, record: record, live: live}})
	}
	e.mu.Unlock()
	if err != nil {
		return err
	}
	st.Remove(key, v)
	st.editor.Insert(key, v)
	st.liveness = append(st.liveness, change{at: at, live: true})
	return nil
}

// SetRecord adds a key outside KV that the stage lacks.
func (st *Stage) SetRecord(ctx context.Context, key string, value []byte) error {
	record, _ := newRecord(st.replica.rangeID, key, mst.Version{}, value)
	return st.Add(ctx, record)
}

// Remove takes from the stage the version of key that has the Rev and Op of v, if there is one.
func (st *Stage) Remove(key string, v mst.Version) {
	st.state = nil
	if held, ok := find(st.editor.View, key, v); ok {
		st.editor.Remove(key, v.Rev, v.Op)
		st.liveness = append(st.liveness, change{at: locate(st.replica.rangeID, key, held)})
	}
}

// check returns an error if the stage has ended or is stale. The caller holds Engine.mu.
func (st *Stage) check() error {
	if _, open := st.replica.engine.stages[st]; !open {
		return st.replica.rangeError(ErrStale)
	}
	for r, v := range st.sources {
		if err := r.unchangedSince(v); err != nil {
			return err
		}
	}
	return nil
}

// Seal readies the stage for Install, if with state it has the given View.Root.
// Otherwise it returns ErrMismatch (A6), and the stage may be corrected.
func (st *Stage) Seal(state *wire.RangeState, root mst.Hash) error {
	d := state.GetDesc()
	sameRange := d.ID() == st.desc.ID() && d.Generation >= st.desc.Generation &&
		bytes.Equal(d.Start, st.desc.Start) && bytes.Equal(d.End, st.desc.End)
	if !sameRange || state.AppliedIndex == 0 || RootOf(st.Tree().Root(), state) != root {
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
	return st.Seal(own.state, RootOf(st.Tree().Root(), own.state))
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
	changes := st.changes()
	e.lifecycleMu.Lock()
	defer e.lifecycleMu.Unlock()
	e.mu.Lock()
	err := st.check()
	if err == nil && !r.log.hold(st.state.AppliedIndex) {
		err = r.rangeError(fmt.Errorf("%w: its log starts after index %d", ErrStale, st.state.AppliedIndex))
	}
	if err != nil {
		e.mu.Unlock()
		return nil, err
	}
	defer r.log.release()
	view, quarantine := r.newView(st.state, st.Tree()), r.quarantine.Load()
	r.latest, r.liftedQuarantine = view, quarantine
	for _, other := range st.absorbed {
		e.forget(other)
	}
	e.enqueue(changes, slices.Collect(maps.Keys(st.sources))...)
	e.mu.Unlock()
	if err := e.finishStep(view.serial, []*View{view}, st.absorbed); err != nil {
		return nil, err
	}
	r.quarantine.CompareAndSwap(quarantine, nil) // Readers could see the old view until now.
	r.Resume()
	return view, nil
}

// changes returns st.liveness, and the removal of all that the sources hold and the base does not (L6).
func (st *Stage) changes() []change {
	start, end := Span(st.desc)
	changes := st.liveness
	for r, v := range st.sources {
		if r != st.replica {
			changes = removalsOutside(changes, r.rangeID, v.tree.View, start, end)
		} else if v != nil {
			changes = removals(removals(changes, r.rangeID, v.tree.View, KVPrefix, start), r.rangeID, v.tree.View, end, kvEnd)
		}
	}
	return changes
}

// Abort ends the stage and frees its span. It does nothing to one that has ended.
func (st *Stage) Abort() {
	e := st.replica.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.stages, st)
	delete(e.pins, st.pin)
}
