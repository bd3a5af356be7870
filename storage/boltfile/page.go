package boltfile

import (
	"bytes"
	"sort"
)

// Page is a page with its overflow, or a small bucket stored inside its parent.
// It must be at least PageHeaderSize long. Methods that read an element panic
// with OutOfBounds if a damaged offset or size leads outside the page.
type Page []byte

// OutOfBounds is the value with which Page's methods panic, so that callers can tell damage from a bug.
type OutOfBounds struct{}

// PageID decodes the page ID that b starts with.
func PageID(b []byte) uint64 { return native.Uint64(b) }

// ID returns the ID in the page's header. It is 0 for an inline bucket.
func (p Page) ID() uint64 { return PageID(p) }

func (p Page) kind() uint16 { return native.Uint16(p[8:]) }

// IsLeaf reports whether the elements are keys with values.
func (p Page) IsLeaf() bool { return p.kind() == leafPage }

// IsBranch reports whether the elements are keys with child pages.
func (p Page) IsBranch() bool { return p.kind() == branchPage }

// Count returns the number of elements.
func (p Page) Count() int { return int(native.Uint16(p[10:])) }

// Overflow returns how many of the following pages belong to this one.
func (p Page) Overflow() int { return int(native.Uint32(p[12:])) }

// element is one entry of a page's table. Its offset counts from the entry itself.
type element [ElementSize]byte

func (e *element) field(at int) int { return int(native.Uint32(e[at:])) }

func elementAt(i int) int { return PageHeaderSize + i*ElementSize }

func (p Page) slice(start, size int) []byte {
	if start+size > len(p) {
		panic(OutOfBounds{})
	}
	return p[start : start+size : start+size]
}

func (p Page) element(i int) *element { return (*element)(p.slice(elementAt(i), ElementSize)) }

// extent returns where an element's key starts, and where its key or value ends.
func (p Page) extent(i int) (start, end int) {
	e := p.element(i)
	offset, size := e.field(0), e.field(4)
	if p.IsLeaf() {
		offset, size = e.field(4), e.field(8)+e.field(12)
	}
	return elementAt(i) + offset, elementAt(i) + offset + size
}

// Key returns the key of an element of a leaf or a branch.
func (p Page) Key(i int) []byte {
	e := p.element(i)
	if p.IsLeaf() {
		return p.slice(elementAt(i)+e.field(4), e.field(8))
	}
	return p.slice(elementAt(i)+e.field(0), e.field(4))
}

// Head returns the 16 bytes at which an element's key starts, or zeros if the page ends before them. It is faster than Key. After a shorter
// key, it also includes bytes that are not the key's.
func (p Page) Head(i int) *[16]byte {
	field := 0
	if p.IsLeaf() {
		field = 4
	}
	start := elementAt(i) + p.element(i).field(field)
	if start+16 > len(p) {
		return &noHead
	}
	return (*[16]byte)(p[start:])
}

var noHead [16]byte

// Value returns the value of an element of a leaf.
func (p Page) Value(i int) []byte {
	e := p.element(i)
	return p.slice(elementAt(i)+e.field(4)+e.field(8), e.field(12))
}

// Flags returns the flags of an element of a leaf: BucketFlag or 0.
func (p Page) Flags(i int) int { return p.element(i).field(0) }

// Child returns the page that an element of a branch leads to.
func (p Page) Child(i int) uint64 { return PageID(p.element(i)[8:]) }

// BucketRoot returns the top page of the bucket in an element, or 0 if it is inline.
func (p Page) BucketRoot(i int) uint64 { return PageID(Page(p.Value(i)).slice(0, bucketSize)) }

// Inline returns the page inside the bucket in an element, or nil if the bucket has pages of its own.
func (p Page) Inline(i int) Page {
	if p.BucketRoot(i) != 0 {
		return nil
	}
	value := Page(p.Value(i))
	return value.slice(bucketSize, max(len(value)-bucketSize, PageHeaderSize))
}

// Packed reports whether p is laid out as bbolt writes a leaf or a branch: the
// table, then each key and value with no gap, in as few pages as hold them.
// Pages have no checksum, so this is what shows a damaged count, size or offset.
func (p Page) Packed(pageSize int) bool {
	if !p.IsLeaf() && !p.IsBranch() {
		return false
	}
	end := elementAt(p.Count())
	for i := range p.Count() {
		start, next := p.extent(i)
		if start != end {
			return false
		}
		end = next
	}
	if p.ID() == 0 {
		return end == len(p)
	}
	// Only an inline bucket is ever empty.
	return p.Count() > 0 && end <= len(p) && end > len(p)-pageSize
}

// Search returns the last element whose key is at most key, or else the first.
func (p Page) Search(key []byte) int {
	return max(0, sort.Search(p.Count(), func(i int) bool { return bytes.Compare(p.Key(i), key) > 0 })-1)
}

// FreeIDs returns the page IDs in a freelist, eight bytes each, and whether it is well formed.
func (p Page) FreeIDs() (ids []byte, ok bool) {
	ids, count := p[PageHeaderSize:], uint64(p.Count())
	if count == 0xFFFF { // The count does not fit the header, and comes first in the list.
		ids, count = ids[8:], native.Uint64(ids)
	}
	if p.kind() != freelistPage || count > uint64(len(ids)/8) {
		return nil, false
	}
	return ids[:count*8], true
}
