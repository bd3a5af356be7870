// Package mst is a Merkle search tree of versioned keys: an ordered index
// whose shape, and so whose root hash, depends only on what it holds.
//
// A [Tree] is immutable and safe for concurrent use; copying one is a
// snapshot. An [Editor] derives new trees from it, and [Tree.Diff] compares one
// with a tree on another machine.
//
// Each node is stored as one page. A [Checkpoint] writes the nodes that have no
// page yet. After that the [Cache] may drop their contents, and reads them again
// on demand, so any read of a tree can fail.
//
// Invariants:
//
//  1. All items are in leaves, in key order, and all leaves are at level 0.
//  2. A key's rank comes from its seeded hash. A key of rank r starts a node
//     at each level below r, and no other key but the lowest starts one.
//  3. The root is the lowest node that holds every key.
//  4. No node and no item is empty.
//  5. A node's totals are those of the items below it.
//  6. The contents of a node that a Tree can reach never change.
//  7. A node whose page is not yet readable keeps its contents in memory.
//  8. An item has a history tree if and only if it has more than maxInline versions.
//
// A span is the keys from start up to but not including end. An empty end
// means no upper bound.
package mst
