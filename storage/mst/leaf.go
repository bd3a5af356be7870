package mst

import (
	"encoding/binary"
	"slices"
	"strings"
)

// A leaf's items are one byte slice, the same in memory and in its page. Each
// item is these fields, where [x] is a varint:
//
//	flags [shared] [suffix length] [versions length] suffix versions
//
// Its key is the first shared bytes of the leaf's first key, and then the suffix.
// So an item can be added or replaced without touching the others. Its inline
// versions come newest first, and the flags say how many there are.
const (
	inlineMask = 0x7f
	hasHistory = 0x80
)

// cursor stands on one item of a leaf, or past the last.
type cursor struct {
	leaf *body
	// These are offsets in the leaf's items.
	start, suffixAt, versionsAt, end int

	shared    int
	flags     byte
	histories int // how many earlier items have a history tree
}

// next moves to the following item, or at first to the first one. It reports false if there is none.
func (c *cursor) next() bool {
	data := c.leaf.items
	c.histories += int(c.flags / hasHistory)
	if c.start, c.flags = c.end, 0; c.start == len(data) {
		return false
	}
	c.flags = data[c.start]
	shared, at := uvarint(data, c.start+1)
	suffix, at := uvarint(data, at)
	versions, at := uvarint(data, at)
	c.shared, c.suffixAt, c.versionsAt = int(shared), at, at+int(suffix)
	c.end = c.versionsAt + int(versions)
	return true
}

func (c *cursor) suffix() []byte { return c.leaf.items[c.suffixAt:c.versionsAt] }

// seek moves to the first item at or above key, and reports whether that has the key. first is the leaf's first key.
func (c *cursor) seek(first, key string) bool {
	shared := commonPrefix(first, key)
	if shared < len(first) && (shared == len(key) || key[shared] < first[shared]) {
		c.next()
		return false
	}
	// The more that an item shares with the first key, the lower it is.
	for c.next() {
		if c.shared < shared {
			return false
		}
		if c.shared == shared && string(c.suffix()) >= key[shared:] {
			return string(c.suffix()) == key[shared:]
		}
	}
	return false
}

// read decodes the current item's versions and history into it, and leaves the key and the page reader alone.
func (c *cursor) read(it *Item) {
	it.older, it.inline, it.history = it.latest.decode(c.leaf.items[c.versionsAt:c.end]), int(c.flags&inlineMask), nil
	if c.flags&hasHistory != 0 {
		it.history = c.leaf.children[c.histories].node
	}
}

// bounds returns a cursor before the first item of s, and the offset at which the items of s end.
func (b *body) bounds(first string, s span) (before cursor, end int) {
	before, end = cursor{leaf: b}, len(b.items)
	if s.end != "" {
		c := cursor{leaf: b}
		c.seek(first, s.end)
		end = c.start
	}
	if s.start != "" {
		c := cursor{leaf: b}
		c.seek(first, s.start)
		before.end, before.histories = c.start, c.histories
	}
	return before, end
}

// unpack appends the leaf's items in s to items. Their keys share one string.
func (b *body) unpack(items []Item, first string, s span, pages *pageReader) []Item {
	before, end := b.bounds(first, s)
	size := 0
	for c := before; c.end < end && c.next(); {
		size += c.shared + len(c.suffix())
	}
	var keys strings.Builder
	keys.Grow(size)
	for c := before; c.end < end && c.next(); {
		at := keys.Len()
		keys.WriteString(first[:c.shared])
		keys.Write(c.suffix())
		items = append(items, Item{key: keys.String()[at:], pages: pages})
		c.read(&items[len(items)-1])
	}
	return items
}

// leafTotals sums up the leaf's items in s.
func (b *body) leafTotals(first string, s span) (t Totals) {
	var it Item
	for c, end := b.bounds(first, s); c.end < end && c.next(); {
		c.read(&it)
		one := it.totals()
		one.KeyBytes = int64(c.shared + len(c.suffix()))
		t.add(&one)
	}
	return t
}

// packTo appends the item as a leaf with the given first key holds it.
func (it *Item) packTo(data []byte, first string) []byte {
	var buffer [maxVersionSize]byte
	latest, shared, flags := it.latest.appendTo(buffer[:0]), commonPrefix(first, it.key), byte(it.inline)
	if it.history != nil {
		flags |= hasHistory
	}
	data = binary.AppendUvarint(append(data, flags), uint64(shared))
	data = binary.AppendUvarint(data, uint64(len(it.key)-shared))
	data = binary.AppendUvarint(data, uint64(len(latest)+len(it.older)))
	return append(append(append(data, it.key[shared:]...), latest...), it.older...)
}

// newLeaf returns a leaf of items that are in order, or nil if there are none.
func newLeaf(items []Item) *node {
	if len(items) == 0 {
		return nil
	}
	// The key is copied, since it may be a small part of a large string.
	n, b := &node{first: strings.Clone(items[0].key)}, new(body)
	data := make([]byte, 0, 2048)
	for i := range items {
		it := &items[i]
		data, b.children = it.packTo(data, n.first), append(b.children, it.history.asChildren()...)
		one := it.totals()
		n.totals.add(&one)
	}
	b.items = slices.Clone(data)
	n.body.set(b)
	return n
}

// with returns a copy of the leaf with the item added or replaced where p ends. The item's key must not be below first.
func (b *body) with(first string, it *Item, p *path) *body {
	c := &p.leaf
	end, historiesEnd := c.start, c.histories
	if p.found {
		end, historiesEnd = c.end, historiesEnd+int(c.flags/hasHistory)
	}
	packed := it.packTo(make([]byte, 0, 512), first)
	edited := &body{children: b.children, items: slices.Concat(b.items[:c.start], packed, b.items[end:])}
	if old := b.children[c.histories:historiesEnd]; !slices.Equal(old, it.history.asChildren()) {
		edited.children = slices.Concat(b.children[:c.histories], it.history.asChildren(), b.children[historiesEnd:])
	}
	return edited
}
