package boltfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
)

// ErrDamaged is wrapped by every error that the file's contents cause.
var ErrDamaged = errors.New("damaged or not a snapshot")

const (
	minPageSize, maxPageSize = 512, 64 << 10
	// maxPathBytes bounds the memory for the pages from the root to a leaf. It is far above what a sound file needs.
	maxPathBytes = 256 << 20
)

func damaged(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrDamaged, fmt.Sprintf(format, args...))
}

// Read passes every row of every bucket to visit, in order of bucket and key.
// key and value are valid only during the call.
func Read(file io.ReaderAt, size int64, visit func(bucket string, key, value []byte) error) error {
	m, err := newestMeta(file, size)
	if err != nil {
		return err
	}
	if m.Pages > uint64(size)/uint64(m.PageSize) {
		return damaged("it ends after %d of its %d pages", size/int64(m.PageSize), m.Pages)
	}
	r := &reader{file: file, Meta: m, unread: m.Pages}
	return r.walk(m.Root, ascending(func(flags int, name, value []byte) error {
		if flags != BucketFlag || len(value) < bucketSize {
			return damaged("%.40q is not a bucket", name)
		}
		bucket := string(name)
		row := ascending(func(flags int, key, value []byte) error {
			if flags != 0 {
				return damaged("bucket %.40q holds another", bucket)
			}
			return visit(bucket, key, value)
		})
		if top := PageID(value); top != 0 {
			return r.walk(top, row)
		}
		return r.scan(value[bucketSize:], row)
	}))
}

func newestMeta(file io.ReaderAt, size int64) (newest Meta, _ error) {
	data := make([]byte, min(size, maxPageSize+PageHeaderSize+metaSize))
	if _, err := io.ReadFull(io.NewSectionReader(file, 0, size), data); err != nil {
		return Meta{}, err
	}
	// The second meta page starts at the page size, which only a valid meta page tells. So each possible size is tried.
	for at := 0; at+PageHeaderSize+metaSize <= len(data); at = max(2*at, minPageSize) {
		m, valid := Page(data[at:]).Meta()
		valid = valid && m.PageSize >= minPageSize && m.PageSize <= maxPageSize && (at == 0 || at == int(m.PageSize))
		if valid && (newest.Magic == 0 || m.TxID > newest.TxID) {
			newest = m
		}
		if newest.Magic != 0 && at >= int(newest.PageSize) {
			break
		}
	}
	if newest.Magic == 0 {
		return Meta{}, damaged("it has no bbolt header")
	}
	return newest, nil
}

type rowFunc func(flags int, key, value []byte) error

// ascending refuses keys that are out of order.
func ascending(row rowFunc) rowFunc {
	var previous []byte
	return func(flags int, key, value []byte) error {
		if bytes.Compare(key, previous) <= 0 {
			return damaged("key %.40q follows %.40q", key, previous)
		}
		previous = append(previous[:0], key...)
		return row(flags, key, value)
	}
}

type reader struct {
	file io.ReaderAt
	Meta
	// unread is how many more pages may be read. It starts at the file's page count, so a cycle cannot go on for ever.
	unread uint64
	// path has a buffer for each page from the root down. The first depth are in use, and hold pathBytes.
	path      [MaxDepth][]byte
	depth     int
	pathBytes uint64
}

func (r *reader) walk(id uint64, row rowFunc) error {
	if r.depth == MaxDepth {
		return damaged("page %d is in a cycle", id)
	}
	page, err := r.load(r.path[r.depth][:0], id, 1)
	if err != nil {
		return err
	}
	if page.ID() != id {
		return damaged("page %d is missing", id)
	}
	if page, err = r.load(page, id+1, uint64(page.Overflow())); err != nil {
		return err
	}
	r.path[r.depth] = page
	r.depth, r.pathBytes = r.depth+1, r.pathBytes+uint64(len(page))
	err = r.scan(page, row)
	r.depth, r.pathBytes = r.depth-1, r.pathBytes-uint64(len(page))
	return err
}

// load appends count pages, starting at id, to buffer.
func (r *reader) load(buffer Page, id, count uint64) (Page, error) {
	size := count * uint64(r.PageSize)
	if id > r.Pages || count > min(r.Pages-id, r.unread) || r.pathBytes+size > maxPathBytes {
		return nil, damaged("page %d is out of bounds", id)
	}
	r.unread -= count
	start := len(buffer)
	buffer = slices.Grow(buffer, int(size))[:start+int(size)]
	if size == 0 {
		return buffer, nil
	}
	_, err := r.file.ReadAt(buffer[start:], int64(id)*int64(r.PageSize))
	return buffer, err
}

func (r *reader) scan(p Page, row rowFunc) error {
	if len(p) < PageHeaderSize {
		return damaged("a bucket is cut short")
	}
	if !p.IsLeaf() && !p.IsBranch() || elementAt(p.Count()) > len(p) {
		return damaged("page %d is not part of a tree", p.ID())
	}
	for i := range p.Count() {
		var err error
		if p.IsBranch() {
			err = r.walk(p.Child(i), row)
		} else if _, end := p.extent(i); end > len(p) {
			err = damaged("a row lies outside page %d", p.ID())
		} else {
			err = row(p.Flags(i), p.Key(i), p.Value(i))
		}
		if err != nil {
			return err
		}
	}
	return nil
}
