package mst

import (
	"fmt"
	"slices"
)

// Tree is an immutable set of items, safe for concurrent use. The zero Tree
// is empty, and cannot be edited.
type Tree struct {
	View
	seed uint64
}

// New returns an empty tree. The seed decides its shape: trees that are compared or joined need the same one, and whoever knows it can
// choose keys that make the tree slow.
func (c *Cache) New(seed uint64) Tree { return Tree{View{pages: &c.waiting}, seed} }

// Seed returns the seed that the tree was made with.
func (t Tree) Seed() uint64 { return t.seed }

// Impatient returns the same tree, whose reads return ErrDamaged instead of waiting for a repair.
func (t Tree) Impatient() Tree {
	t.pages = &t.pages.cache.impatient
	return t
}

func (t Tree) withRoot(root *node) Tree {
	t.root = root
	return t
}

// Split returns the items below key, and the rest.
func (t Tree) Split(key string) (left, right Tree, err error) {
	if t.root == nil {
		return t, t, nil
	}
	defer t.pages.catch(&err)
	l, r := t.pages.split(t.root, key)
	return t.withRoot(t.pages.lower(l)), t.withRoot(t.pages.lower(r)), nil
}

// Join returns the items of all the trees. It panics unless they have one seed
// and one cache, and every key of each is below every key of the next.
func Join(first Tree, rest ...Tree) (joined Tree, err error) {
	defer first.pages.catch(&err)
	for _, next := range rest {
		if first.seed != next.seed || first.pages.cache != next.pages.cache {
			panic("mst: join of unrelated trees")
		}
		if next.root != nil && first.pages.totals(first.root, span{start: next.root.first}).Keys > 0 {
			panic(fmt.Sprintf("mst: join of trees that overlap at %q", next.root.first))
		}
		first.root = first.pages.join(first.seed, first.root, next.root)
	}
	return first, nil
}

// take returns the contents of a node that the caller is about to replace.
func (r *pageReader) take(n *node) *body {
	b := r.load(n, once)
	r.cache.retire(n, b)
	return b
}

// split divides n into two nodes of its level, either of which may be nil.
func (r *pageReader) split(n *node, key string) (left, right *node) {
	if key <= n.first {
		return nil, n
	}
	b := r.load(n, lookup)
	if n.level == 0 {
		items := b.unpack(make([]Item, 0, 32), n.first, span{}, nil)
		i := slices.IndexFunc(items, func(it Item) bool { return it.key >= key })
		if i < 0 {
			return n, nil
		}
		r.cache.retire(n, b)
		return newLeaf(items[:i]), newLeaf(items[i:])
	}
	i, _ := b.find(key)
	below, above := r.split(b.children[i].node, key)
	if above == nil && i == len(b.children)-1 {
		return n, nil
	}
	r.cache.retire(n, b)
	return newBranch(n.level, b.children[:i], below.asChildren()), newBranch(n.level, above.asChildren(), b.children[i+1:])
}

// join returns the root of the tree that holds what two roots do.
func (r *pageReader) join(seed uint64, left, right *node) *node {
	if left == nil {
		return right
	}
	if right == nil {
		return left
	}
	rank := rankOf(seed, right.first)
	level := max(left.level, right.level, rank)
	return r.merge(raise(left, level), raise(right, level), rank)
}

// merge makes one node of two neighbours. rank is that of right's first key, and is at most their level. That key still starts a node at
// each level below rank.
func (r *pageReader) merge(left, right *node, rank uint8) *node {
	a, b := r.take(left), r.take(right)
	switch left.level {
	case 0:
		return newLeaf(b.unpack(a.unpack(nil, left.first, span{}, nil), right.first, span{}, nil))
	case rank:
		return newBranch(rank, a.children, b.children)
	}
	last := len(a.children) - 1
	seam := r.merge(a.children[last].node, b.children[0].node, rank)
	return newBranch(left.level, a.children[:last], seam.asChildren(), b.children[1:])
}

// raise puts parents above n until it reaches level.
func raise(n *node, level uint8) *node {
	for n.level < level {
		n = newBranch(n.level+1, n.asChildren())
	}
	return n
}

// lower returns the lowest node that holds all that n does.
func (r *pageReader) lower(n *node) *node {
	for n != nil && n.level > 0 {
		children := r.load(n, lookup).children
		if len(children) > 1 {
			break
		}
		n = children[0].node
	}
	return n
}
