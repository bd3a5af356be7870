package storage

import (
	"bytes"
	"encoding/binary"
	"math/bits"
	"runtime"

	"github.com/flotilla-kv/flotilla/storage/boltfile"
	"github.com/flotilla-kv/flotilla/storage/mst"
)

// Reading one record takes about ten cache misses, one after another. This file looks up a group
// of records in lockstep, so that their misses overlap.

// GroupSize is how many versions StoredValues takes.
const GroupSize = 32

const cacheLine = 64

// StoredValues returns the values of count versions, which at names. It leaves nil for any that is
// unflushed or damaged: the caller asks Value for those.
func (v *View) StoredValues(count int, at func(i int) (key string, _ mst.Version)) (values [GroupSize][]byte) {
	var lookups [GroupSize]lookup
	for i := range count {
		key, version := at(i)
		locate(v.replica.rangeID, key, version).appendTo(lookups[i].key[:0])
	}
	f := v.replica.engine.file
	f.mu.RLock()
	defer f.mu.RUnlock()
	_ = f.lookUp(func(s snapshot) bool { // Value deals with whatever goes wrong.
		if err := s.findAll(lookups[:count]); err != nil {
			return true
		}
		for i, l := range lookups[:count] {
			_, version := at(i)
			if stored := l.page.Value(l.element); version.Kind != mst.Lost && len(stored) == int(version.Size) {
				if r := Record(bytes.Clone(stored)); r.is(version.Digest) {
					values[i] = r.Value()
				}
			}
		}
		return true
	})
	return values
}

// StoredValues does what View.StoredValues does. The batch's own writes are not on disk.
func (b *Batch) StoredValues(count int, at func(i int) (key string, _ mst.Version)) [GroupSize][]byte {
	return b.base.StoredValues(count, at)
}

// lookup is a search of the state bucket that has reached an element of a page.
type lookup struct {
	key     [locationSize]byte
	page    page
	element int
}

// findAll takes each lookup to where its key would be, and loads the start of the value there.
func (s snapshot) findAll(lookups []lookup) error {
	top, err := s.bucket(stateBucket)
	if err != nil {
		return err
	}
	for i := range lookups {
		lookups[i].page = top
	}
	searchAll(lookups)
	var loaded byte
	for depth := 0; depth < boltfile.MaxDepth && len(lookups) > 0 && !lookups[0].page.IsLeaf(); depth++ {
		for _, l := range lookups {
			s.load(l.page.Child(l.element))
			loaded += s.data[min(l.page.Child(l.element)*pageSize, uint64(len(s.data)-1))]
		}
		for i, l := range lookups {
			if lookups[i].page, err = s.page(l.page.Child(l.element)); err != nil {
				return err
			}
		}
		searchAll(lookups)
	}
	for i := range lookups {
		value := lookups[i].page.Value(lookups[i].element)
		for at := 0; at < min(len(value), 8*cacheLine); at += cacheLine {
			loaded += value[at]
		}
	}
	runtime.KeepAlive(loaded)
	return nil
}

// searchAll does Page.Search for every lookup, a halving at a time.
func searchAll(lookups []lookup) {
	var left [GroupSize]int
	var probes [GroupSize][]byte
	rounds := 0
	for i := range lookups {
		lookups[i].element, left[i] = 0, lookups[i].page.Count()
		rounds = max(rounds, bits.Len(uint(left[i])))
	}
	var loaded byte
	for range rounds {
		for i := range lookups {
			probes[i] = lookups[i].page.Key(lookups[i].element + left[i]/2)
		}
		for _, probe := range probes[:len(lookups)] {
			if len(probe) > 0 {
				loaded += probe[0]
			}
		}
		for i := range lookups {
			lookups[i].element += left[i] / 2 * atMost(probes[i], lookups[i].key[:])
			left[i] -= left[i] / 2
		}
	}
	runtime.KeepAlive(loaded)
}

// atMost returns 1 if a is at most b, and else 0. For locations it takes no branch
// that depends on the answer, which a processor would guess wrong half the time.
func atMost(a, b []byte) int {
	if len(a) >= 16 && len(b) >= 16 {
		be := binary.BigEndian
		low, borrow := bits.Sub64(be.Uint64(b[8:]), be.Uint64(a[8:]), 0)
		if high, above := bits.Sub64(be.Uint64(b), be.Uint64(a), borrow); high|low != 0 {
			return 1 - int(above)
		}
	}
	return min(1, 1-bytes.Compare(a, b))
}
