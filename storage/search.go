package storage

import (
	"fmt"
	"slices"

	"github.com/zeebo/xxh3"
)

const (
	// maxCorrected bounds what is searched for a flipped bit, which takes time in
	// proportion to the square of the size: a few seconds at most. A full grave fits.
	maxCorrected = 96 << 10
	// searchBudget is the bytes that one search may hash in all: about ten seconds' worth.
	searchBudget = 1 << 38
	// tryCost is the fixed cost of a hash, in the same unit.
	tryCost = 512
)

// search undoes small damage by trying every candidate against a checksum. With
// 64 bits of that and fewer than 2^30 tries, a false match is out of the question.
type search struct{ budget int64 }

func newSearch() *search { return &search{budget: searchBudget} }

// afford charges one try that hashes so many bytes.
func (s *search) afford(bytes int) bool {
	s.budget -= int64(bytes) + tryCost
	return s.budget > 0
}

// correctBit reports whether sound holds, if need be after flipping one bit of data.
func (s *search) correctBit(data []byte, sound func() bool) bool {
	if ok := sound(); ok || len(data) > maxCorrected {
		return ok
	}
	for bit := 0; bit < 8*len(data) && s.afford(len(data)); bit++ {
		if data[bit/8] ^= 1 << (bit % 8); sound() {
			return true
		}
		data[bit/8] ^= 1 << (bit % 8)
	}
	return false
}

func (s *search) correctTo(data []byte, checksum uint64) bool {
	return s.correctBit(data, func() bool { return xxh3.Hash(data) == checksum })
}

// correctValue is correctBit for the value of a record whose header is sound.
func (s *search) correctValue(r Record) bool {
	return s.correctTo(r.Value(), le.Uint64(r[valueSumAt:]))
}

// checkRow checks all of a row but the value of a record.
func checkRow(key, value []byte) error {
	if storedWhole(key, value) && Record(value).identified() {
		return nil
	}
	if _, ok := unseal(key, value); !ok || len(key) == 0 {
		return fmt.Errorf("%w: key %x fails its checksum", errBadPage, key)
	}
	return nil
}

// correctRow returns a corrected copy of a row that has failed checkRow.
func (s *search) correctRow(key, value []byte) (write, bool) {
	if len(key) != locationSize {
		both := slices.Concat(key, value)
		w := write{both[:len(key)], both[len(key):]}
		return w, len(key) > 0 && s.correctBit(both, func() bool { _, ok := unseal(w.key, w.value); return ok })
	}
	r := Record(value).identify()
	if r == nil {
		r = slices.Clone(value)
		if len(r) < headerSize || r.keyEnd() > len(r) || !s.correctBit(r.key(), r.identified) {
			return write{}, false
		}
	}
	// A record says where it belongs, so it survives any damage to its key.
	w := write{r.location().appendTo(nil), r}
	return w, storedWhole(w.key, r)
}
