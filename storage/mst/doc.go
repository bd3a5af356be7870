// Package mst is a Merkle search tree of versioned keys: an ordered index
// whose shape, and so whose root hash, depends only on what it holds.
//
// A [Tree] is immutable and safe for concurrent use; copying one is a
// snapshot. An [Editor] derives new trees from it, a [Builder] makes one in
// bulk, and [Diff] compares one with a tree on another machine.
//
// Invariants:
//
//  1. All items are in leaves, in key order, and all leaves are at level 0.
//  2. A key's rank comes from its seeded hash. A key of rank r starts a node
//     at each level below r, and no other key but the lowest starts one.
//  3. The root is the lowest node that holds every key.
//  4. No node and no item is empty.
//  5. A node's totals are those of the items below it.
//  6. A node that a Tree can reach never changes, but for its cached hash.
//
// A span is the keys from start up to but not including end. An empty end
// means no upper bound.
package mst
