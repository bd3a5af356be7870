package mst

import (
	"fmt"
	"slices"
)

// Editor derives new trees from an old one, which it leaves as it was. It
// copies a node the first time that it changes it, so edits made between two
// calls of Tree share their copies. It is not safe for concurrent use, but any
// number of editors may start from one tree.
//
// The tree keeps the string that a new key is given as.
type Editor struct {
	View
	seed  uint64
	owner *owner
}

// owner marks the nodes that no Tree can reach yet. Its address is its
// identity, so it must have a size.
type owner struct{ _ byte }

// Edit returns an editor that starts from t.
func (t Tree) Edit() *Editor { return &Editor{View: t.View, seed: t.seed} }

// Tree returns the present contents, in constant time. Later edits do not
// show in it.
func (e *Editor) Tree() Tree {
	e.owner = nil
	return Tree{e.View, e.seed}
}

// AppendFunc gives key a new latest version, in one descent and in time that does
// not depend on the length of its history. next receives the key's item, or nil,
// and returns the version, or false to change nothing. It must not edit.
// AppendFunc panics unless the version follows every other of the key.
func (e *Editor) AppendFunc(key string, next func(old *Item) (Version, bool)) {
	e.update(key, func(old *Item) *Item {
		v, ok := next(old)
		switch {
		case !ok:
			return old
		case old == nil:
			return &Item{key: key, latest: v}
		case v.Compare(old.latest) <= 0:
			panic(fmt.Sprintf("mst: version %d.%d of %q appended after %d.%d", v.Rev, v.Op, key, old.latest.Rev, old.latest.Op))
		}
		return old.with(v)
	})
}

// Insert puts v anywhere in the history of key, replacing a version with the
// same Rev and Op. Anywhere but at the end, it copies the history.
func (e *Editor) Insert(key string, v Version) {
	e.update(key, func(old *Item) *Item {
		if old == nil {
			return &Item{key: key, latest: v}
		}
		return old.with(v)
	})
}

// Set makes v the only version of key. It returns the item that the key had, or nil.
func (e *Editor) Set(key string, v Version) (old *Item) {
	e.update(key, func(it *Item) *Item {
		old = it
		return &Item{key: key, latest: v}
	})
	return old
}

// Remove takes one version from key, if it is there, and the key itself with its last one.
func (e *Editor) Remove(key string, rev int64, op uint32) {
	e.update(key, func(old *Item) *Item {
		if i, found := old.Search(rev, op); found {
			return old.without(i)
		}
		return old
	})
}

// DropOldest takes the n oldest versions from key, and the key itself if it
// has no more. It takes amortised time in proportion to n.
func (e *Editor) DropOldest(key string, n int) {
	e.update(key, func(old *Item) *Item { return old.withoutOldest(n) })
}

// update replaces the item of key by what change makes of it. Either may be nil.
func (e *Editor) update(key string, change func(old *Item) *Item) {
	var p path
	old := e.descend(key, &p)
	item := change(old)
	switch {
	case item == old:
	case item == nil:
		e.root = lower(e.remove(e.root, &p, old))
	case old != nil:
		delta := item.totals()
		delta.subtract(old.totals())
		e.root = e.replace(e.root, &p, item, delta, old.latest.Rev)
	case e.root == nil || key < e.root.first:
		// The rank of the key that was lowest starts to count.
		e.root = join(e.seed, newNode(0, []entry{itemEntry(item)}), e.root)
	default:
		rank := rankOf(e.seed, key)
		e.root = e.insert(raise(e.root, rank), &p, item, rank)
	}
}

// own returns n, or a copy of it, that may be changed and can take room more
// entries.
func (e *Editor) own(n *node, room int) *node {
	if e.owner == nil {
		e.owner = new(owner)
	}
	size := len(n.entries) + room
	if n.owner == e.owner && size <= cap(n.entries) {
		return n
	}
	c := allocNode(size)
	c.entries = append(c.entries, n.entries...)
	c.first, c.shared, c.tail, c.level, c.totals, c.owner = n.first, n.shared, n.tail, n.level, n.totals, e.owner
	return c
}

func (e *Editor) replace(n *node, p *path, item *Item, delta Totals, oldRev int64) *node {
	n = e.own(n, 0)
	if i := int(p[n.level]); n.level == 0 {
		n.setItem(i, item)
	} else {
		n.setChild(i, e.replace(n.child(i), p, item, delta, oldRev))
	}
	n.totals.add(delta)
	if item.latest.Rev < oldRev && n.totals.MaxRev == oldRev {
		n.recount()
	}
	return n
}

// insert adds an item whose key is above n.first.
func (e *Editor) insert(n *node, p *path, item *Item, rank uint8) *node {
	i := int(p[n.level])
	switch n.level {
	case 0:
		n = e.own(n, 1)
		n.insertEntry(i+1, itemEntry(item), item.key)
	case rank:
		left, right := split(e.insert(n.child(i), p, item, rank), item.key)
		n = e.own(n, 1)
		n.setChild(i, left)
		n.insertEntry(i+1, childEntry(right), item.key)
	default:
		n = e.own(n, 0)
		n.setChild(i, e.insert(n.child(i), p, item, rank))
	}
	n.totals.add(item.totals())
	return n
}

// insertEntry adds an entry at i, which is not 0.
func (n *node) insertEntry(i int, added entry, key string) {
	n.entries = slices.Insert(n.entries, i, added)
	// A key between two others has the prefix that they share.
	if i < len(n.entries)-1 || n.prefixes(key, 0) {
		n.entries[i].head = headOf(key[n.shared:])
	} else {
		n.abbreviate()
	}
}

// remove returns n without old, or nil if nothing is left.
func (e *Editor) remove(n *node, p *path, old *Item) *node {
	i := int(p[n.level])
	if n.level == 0 {
		return newNode(0, n.entries[:i], n.entries[i+1:])
	}
	wasFirst := n.child(i).first == old.key
	child := e.remove(n.child(i), p, old)
	switch {
	case child == nil || wasFirst && i == 0:
		return newNode(n.level, n.entries[:i], child.asEntries(), n.entries[i+1:])
	case wasFirst:
		// The key was all that kept the child apart from its neighbour.
		child = merge(n.child(i-1), child, rankOf(e.seed, child.first))
		return newNode(n.level, n.entries[:i-1], child.asEntries(), n.entries[i+1:])
	}
	n = e.own(n, 0)
	n.setChild(i, child)
	n.totals.subtract(old.totals())
	if n.totals.MaxRev == old.latest.Rev {
		n.recount()
	}
	return n
}
