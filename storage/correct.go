package storage

import (
	"fmt"
	"slices"

	"github.com/zeebo/xxh3"
)

const (
	// maxCorrected is the most bytes that are searched for a flipped bit. The time grows with the square of the size, to a few seconds
	// here. A full delete list fits.
	maxCorrected = 96 << 10
	// correctionBudget is the bytes that one corrector may hash in all: about ten seconds' worth.
	correctionBudget = 1 << 38
	// tryCost is the fixed cost of one hash, counted in bytes of the budget.
	tryCost = 512
)

// corrector undoes small damage by trying every candidate against a checksum. With a 64-bit
// checksum and fewer than 2^30 tries, the chance of a false match is negligible.
type corrector struct{ budget int64 }

func newCorrector() *corrector { return &corrector{budget: correctionBudget} }

// afford charges the budget for hashing so many bytes, and reports whether any budget is left.
func (c *corrector) afford(bytes int) bool {
	c.budget -= int64(bytes) + tryCost
	return c.budget > 0
}

// correctBit reports whether valid returns true, if need be after flipping one bit of data.
func (c *corrector) correctBit(data []byte, valid func() bool) bool {
	if ok := valid(); ok || len(data) > maxCorrected {
		return ok
	}
	for bit := 0; bit < 8*len(data) && c.afford(len(data)); bit++ {
		if data[bit/8] ^= 1 << (bit % 8); valid() {
			return true
		}
		data[bit/8] ^= 1 << (bit % 8)
	}
	return false
}

func (c *corrector) correctTo(data []byte, checksum uint64) bool {
	return c.correctBit(data, func() bool { return xxh3.Hash(data) == checksum })
}

// correctValue is correctBit for the value of a record whose header is valid.
func (c *corrector) correctValue(r Record) bool {
	return c.correctTo(r.Value(), le.Uint64(r[valueSumAt:]))
}

// checkRow checks all of a row but the value of a record.
func checkRow(key, value []byte) error {
	if storedWhole(key, value) && Record(value).headerIntact() {
		return nil
	}
	if _, ok := verifyRow(key, value); !ok || len(key) == 0 {
		return fmt.Errorf("%w: key %x fails its checksum", errBadPage, key)
	}
	return nil
}

// checkStoredRow is checkRow for deciding on a salvage. It passes any row of an index, since those are rebuilt from the records.
func checkStoredRow(key, value []byte) error {
	if holdsIndex(key) {
		return nil
	}
	return checkRow(key, value)
}

// correctRow returns a corrected copy of a row that has failed checkRow.
func (c *corrector) correctRow(key, value []byte) (write, bool) {
	if len(key) != locationSize {
		both := slices.Concat(key, value)
		w := write{both[:len(key)], both[len(key):]}
		return w, len(key) > 0 && c.correctBit(both, func() bool { _, ok := verifyRow(w.key, w.value); return ok })
	}
	r := Record(value).correctHeader()
	if r == nil {
		r = slices.Clone(value)
		if len(r) < headerSize || r.keyEnd() > len(r) || !c.correctBit(r.key(), r.headerIntact) {
			return write{}, false
		}
	}
	// A record says where it belongs, so it survives any damage to its key.
	w := write{r.location().appendTo(nil), r}
	return w, storedWhole(w.key, r)
}
