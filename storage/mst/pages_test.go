package mst

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"testing"

	"github.com/flotilla-kv/flotilla/internal/must"
)

// disk keeps pages in a map.
type disk struct {
	*Cache
	checkpoint *Checkpoint

	mu    sync.Mutex
	pages map[PageID][]byte
}

func newDisk(budget int64) *disk {
	d := &disk{pages: map[PageID][]byte{}}
	d.Cache = NewCache(d, budget)
	d.checkpoint = d.NewCheckpoint(0, 0)
	return d
}

// roomy is for the tests that store nothing.
var roomy = newDisk(1 << 30)

func (d *disk) ReadPage(id PageID) ([]byte, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.pages[id]), nil
}

func (d *disk) AwaitRepair(PageID) error { return nil }

func (d *disk) store(trees ...Tree) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, t := range trees {
		d.checkpoint.Add(t)
	}
	for _, p := range d.checkpoint.Pages() {
		d.pages[p.ID] = p.Data
	}
	d.checkpoint.Stored()
}

// reopen returns t as a start finds it.
func (d *disk) reopen(t Tree) Tree {
	d.store(t)
	return d.Open(t.seed, t.Link())
}

func damageOf(t Tree) (found []Damage) {
	if err := t.Check(func() error { return nil }, func(d Damage) error { found = append(found, d); return nil }); err != nil {
		panic(err)
	}
	return found
}

// TestCacheKeepsToItsBudget guards I2.
func TestCacheKeepsToItsBudget(t *testing.T) {
	const keys, budget = 50_000, 1 << 20
	d := newDisk(budget)
	tree := d.reopen(fill(d.New(1), keys, randomKey))
	before := liveHeap()
	for i := range keys {
		if it := must.Get(tree.Get(randomKey(i))); it.Latest().Rev != int64(i+1) {
			t.Fatalf("key %d has %v", i, it.Latest())
		}
	}
	must.Succeed(t, tree.Ascend("", "", func(Item) error { return nil }))
	if grown := liveHeap() - before; d.Stats().Size > budget || grown > budget {
		t.Errorf("the cache counts %d bytes, and the heap grew by %.0f, for a budget of %d", d.Stats().Size, grown, budget)
	}
	wantEqual(t, "keys", tree.Totals().Keys, keys)
}

func TestRootsTotalsAndSmallDiffsReadFewPages(t *testing.T) {
	d := newDisk(1 << 30)
	old := d.reopen(fill(d.New(1), 100_000, randomKey))
	changed := d.reopen(touched(old, 1, randomKey))
	before := d.Stats().Reads
	old.Root()
	wantEqual(t, "keys", must.Get(changed.SpanTotals("", "")).Keys, 100_000)
	wantEqual(t, "pages read for a root and the totals", d.Stats().Reads, before)
	found, _ := (&wireSource{tree: changed}).diff(t, old)
	must.Get(changed.SpanTotals(randomKey(1), randomKey(2)))
	if reads := d.Stats().Reads - before; len(found) != 1 || reads > 40 {
		t.Errorf("%d differences and a count took %d pages", len(found), reads)
	}
}

func TestLongHistoryCostsLittle(t *testing.T) {
	const versions = 100_000
	d := newDisk(1 << 30)
	e := d.New(1).Edit()
	for rev := range int64(versions) {
		e.Append("hot", Version{Rev: rev + 1})
	}
	e = d.reopen(e.tree()).Edit()
	pages := len(d.pages)
	e.Append("hot", Version{Rev: versions + 1})
	e.DropOldest("hot", versions/2)
	it := must.Get(e.Get("hot"))
	wantEqual(t, "versions through a revision", must.Get(it.Through(versions-1000)), versions/2-1000)
	if d.store(e.tree()); d.Stats().Reads > 40 || len(d.pages)-pages > 20 {
		t.Errorf("%d pages were read, and %d written", d.Stats().Reads, len(d.pages)-pages)
	}
}

// TestDamagedPageIsNeverAbsence guards I3: a missing or stale page fails its readers, and is restored from the versions.
func TestDamagedPageIsNeverAbsence(t *testing.T) {
	forSeeds(t, func(t *testing.T, w *world) {
		w.edit(3*w.keys + 40)
		stored := w.disk.reopen(w.editor.tree())
		for range 10 {
			var used Reachable
			must.Succeed(t, used.Add(t.Context(), stored))
			ids := slices.DeleteFunc(slices.Sorted(maps.Keys(w.disk.pages)), func(id PageID) bool { return !used.Has(id) })
			if len(ids) == 0 {
				return
			}
			id := ids[w.IntN(len(ids))]
			if other := w.disk.pages[PageID(w.IntN(len(w.disk.pages)))]; slices.Equal(other[:min(8, len(other))], w.disk.pages[id][:8]) {
				delete(w.disk.pages, id)
			} else {
				w.disk.pages[id] = other
			}
			tree := w.disk.reopen(stored)
			err := tree.Ascend("", "", func(it Item) error { return it.All(func(Version) error { return nil }) })
			if !errors.Is(err, ErrDamaged) {
				t.Fatalf("a scan of the damaged tree: %v", err)
			}
			found := damageOf(tree)
			wantEqual(t, "damaged pages", len(found), 1)
			if err := w.disk.checkpoint.Restore(found[0], fill(w.disk.New(tree.seed), 1, randomKey)); !errors.Is(err, ErrDamaged) {
				t.Fatalf("a restore from other contents: %v", err)
			}
			collected := w.disk.New(tree.seed).Edit()
			start, end, _ := found[0].Span()
			for _, key := range w.model.keys(start, end) {
				for _, v := range w.model[key] {
					found[0].Collect(collected, key, v)
				}
			}
			must.Succeed(t, w.disk.checkpoint.Restore(found[0], collected.tree()))
			stored = w.disk.reopen(tree)
			wantTree(t, tree, w.model)
		}
	})
}

func TestEditorThatFailedAReadGivesNoTree(t *testing.T) {
	d := newDisk(0)
	e := d.reopen(fill(d.New(1), 100, randomKey)).Edit()
	pages := d.pages
	d.pages = nil
	_, _ = e.Get(randomKey(1))
	d.pages = pages
	e.Append(randomKey(1), Version{Rev: 1000})
	if _, err := e.Tree(); !errors.Is(err, ErrDamaged) {
		t.Fatalf("error = %v, want ErrDamaged", err)
	}
}

func TestReachablePagesAreEnough(t *testing.T) {
	forSeeds(t, func(t *testing.T, w *world) {
		w.edit(2 * w.keys)
		older := w.fork()
		w.edit(w.keys)
		var used Reachable
		must.Succeed(t, errors.Join(used.Add(t.Context(), w.editor.tree()), used.Add(t.Context(), older.editor.tree())))
		maps.DeleteFunc(w.disk.pages, func(id PageID, _ []byte) bool { return !used.Has(id) })
		wantTree(t, w.disk.reopen(w.editor.tree()), w.model)
		wantTree(t, w.disk.reopen(older.editor.tree()), older.model)
	})
}

func TestLogRepeatsTheEdits(t *testing.T) {
	forSeeds(t, func(t *testing.T, w *world) {
		w.edit(w.keys)
		base := w.editor.tree()
		w.editor = base.EditLogged()
		w.edit(w.keys + 50)
		log, _ := w.editor.Log()
		again := w.disk.reopen(base).Edit()
		again.Redo(log)
		wantTree(t, again.tree(), w.model)
	})
}

func wantEqual[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}
