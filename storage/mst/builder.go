package mst

import (
	"cmp"
	"slices"
	"strings"
)

// Builder makes a tree from versions in any key order, several times faster
// than an Editor. It is fastest when each key's versions arrive oldest first.
type Builder struct {
	seed  uint64
	byKey map[string]*Item
	items []entry
}

// NewBuilder returns a builder of a tree with the given seed.
func NewBuilder(seed uint64) *Builder {
	return &Builder{seed: seed, byKey: map[string]*Item{}}
}

// Add does what Editor.Insert does. It keeps no reference to key.
func (b *Builder) Add(key []byte, v Version) {
	it := b.byKey[string(key)]
	switch {
	case it == nil:
		it = &Item{key: string(key), latest: v}
		b.byKey[it.key] = it
		b.items = append(b.items, itemEntry(it))
	case v.Compare(it.latest) <= 0:
		*it = *it.with(v)
	default:
		if it.past == nil {
			it.past = new(history)
		}
		*it.past, it.latest = it.past.plus(it.latest), v
	}
}

// Tree returns what was added, and leaves the builder empty.
func (b *Builder) Tree() Tree {
	row := node{entries: b.items} // a whole level, before it is cut into nodes
	*b = *NewBuilder(b.seed)
	if len(row.entries) == 0 {
		return New(b.seed)
	}
	sortItems(row.entries, 0)
	for {
		var nodes []entry
		start := 0
		for i := 1; i <= len(row.entries); i++ {
			if i == len(row.entries) || rankOf(b.seed, row.key(i)) > row.level {
				nodes = append(nodes, childEntry(newNode(row.level, row.entries[start:i])))
				start = i
			}
		}
		row.entries = nodes
		row.level++
		if len(nodes) == 1 {
			return Tree{View{row.child(0)}, b.seed}
		}
	}
}

// sortItems sorts items whose keys share their first skip bytes. It sorts by
// heads, and then each run of equal heads likewise, since comparing two keys
// costs four cache misses.
func sortItems(items []entry, skip int) {
	key := func(e entry) string { return (*Item)(e.ref).key[skip:] }
	byKey := func(a, b entry) int { return strings.Compare(key(a), key(b)) }
	const fewItems = 16
	if len(items) <= fewItems {
		slices.SortFunc(items, byKey)
		return
	}
	prefix := key(items[0])
	for _, e := range items {
		prefix = prefix[:commonPrefix(prefix, key(e))]
	}
	skip += len(prefix)
	for i, e := range items {
		items[i].head = headOf(key(e))
	}
	slices.SortFunc(items, func(a, b entry) int { return cmp.Compare(a.head, b.head) })
	if items[0].head == items[len(items)-1].head {
		// Heads cannot tell a key that has ended from one that goes on with zeros.
		slices.SortFunc(items, byKey)
		return
	}
	for len(items) > 0 {
		run := 1
		for run < len(items) && items[run].head == items[0].head {
			run++
		}
		if run > 1 {
			sortItems(items[:run], skip)
		}
		items = items[run:]
	}
}
