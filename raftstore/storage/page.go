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

var errBadPage = errors.New("damaged page")

const (
	pageSize       = 16 << 10 // bbolt makes one system call for each page that it writes
	pageHeaderSize = 16
	elementSize    = 16
	maxDepth       = 32

	branchPage   = 0x01
	leafPage     = 0x02
	freelistPage = 0x10
)

var native = binary.NativeEndian

// guard turns a panic or a memory fault in fn into errBadPage.
func guard(fn func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("%w: %v", errBadPage, p)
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

func (p page) field(i, at int) int { return int(native.Uint32(p[pageHeaderSize+i*elementSize+at:])) }

// key, value and child panic if element i lies outside the page.
func (p page) key(i int) []byte {
	at := 0
	if p.isLeaf() {
		at = 4
	}
	start := pageHeaderSize + i*elementSize + p.field(i, at)
	return p[start : start+p.field(i, at+4)]
}

func (p page) value(i int) []byte {
	start := pageHeaderSize + i*elementSize + p.field(i, 4) + p.field(i, 8)
	return p[start : start+p.field(i, 12)]
}

func (p page) child(i int) uint64 { return native.Uint64(p[pageHeaderSize+i*elementSize+8:]) }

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

// check returns an error, or panics, unless p is a well-formed page of a bucket.
func (p page) check(b bounds, depth int) error {
	if depth > maxDepth || !p.isLeaf() && (p.flags() != branchPage || p.count() == 0) {
		return fmt.Errorf("%w: page %d is not part of a tree", errBadPage, p.id())
	}
	previous := b.lo
	for i := range p.count() {
		key := p.key(i)
		order := bytes.Compare(previous, key)
		if len(key) == 0 || order > 0 || order == 0 && i > 0 || b.hi != nil && bytes.Compare(key, b.hi) >= 0 {
			return fmt.Errorf("%w: keys of page %d are out of order", errBadPage, p.id())
		}
		if p.isLeaf() && (p.field(i, 0) != 0 || len(p.value(i)) == 0) {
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
	if id >= 2 && id < uint64(len(s.data)/pageSize) {
		rest := s.data[id*pageSize:]
		if size := (int(native.Uint32(rest[12:])) + 1) * pageSize; page(rest).id() == id && size <= len(rest) {
			return page(rest[:size:size]), nil
		}
	}
	return nil, fmt.Errorf("%w: page %d is missing", errBadPage, id)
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
	const isBucket, bucketHeaderSize = 1, 16
	if !root.isLeaf() || root.count() != 2 || root.field(i, 0) != isBucket || string(root.key(i)) != name {
		return nil, fmt.Errorf("%w: bucket %s is missing", errBadPage, name)
	}
	value := root.value(i)
	if id := native.Uint64(value); id != 0 {
		return s.page(id)
	}
	if inline := page(value[bucketHeaderSize:len(value):len(value)]); inline.isLeaf() && inline.id() == 0 {
		return inline, nil
	}
	return nil, fmt.Errorf("%w: bucket %s is malformed", errBadPage, name)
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
	if err := p.check(b, depth); err != nil || p.isLeaf() {
		return err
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
