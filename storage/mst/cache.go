package mst

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
)

// ErrDamaged means that a page is missing, or is not the one that its parent names (I3).
var ErrDamaged = errors.New("damaged index page")

// PageID numbers a page. Pages are numbered from 1, in the order of their writing.
type PageID uint64

// Pages is where checkpoints have been stored.
type Pages interface {
	// ReadPage returns a copy of a page, or nil if that is missing or fails its checksum.
	ReadPage(PageID) ([]byte, error)
	// AwaitRepair is told of a page that could not be used. It returns nil once the page is worth reading again.
	AwaitRepair(PageID) error
}

// Cache keeps the contents of stored nodes in memory, within a budget (I2). It is safe for concurrent use.
type Cache struct {
	pages  Pages
	budget int64
	// On a damaged page, reads through waiting wait for its repair, and reads through impatient fail.
	waiting, impatient pageReader

	size    atomic.Int64 // changes under mu
	reads   atomic.Int64
	dirtied atomic.Int64
	retired atomic.Int64
	// checkpointing is set from Checkpoint.Add until Stored, while some nodes have pages that cannot be read yet.
	checkpointing atomic.Bool

	windows keptWindows

	mu    sync.Mutex // never held across I/O
	nodes []cached
	hand  int // where the search for a node to evict goes on
}

type cached struct {
	*node
	size int64
}

// NewCache returns a cache that holds about budget bytes.
func NewCache(pages Pages, budget int64) *Cache {
	c := &Cache{pages: pages, budget: budget, windows: keptWindows{filling: make(chan struct{}, 1)}}
	c.waiting, c.impatient = pageReader{cache: c, waits: true}, pageReader{cache: c}
	return c
}

// Stats describes a cache. Only Size ever falls.
type Stats struct {
	Budget, Size int64
	// Reads counts the pages that were not in the cache.
	Reads int64
	// Dirtied is about how much memory edits have taken outside the cache. A checkpoint frees it.
	Dirtied int64
	// Retired counts the stored nodes that edits have replaced. Repeating the edits would read so many pages.
	Retired int64
}

// Stats returns the cache's counters.
func (c *Cache) Stats() Stats {
	return Stats{c.budget, c.size.Load(), c.reads.Load(), c.dirtied.Load(), c.retired.Load()}
}

// What a node and a body take in memory, besides their keys and items.
const nodeSize, bodySize = 160, 80

func (b *body) size() int64 {
	size := nodeSize + bodySize + cap(b.items)
	if len(b.children) > 0 {
		size += len(b.children) * (nodeSize + len(b.children[0].first))
	}
	return int64(size)
}

// admit makes b the contents of n, unless another reader was faster, and returns the contents.
func (c *Cache) admit(n *node, b *body) *body {
	c.mu.Lock()
	defer c.mu.Unlock()
	if n.slot != 0 {
		return n.body.Load()
	}
	size := b.size()
	for len(c.nodes) > 0 && c.size.Load()+size > c.budget {
		// A node that was used since the hand last passed gets a second chance.
		if c.hand = (c.hand + 1) % len(c.nodes); !c.nodes[c.hand].used.Swap(false) {
			c.evict(c.nodes[c.hand].node)
		}
	}
	n.body.Store(b)
	c.nodes = append(c.nodes, cached{n, size})
	n.slot = int32(len(c.nodes))
	c.size.Add(size)
	return b
}

// evict drops the contents of a node that is in the cache. The caller holds c.mu.
func (c *Cache) evict(n *node) {
	last := len(c.nodes) - 1
	c.size.Add(-c.nodes[n.slot-1].size)
	c.nodes[n.slot-1], c.nodes[last].slot = c.nodes[last], n.slot
	c.nodes[last], c.nodes = cached{}, c.nodes[:last]
	n.slot = 0
	n.body.Store(nil)
}

// retire notes that an edit has replaced n, whose contents are b. It evicts n at once, since only older trees still use it.
func (c *Cache) retire(n *node, b *body) {
	if c.checkpointing.Load() {
		n.replaced.Store(true)
	}
	if n.pageID() == 0 {
		return
	}
	c.retired.Add(1)
	c.dirtied.Add(b.size())
	c.mu.Lock()
	defer c.mu.Unlock()
	if n.slot != 0 {
		c.evict(n)
	}
}

// read returns the contents of n from its page, or ErrDamaged.
func (c *Cache) read(n *node) (*body, error) {
	c.reads.Add(1)
	page, err := c.pages.ReadPage(n.pageID())
	if err != nil {
		return nil, err
	}
	if b := decodePage(n, page); b != nil {
		return b, nil
	}
	return nil, fmt.Errorf("%w %d", ErrDamaged, n.pageID())
}

// pageReader loads nodes through the cache. Its methods panic with readFailure, and every exported function turns that into an error with
// catch.
type pageReader struct {
	cache *Cache
	waits bool
	// failure, which only an editor has, is set by the first read that fails.
	failure *error
}

type readFailure struct{ err error }

func (r *pageReader) catch(err *error) {
	switch p := recover().(type) {
	case nil:
	case readFailure:
		*err = p.err
	default:
		panic(p)
	}
}

// use says how likely a node is to be wanted again.
type use uint8

const (
	lookup use = iota // it may evict others
	scan              // it is cached if there is room
	once              // it is not cached
)

func (r *pageReader) load(n *node, how use) *body {
	b := n.body.Load()
	if b == nil {
		return r.miss(n, how)
	}
	if how == lookup && !n.used.Load() {
		n.used.Store(true)
	}
	return b
}

func (r *pageReader) miss(n *node, how use) *body {
	c := r.cache
	b, err := c.read(n)
	// Try twice: a repair that was already under way may have checked this page before it went bad.
	for tries := 0; tries < 2 && r.waits && errors.Is(err, ErrDamaged); tries++ {
		if err = c.pages.AwaitRepair(n.pageID()); err == nil {
			b, err = c.read(n)
		}
	}
	if err != nil {
		if r.failure != nil && *r.failure == nil {
			*r.failure = err
		}
		panic(readFailure{err})
	}
	if how == lookup || how == scan && c.size.Load()+b.size() <= c.budget {
		return c.admit(n, b)
	}
	return b
}
