package mst

import (
	"encoding/binary"
	"fmt"
	"math"
)

// A page is these fields, where [x] is a varint:
//
//	page: tag [children] link... items
//	link: [level] [bytes shared with the previous key] [bytes that follow] bytes [page] hash sum [totals]...
//
// The tag is the first 8 bytes of the node's hash. It ties the page to its
// parent, so a stale or misplaced page is noticed, while a page that is rebuilt
// with the same contents and other children still fits (I3).

func (b *body) encode(n *node) []byte {
	hash := n.digest()
	page := append(make([]byte, 0, 16+64*len(b.children)+len(b.items)), hash[:8]...)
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
	b = le.AppendUint64(append(binary.AppendUvarint(b, n.page.Load()), hash[:]...), t.Sum)
	for _, number := range [...]int64{t.Keys, t.Keys - t.Live, t.Lost, t.Leased, t.Long, t.Versions - t.Keys, t.Bytes, t.KeyBytes, t.MinRev, t.MaxRev - t.MinRev} {
		b = binary.AppendUvarint(b, uint64(number))
	}
	return b
}

// decodePage returns nil unless page is n's. The result keeps the slice.
func decodePage(n *node, page []byte) *body {
	r := reader{data: page}
	if r.fixed() != n.hash[0].Load() {
		return nil
	}
	count := int(r.number(uint64(len(page))))
	b, previous := allocBody(count), n.first
	for range count {
		c := r.link(previous)
		b.children, previous = append(b.children, child{node: c}), c.first
	}
	switch {
	case r.failed || (n.level == 0) != (len(r.data) > 0) || n.level > 0 && count == 0:
		return nil
	case n.level == 0:
		b.items = r.data
	default:
		b.abbreviate()
	}
	return b
}

func (r *reader) link(previous string) *node {
	n := &node{level: uint8(r.number(maxLevel)), first: r.key(previous)}
	n.page.Store(r.number(math.MaxUint64))
	n.hash[0].Store(r.fixed())
	n.hash[1].Store(r.fixed())
	t := &n.totals
	t.Sum = r.fixed()
	for _, number := range [...]*int64{&t.Keys, &t.Live, &t.Lost, &t.Leased, &t.Long, &t.Versions, &t.Bytes, &t.KeyBytes, &t.MinRev, &t.MaxRev} {
		*number = int64(r.number(math.MaxInt64))
	}
	t.Live, t.Versions, t.MaxRev = t.Keys-t.Live, t.Versions+t.Keys, t.MaxRev+t.MinRev
	return n
}

// Link returns what Open needs to find the tree again. A checkpoint must have taken the tree.
func (t Tree) Link() []byte {
	if t.root == nil {
		return nil
	}
	if t.root.page.Load() == 0 {
		panic("mst: link to a tree that no checkpoint has taken")
	}
	return t.root.appendLink(nil, "")
}

// Open returns the tree that has the given Link and seed. It reads no page.
func (c *Cache) Open(seed uint64, link []byte) (Tree, error) {
	t := c.New(seed)
	if len(link) == 0 {
		return t, nil
	}
	r := reader{data: link}
	if t.root = r.link(""); r.failed {
		return c.New(seed), fmt.Errorf("%w: malformed link to a root", ErrDamaged)
	}
	return t, nil
}
