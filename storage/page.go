package storage

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"runtime/debug"
	"slices"
	"sort"
)

// This file reads bbolt's pages. bbolt trusts them: a bad offset makes it fault,
// and a cycle makes it overflow the stack, which cannot be recovered from. So
// all reads come through here, and bbolt sees only pages that were checked (S5).

var (
	errBadPage    = errors.New("damaged page")
	errReadFailed = fmt.Errorf("%w: the disk cannot read it", errBadPage)
)

const (
	pageSize       = 16 << 10 // bbolt makes one system call for each page that it writes
	pageHeaderSize = 16
	elementSize    = 16
	maxDepth       = 32

	branchPage   = 0x01
	leafPage     = 0x02
	freelistPage = 0x10

	bucketElement    = 0x01
	bucketHeaderSize = 16
)

var native = binary.NativeEndian

// outsidePage is what a page's accessors panic with when an offset fails its check.
type outsidePage struct{}

// guard turns a failed read of the mapping, or an offset that leaves its page,
// into errBadPage. Any other panic is a bug, and must not pass for damage (K1).
func guard(fn func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		switch p := recover().(type) {
		case nil:
		case outsidePage:
			err = fmt.Errorf("%w: an element lies outside its page", errBadPage)
		case interface{ Addr() uintptr }:
			err = errReadFailed
		default:
			panic(p)
		}
	}()
	return fn()
}

// page is a page with its overflow, or a small bucket stored inside its parent.
type page []byte

func (p page) id() uint64    { return native.Uint64(p) }
func (p page) flags() uint16 { return native.Uint16(p[8:]) }
func (p page) count() int    { return int(native.Uint16(p[10:])) }
func (p page) isLeaf() bool  { return p.flags() == leafPage }

// element is one entry of a page's table. Its offset counts from the entry itself.
type element [elementSize]byte

func (e *element) field(at int) int { return int(native.Uint32(e[at:])) }

func elementAt(i int) int { return pageHeaderSize + i*elementSize }

// slice, and all that use it, must run under guard.
func (p page) slice(start, size int) []byte {
	if start+size > len(p) {
		panic(outsidePage{})
	}
	return p[start : start+size : start+size]
}

func (p page) element(i int) *element { return (*element)(p.slice(elementAt(i), elementSize)) }

func (p page) key(i int) []byte {
	e := p.element(i)
	if p.isLeaf() {
		return p.slice(elementAt(i)+e.field(4), e.field(8))
	}
	return p.slice(elementAt(i)+e.field(0), e.field(4))
}

func (p page) value(i int) []byte {
	e := p.element(i)
	return p.slice(elementAt(i)+e.field(4)+e.field(8), e.field(12))
}

func (p page) child(i int) uint64 { return native.Uint64(p.element(i)[8:]) }

// inline returns the page that the value of a bucket holds, or nil if that has pages of its own.
func (p page) inline(i int) page {
	value := page(p.value(i))
	if native.Uint64(value.slice(0, bucketHeaderSize)) != 0 {
		return nil
	}
	return value.slice(bucketHeaderSize, max(len(value)-bucketHeaderSize, pageHeaderSize))
}

// packed reports whether p is laid out as bbolt writes a leaf or a branch: the
// table, then each key and value with no gap, in as few pages as hold them.
// Pages have no checksum, so this is what shows a damaged count, size or offset.
func (p page) packed() bool {
	if !p.isLeaf() && p.flags() != branchPage {
		return false
	}
	end := elementAt(p.count())
	for i := range p.count() {
		e := p.element(i)
		offset, size := e.field(0), e.field(4)
		if p.isLeaf() {
			offset, size = e.field(4), e.field(8)+e.field(12)
		}
		if elementAt(i)+offset != end {
			return false
		}
		end += size
	}
	if p.id() == 0 {
		return end == len(p)
	}
	// Only a bucket inside its parent is ever empty.
	return p.count() > 0 && end <= len(p) && end > len(p)-pageSize
}

// search returns the last element whose key is at most key, or else the first.
func (p page) search(key []byte) int {
	return max(0, sort.Search(p.count(), func(i int) bool { return bytes.Compare(p.key(i), key) > 0 })-1)
}

// bounds are the keys that a page may hold: from lo, and below hi unless that is nil.
type bounds struct{ lo, hi []byte }

func (p page) childBounds(i int, b bounds) bounds {
	if i+1 < p.count() {
		return bounds{p.key(i), p.key(i + 1)}
	}
	return bounds{p.key(i), b.hi}
}

// check returns an error unless p is a well-formed page of a bucket.
func (p page) check(b bounds, depth int) error {
	if depth > maxDepth || !p.packed() {
		return fmt.Errorf("%w: page %d is not part of a tree", errBadPage, p.id())
	}
	// bbolt finds a page in its parent by its first key, and frees the wrong one if the two differ.
	if depth > 0 && !bytes.Equal(p.key(0), b.lo) {
		return fmt.Errorf("%w: page %d does not start where its parent says", errBadPage, p.id())
	}
	previous := b.lo
	for i := range p.count() {
		key := p.key(i)
		order := bytes.Compare(previous, key)
		if len(key) == 0 || order > 0 || order == 0 && i > 0 || b.hi != nil && bytes.Compare(key, b.hi) >= 0 {
			return fmt.Errorf("%w: keys of page %d are out of order", errBadPage, p.id())
		}
		if p.isLeaf() && (p.element(i).field(0) != 0 || len(p.value(i)) == 0) {
			return fmt.Errorf("%w: page %d holds a malformed element", errBadPage, p.id())
		}
		previous = key
	}
	return nil
}

// meta is what one of the file's two meta pages says.
type meta struct{ root, freelist, pages, txid uint64 }

// validMetas returns the commits whose meta pages pass their checksums, newest first.
func validMetas(data []byte) (metas []meta) {
	const size, magic, version = 64, 0xED0CDAED, 2
	for at := pageHeaderSize; at < 2*pageSize && at+size <= len(data); at += pageSize {
		b, sum := data[at:at+size], fnv.New64a()
		sum.Write(b[:56])
		if native.Uint32(b) == magic && native.Uint32(b[4:]) == version && native.Uint32(b[8:]) == pageSize && native.Uint64(b[56:]) == sum.Sum64() {
			metas = append(metas, meta{root: native.Uint64(b[16:]), freelist: native.Uint64(b[32:]), pages: native.Uint64(b[40:]), txid: native.Uint64(b[48:])})
		}
	}
	if len(metas) == 2 && metas[1].txid > metas[0].txid {
		slices.Reverse(metas)
	}
	return metas
}

// newestMeta returns the commit that bbolt would open.
func newestMeta(data []byte) (meta, error) {
	metas := validMetas(data)
	if len(metas) == 0 {
		return meta{}, fmt.Errorf("%w: neither meta page is valid", errBadPage)
	}
	return metas[0], nil
}

// snapshot is one commit of the file. Its pages stay as they are until the
// commit after the next begins. Its methods must run under guard.
type snapshot struct {
	meta
	data []byte // as much of the commit's pages as the file has
}

func (s snapshot) page(id uint64) (page, error) {
	if p := s.pageAt(id); p != nil && p.id() == id {
		return p, nil
	}
	return nil, fmt.Errorf("%w: page %d is missing", errBadPage, id)
}

// pageAt returns what lies in a page's place, whatever ID that gives itself, or nil.
func (s snapshot) pageAt(id uint64) page {
	if id < 2 || id >= uint64(len(s.data)/pageSize) {
		return nil
	}
	rest := s.data[id*pageSize:]
	if size := (int(native.Uint32(rest[12:])) + 1) * pageSize; size <= len(rest) {
		return rest[:size:size]
	}
	return nil
}

// bucket returns the top page of a bucket.
func (s snapshot) bucket(name string) (page, error) {
	root, err := s.page(s.root)
	if err != nil {
		return nil, err
	}
	i := 0
	if name == stateBucket {
		i = 1
	}
	if !root.isRoot() || string(root.key(i)) != name {
		return nil, fmt.Errorf("%w: bucket %s is missing", errBadPage, name)
	}
	inline := root.inline(i)
	if inline == nil {
		return s.page(native.Uint64(root.value(i)))
	}
	if !inline.isLeaf() || inline.id() != 0 {
		return nil, fmt.Errorf("%w: bucket %s is malformed", errBadPage, name)
	}
	return inline, nil
}

func (p page) isRoot() bool {
	return p.isLeaf() && p.count() == 2 && p.element(0).field(0) == bucketElement && p.element(1).field(0) == bucketElement
}

// checkRoot checks the page of the two buckets, which every commit rewrites.
func (s snapshot) checkRoot() error {
	root, err := s.page(s.root)
	if err == nil && !root.packed() {
		err = fmt.Errorf("%w: the root page is malformed", errBadPage)
	}
	return err
}

// get returns the value of key, or nil.
func (s snapshot) get(bucket string, key []byte) ([]byte, error) {
	_, value, err := s.find(bucket, key)
	return value, err
}

// find is get, and also returns the page where the key is or would be.
func (s snapshot) find(bucket string, key []byte) (leaf page, value []byte, err error) {
	p, err := s.bucket(bucket)
	for depth := 0; err == nil && !p.isLeaf(); depth++ {
		if depth > maxDepth {
			return nil, nil, fmt.Errorf("%w: page %d is in a cycle", errBadPage, p.id())
		}
		p, err = s.page(p.child(p.search(key)))
	}
	if err != nil || p.count() == 0 {
		return p, nil, err
	}
	if i := p.search(key); bytes.Equal(p.key(i), key) {
		return p, p.value(i), nil
	}
	return p, nil, nil
}

// free returns the freelist's page, and the IDs in it, eight bytes each.
func (s snapshot) free() (p page, ids []byte, err error) {
	if p, err = s.page(s.freelist); err != nil {
		return nil, nil, err
	}
	ids, count := p[pageHeaderSize:], uint64(p.count())
	if count == 0xFFFF {
		ids, count = ids[8:], native.Uint64(ids)
	}
	if p.flags() != freelistPage || count > uint64(len(ids)/8) {
		return nil, nil, fmt.Errorf("%w: the freelist is malformed", errBadPage)
	}
	return p, ids[:count*8], nil
}

// checkWrites checks every page that bbolt may read in order to commit writes,
// which are sorted: those that hold their keys, and the neighbours of those.
func (s snapshot) checkWrites(p page, b bounds, depth int, writes []write) error {
	if err := p.check(b, depth); err != nil || len(writes) == 0 {
		return err
	}
	if p.isLeaf() {
		return p.checkRecords()
	}
	for len(writes) > 0 {
		i := p.search(writes[0].key)
		n := sort.Search(len(writes), func(w int) bool { return p.search(writes[w].key) > i })
		for j := max(i-1, 0); j < min(i+2, p.count()); j++ {
			var below []write
			if j == i {
				below = writes[:n]
			}
			child, err := s.page(p.child(j))
			if err == nil {
				err = s.checkWrites(child, p.childBounds(j, b), depth+1, below)
			}
			if err != nil {
				return err
			}
		}
		writes = writes[n:]
	}
	return nil
}

// checkRecords finds a sound record under a damaged key or size. Rewriting the
// leaf would cut it short, or a purge would miss it and a salvage bring it back.
func (p page) checkRecords() error {
	for i := range p.count() {
		key, r := p.key(i), Record(p.value(i))
		if len(key) == locationSize && !storedWhole(key, r) && (len(r) < headerSize || r.keyEnd() > len(r) || r.headerIntact()) {
			return fmt.Errorf("%w: page %d holds a misplaced record", errBadPage, p.id())
		}
	}
	return nil
}

// storedWhole reports whether r has the key and the length that its header gives. It checks no checksum.
func storedWhole(key []byte, r Record) bool {
	return len(key) == locationSize && len(r) >= headerSize && r.keyEnd() <= len(r) &&
		r.storedSize() == len(r) && r.location() == parseLocation(key)
}

// storedSize returns the length that a record's header gives it.
func (r Record) storedSize() int {
	if r[kindAt]&placeholderFlag != 0 {
		return r.keyEnd()
	}
	return r.keyEnd() + int(le.Uint32(r[valueLenAt:]))
}
