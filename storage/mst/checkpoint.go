package mst

import (
	"slices"
	"sync/atomic"
)

// Page is the stored form of a node.
type Page struct {
	ID PageID
	// Data begins with the spare bytes that NewCheckpoint was asked for, which ReadPage must leave out.
	Data []byte
}

// Checkpoint turns nodes that are only in memory into pages. It is for one goroutine, and a cache has one.
type Checkpoint struct {
	cache *Cache
	next  PageID
	room  int
	pages []Page
	nodes []*node
}

// NewCheckpoint returns the cache's checkpoint. No stored page has the ID next, or a higher one.
// Each page gets room spare bytes, for the caller's checksum.
func (c *Cache) NewCheckpoint(next PageID, room int) *Checkpoint {
	return &Checkpoint{cache: c, next: max(next, 1), room: room}
}

// Next returns the ID that the next page gets.
func (cp *Checkpoint) Next() PageID { return cp.next }

// Add makes a page of each node of t that has none.
func (cp *Checkpoint) Add(t Tree) {
	cp.cache.checkpointing.Store(true)
	cp.add(t.root)
}

func (cp *Checkpoint) add(n *node) {
	if n == nil || n.pageID() != 0 {
		return
	}
	b := n.body.Load()
	for _, c := range b.children {
		cp.add(c.node)
	}
	cp.pages, cp.nodes = append(cp.pages, Page{cp.next, b.encode(n, cp.room)}), append(cp.nodes, n)
	atomic.StoreUint64(&n.page, uint64(cp.next))
	cp.next++
}

// Pages returns the pages that were made since the last call of Stored.
func (cp *Checkpoint) Pages() []Page { return slices.Clip(cp.pages) }

// Stored says that the pages from Pages can now be read back, which lets the cache evict their nodes.
func (cp *Checkpoint) Stored() {
	for _, n := range cp.nodes {
		if n.replaced.Load() {
			n.body.Store(nil)
		} else {
			cp.cache.admit(n, n.body.Load())
		}
	}
	cp.pages, cp.nodes = nil, nil
	cp.cache.checkpointing.Store(false)
}
