package mst

import (
	"encoding/binary"
	"math"
	"math/bits"
	"strings"
	"sync/atomic"
	"unsafe"

	"github.com/zeebo/xxh3"
)

const (
	// rankBits makes nodes hold 8 entries on average. The node that a given key
	// falls in holds about twice that, which is what a write copies and a diff
	// sends at each level.
	rankBits = 3
	maxLevel = 64 / rankBits
)

func rankOf(seed uint64, key string) uint8 {
	return uint8(bits.TrailingZeros64(xxh3.HashStringSeed(key, seed)) / rankBits)
}

type node struct {
	entries []entry
	first   string // the lowest key below the node
	shared  uint32 // length of the prefix that the entries' keys share
	level   uint8
	tail    uint64 // tailOf that prefix
	owner   *owner // the editor that may still change the node
	totals  Totals
	hash    [2]atomic.Uint64 // not yet computed while hash[0] is zero
}

// entry is an item in a leaf, and a child anywhere else. It has one untyped
// pointer for both because entries are most of what a write copies.
type entry struct {
	// head is the 8 bytes of the entry's key that follow the node's shared
	// prefix. It settles most comparisons without a visit to the key.
	head uint64
	ref  unsafe.Pointer
}

func itemEntry(it *Item) entry { return entry{ref: unsafe.Pointer(it)} }
func childEntry(n *node) entry { return entry{ref: unsafe.Pointer(n)} }

func (n *node) item(i int) *Item  { return (*Item)(n.entries[i].ref) }
func (n *node) child(i int) *node { return (*node)(n.entries[i].ref) }

func (n *node) setItem(i int, it *Item) { n.entries[i].ref = unsafe.Pointer(it) }
func (n *node) setChild(i int, c *node) { n.entries[i].ref = unsafe.Pointer(c) }

// asEntries returns the entry for n, or none if n is nil.
func (n *node) asEntries() []entry {
	if n == nil {
		return nil
	}
	return []entry{childEntry(n)}
}

func (n *node) key(i int) string {
	if n.level == 0 {
		return n.item(i).key
	}
	return n.child(i).first
}

func (n *node) entryTotals(i int) Totals {
	if n.level == 0 {
		return n.item(i).totals()
	}
	return n.child(i).totals
}

// allocNode returns an empty node with room for size entries. All but the
// largest come in one piece, which saves an allocation and a cache miss.
// The capacities are those that fill the size classes of Go's allocator.
func allocNode(size int) *node {
	switch {
	case size <= 4:
		return allocWith(func(a *[4]entry) []entry { return a[:0] })
	case size <= 7:
		return allocWith(func(a *[7]entry) []entry { return a[:0] })
	case size <= 11:
		return allocWith(func(a *[11]entry) []entry { return a[:0] })
	case size <= 15:
		return allocWith(func(a *[15]entry) []entry { return a[:0] })
	case size <= 19:
		return allocWith(func(a *[19]entry) []entry { return a[:0] })
	case size <= 23:
		return allocWith(func(a *[23]entry) []entry { return a[:0] })
	case size <= 30:
		return allocWith(func(a *[30]entry) []entry { return a[:0] })
	}
	return &node{entries: make([]entry, 0, size)}
}

func allocWith[Array any](slice func(*Array) []entry) *node {
	both := new(struct {
		node  node
		array Array
	})
	both.node.entries = slice(&both.array)
	return &both.node
}

// newNode returns a node that holds the entries of parts, or nil if there are
// none.
func newNode(level uint8, parts ...[]entry) *node {
	size := 0
	for _, part := range parts {
		size += len(part)
	}
	if size == 0 {
		return nil
	}
	n := allocNode(size)
	for _, part := range parts {
		n.entries = append(n.entries, part...)
	}
	n.level = level
	n.first = n.key(0)
	n.recount()
	n.abbreviate()
	return n
}

func (n *node) recount() {
	n.totals = n.entryTotals(0)
	for i := 1; i < len(n.entries); i++ {
		n.totals.add(n.entryTotals(i))
	}
}

func (n *node) abbreviate() {
	shared := commonPrefix(n.first, n.key(len(n.entries)-1))
	n.shared, n.tail = uint32(shared), tailOf(n.first[:shared])
	for i := range n.entries {
		n.entries[i].head = headOf(n.key(i)[shared:])
	}
}

func commonPrefix(a, b string) int {
	size := min(len(a), len(b))
	for i := range size {
		if a[i] != b[i] {
			return i
		}
	}
	return size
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

// find returns the last entry whose key is at or below key, or -1, and
// whether the two are equal.
func (n *node) find(key string) (i int, equal bool) {
	i, equal, _ = n.step(key, 0)
	return i, equal
}

// step is find on the way down. known is how many bytes key is sure to share
// with n.first, and next is the same for the child.
func (n *node) step(key string, known uint32) (i int, equal bool, next uint32) {
	switch {
	case n.prefixes(key, known):
		i, equal = n.findPrefixed(key)
		return i, equal, n.shared
	case key < n.first:
		return -1, false, 0
	}
	return len(n.entries) - 1, false, 0
}

// tailOf returns the last 8 bytes of s.
func tailOf(s string) uint64 { return headOf(s[max(0, len(s)-8):]) }

// prefixes reports whether key has the node's shared prefix, given that it has
// the first known bytes of it. The tail mostly spares a cache miss on n.first.
func (n *node) prefixes(key string, known uint32) bool {
	return int(n.shared) <= len(key) && tailOf(key[:n.shared]) == n.tail &&
		(n.shared <= known+8 || key[:n.shared] == n.first[:n.shared])
}

// findPrefixed is find for a key that has the node's shared prefix.
func (n *node) findPrefixed(key string) (i int, equal bool) {
	head := headOf(key[n.shared:])
	lo := 0
	for lo < len(n.entries) && n.entries[lo].head < head {
		lo++
	}
	hi := lo
	for hi < len(n.entries) && n.entries[hi].head == head {
		hi++
	}
	for lo < hi {
		mid := (lo + hi) / 2
		switch order := strings.Compare(n.key(mid), key); {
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

// Totals sums up a set of items.
type Totals struct {
	Keys     int64  // deleted keys that still have history included
	Live     int64  // keys whose latest version is not a tombstone
	Lost     int64  // live keys whose latest version is lost
	Versions int64  // of all keys
	Bytes    int64  // the sum of the versions' sizes
	KeyBytes int64  // the sum of the keys' lengths, but for keys that are a tombstone and nothing more
	Sum      uint64 // the wrapping sum of the versions' digests
	MaxRev   int64  // the highest revision, or 0
}

func (t *Totals) add(u Totals) {
	t.Keys += u.Keys
	t.Live += u.Live
	t.Lost += u.Lost
	t.Versions += u.Versions
	t.Bytes += u.Bytes
	t.KeyBytes += u.KeyBytes
	t.Sum += u.Sum
	t.MaxRev = max(t.MaxRev, u.MaxRev)
}

// subtract leaves MaxRev alone: it cannot be undone.
func (t *Totals) subtract(u Totals) {
	t.add(Totals{-u.Keys, -u.Live, -u.Lost, -u.Versions, -u.Bytes, -u.KeyBytes, -u.Sum, math.MinInt64})
}
