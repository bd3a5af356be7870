package storage

import (
	"bytes"
	"encoding/binary"
	"errors"

	"github.com/flotilla-kv/flotilla/storage/mst"
)

const (
	// garbageShare is how much garbage the index pages may have, for each byte in use, before a
	// collection. A collection rewrites the pages in use that share a page of the file with garbage,
	// so a lower share saves room and costs writes.
	garbageShare = 0.4
	minGarbage   = 256 << 10
	// typicalVersionBytes is what a version takes in index pages, until a collection has measured it.
	typicalVersionBytes = 40
)

// sweeper purges the index pages that a collection has found to be garbage. It belongs to the flusher.
type sweeper struct {
	// versionBytes is what a version took in index pages at the last collection.
	versionBytes float64

	current *collection // nil between collections
	sweepProgress
}

type sweepProgress struct {
	next mst.PageID // the pages below have been seen
	// These are sizes of the pages seen.
	kept, purged int64
	done         bool
}

// due reports whether stored pages of that size probably hold enough garbage, for indexes of so many versions.
func (s *sweeper) due(pageBytes, versions int64) bool {
	return s.current == nil && float64(pageBytes-minGarbage) > (1+garbageShare)*s.versionBytes*float64(versions)
}

// plan adds to b the deletes of the garbage among the next pages, which take about budget bytes.
func (s *sweeper) plan(b stateBatch, file snapshot, budget int) (stateBatch, sweepProgress, error) {
	p, c := s.sweepProgress, s.current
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
func (s *sweeper) committed(p sweepProgress) {
	if s.sweepProgress = p; p.done {
		s.versionBytes = float64(p.kept) / float64(max(s.current.versions, 1))
		s.current, s.sweepProgress = nil, sweepProgress{}
	}
}
