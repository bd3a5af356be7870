package storage

import (
	"bytes"
	"cmp"

	"github.com/flotilla-kv/flotilla/storage/boltfile"
)

// salvageResult is what a salvage scan could read in a damaged file.
type salvageResult struct {
	rows rowSet
	// damaged holds copies of the pages that may have held more rows, by the first page ID of each run.
	damaged map[uint64][]byte
	// uncertain means that rows may also be lost outside the damaged pages: a read failed, or live pages could not be told from stale ones.
	uncertain bool

	addsUp           bool
	count            int // of the rows
	format           uint64
	serial, sequence uint64
	copySize         int64 // about how much a fresh file of the rows takes
}

// summarize sorts the rows, and fills in the other fields. It must run under guard.
func (r *salvageResult) summarize() error {
	r.rows.sort()
	inv, err := r.inventory()
	if err != nil {
		return err
	}
	r.addsUp, r.format = inv.addsUp(), inv.numbers[formatPrefix]
	r.serial, r.sequence = inv.numbers[serialPrefix], inv.raft.GetSequence()
	var leaf, onLeaf, pages int
	for w := range r.rows.from(nil) {
		size := boltfile.ElementSize + len(w.key) + len(w.value)
		if onLeaf >= 2 && boltfile.PageHeaderSize+leaf+size > pageSize { // bbolt puts at least two on a leaf.
			pages, leaf, onLeaf = pages+(boltfile.PageHeaderSize+leaf)/pageSize+1, 0, 0
		}
		leaf, onLeaf, r.count = leaf+size, onLeaf+1, r.count+1
	}
	r.copySize = int64(pages)*pageSize + int64(leaf)
	return nil
}

func (r *salvageResult) inventory() (*inventory, error) {
	inv := newInventory(true)
	return inv, guard(func() error {
		for w := range r.rows.from(nil) {
			if err := inv.visit(w.key, w.value); err != nil {
				return err
			}
		}
		return nil
	})
}

// betterThan prefers a result that matches the ranges' tallies, then the newer, then the one with more rows.
func (r *salvageResult) betterThan(other *salvageResult) bool {
	if r.addsUp != other.addsUp {
		return r.addsUp
	}
	return cmp.Or(cmp.Compare(r.serial, other.serial), cmp.Compare(r.sequence, other.sequence), cmp.Compare(r.count, other.count)) > 0
}

// value returns a copy of a row's value, or nil.
func (r *salvageResult) value(key []byte) (value []byte) {
	_ = guard(func() error { // A failed read is reported as a row that was not found.
		for w := range r.rows.from(key) {
			if bytes.Equal(w.key, key) {
				value = bytes.Clone(w.value)
			}
			break
		}
		return nil
	})
	return value
}

// record returns a checked copy of a record, or nil.
func (r *salvageResult) record(at location) Record {
	if found := Record(r.value(at.appendTo(nil))); found.is(at.digest) {
		return found
	}
	return nil
}
