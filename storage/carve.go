package storage

import (
	"encoding/binary"
	"slices"

	"github.com/zeebo/xxh3"
)

// maxCarved bounds the size of a row that carve finds. The largest is the record of users and roles.
const maxCarved = 9 << 20

// carver finds rows with no help from a page's header or table. Each kind of
// row has its own budget, so that futile searches for large ones cost no others.
type carver struct{ records, small, large *search }

func newCarver() carver { return carver{newSearch(), newSearch(), &search{budget: searchBudget / 4}} }

// carve returns the rows that pass their own checksums anywhere in data. It passes
// over each whole row, so a client's value is not taken for rows unless it is damaged.
func (c carver) carve(data []byte) (rows []write) {
	for len(data) > 0 {
		size := 1
		if r := c.recordAt(data); r != nil {
			// Other rows may have overwritten the value of a stale record.
			if rows, size = append(rows, write{r.location().appendTo(nil), r}), r.keyEnd(); r.intact() {
				size = min(len(r), len(data))
			}
		} else if w, ok := c.sealedAt(data); ok {
			rows, size = append(rows, w), len(w.key)+len(w.value)
		}
		data = data[size:]
	}
	return rows
}

// recordAt returns the record that data starts with, or nil. One that is cut
// short is padded: it then lacks only its value.
func (c carver) recordAt(data []byte) Record {
	r := Record(data)
	// Few random bytes pass these checks, which spares the checksum. Revisions and range IDs are below 2^53.
	if len(r) < headerSize || le.Uint64(r[majorAt:]) >= 1<<53 || r.keyEnd() == headerSize || r.keyEnd() > len(r) {
		return nil
	}
	size := r.storedSize()
	if size > maxCarved || !c.records.afford(r.keyEnd()) || !r.identified() {
		return nil
	}
	if size > len(r) {
		return slices.Concat(r, make(Record, size-len(r)))
	}
	return r[:size:size]
}

// sealedAt returns the sealed row that data starts with. Nothing says where that ends, so each length is tried.
func (c carver) sealedAt(data []byte) (write, bool) {
	keySize, longest := sealedShape(data)
	if keySize == 0 {
		return write{}, false
	}
	key, value := data[:keySize], data[keySize:]
	sum := xxh3.NewSeed(xxh3.Hash(key))
	for end, s := sealSize, c.small; s.afford(tryCost); end++ {
		if sum.Sum64() == le.Uint64(value) {
			return write{key, value[:end]}, true
		}
		if end == min(len(value), sealSize+longest) {
			break
		}
		if end == pageSize {
			s = c.large
		}
		_, _ = sum.Write(value[end : end+1]) // It never fails.
	}
	return write{}, false
}

// sealedShape returns the size of the key and the longest body of the sealed row that data may start with, or zeros.
func sealedShape(data []byte) (keySize, longest int) {
	// A wire.StoredRaft starts with its salt, and then its sequence or its identity. A wire.StoredRange starts with its state.
	const saltTag, sequenceTag, identityTag, stateTag = 0x09, 0x10, 0x1A, 0x0A
	holds := func(keySize, bodySize int) bool { return len(data) >= keySize+sealSize+bodySize }
	small := func(at int) bool { return binary.BigEndian.Uint64(data[at:]) < 1<<48 }
	switch prefix := data[0]; {
	case (prefix == formatPrefix || prefix == manifestPrefix || prefix == serialPrefix) && holds(1, 8):
		return 1, 8
	case prefix == checkpointPrefix && holds(1, 10) && data[1+sealSize] == saltTag &&
		(data[10+sealSize] == sequenceTag || data[10+sealSize] == identityTag):
		return 1, maxCarved
	case prefix == rangePrefix && holds(9, 1) && small(1) && data[9+sealSize] == stateTag:
		return 9, maxCarved
	case prefix == gravePrefix && holds(9, 0) && small(1):
		return 9, graveSize * locationSize
	case prefix == entryPrefix && holds(25, 1) && small(1) && small(9) && small(17):
		return 25, maxCarved
	}
	return 0, 0
}
