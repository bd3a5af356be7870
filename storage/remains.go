package storage

import (
	"bytes"
	"cmp"
	"slices"
)

// remains is what can be read in a damaged file.
type remains struct {
	// rows are in key order. Most lie in the file's mapping, and must be read under guard.
	rows []write
	// damaged holds the pages that may have held more, by the ID of the first of each run.
	damaged map[uint64][]byte
	// doubtful means that the rest of the file may hold more too: a read failed,
	// or pages in use could not be told from stale ones.
	doubtful bool

	addsUp           bool
	format           uint64
	serial, sequence uint64
	copySize         int64 // about how much a fresh file of the rows takes
}

// settle sorts the rows, keeps for each key an intact record or else the first, and sums them up. It must run under guard.
func (r *remains) settle() error {
	slices.SortStableFunc(r.rows, func(a, b write) int { return bytes.Compare(a.key, b.key) })
	kept := r.rows[:0]
	for _, w := range r.rows {
		if last := len(kept) - 1; last < 0 || !bytes.Equal(kept[last].key, w.key) {
			kept = append(kept, w)
		} else if holdsRecord(w.key) && Record(w.value).intact() {
			kept[last] = w
		}
	}
	r.rows = kept
	inv, err := r.inventory(false)
	if err != nil {
		return err
	}
	r.addsUp, r.format = inv.addsUp(), inv.numbers[formatPrefix]
	r.serial, r.sequence = inv.numbers[serialPrefix], inv.raft.GetSequence()
	var leaf, onLeaf, pages int
	for _, w := range r.rows {
		size := elementSize + len(w.key) + len(w.value)
		if onLeaf >= 2 && pageHeaderSize+leaf+size > pageSize { // bbolt puts at least two on a leaf.
			pages, leaf, onLeaf = pages+(pageHeaderSize+leaf)/pageSize+1, 0, 0
		}
		leaf, onLeaf = leaf+size, onLeaf+1
	}
	r.copySize = int64(pages)*pageSize + int64(leaf)
	return nil
}

func (r *remains) inventory(indexed bool) (*inventory, error) {
	inv := newInventory(indexed)
	return inv, guard(func() error {
		for _, w := range r.rows {
			if err := inv.visit(w.key, w.value); err != nil {
				return err
			}
		}
		return nil
	})
}

// betterThan prefers rows that add up, then the newer, then the more.
func (r *remains) betterThan(other *remains) bool {
	if r.addsUp != other.addsUp {
		return r.addsUp
	}
	return cmp.Or(cmp.Compare(r.serial, other.serial), cmp.Compare(r.sequence, other.sequence), cmp.Compare(len(r.rows), len(other.rows))) > 0
}

// record returns a checked copy of a record, or nil.
func (r *remains) record(at location) (found Record) {
	_ = guard(func() error { // To the caller a failed read is one more way to lack the record.
		if i, ok := slices.BinarySearchFunc(r.rows, at.appendTo(nil), func(w write, key []byte) int { return bytes.Compare(w.key, key) }); ok {
			found = bytes.Clone(r.rows[i].value)
		}
		return nil
	})
	if !found.is(at.digest) {
		return nil
	}
	return found
}
