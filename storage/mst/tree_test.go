package mst

import (
	"maps"
	"math"
	"slices"
	"sync"
	"testing"

	"github.com/flotilla-kv/flotilla/internal/must"
)

// TestEqualContentsHaveEqualRoots guards A1. It also checks every snapshot
// only after all later edits.
func TestEqualContentsHaveEqualRoots(t *testing.T) {
	forSeeds(t, func(t *testing.T, w *world) {
		var trees []Tree
		var models []model
		for range 25 {
			w.edit(1 + w.IntN(w.keys/3+5))
			trees, models = append(trees, w.editor.tree()), append(models, maps.Clone(w.model))
			if w.IntN(2) == 0 {
				w.editor.tree().Root() // A cached hash must not outlive an edit.
			}
		}
		for key := range w.model {
			w.editor.DropOldest(key, math.MaxInt)
			if delete(w.model, key); len(w.model)%97 < 3 {
				wantTree(t, w.editor.tree(), w.model)
			}
		}
		for i := range trees {
			wantTree(t, trees[i], models[i])
		}
	})
}

func TestRootCoversKeysAndVersions(t *testing.T) {
	one, two := Version{Rev: 1, Digest: 5}, Version{Rev: 2}
	seen := map[Hash]model{}
	for _, m := range []model{
		{}, {"a": {one}}, {"b": {one}}, {"a": {two}}, {"a": {one, two}},
		{"a": {one}, "b": {two}}, {"a": {two}, "b": {one}},
	} {
		root := m.build(1).Root()
		if other, ok := seen[root]; ok {
			t.Errorf("%v and %v have the same root", m, other)
		}
		seen[root] = m
	}
}

func TestInsertTakesVersionsInAnyOrder(t *testing.T) {
	forSeeds(t, func(t *testing.T, w *world) {
		for range 3*w.keys + 100 {
			key, v := w.key(), w.version(1+w.Int64N(20), w.Uint32N(2))
			w.editor.Insert(key, v)
			w.model.insert(key, v)
		}
		wantTree(t, w.editor.tree(), w.model)
	})
}

// TestSplitAndJoin guards A1 across splits and merges.
func TestSplitAndJoin(t *testing.T) {
	forSeeds(t, func(t *testing.T, w *world) {
		w.edit(2 * w.keys)
		tree := w.editor.tree()
		for range 20 {
			at, _ := w.span()
			below, rest := model{}, maps.Clone(w.model)
			for key, versions := range w.model {
				if key < at {
					below[key] = versions
					delete(rest, key)
				}
			}
			left, right, err := tree.Split(at)
			must.Succeed(t, err)
			wantTree(t, left, below)
			wantTree(t, right, rest)
			tree = must.Get(Join(left, right))
			wantTree(t, tree, w.model)
		}
	})
}

func TestForkedEditorsAreIndependent(t *testing.T) {
	forSeeds(t, func(t *testing.T, w *world) {
		for range 8 {
			w.edit(w.keys / 2)
			base, contents := w.editor.tree(), maps.Clone(w.model)
			worlds := []*world{w, w.fork(), w.fork()}
			var group sync.WaitGroup
			for _, f := range worlds {
				group.Go(func() {
					base.Root()
					f.edit(f.keys/2 + 20)
				})
			}
			group.Wait()
			wantTree(t, base, contents)
			for _, f := range worlds {
				wantTree(t, f.editor.tree(), f.model)
			}
			w = worlds[w.IntN(len(worlds))]
		}
	})
}

// TestPrefetchChangesNothing tries keys that are present, absent and below all others.
func TestPrefetchChangesNothing(t *testing.T) {
	forSeeds(t, func(t *testing.T, w *world) {
		for range 5 {
			keys := []string{""}
			for range 100 {
				keys = append(keys, w.key())
			}
			w.editor.Prefetch(keys)
			wantTree(t, w.editor.tree(), w.model)
			w.edit(w.keys)
		}
	})
}

func TestAppendFunc(t *testing.T) {
	e := roomy.New(1).Edit()
	for rev := range int64(3) {
		e.AppendFunc("a", func(previous Version, _ bool) (Version, bool) {
			return Version{Rev: rev + 1, Count: previous.Count + 1}, true
		})
	}
	e.AppendFunc("b", func(Version, bool) (Version, bool) { return Version{}, false })
	e.Remove("a", 2, 1) // Neither version is there.
	e.Remove("b", 1, 0)
	wantTree(t, e.tree(), model{"a": {{Rev: 1, Count: 1}, {Rev: 2, Count: 2}, {Rev: 3, Count: 3}}})
}

func TestMisusePanics(t *testing.T) {
	tree := model{"a": {{Rev: 2}}, "c": {{Rev: 1}}}.build(1)
	for name, misuse := range map[string]func(){
		"append out of order": func() { tree.Edit().Append("a", Version{Rev: 2}) },
		"join overlapping":    func() { _, _ = Join(tree, model{"b": {{Rev: 3}}}.build(1)) },
		"join another seed":   func() { _, _ = Join(tree, roomy.New(2)) },
	} {
		t.Run(name, func(t *testing.T) {
			defer func() {
				if recover() == nil {
					t.Error("no panic")
				}
			}()
			misuse()
		})
	}
}

func keysOf(items []Item) (keys []string) {
	for _, it := range items {
		keys = append(keys, it.Key())
	}
	return keys
}

func TestSpanReads(t *testing.T) {
	forSeeds(t, func(t *testing.T, w *world) {
		for range 30 {
			w.edit(w.keys/10 + 1)
			start, end := w.span()
			rev := w.Int64N(w.rev + 2)
			keys := w.model.keys(start, end)
			var live int64
			var changed []string
			for _, key := range keys {
				var want Version
				for _, v := range w.model[key] {
					if v.Rev <= rev {
						want = v
					} else if !slices.Contains(changed, key) {
						changed = append(changed, key)
					}
				}
				it := must.Get(w.editor.Get(key))
				if got, ok, err := it.At(rev); err != nil || got != want || ok != (want.Rev > 0) {
					t.Fatalf("%q at %d = %v, %v; want %v", key, rev, got, ok, want)
				}
				if want.Rev > 0 && want.Kind != Tombstone {
					live++
				}
			}
			if got := must.Get(w.editor.CountAt(start, end, rev)); got != live {
				t.Fatalf("CountAt(%q, %q, %d) = %d, want %d", start, end, rev, got, live)
			}
			if got, want := must.Get(w.editor.SpanTotals(start, end)), w.model.totals(start, end); got != want {
				t.Fatalf("SpanTotals(%q, %q) = %+v, want %+v", start, end, got, want)
			}
			if got := keysOf(collect(t, func(visit func(Item) error) error {
				return w.editor.Select(start, end, func(t *Totals) bool { return t.MaxRev > rev }, visit)
			})); !slices.Equal(got, changed) {
				t.Fatalf("Select(%q, %q, %d) = %q, want %q", start, end, rev, got, changed)
			}
			if got := keysOf(collect(t, func(visit func(Item) error) error { return w.editor.Ascend(start, end, visit) })); !slices.Equal(got, keys) {
				t.Fatalf("Ascend(%q, %q) = %q, want %q", start, end, got, keys)
			}
			slices.Reverse(keys)
			if got := keysOf(collect(t, func(visit func(Item) error) error { return w.editor.Descend(start, end, visit) })); !slices.Equal(got, keys) {
				t.Fatalf("Descend(%q, %q) = %q, want %q", start, end, got, keys)
			}
		}
	})
}

func TestMiddle(t *testing.T) {
	forSeeds(t, func(t *testing.T, w *world) {
		for range 30 {
			w.edit(w.keys/10 + 1)
			start, end := w.span()
			keys := w.model.keys(start, end)
			got := must.Get(w.editor.Middle(start, end))
			ok := got != ""
			if ok != (len(keys) > 1) || ok && !slices.Contains(keys[1:], got) {
				t.Fatalf("Middle(%q, %q) = %q, %v among %q", start, end, got, ok, keys)
			}
			imbalance := func(key string) int64 {
				d := must.Get(w.editor.SpanTotals(start, key)).Bytes - must.Get(w.editor.SpanTotals(key, end)).Bytes
				return max(d, -d)
			}
			for i := 1; i < len(keys); i++ {
				// Halving an odd total rounds by a byte on each side.
				if imbalance(keys[i])+2 < imbalance(got) {
					t.Fatalf("Middle(%q, %q) = %q, but %q is more even", start, end, got, keys[i])
				}
			}
		}
	})
}

func (m model) changes(start, end string, after, through int64) (all []Change) {
	for _, key := range m.keys(start, end) {
		for _, v := range m[key] {
			if after < v.Rev && v.Rev <= through {
				all = append(all, Change{key, v})
			}
		}
	}
	slices.SortStableFunc(all, func(a, b Change) int { return a.Compare(b.Version) })
	return all
}

func TestReplayIsInOrderOfWriting(t *testing.T) {
	w := newWorld(0, 500)
	for i := range 50_000 { // Several windows.
		key, v := w.key(), w.version(int64(i/7+1), uint32(i%7))
		w.editor.Append(key, v)
		w.model[key] = append(w.model[key], v)
	}
	for _, through := range []int64{3, 4, 100, math.MaxInt64} {
		got := collect(t, func(visit func(Change) error) error {
			return w.editor.Replay(Replay{After: 3, Through: through, Share: 0.1}, visit)
		})
		if want := w.model.changes("", "", 3, through); !slices.Equal(got, want) {
			t.Errorf("through %d, Replay yields %d versions, which are not the %d wanted", through, len(got), len(want))
		}
	}
}
