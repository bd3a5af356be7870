package storage

import (
	"bytes"
	"encoding/binary"
	"errors"

	"github.com/flotilla-kv/flotilla/storage/mst"
)

const (
	// garbageShare is how many bytes of garbage index pages, for each byte in use, start a collection. Purging rewrites the live pages that
	// share a page of bbolt with garbage, so a lower share saves room and costs writes.
	garbageShare = 0.4
	minGarbage   = 256 << 10
	// typicalVersionBytes is what a version takes in index pages, until a collection has measured it.
	typicalVersionBytes = 40
)

// pagePurger purges the index pages that a collection has found to be garbage. It belongs to the flusher.
type pagePurger struct {
	// versionBytes is what a version took in index pages at the last collection.
	versionBytes float64

	current *collection // nil between collections
	purgeProgress
}

type purgeProgress struct {
	next mst.PageID // the pages below have been seen
	// These are the bytes of the pages seen so far that were kept, and purged.
	kept, purged int64
	done         bool
}

// due reports whether pageBytes of stored pages exceeds what so many versions should take by enough to start a collection.
func (s *pagePurger) due(pageBytes, versions int64) bool {
	return s.current == nil && float64(pageBytes-minGarbage) > (1+garbageShare)*s.versionBytes*float64(versions)
}

// plan examines about budget bytes of the next pages, and adds to b a delete for each that is garbage.
func (s *pagePurger) plan(b stateBatch, file snapshot, budget int) (stateBatch, purgeProgress, error) {
	p, c := s.purgeProgress, s.current
	if c == nil {
		return b, p, nil
	}
	p.done = true
	err := file.scan(pageKey(p.next), nil, func(key, value []byte) error {
		if key[0] != pagePrefix || len(key) != len(pageKey(0)) {
			return errStop
		}
		if p.next = mst.PageID(binary.BigEndian.Uint64(key[1:])); p.next >= c.below || budget < 0 {
			p.done = p.next >= c.below
			return errStop
		}
		size := rowSize(key, value)
		if budget -= int(size); c.isGarbage(p.next) {
			b, p.purged = append(b, write{key: bytes.Clone(key)}), p.purged+size
		} else {
			p.kept += size
		}
		return nil
	})
	if errors.Is(err, errStop) {
		err = nil
	}
	return b, p, err
}

// committed notes that the writes of plan are durable.
func (s *pagePurger) committed(p purgeProgress) {
	if s.purgeProgress = p; p.done {
		s.versionBytes = float64(p.kept) / float64(max(s.current.versions, 1))
		s.current, s.purgeProgress = nil, purgeProgress{}
	}
}
