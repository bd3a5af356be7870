package mst

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
)

// model is what a tree should hold. Its slices are never changed in place.
type model map[string][]Version

func (m model) keys(start, end string) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(m)), func(k string) bool { return k < start || end != "" && k >= end })
}

func (m model) set(key string, versions []Version) {
	if m[key] = versions; len(versions) == 0 {
		delete(m, key)
	}
}

func (m model) insert(key string, v Version) {
	versions := slices.DeleteFunc(slices.Clone(m[key]), func(w Version) bool { return w.Compare(v) == 0 })
	versions = append(versions, v)
	slices.SortFunc(versions, Version.Compare)
	m[key] = versions
}

func (m model) totals(start, end string) (t Totals) {
	for _, key := range m.keys(start, end) {
		t.Keys++
		if len(m[key]) > 1 || m[key][0].Kind != Tombstone {
			t.KeyBytes += int64(len(key))
		}
		for i, v := range m[key] {
			t.Versions++
			t.Bytes += int64(v.Size)
			t.Sum += v.Digest
			t.MaxRev = max(t.MaxRev, v.Rev)
			if i == len(m[key])-1 && v.Kind != Tombstone {
				t.Live++
			}
			if i == len(m[key])-1 && v.Kind == Lost {
				t.Lost++
			}
		}
	}
	return t
}

// build adds the versions in the map's random order of keys.
func (m model) build(seed uint64) Tree {
	b := NewBuilder(seed)
	for key, versions := range m {
		for _, v := range versions {
			b.Add([]byte(key), v)
		}
	}
	return b.Tree()
}

func (e *Editor) Append(key string, v Version) {
	e.AppendFunc(key, func(*Item) (Version, bool) { return v, true })
}

// world applies the same random edits to an editor and to a model.
type world struct {
	*rand.Rand
	editor *Editor
	model  model
	keys   int
	rev    int64
	op     uint32
}

// forSeeds runs test on worlds of very few to very many keys.
func forSeeds(t *testing.T, test func(t *testing.T, w *world)) {
	t.Helper()
	for seed := range uint64(16) {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			test(t, newWorld(seed, []int{3, 20, 150, 1500}[seed%4]))
		})
	}
}

func newWorld(seed uint64, keys int) *world {
	return &world{Rand: rand.New(rand.NewPCG(seed, 1)), editor: New(seed).Edit(), model: model{}, keys: keys, rev: 1}
}

func (w *world) fork() *world {
	f := *w
	f.Rand = rand.New(rand.NewPCG(w.Uint64(), 2))
	f.editor, f.model = w.editor.Tree().Edit(), maps.Clone(w.model)
	return &f
}

// key mixes the shapes that heads find hard: long shared prefixes, keys that
// are prefixes of others, and zero bytes.
func (w *world) key() string {
	switch n := w.IntN(w.keys); n % 4 {
	case 0:
		return fmt.Sprintf("kv\x00/registry/pods/namespace-%d/deployment-%d", n%7, n)
	case 1:
		return "z" + string(make([]byte, n/4%40)) + []string{"", "\x01", "\xff"}[n/160%3]
	case 2:
		return fmt.Sprintf("%b", n)[1:]
	default:
		return fmt.Sprintf("%016x", uint64(n)*0x9e3779b97f4a7c15)
	}
}

func (w *world) span() (start, end string) {
	bound := func() string { return []string{"", w.key(), w.key(), w.key() + "!"}[w.IntN(4)] }
	return bound(), bound()
}

func (w *world) version(rev int64, op uint32) Version {
	return Version{Rev: rev, Op: op, Size: w.Uint32N(100), Digest: w.Uint64(), Kind: Kind(w.IntN(3))}
}

func (w *world) edit(times int) {
	for range times {
		if w.op++; w.IntN(3) > 0 {
			w.rev, w.op = w.rev+1, 0
		}
		key := w.key()
		old := w.model[key]
		switch choice := w.IntN(20); {
		case choice < 12 || len(old) == 0 && choice < 16:
			v := w.version(w.rev, w.op)
			w.editor.Append(key, v)
			w.model.insert(key, v)
		case choice < 14:
			near := old[w.IntN(len(old))]
			v := w.version(max(1, near.Rev-w.Int64N(2)), near.Op)
			w.editor.Insert(key, v)
			w.model.insert(key, v)
		case choice < 16:
			i := w.IntN(len(old))
			w.editor.Remove(key, old[i].Rev, old[i].Op)
			w.model.set(key, slices.Concat(old[:i], old[i+1:]))
		case choice < 19:
			n := w.IntN(4)
			w.editor.DropOldest(key, n)
			w.model.set(key, old[min(n, len(old)):])
		default:
			w.editor.DropOldest(key, len(old))
			delete(w.model, key)
		}
	}
}

func versionsOf(it *Item) (versions []Version) {
	for i := range it.Len() {
		versions = append(versions, it.Index(i))
	}
	return versions
}

// wantTree checks the contents, the invariants, and that the root is the one
// that these contents have when they are added in another order.
func wantTree(t *testing.T, tree Tree, m model) {
	t.Helper()
	if got, want := tree.Totals(), m.totals("", ""); got != want {
		t.Fatalf("totals = %+v, want %+v", got, want)
	}
	for key, want := range m {
		if got := versionsOf(tree.Get(key)); !slices.Equal(got, want) {
			t.Fatalf("versions of %q = %v, want %v", key, got, want)
		}
	}
	lost := slices.DeleteFunc(m.keys("", ""), func(key string) bool { return m[key][len(m[key])-1].Kind != Lost })
	if got := keysOf(slices.Collect(tree.LostItems())); !slices.Equal(got, lost) {
		t.Fatalf("lost items = %q, want %q", got, lost)
	}
	if tree.root != nil {
		if lower(tree.root) != tree.root {
			t.Fatal("the root has one child")
		}
		wantNode(t, tree, tree.root)
	}
	if got, want := tree.Root(), m.build(tree.seed).Root(); got != want {
		t.Fatalf("root = %v, but the same contents built in bulk have %v", got, want)
	}
}

func wantNode(t *testing.T, tree Tree, n *node) {
	t.Helper()
	if fresh := newNode(n.level, n.entries); n.totals != fresh.totals || n.first != fresh.first {
		t.Fatalf("node %q has %+v, want %q with %+v", n.first, n.totals, fresh.first, fresh.totals)
	}
	for i := range n.entries {
		if got, equal := n.find(n.key(i)); got != i || !equal {
			t.Fatalf("find(%q) = %d, %v; want %d", n.key(i), got, equal, i)
		}
		if rank := rankOf(tree.seed, n.key(i)); i > 0 && rank != n.level {
			t.Fatalf("key %q of rank %d is inside a node of level %d", n.key(i), rank, n.level)
		}
		if n.level > 0 {
			wantNode(t, tree, n.child(i))
		}
	}
}
