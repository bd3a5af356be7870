package storage

import (
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// This file is the flusher's commits to the state bucket: what each takes from the backlog, and what it writes.

// takenState is what has been taken from the backlog, and is not yet durable.
type takenState struct {
	progress
	ranges  map[wire.RangeID]write
	trees   map[uint64]write
	changes [][]change // a prefix of Engine.pending
	bytes   int
}

func newTakenState() takenState {
	return takenState{progress: progress{applied: map[*raftLog]uint64{}}, ranges: map[wire.RangeID]write{}, trees: map[uint64]write{}}
}

// cutOff is the engine's state at the moment when a flush took the backlog.
type cutOff struct {
	backlog
	serial, awaited uint64
	pending         [][]change
	stats           mst.Stats
	tail            tailSize
	checkpoint      bool // of the index
	views           map[*Replica]*View
	stored          map[*Replica]*wire.StoredRange
	detached        map[uint64]*detachedTree // copies; nil for one that is gone
	pinned          []mst.Tree
	// purge says which removed records are due to be purged. Those that holders has again must stay.
	purge   horizon
	holders holders
}

// cut empties the backlog, and captures the matching state of the replicas under the same lock.
func (f *flusher) cut(grace time.Duration) *cutOff {
	e, now := f.engine, time.Now()
	e.mu.Lock()
	defer e.mu.Unlock()
	c := &cutOff{
		backlog: e.backlog, serial: e.serial, awaited: e.awaited, pending: e.pending.all(), stats: e.cache.Stats(),
		views: map[*Replica]*View{}, stored: map[*Replica]*wire.StoredRange{}, detached: map[uint64]*detachedTree{},
	}
	e.backlog = backlog{}
	c.purge.time = now.Add(-grace)
	if c.purge.serial, c.pinned = e.pinned(now); f.deletes.anyDue(c.purge) {
		c.holders = e.holders()
	}
	c.tail = f.index.tailWith(c.edits, c.stats)
	c.checkpoint = c.newRoots || c.tail.needsCheckpoint(e.limits.dirtyIndex, f.index.pageBytes)
	changed := c.ranges
	if maps.Copy(f.index.behind, c.ranges); c.checkpoint {
		changed = f.index.behind
	}
	for _, r := range changed {
		c.views[r], c.stored[r] = r.latest, r.stored()
	}
	for id := range c.trees {
		if c.detached[id] = nil; e.detached[id] != nil {
			c.detached[id] = new(*e.detached[id])
		}
	}
	return c
}

// take adds a cut-off to what the next state commit writes.
func (f *flusher) take(c *cutOff) {
	if c.checkpoint {
		f.index.beginCheckpoint(c.serial, c.stats)
		for _, tree := range c.pinned {
			f.index.checkpoint.Add(tree)
		}
	} else {
		f.index.extendTail(c.serial, c.edits, c.tail)
	}
	for r, stored := range c.stored {
		if stored == nil {
			delete(f.index.roots, r.rangeID)
		} else {
			if c.checkpoint {
				f.index.setRoots(r.rangeID, c.views[r].index)
			}
			stored.Index = storedIndex(f.index.roots[r.rangeID], c.views[r].index)
			f.taken.applied[r.log] = stored.State.AppliedIndex
		}
		f.taken.ranges[r.rangeID] = rangeWrite(r.rangeID, stored)
	}
	// Detached trees have no tail. A stage adds keys in order, so storing its pages at once costs little.
	for id, t := range c.detached {
		if f.taken.trees[id] = (write{key: diskKey(treePrefix, id)}); t != nil {
			f.index.checkpoint.Add(t.tree)
			f.taken.trees[id] = t.row()
		}
	}
	if c.ranges != nil {
		f.deletes.take(c.pending[len(f.taken.changes):], horizon{c.serial, time.Now()})
		f.taken.serial, f.taken.changes, f.taken.bytes = c.serial, c.pending, f.taken.bytes+c.bytes
	}
}

func rangeWrite(id wire.RangeID, state *wire.StoredRange) write {
	key := diskKey(rangePrefix, uint64(id))
	if state == nil {
		return write{key: key}
	}
	return checksummedRow(key, marshal(state))
}

// manifestOf sums the checksums of all range states, so that a lost state is not mistaken for a deleted one.
func manifestOf(ranges map[wire.RangeID]write) (sum uint64) {
	for _, w := range ranges {
		sum += le.Uint64(w.value)
	}
	return sum
}

// purgeBudget returns how many bytes of pages the next commit may rewrite in order to purge. That
// also needs free pages, so on a full disk the budget starts small and grows as pages are freed.
func (f *flusher) purgeBudget() int {
	e := f.engine
	total, used := e.file.sizes()
	free := e.dir.free(e.disk) + max(e.dir.allocated(storeName)-total, 0)
	return int(min((free+total-used)/8, purgeBytes, int64(e.limits.unflushedBytes/2)))
}

// nextPurge returns how many records of the queue the next commit deals with, and which of them it must keep. A pull may have brought a
// listed record back, so any record that an index holds is kept (K1).
func (f *flusher) nextPurge(c *cutOff) (n int, live map[location]bool, err error) {
	file := f.engine.file.snapshot
	if !f.deletes.anyDue(c.purge) {
		return 0, nil, nil
	}
	if err := f.deletes.fillQueue(file, c.purge); err != nil {
		return 0, nil, err
	}
	n, found := purgeable(file, f.deletes.queue, f.purgeBudget())
	live = map[location]bool{}
	for _, r := range found {
		held, err := c.holders.hold(wire.RangeID(r.at.major), r.key, r.version)
		if errors.Is(err, mst.ErrDamaged) { // Skip purging until the index is repaired, so that the flush can go on.
			f.engine.running.Go(func() { _ = f.engine.repairIndexes(f.engine.alive) })
			return 0, nil, nil
		} else if err != nil {
			return 0, nil, err
		} else if held {
			live[r.at] = true
		}
	}
	return n, live, nil
}

// writeState commits all that has been taken, and purges some garbage. It reports whether more garbage is due.
func (f *flusher) writeState(c *cutOff) (more bool, _ error) {
	e := f.engine
	purged, live, err := f.nextPurge(c)
	if err != nil {
		return false, err
	}
	b, nextList := f.deletes.plan(nil, purged, live)
	b, pageBytes := f.index.plan(b)
	pages := f.pagePurger.purgeProgress
	if f.pagePurger.current != nil {
		if b, pages, err = f.pagePurger.plan(b, e.file.snapshot, f.purgeBudget()); err != nil {
			return false, err
		}
	}
	pageBytes += f.index.pageBytes - (pages.purged - f.pagePurger.purged)
	if pages.done { // A salvage or a repair may have made pageBytes wrong, so correct it by what the pagePurger has measured.
		pageBytes = max(pageBytes+pages.kept+pages.purged-f.pagePurger.current.pageBytes, pages.kept)
	}
	for id, w := range f.taken.ranges {
		if b = append(b, w); w.value == nil {
			delete(f.ranges, id)
		} else {
			f.ranges[id] = w
		}
	}
	b = append(slices.AppendSeq(b, maps.Values(f.taken.trees)), numberRow(manifestPrefix, manifestOf(f.ranges)))
	b = append(b, checksummedRow(diskKey(countersPrefix), marshal(&wire.StoredCounters{
		NextPage: uint64(f.index.checkpoint.Next()), PageBytes: pageBytes, IndexCheckpoint: f.index.serial,
		NextDeleteList: nextList, LargestRecent: int64(e.pending.largestRecent()),
	})))
	if f.taken.serial > 0 {
		b = append(b, numberRow(serialPrefix, f.taken.serial))
	}
	if err := f.commit(appendRecords(b, f.taken.changes), f.taken.progress); err != nil {
		return false, err
	}
	f.deletes.committed(purged, nextList)
	f.index.committed()
	f.pagePurger.committed(pages)
	f.index.pageBytes = pageBytes
	e.pages.unflushed.Store(nil)
	e.pending.drop(len(f.taken.changes))
	e.mu.Lock()
	e.unflushed, e.dirtiedBefore = e.unflushed-f.taken.bytes, f.index.since.Dirtied
	e.mu.Unlock()
	e.committed.Raise()
	f.taken = newTakenState()
	e.preallocate()
	if f.pagePurger.due(pageBytes, f.versions()) {
		e.collector.wake.Ring()
	}
	return f.pagePurger.current != nil || f.deletes.anyDue(c.purge) && (purged > 0 || len(f.deletes.queue) == 0), nil
}

// appendRecords adds to b a write for each record that the changes carry.
func appendRecords(b stateBatch, batches [][]change) stateBatch {
	n := 0
	for _, changes := range batches {
		for _, c := range changes {
			if c.record != nil {
				n++
			}
		}
	}
	b, keys := slices.Grow(b, n), make([]byte, 0, n*locationSize)
	for _, changes := range batches {
		for _, c := range changes {
			if c.record != nil {
				keys = c.at.appendTo(keys)
				b = append(b, write{keys[len(keys)-locationSize:], c.record})
			}
		}
	}
	return b
}

// versions returns about how many versions the stored pages hold. Pinned views mostly share the
// pages of others, so pins count only while there is nothing else, as when a start builds the index.
func (f *flusher) versions() int64 {
	sum := func(trees []mst.Tree) (versions int64) {
		for _, tree := range trees {
			versions += tree.Totals().Versions
		}
		return versions
	}
	_, detached, pinned := f.engine.treesInUse()
	if versions := sum(f.index.trees()) + sum(detached); versions > 0 {
		return versions
	}
	return sum(pinned)
}

// beginCollection returns a new collection and the durable trees, or nil if none is due.
func (f *flusher) beginCollection(force bool) (*collection, []mst.Tree) {
	f.mu.Lock()
	defer f.mu.Unlock()
	versions := f.versions()
	if f.pagePurger.current != nil || !force && !f.pagePurger.due(f.index.pageBytes, versions) {
		return nil, nil
	}
	return &collection{below: f.index.checkpoint.Next(), versions: versions, pageBytes: f.index.pageBytes}, f.index.trees()
}

// startPagePurge has the garbage of a collection purged by the next commits.
func (f *flusher) startPagePurge(c *collection) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.pagePurger.current = c
	f.engine.pages.collected.Store(c)
	f.wake.Ring()
}

// restorePage makes a repaired page readable at once, and has the next commit store it. See mst.Checkpoint.Restore.
func (f *flusher) restorePage(d mst.Damage, collected mst.Tree) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.index.checkpoint.Restore(d, collected); err != nil {
		return err
	}
	unflushed := map[mst.PageID][]byte{}
	for _, p := range f.index.checkpoint.Pages() {
		unflushed[p.ID] = p.Data[checksumSize:]
	}
	f.engine.pages.unflushed.Store(&unflushed)
	f.wake.Ring()
	return nil
}

// rewriteAll makes the next flush store the range states, the Raft state and the index roots again, since a salvage may have lost some.
func (f *flusher) rewriteAll() {
	taken := f.taken.ranges
	f.taken.ranges = maps.Clone(f.ranges)
	maps.Copy(f.taken.ranges, taken)
	f.checkpointDue.Store(true)
	e := f.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, t := range e.detached {
		e.backlog.noteTree(t)
	}
	e.enqueueNewRoots(nil)
}
