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
// unflushed or damaged: the caller asks Value for those. The values share one allocation.
func (v *View) StoredValues(count int, at func(i int) (key string, _ mst.Version)) (values [GroupSize][]byte) {
	var lookups [GroupSize]lookup
	for i := range count {
		key, version := at(i)
		row := locate(v.replica.rangeID, key, version).appendTo(make([]byte, 0, locationSize))
		lookups[i] = lookup{high: binary.BigEndian.Uint64(row), low: binary.BigEndian.Uint64(row[8:]), digest: version.Digest}
		if version.Kind != mst.Lost {
			lookups[i].size = version.Size
		}
	}
	f := v.replica.engine.file
	f.mu.RLock()
	defer f.mu.RUnlock()
	_ = f.lookUp(func(s snapshot) bool { // On any failure values stay nil, and the caller asks Value.
		if err := s.findAll(lookups[:count]); err != nil {
			return true
		}
		var records [GroupSize][]byte
		for i, l := range lookups[:count] {
			if stored := l.page.Value(l.element); len(stored) == int(l.size) {
				records[i] = stored
			}
		}
		copies := bytes.Join(records[:count], nil) // One allocation, which is not cleared first.
		for i, l := range lookups[:count] {
			n := len(records[i])
			if r := Record(copies[:n:n]); r.is(l.digest) {
				values[i] = r.Value()
			}
			copies = copies[n:]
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
	// high and low are the first 16 bytes of the location. If two rows share them, the digest check rejects the wrong one.
	high, low uint64
	digest    uint64
	size      uint32
	page      page
	element   int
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
			s.load(l.page.Child(l.element), randomAccess)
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

// searchAll does Page.Search for every lookup, a halving at a time. It takes no branch
// that depends on a comparison, which a processor would guess wrong half the time.
func searchAll(lookups []lookup) {
	var left [GroupSize]int
	rounds := 0
	for i := range lookups {
		lookups[i].element, left[i] = 0, lookups[i].page.Count()
		rounds = max(rounds, bits.Len(uint(max(left[i]-1, 0))))
	}
	var heads [GroupSize]*[16]byte
	var highs [GroupSize]uint64
	for range rounds {
		for i := range lookups {
			heads[i] = lookups[i].page.Head(lookups[i].element + left[i]>>1)
		}
		for i, head := range heads[:len(lookups)] { // The shorter this loop, the more misses overlap.
			highs[i] = binary.BigEndian.Uint64(head[:])
		}
		for i := range lookups {
			l, half := &lookups[i], left[i]>>1
			_, borrow := bits.Sub64(l.low, binary.BigEndian.Uint64(heads[i][8:]), 0)
			_, above := bits.Sub64(l.high, highs[i], borrow)
			l.element, left[i] = l.element+half&(int(above)-1), left[i]-half
		}
	}
}
