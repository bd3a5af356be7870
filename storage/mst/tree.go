package mst

import "fmt"

// Tree is an immutable set of items, safe for concurrent use. The zero Tree
// is empty and has seed 0.
type Tree struct {
	View
	seed uint64
}

// New returns an empty tree. The seed decides its shape: trees that are
// compared or joined need the same one, and whoever knows it can choose keys
// that make the tree slow.
func New(seed uint64) Tree { return Tree{seed: seed} }

// Seed returns the seed that the tree was made with.
func (t Tree) Seed() uint64 { return t.seed }

// Split returns the items below key, and the rest.
func (t Tree) Split(key string) (left, right Tree) {
	if t.root == nil {
		return t, t
	}
	l, r := split(t.root, key)
	return Tree{View{lower(l)}, t.seed}, Tree{View{lower(r)}, t.seed}
}

// Join returns the items of both trees. It panics unless they have one seed,
// and every key of left is below every key of right.
func Join(left, right Tree) Tree {
	if left.seed != right.seed {
		panic("mst: join of trees with different seeds")
	}
	if left.root != nil && right.root != nil {
		if overlap := left.lowest(right.root.first, ""); overlap != nil {
			panic(fmt.Sprintf("mst: join would put %q before %q", overlap.key, right.root.first))
		}
	}
	return Tree{View{join(left.seed, left.root, right.root)}, left.seed}
}

// split divides n into two nodes of its level, either of which may be nil.
func split(n *node, key string) (left, right *node) {
	i, equal := n.find(key)
	switch {
	case i < 0 || i == 0 && equal:
		return nil, n
	case equal:
		return newNode(n.level, n.entries[:i]), newNode(n.level, n.entries[i:])
	case n.level == 0:
		return newNode(0, n.entries[:i+1]), newNode(0, n.entries[i+1:])
	}
	l, r := split(n.child(i), key)
	return newNode(n.level, n.entries[:i], l.asEntries()), newNode(n.level, r.asEntries(), n.entries[i+1:])
}

// join returns the root of the tree that holds what two roots do.
func join(seed uint64, left, right *node) *node {
	if left == nil {
		return right
	}
	if right == nil {
		return left
	}
	rank := rankOf(seed, right.first)
	level := max(left.level, right.level, rank)
	return merge(raise(left, level), raise(right, level), rank)
}

// merge makes one node of two neighbours. rank is that of right's first key,
// and is at most their level: below it they stay apart.
func merge(left, right *node, rank uint8) *node {
	if left.level == rank {
		return newNode(rank, left.entries, right.entries)
	}
	last := len(left.entries) - 1
	seam := merge(left.child(last), right.child(0), rank)
	return newNode(left.level, left.entries[:last], seam.asEntries(), right.entries[1:])
}

// raise puts parents above n until it reaches level.
func raise(n *node, level uint8) *node {
	for n.level < level {
		n = newNode(n.level+1, n.asEntries())
	}
	return n
}

// lower returns the lowest node that holds all that n does.
func lower(n *node) *node {
	for n != nil && n.level > 0 && len(n.entries) == 1 {
		n = n.child(0)
	}
	return n
}
