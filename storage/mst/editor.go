package mst

import (
	"fmt"
	"slices"
)

// Editor derives new trees from an old one, which it leaves as it was. It copies a node on the first change to it, so edits made between
// two calls of Tree share their copies. It is not safe for concurrent use, but any number of editors may start from one tree.
//
// Once a read has failed, in an edit or through the editor's view, edits do
// nothing and Tree returns that error.
type Editor struct {
	View
	nodes   nodeEditor
	reader  pageReader
	failure error
	log     editLog
}

// Edit returns an editor that starts from t.
func (t Tree) Edit() *Editor {
	e := &Editor{reader: *t.pages}
	e.reader.failure = &e.failure
	e.View, e.nodes = View{t.root, &e.reader}, nodeEditor{pageReader: &e.reader, seed: t.seed}
	return e
}

// Err returns the error of the first read that failed.
func (e *Editor) Err() error { return e.failure }

// Tree returns the present contents, in constant time. Later edits do not show in it.
func (e *Editor) Tree() (Tree, error) {
	empty := e.reader.cache.New(e.nodes.seed)
	if e.failure != nil {
		return empty, e.failure
	}
	e.reader.cache.dirtied.Add(e.nodes.added)
	e.nodes.owner, e.nodes.added = nil, 0
	return empty.withRoot(e.root), nil
}

// AppendFunc gives key a new latest version, in one descent and in time that hardly
// depends on the length of its history. next receives the key's latest version, if it
// has one, and returns the new one, or false to change nothing. It must not edit.
// AppendFunc panics unless the version follows every other of the key.
func (e *Editor) AppendFunc(key string, next func(latest Version, exists bool) (Version, bool)) {
	e.edit(key, func(it *Item) (delta, bool) {
		v, ok := next(it.latest, it.inline > 0)
		if !ok {
			return delta{}, false
		}
		if it.inline > 0 && v.Compare(it.latest) <= 0 {
			panic(fmt.Sprintf("mst: version %d.%d of %q appended after %d.%d", v.Rev, v.Op, key, it.latest.Rev, it.latest.Op))
		}
		e.log.add(insertVersion, key, v)
		return e.nodes.insertVersion(it, v), true
	})
}

// Insert puts v anywhere in the history of key, replacing a version with the same Rev and Op.
func (e *Editor) Insert(key string, v Version) {
	e.log.add(insertVersion, key, v)
	e.edit(key, func(it *Item) (delta, bool) { return e.nodes.insertVersion(it, v), true })
}

// Remove takes one version from key, if it is there, and the key itself with its last one.
func (e *Editor) Remove(key string, rev int64, op uint32) {
	e.log.add(removeVersion, key, Version{Rev: rev, Op: op})
	e.edit(key, func(it *Item) (delta, bool) { return e.nodes.removeVersion(it, rev, op) })
}

// DropOldest takes the n oldest versions from key, and the key itself if it
// has no more. Its time does not grow with n.
func (e *Editor) DropOldest(key string, n int) {
	e.log.add(dropOldest, key, Version{Rev: int64(max(n, 0))})
	e.edit(key, func(it *Item) (delta, bool) { return e.nodes.dropOldest(it, n) })
}

func (e *Editor) edit(key string, change func(*Item) (delta, bool)) {
	if e.failure == nil {
		defer e.reader.catch(&e.failure)
		e.nodes.item = e.reader.get(e.root, key, &e.nodes.path)
		existed := e.nodes.item.inline > 0
		if d, changed := change(&e.nodes.item); changed {
			e.root = e.nodes.store(e.root, &itemEdit{&e.nodes.item, &e.nodes.path, d}, existed)
		}
	}
}

// nodeEditor copies and changes the nodes of a tree, and of its history trees.
type nodeEditor struct {
	*pageReader
	seed  uint64
	owner *owner
	added int64 // about how much memory the new versions take

	// These buffers are reused, so that an edit need not allocate them.
	item  Item
	path  path
	older []byte
}

// owner marks the nodes that no Tree can reach yet. Its address is its
// identity, so it must have a size.
type owner struct{ _ byte }

// itemEdit is the new state of an item, the way to it, and what that does to the totals.
type itemEdit struct {
	*Item
	path  *path
	delta delta
}

// store returns the root of a tree in which the edit is made.
func (e *nodeEditor) store(root *node, edit *itemEdit, existed bool) *node {
	switch {
	case edit.inline == 0:
		return e.lower(e.remove(root, edit))
	case existed:
		return e.put(root, edit, 0)
	case root == nil || edit.key < root.first:
		// The former lowest key may now have to start nodes of its own, which join works out from its rank.
		return e.join(e.seed, newLeaf([]Item{*edit.Item}), root)
	}
	rank := rankOf(e.seed, edit.key)
	for level := root.level + 1; level <= rank; level++ {
		edit.path.children[level] = 0
	}
	return e.put(raise(root, rank), edit, rank)
}

// own returns n if this editor may change it, and else a copy. A branch's body gets capacity for room more children.
func (e *nodeEditor) own(n *node, room int) (*node, *body) {
	if e.owner == nil {
		e.owner = new(owner)
	}
	b, owned := n.body.Load(), n.owner == e.owner
	if !owned {
		b = e.take(n)
		n = &node{first: n.first, owner: e.owner, level: n.level, totals: n.totals}
	}
	if size := len(b.children) + room; n.level > 0 && (!owned || size > cap(b.children)) {
		old := b
		b = allocBody(size)
		b.children, b.shared, b.tail = append(b.children, old.children...), old.shared, old.tail
		n.body.set(b)
	}
	return n, b
}

// put replaces an item, or adds one whose key is above n.first. rank is that of a new key, and else 0.
func (e *nodeEditor) put(n *node, edit *itemEdit, rank uint8) *node {
	var b *body
	switch i := int(edit.path.children[n.level]); n.level {
	case 0:
		n, b = e.own(n, 0)
		b = b.with(n.first, edit.Item, edit.path)
		n.body.set(b)
	case rank:
		n, b = e.own(n, 1)
		left, right := e.split(e.put(b.children[i].node, edit, rank), edit.key)
		b.children[i].node = left
		b.insertChild(i+1, right)
	default:
		n, b = e.own(n, 0)
		b.children[i].node = e.put(b.children[i].node, edit, rank)
	}
	if !edit.delta.apply(&n.totals) {
		n.recount(b)
	}
	return n
}

// insertChild adds a child at i, which is not 0.
func (b *body) insertChild(i int, added *node) {
	b.children = slices.Insert(b.children, i, child{node: added})
	// A key between two children has their shared prefix, so only a new last child can shorten the prefix.
	if i < len(b.children)-1 || b.prefixes(added.first, 0) {
		b.children[i].head = headOf(added.first[b.shared:])
	} else {
		b.abbreviate()
	}
}

// remove returns n without the item, or nil if nothing is left.
func (e *nodeEditor) remove(n *node, edit *itemEdit) *node {
	if n.level == 0 {
		items := e.take(n).unpack(make([]Item, 0, 32), n.first, span{}, nil)
		return newLeaf(slices.DeleteFunc(items, func(it Item) bool { return it.key == edit.key }))
	}
	n, b := e.own(n, 0)
	i := int(edit.path.children[n.level])
	wasFirst := b.children[i].first == edit.key
	rest := e.remove(b.children[i].node, edit)
	switch {
	case rest == nil || wasFirst && i == 0:
		return newBranch(n.level, b.children[:i], rest.asChildren(), b.children[i+1:])
	case wasFirst:
		// The removed key was what started this child, so the rest of it merges into the previous child.
		rest = e.merge(b.children[i-1].node, rest, rankOf(e.seed, rest.first))
		return newBranch(n.level, b.children[:i-1], rest.asChildren(), b.children[i+1:])
	}
	if b.children[i].node = rest; !edit.delta.apply(&n.totals) {
		n.recount(b)
	}
	return n
}
