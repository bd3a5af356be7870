package storage

import (
	"encoding/binary"
	"slices"

	"github.com/zeebo/xxh3"
)

// maxRawRow bounds the size of a row that a raw scan finds. The largest is the record of users and roles.
const maxRawRow = 9 << 20

// rawScanner finds rows in pages whose header or element table is damaged, by trying every offset.
// Each kind of row has its own budget, so that failed searches for large rows do not starve the
// others.
type rawScanner struct{ records, small, large *corrector }

func newRawScanner() rawScanner {
	return rawScanner{newCorrector(), newCorrector(), &corrector{budget: correctionBudget / 4}}
}

// scan returns the rows in data that pass their own checksums. It skips each whole row that it finds, so bytes inside a client's value
// cannot be mistaken for a row, unless the record around them is damaged.
func (c rawScanner) scan(data []byte) (rows []write) {
	for len(data) > 0 {
		size := 1
		if r := c.recordAt(data); r != nil {
			// Skip the value only if it is intact: other rows may have overwritten the value of a stale record.
			if rows, size = append(rows, write{r.location().appendTo(nil), r}), r.keyEnd(); r.intact() {
				size = min(len(r), len(data))
			}
		} else if w, ok := c.checksummedRowAt(data); ok {
			rows, size = append(rows, w), len(w.key)+len(w.value)
		}
		data = data[size:]
	}
	return rows
}

// recordAt returns the record that data starts with, or nil. One that is cut short is padded, and so lacks only its value.
func (c rawScanner) recordAt(data []byte) Record {
	r := Record(data)
	// Few random bytes pass these checks, which spares the checksum. Revisions and range IDs are below 2^53.
	if len(r) < headerSize || le.Uint64(r[majorAt:]) >= 1<<53 || r.keyEnd() == headerSize || r.keyEnd() > len(r) {
		return nil
	}
	size := r.storedSize()
	if size > maxRawRow || !c.records.afford(r.keyEnd()) || !r.headerIntact() {
		return nil
	}
	if size > len(r) {
		return slices.Concat(r, make(Record, size-len(r)))
	}
	return r[:size:size]
}

// checksummedRowAt returns the row, other than a record, that data starts with. Such a row does
// not store its length, so each length is tried.
func (c rawScanner) checksummedRowAt(data []byte) (write, bool) {
	keySize, longest := rowLimits(data)
	if keySize == 0 {
		return write{}, false
	}
	key, value := data[:keySize], data[keySize:]
	sum := xxh3.NewSeed(xxh3.Hash(key))
	for end, s := checksumSize, c.small; s.afford(tryCost); end++ {
		if sum.Sum64() == le.Uint64(value) {
			return write{key, value[:end]}, true
		}
		if end == min(len(value), checksumSize+longest) {
			break
		}
		if end == pageSize {
			s = c.large
		}
		_, _ = sum.Write(value[end : end+1]) // It never fails.
	}
	return write{}, false
}

// rowLimits returns the key size and the longest body of the row that data may start with, or zeros.
func rowLimits(data []byte) (keySize, longest int) {
	// A wire.StoredRaft starts with its salt, and then its sequence or its identity. A wire.StoredRange starts with its state.
	const saltTag, sequenceTag, identityTag, stateTag = 0x09, 0x10, 0x1A, 0x0A
	holds := func(keySize, bodySize int) bool { return len(data) >= keySize+checksumSize+bodySize }
	small := func(at int) bool { return binary.BigEndian.Uint64(data[at:]) < 1<<48 }
	switch prefix := data[0]; {
	case (prefix == formatPrefix || prefix == manifestPrefix || prefix == serialPrefix) && holds(1, 8):
		return 1, 8
	case prefix == checkpointPrefix && holds(1, 10) && data[1+checksumSize] == saltTag &&
		(data[10+checksumSize] == sequenceTag || data[10+checksumSize] == identityTag):
		return 1, maxRawRow
	case prefix == rangePrefix && holds(9, 1) && small(1) && data[9+checksumSize] == stateTag:
		return 9, maxRawRow
	case prefix == deleteListPrefix && holds(9, 0) && small(1):
		return 9, deleteListSize * locationSize
	case prefix == entryPrefix && holds(25, 1) && small(1) && small(9) && small(17):
		return 25, maxRawRow
	}
	return 0, 0
}
