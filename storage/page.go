package storage

import (
	"bytes"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"sort"

	"github.com/flotilla-kv/flotilla/storage/boltfile"
)

// This file checks bbolt's pages. bbolt trusts them: a bad offset makes it fault, and a cycle makes it overflow the stack, which cannot be
// recovered from. So all reads come through here, and bbolt sees only pages that were checked (S5).

var (
	errBadPage    = errors.New("damaged page")
	errReadFailed = fmt.Errorf("%w: the disk cannot read it", errBadPage)
)

const pageSize = 16 << 10 // bbolt makes one system call for each page that it writes

// guard turns a failed read of the mapping, or an offset that leaves its page,
// into errBadPage. Any other panic is a bug, and must not pass for damage (K1).
func guard(fn func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		switch p := recover().(type) {
		case nil:
		case boltfile.OutOfBounds:
			err = fmt.Errorf("%w: an element lies outside its page", errBadPage)
		case interface{ Addr() uintptr }:
			err = errReadFailed
		default:
			panic(p)
		}
	}()
	return fn()
}

type page = boltfile.Page

// bounds are the keys that a page may hold: from lo, and below hi unless that is nil.
type bounds struct{ lo, hi []byte }

func childBounds(p page, i int, b bounds) bounds {
	if i+1 < p.Count() {
		return bounds{p.Key(i), p.Key(i + 1)}
	}
	return bounds{p.Key(i), b.hi}
}

// checkPage returns an error unless p is a well-formed page of a bucket.
func checkPage(p page, b bounds, depth int) error {
	if depth > boltfile.MaxDepth || !p.Packed(pageSize) {
		return fmt.Errorf("%w: page %d is not part of a tree", errBadPage, p.ID())
	}
	// bbolt finds a page in its parent by its first key, and frees the wrong one if the two differ.
	if depth > 0 && !bytes.Equal(p.Key(0), b.lo) {
		return fmt.Errorf("%w: page %d does not start where its parent says", errBadPage, p.ID())
	}
	previous := b.lo
	for i := range p.Count() {
		key := p.Key(i)
		order := bytes.Compare(previous, key)
		if len(key) == 0 || order > 0 || order == 0 && i > 0 || b.hi != nil && bytes.Compare(key, b.hi) >= 0 {
			return fmt.Errorf("%w: keys of page %d are out of order", errBadPage, p.ID())
		}
		if p.IsLeaf() && (p.Flags(i) != 0 || len(p.Value(i)) == 0) {
			return fmt.Errorf("%w: page %d holds a malformed element", errBadPage, p.ID())
		}
		previous = key
	}
	return nil
}

// meta is the part of a meta page that identifies a commit.
type meta struct{ root, freelist, pages, txid uint64 }

// validMetas returns the commits whose meta pages pass their checksums, newest first.
func validMetas(data []byte) (metas []meta) {
	for at := 0; at < min(2*pageSize, len(data)); at += pageSize {
		if m, ok := page(data[at:]).Meta(); ok && m.PageSize == pageSize {
			metas = append(metas, meta{root: m.Root, freelist: m.Freelist, pages: m.Pages, txid: m.TxID})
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
	resident *residency // may be nil
	data     []byte     // as much of the commit's pages as the file has
}

func (s snapshot) page(id uint64) (page, error) {
	if p := s.pageAt(id); p != nil && p.ID() == id {
		return p, nil
	}
	return nil, fmt.Errorf("%w: page %d is missing", errBadPage, id)
}

// pageAt returns the bytes at page id without checking the ID in their header, or nil if they run past the file.
func (s snapshot) pageAt(id uint64) page {
	if id < 2 || id >= uint64(len(s.data)/pageSize) {
		return nil
	}
	rest := s.data[id*pageSize:]
	if size := (page(rest).Overflow() + 1) * pageSize; size <= len(rest) {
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
	if !isRoot(root) || string(root.Key(i)) != name {
		return nil, fmt.Errorf("%w: bucket %s is missing", errBadPage, name)
	}
	inline := root.Inline(i)
	if inline == nil {
		return s.page(root.BucketRoot(i))
	}
	if !inline.IsLeaf() || inline.ID() != 0 {
		return nil, fmt.Errorf("%w: bucket %s is malformed", errBadPage, name)
	}
	return inline, nil
}

func isRoot(p page) bool {
	return p.IsLeaf() && p.Count() == 2 && p.Flags(0) == boltfile.BucketFlag && p.Flags(1) == boltfile.BucketFlag
}

// checkRoot checks the page of the two buckets, which every commit rewrites.
func (s snapshot) checkRoot() error {
	root, err := s.page(s.root)
	if err == nil && !root.Packed(pageSize) {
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
	for depth := 0; err == nil && !p.IsLeaf(); depth++ {
		if depth > boltfile.MaxDepth {
			return nil, nil, fmt.Errorf("%w: page %d is in a cycle", errBadPage, p.ID())
		}
		child := p.Child(p.Search(key))
		s.load(child, randomAccess)
		p, err = s.page(child)
	}
	if err != nil || p.Count() == 0 {
		return p, nil, err
	}
	if i := p.Search(key); bytes.Equal(p.Key(i), key) {
		return p, p.Value(i), nil
	}
	return p, nil, nil
}

// free returns the freelist's page, and the IDs in it, eight bytes each.
func (s snapshot) free() (p page, ids []byte, err error) {
	if p, err = s.page(s.freelist); err != nil {
		return nil, nil, err
	}
	ids, ok := p.FreeIDs()
	if !ok {
		return nil, nil, fmt.Errorf("%w: the freelist is malformed", errBadPage)
	}
	return p, ids, nil
}

// checkWrites checks every page that bbolt may read in order to commit writes,
// which are sorted: those that hold their keys, and the neighbours of those.
func (s snapshot) checkWrites(p page, b bounds, depth int, writes []write) error {
	if err := checkPage(p, b, depth); err != nil {
		return err
	}
	if p.IsLeaf() && len(writes) == 0 {
		// bbolt may merge this neighbour into a written leaf. Only its last row can be cut short without failing checkPage.
		return checkRecords(p, max(p.Count()-1, 0))
	} else if p.IsLeaf() {
		return checkRecords(p, 0)
	}
	for len(writes) > 0 {
		i := p.Search(writes[0].key)
		n := sort.Search(len(writes), func(w int) bool { return p.Search(writes[w].key) > i })
		for j := max(i-1, 0); j < min(i+2, p.Count()); j++ {
			var below []write
			if j == i {
				below = writes[:n]
			}
			child, err := s.page(p.Child(j))
			if err == nil {
				err = s.checkWrites(child, childBounds(p, j, b), depth+1, below)
			}
			if err != nil {
				return err
			}
		}
		writes = writes[n:]
	}
	return nil
}

// checkRecords fails if a leaf's table gives a record the wrong key or size. Rewriting the leaf could then cut the record short, or a purge
// could miss it and a later salvage bring it back.
func checkRecords(p page, from int) error {
	for i := from; i < p.Count(); i++ {
		key, r := p.Key(i), Record(p.Value(i))
		misplaced := holdsRecord(key)
		if len(key) == locationSize {
			misplaced = !storedWhole(key, r) && (len(r) < headerSize || r.keyEnd() > len(r) || r.headerIntact())
		}
		if misplaced {
			return fmt.Errorf("%w: page %d holds a misplaced record", errBadPage, p.ID())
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
