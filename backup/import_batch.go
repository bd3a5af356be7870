package backup

import (
	"bytes"
	"slices"

	"github.com/flotilla-kv/flotilla/wire"
)

// batchBytes keeps a batch well below the size limit of a request, and quick to apply.
const batchBytes = 1 << 20

// entry is one key of a listing.
type entry struct {
	key, value []byte
	lease      int64
}

func (e entry) size() int { return len(e.key) + len(e.value) }

func compareKeys(a, b entry) int { return bytes.Compare(a.key, b.key) }

// batch is consecutive entries of a listing, at most as many as one ingest takes.
type batch struct {
	entries []entry
	// data holds the keys and values.
	data []byte
	// full says that the listing's next entry did not fit.
	full bool
}

func (b *batch) fits(e entry) bool {
	return len(b.entries) == 0 || len(b.entries) < wire.MaxPuts && len(b.data)+e.size() <= batchBytes
}

// add copies e into the batch, since the listing reuses e's bytes.
func (b *batch) add(e entry) {
	if b.data == nil {
		b.data = make([]byte, 0, max(batchBytes, e.size()))
	}
	start := len(b.data)
	b.data = append(append(b.data, e.key...), e.value...)
	middle := start + len(e.key)
	b.entries = append(b.entries, entry{b.data[start:middle], b.data[middle:], e.lease})
}

func (b *batch) hasValue() bool {
	return slices.ContainsFunc(b.entries, func(e entry) bool { return len(e.value) > 0 })
}

// sort orders the entries by key. Those of one key keep their order.
func (b *batch) sort() {
	if !slices.IsSortedFunc(b.entries, compareKeys) {
		slices.SortStableFunc(b.entries, compareKeys)
	}
}

// sharesKey reports whether two sorted batches have a key in common. Two binary searches suffice if their spans do not overlap.
func (b *batch) sharesKey(other *batch) bool {
	for x, y := b.entries, other.entries; len(x) > 0 && len(y) > 0; x, y = y, x {
		i, found := slices.BinarySearchFunc(x, y[0], compareKeys)
		if x = x[i:]; found {
			return true
		}
	}
	return false
}

// firstOfEachKey divides sorted entries into the first of each key, and the rest.
func firstOfEachKey(entries []entry) (first, rest []entry) {
	first = make([]entry, 0, len(entries))
	for i, e := range entries {
		if i > 0 && compareKeys(entries[i-1], e) == 0 {
			rest = append(rest, e)
		} else {
			first = append(first, e)
		}
	}
	return first, rest
}

// pack returns the puts of the entries that have no lease, and the other entries.
func pack(entries []entry) (puts wire.Puts, leased []entry) {
	const lengths = 6 // the most that a put's two varints take
	puts = make(wire.Puts, 0, sizeOf(entries)+lengths*len(entries))
	for _, e := range entries {
		if e.lease == 0 {
			puts = puts.Append(e.key, e.value)
		} else {
			leased = append(leased, e)
		}
	}
	return puts, leased
}

func sizeOf(entries []entry) (size int) {
	for _, e := range entries {
		size += e.size()
	}
	return size
}
