package mst

import (
	"runtime"
	"slices"
)

// prefetchGroup is about how many paths stay in the processor's first cache.
const prefetchGroup = 64

// Prefetch reads what edits of keys will read, and changes nothing. One edit of
// a large tree waits for a dozen cache misses in turn. Here the keys descend
// side by side, a level at a time, so that their misses overlap.
func (e *Editor) Prefetch(keys []string) {
	if e.root == nil || len(keys) < 2 {
		return
	}
	for group := range slices.Chunk(keys, prefetchGroup) {
		var at [prefetchGroup]*node
		var known [prefetchGroup]uint32
		nodes := at[:len(group)]
		for k := range nodes {
			nodes[k] = e.root
		}
		for range e.root.level {
			for k, n := range nodes {
				var i int
				i, _, known[k] = n.step(group[k], known[k])
				nodes[k] = n.child(max(i, 0))
			}
			runtime.KeepAlive(touchNodes(nodes))
		}
		items := make([]*Item, 0, 4*prefetchGroup)
		for k, leaf := range nodes {
			// A new key with a rank splits its leaf, which visits every item.
			splits, head := rankOf(e.seed, group[k]) > 0, headOf(group[k][min(int(leaf.shared), len(group[k])):])
			for i, entry := range leaf.entries {
				if splits || entry.head == head {
					items = append(items, leaf.item(i))
				}
			}
		}
		runtime.KeepAlive(touchItems(items))
	}
}

// prefetchUnhashed reads what hashing a node of level 1 will read.
func (n *node) prefetchUnhashed() {
	leaves, items := make([]*node, 0, prefetchGroup), make([]*Item, 0, 4*prefetchGroup)
	for i := range n.entries {
		if leaf := n.child(i); leaf.hash[0].Load() == 0 {
			leaves = append(leaves, leaf)
		}
	}
	runtime.KeepAlive(touchNodes(leaves))
	for _, leaf := range leaves {
		for i := range leaf.entries {
			items = append(items, leaf.item(i))
		}
	}
	runtime.KeepAlive(touchItems(items))
}

// touchNodes and touchItems load a word of each cache line. Their loops are short,
// and no load needs another of its loop, so the processor runs far ahead.
func touchNodes(nodes []*node) (sum uint64) {
	for _, n := range nodes {
		sum += uint64(len(n.entries)) + uint64(n.totals.Keys) + uint64(n.totals.MaxRev)
	}
	const entriesPerLine = 4
	for _, n := range nodes {
		for i := len(n.entries) - 1; i >= 0; i -= entriesPerLine {
			sum += n.entries[i].head
		}
	}
	return sum
}

func touchItems(items []*Item) (sum uint64) {
	for _, it := range items {
		sum += uint64(len(it.key)) + uint64(it.latest.Kind)
	}
	for _, it := range items {
		if it.key != "" {
			sum += uint64(it.key[0]) + uint64(it.key[len(it.key)-1])
		}
	}
	return sum
}
