package storage

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"sort"

	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// detachedTree indexes records on disk that may belong to no replica, such as those of a pull. It is stored in the same commits as those
// records, so a crash leaves none unaccounted for. Engine.mu guards it.
type detachedTree struct {
	id    uint64
	owner wire.RangeID
	tree  mst.Tree
	// dropped means that the tree is kept only until its records have been added to delete lists.
	dropped bool
	// successor is the range that probably holds most of the records of a dropped tree, or 0.
	successor wire.RangeID
	// resumable is the span of the pull that built the tree, if a later pull may continue from it (I5), or nil.
	resumable *wire.Descriptor
}

// newDetached registers a detached tree. The caller holds Engine.mu, and must then call enqueue.
func (e *Engine) newDetached(owner wire.RangeID, tree mst.Tree) *detachedTree {
	t := &detachedTree{id: e.nextTree, owner: owner, tree: tree}
	e.nextTree++
	e.detached[t.id] = t
	e.backlog.noteTree(t)
	return t
}

// drop has t's records purged, except those that another tree holds. The caller holds Engine.mu, and must then call enqueue.
func (e *Engine) drop(t *detachedTree, successor wire.RangeID) {
	t.dropped, t.successor, t.resumable = true, successor, nil
	e.backlog.noteTree(t)
	e.collector.wake.Ring()
}

// dropPartial drops what an interrupted pull has left for r, if anything. The caller holds Engine.mu, and calls enqueue.
func (e *Engine) dropPartial(r *Replica) {
	if r.partial != nil {
		e.drop(r.partial, r.rangeID)
		r.partial = nil
	}
}

// forgetTree unregisters t without purging its records. The caller holds Engine.mu, and must then call enqueue.
func (e *Engine) forgetTree(t *detachedTree) {
	delete(e.detached, t.id)
	e.backlog.noteTree(t)
}

func (t *detachedTree) row() write {
	return checksummedRow(diskKey(treePrefix, t.id), marshal(&wire.StoredTree{
		RangeId: uint64(t.owner), TreeSeed: t.tree.Seed(), Root: t.tree.Link(), Successor: uint64(t.successor), Resumable: t.resumable,
	}))
}

// nextDropped returns a dropped tree, or nil.
func (e *Engine) nextDropped() *detachedTree {
	e.mu.RLock()
	defer e.mu.RUnlock()
	for _, t := range e.detached {
		if t.dropped {
			return t
		}
	}
	return nil
}

// lister adds to the delete lists the records that no replica or stage holds.
type lister struct {
	engine  *Engine
	holders holders
	removed []change
	// err is the error of reading a holder's index.
	err error
}

func (l *lister) listUnlessHeld(ctx context.Context, owner wire.RangeID, key string, v mst.Version) error {
	var held bool
	if held, l.err = l.holders.hold(owner, key, v); l.err != nil || held {
		return l.err
	}
	if l.removed = append(l.removed, change{at: locate(owner, key, v)}); len(l.removed) < deleteListSize {
		return nil
	}
	l.enqueue()
	return l.engine.awaitRoom(ctx)
}

// enqueue hands the records so far to the flusher, and refreshes l.holders.
func (l *lister) enqueue() {
	e := l.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(l.removed) > 0 {
		e.enqueue(l.removed)
	}
	l.removed, l.holders = nil, e.holders()
}

// listRecordsOf adds a dropped tree's records to delete lists, except those that another tree holds, and forgets the tree.
func (e *Engine) listRecordsOf(ctx context.Context, t *detachedTree) error {
	l, successor := lister{engine: e}, e.cache.New(t.tree.Seed())
	l.enqueue()
	if i := slices.IndexFunc(l.holders.views, func(v *View) bool { return v.replica.rangeID == t.successor }); i >= 0 {
		successor = l.holders.views[i].keys
	}
	_, err := t.tree.Impatient().Diff(ctx, successor.Root(), reportingSource{successor.Impatient(), &l.err}, func(d mst.Difference) error {
		return d.Local.All(func(v mst.Version) error { return l.listUnlessHeld(ctx, t.owner, d.Key, v) })
	})
	if l.err == nil && (errors.Is(err, mst.ErrDamaged) || errors.Is(err, ErrGone)) {
		e.collector.hasStrays.Store(true)
	} else if err != nil {
		return err
	}
	l.enqueue()
	e.mu.Lock()
	defer e.mu.Unlock()
	e.forgetTree(t)
	e.enqueue(nil)
	return nil
}

// listStrays adds to delete lists the records that no replica or stage holds. It reads the whole file.
func (e *Engine) listStrays(ctx context.Context) error {
	l := lister{engine: e}
	defer l.enqueue()
	return e.scanLiveRecords(ctx, func(Record) bool { return true }, func(r foundRecord) error {
		return l.listUnlessHeld(ctx, wire.RangeID(r.at.major), r.key, r.version)
	}, func(int) { l.enqueue() }) // The holders must be newer than the records that were read.
}

// reportingSource saves its tree's error in err, so that the caller of a Diff can tell which of the two trees failed.
type reportingSource struct {
	mst.Tree
	err *error
}

func (s reportingSource) Nodes(ctx context.Context, refs []mst.Ref) (nodes []mst.Node, _ error) {
	nodes, *s.err = s.Tree.Nodes(ctx, refs)
	return nodes, *s.err
}

// holders is the trees whose records must stay on disk, at one moment.
type holders struct {
	views  []*View // in key order
	staged []detachedTree
}

// holders returns the replicas' views and the stages' trees. The caller holds Engine.mu.
func (e *Engine) holders() (h holders) {
	for _, r := range e.replicas {
		if r.latest != nil {
			h.views = append(h.views, r.latest)
		}
	}
	slices.SortFunc(h.views, func(a, b *View) int { return bytes.Compare(a.state.Desc.Start, b.state.Desc.Start) })
	for _, t := range e.detached {
		if !t.dropped {
			h.staged = append(h.staged, *t)
		}
	}
	return h
}

// view returns the view that would hold a record, or nil. A KV key may have moved from owner to another range.
func (h holders) view(owner wire.RangeID, key string) *View {
	var i int
	if isKV(key) {
		i = sort.Search(len(h.views), func(i int) bool { return string(h.views[i].state.Desc.Start) > key[len(KVPrefix):] }) - 1
	} else {
		i = slices.IndexFunc(h.views, func(v *View) bool { return v.replica.rangeID == owner })
	}
	if i < 0 {
		return nil
	}
	return h.views[i]
}

// hold reports whether a replica or a stage has a version. It never waits for a repair.
func (h holders) hold(owner wire.RangeID, key string, v mst.Version) (bool, error) {
	for _, t := range h.staged {
		// A stage's pages are not repaired, and it may be installed with an unreadable one. Keeping the record is the safe guess (K1).
		if held, err := holds(t.tree.Impatient().View, key, v); (held || err != nil) && (isKV(key) || t.owner == owner) {
			return true, nil
		}
	}
	if view := h.view(owner, key); view != nil {
		return holds(view.keys.Impatient().View, key, v)
	}
	return false, nil
}
