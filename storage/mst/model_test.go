package mst

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/flotilla-kv/flotilla/internal/must"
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
		t.KeyBytes += int64(len(key))
		if len(m[key]) > maxInline {
			t.Long++
		}
		if m[key][len(m[key])-1].Lease != 0 {
			t.Leased++
		}
		if t.Keys == 1 || m[key][0].Rev < t.MinRev {
			t.MinRev = m[key][0].Rev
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
	e := roomy.New(seed).Edit()
	for key, versions := range m {
		for _, v := range versions {
			e.Insert(key, v)
		}
	}
	return e.tree()
}

func (e *Editor) Append(key string, v Version) {
	e.AppendFunc(key, func(Version, bool) (Version, bool) { return v, true })
}

func (e *Editor) tree() Tree { return must.Get(e.Tree()) }

// world applies the same random edits to an editor and to a model.
type world struct {
	*rand.Rand
	disk   *disk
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
	d := newDisk([]int64{0, 8 << 10, 1 << 30}[seed%3])
	return &world{Rand: rand.New(rand.NewPCG(seed, 1)), disk: d, editor: d.New(seed).Edit(), model: model{}, keys: keys, rev: 1}
}

func (w *world) fork() *world {
	f := *w
	f.Rand = rand.New(rand.NewPCG(w.Uint64(), 2))
	f.editor, f.model = w.editor.tree().Edit(), maps.Clone(w.model)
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
	return Version{
		Rev: rev, Op: op, Size: w.Uint32N(200), Digest: w.Uint64(), Kind: Kind(w.IntN(3)),
		Create: []int64{0, 1, rev}[w.IntN(3)], Count: w.Int64N(3), Lease: w.Int64N(3) - 1,
	}
}

func (w *world) edit(times int) {
	for range times {
		if w.op++; w.IntN(3) > 0 {
			w.rev, w.op = w.rev+1, 0
		}
		if w.IntN(w.keys/8+4) == 0 {
			w.disk.store(w.editor.tree())
		}
		key, hot := w.key(), w.IntN(3) == 0
		if hot { // These get long histories.
			key = []string{"1", "hot"}[w.IntN(2)]
		}
		old := w.model[key]
		switch choice := w.IntN(20); {
		case choice < 12 || hot && choice >= 17 && w.IntN(20) > 0 || len(old) == 0 && choice < 16:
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

func versionsOf(it Item) (versions []Version) {
	if err := it.All(func(v Version) error { versions = append(versions, v); return nil }); err != nil {
		panic(err)
	}
	return versions
}

// collect returns what a walk visits.
func collect[T any](t *testing.T, walk func(visit func(T) error) error) (all []T) {
	t.Helper()
	must.Succeed(t, walk(func(one T) error { all = append(all, one); return nil }))
	return all
}

// wantTree checks the contents, the invariants, and that the root is the one
// that these contents have when they are added in another order.
func wantTree(t *testing.T, tree Tree, m model) {
	t.Helper()
	if got, want := tree.Totals(), m.totals("", ""); got != want {
		t.Fatalf("totals = %+v, want %+v", got, want)
	}
	for key, want := range m {
		if got := versionsOf(must.Get(tree.Get(key))); !slices.Equal(got, want) {
			t.Fatalf("versions of %q = %v, want %v", key, got, want)
		}
	}
	lost := slices.DeleteFunc(m.keys("", ""), func(key string) bool { return m[key][len(m[key])-1].Kind != Lost })
	if got := keysOf(collect(t, func(visit func(Item) error) error {
		return tree.Select("", "", func(t *Totals) bool { return t.Lost > 0 }, visit)
	})); !slices.Equal(got, lost) {
		t.Fatalf("lost items = %q, want %q", got, lost)
	}
	if tree.root != nil {
		if tree.pages.lower(tree.root) != tree.root {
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
	b := tree.pages.load(n, once)
	fresh := node{level: n.level, first: n.first}
	if fresh.recount(b); n.totals != fresh.totals {
		t.Fatalf("node %q has %+v, want %+v", n.first, n.totals, fresh.totals)
	}
	var keys []string
	if n.level == 0 {
		keys = keysOf(b.unpack(nil, n.first, span{}, nil))
	}
	for i, c := range b.children {
		if wantNode(t, tree, c.node); n.level > 0 {
			if got, equal := b.find(c.first); got != i || !equal {
				t.Fatalf("find(%q) = %d, %v; want %d", c.first, got, equal, i)
			}
			keys = append(keys, c.first)
		}
	}
	wantEqual(t, "first key", n.first, keys[0])
	for _, key := range keys[1:] {
		wantEqual(t, "rank of a key inside a node", rankOf(tree.seed, key), n.level)
	}
}
