package mst

import (
	"encoding/binary"
	"math/bits"
	"strings"
	"sync/atomic"
)

// A page is these fields, where [x] is a varint:
//
//	page: tag [children] link... items
//	link: [level] [bytes shared with the previous key] [bytes that follow] bytes hash sum [page] [totals]...
//
// The tag is the first 8 bytes of the node's hash. It ties the page to its
// parent, so a stale or misplaced page is noticed, while a page that is rebuilt
// with the same contents and other children still fits (I3).

// encode returns the page of n, after room spare bytes. n's children must already have pages.
func (b *body) encode(n *node, room int) []byte {
	// This loop sizes the page, and also prefetches the children: in a short loop their cache misses overlap.
	size := room + 16 + len(b.items)
	for _, c := range b.children {
		size += 56 + len(c.first) - int(b.shared) + bits.Len64(uint64(c.totals.Keys|c.totals.MaxRev))/7
	}
	hash := n.digest()
	page := append(make([]byte, room, size), hash[:8]...)
	page = binary.AppendUvarint(page, uint64(len(b.children)))
	previous := n.first
	for _, c := range b.children {
		page, previous = c.appendLink(page, previous), c.first
	}
	return append(page, b.items...)
}

func (n *node) appendLink(b []byte, previous string) []byte {
	shared, hash, t := commonPrefix(previous, n.first), n.digest(), &n.totals
	b = binary.AppendUvarint(append(b, n.level), uint64(shared))
	b = append(binary.AppendUvarint(b, uint64(len(n.first)-shared)), n.first[shared:]...)
	b = le.AppendUint64(append(b, hash[:]...), t.Sum)
	for _, number := range [linkNumbers]int64{
		int64(n.pageID()), t.Keys, t.Keys - t.Live, t.Lost, t.Leased, t.Long, t.Versions - t.Keys, t.Bytes, t.KeyBytes, t.MinRev, t.MaxRev - t.MinRev,
	} {
		b = binary.AppendUvarint(b, uint64(number))
	}
	return b
}

const linkNumbers = 11

// decodePage returns nil unless page, which has passed its checksum, is n's. The result keeps the slice.
func decodePage(n *node, page []byte) *body {
	if len(page) <= 8 || le.Uint64(page) != atomic.LoadUint64(&n.hash[0]) {
		return nil
	}
	count, at := uvarint(page, 8)
	b := allocBody(int(count))
	if count > 0 {
		// The children share two allocations, which is most of what reading a branch would cost.
		nodes, keys, previous := make([]node, count), new(strings.Builder), n.first
		keys.Grow(len(nodes) * (len(n.first) + 2))
		for i := range nodes {
			at = nodes[i].decodeLink(page, at, previous, keys)
			b.children, previous = append(b.children, child{node: &nodes[i]}), nodes[i].first
		}
	}
	if n.level == 0 {
		b.items = page[at:]
	} else {
		b.abbreviate()
	}
	return b
}

// decodeLink sets n from the link at an offset, adds its key to keys, and returns the offset after the link.
func (n *node) decodeLink(data []byte, at int, previous string, keys *strings.Builder) int {
	n.level = data[at]
	shared, at := uvarint(data, at+1)
	suffix, at := uvarint(data, at)
	start := keys.Len()
	keys.WriteString(previous[:shared])
	keys.Write(data[at:][:suffix])
	n.first, at = keys.String()[start:], at+int(suffix)
	fixed := (*[24]byte)(data[at:])
	at += len(fixed)
	var numbers [linkNumbers]int64
	for i := range numbers {
		var number uint64
		number, at = uvarint(data, at)
		numbers[i] = int64(number)
	}
	count, minRev := numbers[1], numbers[9]
	n.page, n.hash = uint64(numbers[0]), [2]uint64{le.Uint64(fixed[:]), le.Uint64(fixed[8:])}
	n.totals = Totals{
		Keys: count, Live: count - numbers[2], Lost: numbers[3], Leased: numbers[4], Long: numbers[5], Versions: count + numbers[6],
		Bytes: numbers[7], KeyBytes: numbers[8], Sum: le.Uint64(fixed[16:]), MinRev: minRev, MaxRev: minRev + numbers[10],
	}
	return at
}

// Link returns what Open needs to find the tree again. A checkpoint must have taken the tree.
func (t Tree) Link() []byte {
	if t.root == nil {
		return nil
	}
	if t.root.pageID() == 0 {
		panic("mst: link to a tree that no checkpoint has taken")
	}
	return t.root.appendLink(nil, "")
}

// Open returns the tree that has the given seed and Link, which has passed a checksum. It reads no page.
func (c *Cache) Open(seed uint64, link []byte) Tree {
	t := c.New(seed)
	if len(link) > 0 {
		t.root = new(node)
		t.root.decodeLink(link, 0, "", new(strings.Builder))
	}
	return t
}
