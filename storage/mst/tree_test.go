package mst

import (
	"maps"
	"math"
	"slices"
	"sync"
	"testing"
)

// TestEqualContentsHaveEqualRoots guards A1. It also checks every snapshot
// only after all later edits.
func TestEqualContentsHaveEqualRoots(t *testing.T) {
	forSeeds(t, func(t *testing.T, w *world) {
		var trees []Tree
		var models []model
		for range 25 {
			w.edit(1 + w.IntN(w.keys/3+5))
			trees, models = append(trees, w.editor.Tree()), append(models, maps.Clone(w.model))
			if w.IntN(2) == 0 {
				w.editor.Tree().Root() // A cached hash must not outlive an edit.
			}
		}
		for key := range w.model {
			w.editor.DropOldest(key, math.MaxInt)
			if delete(w.model, key); len(w.model)%97 < 3 {
				wantTree(t, w.editor.Tree(), w.model)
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

func TestBuilderTakesVersionsInAnyOrder(t *testing.T) {
	forSeeds(t, func(t *testing.T, w *world) {
		b := NewBuilder(w.editor.seed)
		for range 3 * w.keys {
			key, v := w.key(), w.version(1+w.Int64N(6), w.Uint32N(2))
			b.Add([]byte(key), v)
			w.model.insert(key, v)
		}
		built, contents := b.Tree(), maps.Clone(w.model)
		w.editor, w.rev = built.Edit(), 7
		w.edit(w.keys)
		wantTree(t, built, contents)
		wantTree(t, w.editor.Tree(), w.model)
	})
}

// TestSplitAndJoin guards A1 across splits and merges.
func TestSplitAndJoin(t *testing.T) {
	forSeeds(t, func(t *testing.T, w *world) {
		w.edit(2 * w.keys)
		tree := w.editor.Tree()
		for range 20 {
			at, _ := w.span()
			below, rest := model{}, maps.Clone(w.model)
			for key, versions := range w.model {
				if key < at {
					below[key] = versions
					delete(rest, key)
				}
			}
			left, right := tree.Split(at)
			wantTree(t, left, below)
			wantTree(t, right, rest)
			tree = Join(left, right)
			wantTree(t, tree, w.model)
		}
	})
}

func TestForkedEditorsAreIndependent(t *testing.T) {
	forSeeds(t, func(t *testing.T, w *world) {
		for range 8 {
			w.edit(w.keys / 2)
			base, contents := w.editor.Tree(), maps.Clone(w.model)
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
				wantTree(t, f.editor.Tree(), f.model)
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
			wantTree(t, w.editor.Tree(), w.model)
			w.edit(w.keys)
		}
	})
}

func TestAppendFunc(t *testing.T) {
	e := New(1).Edit()
	for rev := range int64(3) {
		e.AppendFunc("a", func(old *Item) (Version, bool) {
			previous, _ := old.At(math.MaxInt64)
			return Version{Rev: rev + 1, Count: previous.Count + 1}, true
		})
	}
	e.AppendFunc("b", func(*Item) (Version, bool) { return Version{}, false })
	e.Remove("a", 2, 1) // Neither version is there.
	e.Remove("b", 1, 0)
	wantTree(t, e.Tree(), model{"a": {{Rev: 1, Count: 1}, {Rev: 2, Count: 2}, {Rev: 3, Count: 3}}})
}

func TestHistoryIsSharedAndReleased(t *testing.T) {
	const versions = 10_000
	e := New(1).Edit()
	arrays := map[*sharedArray]bool{}
	for rev := range int64(versions) {
		e.Append("hot", Version{Rev: rev + 1})
		e.Tree()
		arrays[e.Get("hot").history().array] = true
	}
	for range versions - 1 {
		e.DropOldest("hot", 1)
		past := e.Get("hot").history()
		arrays[past.array] = true
		if past.array != nil && past.array.size > 4*len(past.versions) {
			t.Fatalf("%d versions hold on to an array of %d", len(past.versions), past.array.size)
		}
	}
	if len(arrays) > 40 {
		t.Errorf("the history was copied %d times", len(arrays))
	}
}

func TestMisusePanics(t *testing.T) {
	tree := model{"a": {{Rev: 2}}, "c": {{Rev: 1}}}.build(1)
	for name, misuse := range map[string]func(){
		"append out of order": func() { tree.Edit().Append("a", Version{Rev: 2}) },
		"join overlapping":    func() { Join(tree, model{"b": {{Rev: 3}}}.build(1)) },
		"join another seed":   func() { Join(tree, New(2)) },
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

func keysOf(items []*Item) (keys []string) {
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
				if got, ok := w.editor.Get(key).At(rev); got != want || ok != (want.Rev > 0) {
					t.Fatalf("%q at %d = %v, %v; want %v", key, rev, got, ok, want)
				}
				if want.Rev > 0 && want.Kind != Tombstone {
					live++
				}
			}
			if got := w.editor.CountAt(start, end, rev); got != live {
				t.Fatalf("CountAt(%q, %q, %d) = %d, want %d", start, end, rev, got, live)
			}
			if got, want := w.editor.SpanTotals(start, end), w.model.totals(start, end); got != want {
				t.Fatalf("SpanTotals(%q, %q) = %+v, want %+v", start, end, got, want)
			}
			if got := keysOf(slices.Collect(w.editor.changedAfter(start, end, rev))); !slices.Equal(got, changed) {
				t.Fatalf("changedAfter(%q, %q, %d) = %q, want %q", start, end, rev, got, changed)
			}
			if got := keysOf(slices.Collect(w.editor.Ascend(start, end))); !slices.Equal(got, keys) {
				t.Fatalf("Ascend(%q, %q) = %q, want %q", start, end, got, keys)
			}
			slices.Reverse(keys)
			if got := keysOf(slices.Collect(w.editor.Descend(start, end))); !slices.Equal(got, keys) {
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
			got, ok := w.editor.Middle(start, end)
			if ok != (len(keys) > 1) || ok && !slices.Contains(keys[1:], got) {
				t.Fatalf("Middle(%q, %q) = %q, %v among %q", start, end, got, ok, keys)
			}
			imbalance := func(key string) int64 {
				d := w.editor.SpanTotals(start, key).Bytes - w.editor.SpanTotals(key, end).Bytes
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

type keyedVersion struct {
	key string
	Version
}

func (m model) changes(start, end string, after, through int64) (all []keyedVersion) {
	for _, key := range m.keys(start, end) {
		for _, v := range m[key] {
			if after < v.Rev && v.Rev <= through {
				all = append(all, keyedVersion{key, v})
			}
		}
	}
	slices.SortStableFunc(all, func(a, b keyedVersion) int { return a.Compare(b.Version) })
	return all
}

func keyedVersions(changes []Change) (all []keyedVersion) {
	for _, c := range changes {
		all = append(all, keyedVersion{c.Item.Key(), c.Version()})
	}
	return all
}

func TestReplayIsInOrderOfWriting(t *testing.T) {
	w := newWorld(1, 500)
	for i := range 5000 {
		key, v := w.key(), w.version(int64(i/7+1), uint32(i%7))
		w.editor.Append(key, v)
		w.model[key] = append(w.model[key], v)
	}
	for _, through := range []int64{3, 4, 100, math.MaxInt64} {
		got := keyedVersions(slices.Collect(w.editor.Replay("", "", 3, through)))
		if want := w.model.changes("", "", 3, through); !slices.Equal(got, want) {
			t.Errorf("through %d, Replay yields %d versions, which are not the %d wanted", through, len(got), len(want))
		}
	}
}
