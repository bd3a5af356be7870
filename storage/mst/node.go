package mst

import (
	"encoding/binary"
	"math/bits"
	"strings"
	"sync/atomic"
	"unsafe"

	"github.com/zeebo/xxh3"
)

const (
	// rankBits makes nodes hold 8 entries on average. The node that a given key
	// falls in holds about twice that, which is what a write copies, a checkpoint
	// stores and a diff sends at each level.
	rankBits = 3
	maxLevel = 64 / rankBits
)

func rankOf(seed uint64, key string) uint8 {
	return uint8(bits.TrailingZeros64(xxh3.HashStringSeed(key, seed)) / rankBits)
}

// node is what a parent knows of a child without reading the child's page. Once other
// goroutines can reach it, its page and its hash are read and written atomically.
type node struct {
	body  bodyPointer // nil if it has to be read
	first string      // the lowest key below the node
	owner *owner      // the editor that may still change the node
	page  uint64      // 0 until a checkpoint gives it one
	level uint8

	used     atomic.Bool // read since the cache last considered evicting it
	replaced atomic.Bool // an edit copied the node during its checkpoint, so the body is not worth caching
	slot     int32       // under Cache.mu: 1 + its place in Cache.nodes, or 0

	totals Totals
	hash   [2]uint64 // not yet computed while hash[0] is zero; a node with a page has one
}

func (n *node) pageID() PageID { return PageID(atomic.LoadUint64(&n.page)) }

// bodyPointer is an atomic pointer that can also be set plainly. An atomic store waits
// for all earlier writes, which for a node that was just copied are cache misses.
type bodyPointer struct{ p unsafe.Pointer }

func (p *bodyPointer) Load() *body   { return (*body)(atomic.LoadPointer(&p.p)) }
func (p *bodyPointer) Store(b *body) { atomic.StorePointer(&p.p, unsafe.Pointer(b)) }

// set is Store for a node that no other goroutine can reach yet.
func (p *bodyPointer) set(b *body) { p.p = unsafe.Pointer(b) }

// body is a node's contents.
type body struct {
	// children are a branch's children or, in a leaf, the roots of its items' history trees. Both are in key order.
	children []child
	// items are a leaf's, packed as leaf.go describes.
	items []byte

	shared uint32 // length of the prefix that the children's first keys share
	tail   uint64 // the last 8 bytes of that prefix; see tailOf
}

type child struct {
	// head is the 8 bytes of the child's first key that follow the shared
	// prefix. It settles most comparisons without a visit to the key.
	head uint64
	*node
}

// asChildren returns n as a list, which is empty if n is nil.
func (n *node) asChildren() []child {
	if n == nil {
		return nil
	}
	return []child{{node: n}}
}

// allocBody returns an empty body with room for size children. All but the largest are one allocation, which also saves a cache miss. The
// capacities are those that fill the size classes of Go's allocator.
func allocBody(size int) *body {
	switch {
	case size == 0:
		return new(body)
	case size <= 4:
		return allocWith(func(a *[4]child) []child { return a[:0] })
	case size <= 8:
		return allocWith(func(a *[8]child) []child { return a[:0] })
	case size <= 12:
		return allocWith(func(a *[12]child) []child { return a[:0] })
	case size <= 16:
		return allocWith(func(a *[16]child) []child { return a[:0] })
	case size <= 22:
		return allocWith(func(a *[22]child) []child { return a[:0] })
	case size <= 28:
		return allocWith(func(a *[28]child) []child { return a[:0] })
	}
	return &body{children: make([]child, 0, size)}
}

func allocWith[Array any](slice func(*Array) []child) *body {
	both := new(struct {
		body  body
		array Array
	})
	both.body.children = slice(&both.array)
	return &both.body
}

// newBranch returns a node above the leaves that has the children of parts, or nil if there are none.
func newBranch(level uint8, parts ...[]child) *node {
	size := 0
	for _, part := range parts {
		size += len(part)
	}
	if size == 0 {
		return nil
	}
	b := allocBody(size)
	for _, part := range parts {
		b.children = append(b.children, part...)
	}
	b.abbreviate()
	n := &node{level: level, first: b.children[0].first}
	n.body.set(b)
	n.recount(b)
	return n
}

func (n *node) recount(b *body) {
	n.totals = Totals{}
	if n.level == 0 {
		n.totals = b.leafTotals(n.first, span{})
		return
	}
	for _, c := range b.children {
		n.totals.add(&c.totals)
	}
}

// abbreviate sets the shared prefix and the heads of a branch.
func (b *body) abbreviate() {
	first := b.children[0].first
	shared := commonPrefix(first, b.children[len(b.children)-1].first)
	b.shared, b.tail = uint32(shared), tailOf(first[:shared])
	for i := range b.children {
		b.children[i].head = headOf(b.children[i].first[shared:])
	}
}

func commonPrefix(a, b string) int {
	size, i := min(len(a), len(b)), 0
	for ; i+8 <= size; i += 8 {
		if differ := headOf(a[i:]) ^ headOf(b[i:]); differ != 0 {
			return i + bits.LeadingZeros64(differ)/8
		}
	}
	for i < size && a[i] == b[i] {
		i++
	}
	return i
}

// headOf returns the first 8 bytes of s, padded with zeros. Unequal heads
// order as their strings do.
func headOf(s string) uint64 {
	if len(s) >= 8 {
		return binary.BigEndian.Uint64([]byte(s[:8]))
	}
	var head uint64
	for i := range len(s) {
		head |= uint64(s[i]) << (56 - 8*i)
	}
	return head
}

// tailOf returns the last 8 bytes of s.
func tailOf(s string) uint64 { return headOf(s[max(0, len(s)-8):]) }

// find returns the last child of a branch whose first key is at or below key,
// or -1, and whether the two are equal.
func (b *body) find(key string) (i int, equal bool) {
	i, equal, _ = b.step(key, 0)
	return i, equal
}

// step is find on the way down. known is how many bytes key is sure to share
// with the node's first key, and next is the same for the child.
func (b *body) step(key string, known uint32) (i int, equal bool, next uint32) {
	switch {
	case b.prefixes(key, known):
		i, equal = b.findPrefixed(key)
		return i, equal, b.shared
	case key < b.children[0].first:
		return -1, false, 0
	}
	return len(b.children) - 1, false, 0
}

// prefixes reports whether key starts with the children's shared prefix, given that it has the first known bytes of it. Comparing b.tail
// usually spares a cache miss on the first child's key.
func (b *body) prefixes(key string, known uint32) bool {
	return int(b.shared) <= len(key) && tailOf(key[:b.shared]) == b.tail &&
		(b.shared <= known+8 || key[:b.shared] == b.children[0].first[:b.shared])
}

// findPrefixed is find for a key that has the shared prefix.
func (b *body) findPrefixed(key string) (i int, equal bool) {
	head := headOf(key[b.shared:])
	lo := 0
	for lo < len(b.children) && b.children[lo].head < head {
		lo++
	}
	hi := lo
	for hi < len(b.children) && b.children[hi].head == head {
		hi++
	}
	for lo < hi {
		mid := (lo + hi) / 2
		switch order := strings.Compare(b.children[mid].first, key); {
		case order == 0:
			return mid, true
		case order < 0:
			lo = mid + 1
		default:
			hi = mid
		}
	}
	return lo - 1, false
}
