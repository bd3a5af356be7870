package mst

import (
	"cmp"
	"encoding/binary"
	"math"
	"slices"
	"sort"
)

// Change is one version of a key.
type Change struct {
	Key string
	Version
}

// position is a place in the order of versions.
type position struct {
	rev int64
	op  uint32
}

func endOf(rev int64) position { return position{rev, math.MaxUint32} }

func (p position) compare(q position) int {
	if p.rev != q.rev {
		return cmp.Compare(p.rev, q.rev)
	}
	return cmp.Compare(p.op, q.op)
}

// window is the versions of a span that come after one position and up to another, in order.
// A tree is in key order, so finding them takes a walk over all that changed in between.
type window struct {
	span
	after, through position
	entries        []windowEntry
	// packed holds the key's length, the key and the encoded version of each entry.
	packed []byte
}

// windowEntry has no pointer, so the garbage collector need not read a window.
type windowEntry struct {
	rev    int64
	op     uint32
	offset uint32 // in packed
}

const (
	windowEntrySize = 16
	// minWindowRoom holds about a thousand versions. maxWindowRoom keeps offsets in range.
	minWindowRoom, maxWindowRoom = 64 << 10, 1 << 30
)

func (e windowEntry) position() position { return position{e.rev, e.op} }

// windowBudget is the memory that one Replay may take for windows, and so may all Backlogs together. It is on top of the cache's (I2).
func (c *Cache) windowBudget() int { return int(min(max(c.budget/4, 16*minWindowRoom), maxWindowRoom)) }

func (w *window) size() int { return len(w.packed) + windowEntrySize*len(w.entries) }

// above returns the entries that follow p.
func (w *window) above(p position) []windowEntry {
	return w.entries[sort.Search(len(w.entries), func(i int) bool { return w.entries[i].position().compare(p) > 0 }):]
}

// unpack returns an entry's key, and the bytes that start with its version.
func (w *window) unpack(e windowEntry) (key, version []byte) {
	length, at := uvarint(w.packed, int(e.offset))
	return w.packed[at : at+int(length)], w.packed[at+int(length):]
}

func changeOf(key, version []byte) Change {
	c := Change{Key: string(key)}
	c.decode(version)
	return c
}

// windowFiller fills an empty window.
type windowFiller struct {
	*window
	// room bounds the window's size. The filler lowers through to stay within it.
	room int
	// skip, if set, returns how many of an item's oldest versions to leave out. The item has no key.
	skip func(*Item) (int, error)
	// added, if set, is called after each version. Its error ends the walk.
	added func() error

	visits int // versions looked at
	pages  *pageReader
	item   Item
}

func (f *windowFiller) fill(v View) (err error) {
	if v.root == nil {
		return nil
	}
	f.pages = v.pages
	defer v.pages.catch(&err)
	if err = f.walk(v.root, f.span); err == nil {
		slices.SortFunc(f.entries, func(a, b windowEntry) int { return a.position().compare(b.position()) })
	}
	return err
}

func (f *windowFiller) walk(n *node, s span) (err error) {
	if endOf(n.totals.MaxRev).compare(f.after) <= 0 || n.totals.MinRev > f.through.rev {
		return nil
	}
	b := f.pages.load(n, s.use())
	if n.level > 0 {
		lo, hi := b.clip(s)
		for i := lo; i < hi && err == nil; i++ {
			err = f.walk(b.children[i].node, s.within(i, lo, hi))
		}
		return err
	}
	// Most items of a leaf lie outside the window, so their keys are not put together.
	it := &f.item
	it.pages = f.pages
	for c, end := b.bounds(n.first, s); err == nil && c.end < end && c.next(); {
		c.read(it)
		if latest := (position{it.latest.Rev, it.latest.Op}); latest.compare(f.after) > 0 && (it.inline > 1 || it.history != nil || latest.compare(f.through) <= 0) {
			err = f.addItem(it, n.first[:c.shared], c.suffix())
		}
	}
	return err
}

func (f *windowFiller) addItem(it *Item, prefix string, suffix []byte) error {
	from, found, err := it.Search(f.after.rev, f.after.op)
	if found {
		from++
	}
	if f.skip != nil && err == nil {
		var skipped int
		skipped, err = f.skip(it)
		from = max(from, skipped)
	}
	if err != nil {
		return err
	}
	return it.Versions(from, math.MaxInt, func(v Version) error {
		if f.visits++; (position{v.Rev, v.Op}).compare(f.through) > 0 {
			return Stop
		}
		f.entries = append(f.entries, windowEntry{v.Rev, v.Op, uint32(len(f.packed))})
		f.packed = binary.AppendUvarint(f.packed, uint64(len(prefix)+len(suffix)))
		f.packed = v.appendTo(append(append(f.packed, prefix...), suffix...))
		for f.size() > f.room && len(f.entries) > 1 && f.shrink() {
		}
		if f.added != nil {
			return f.added()
		}
		return nil
	})
}

// shrink lowers through to drop about a quarter of the entries, which are still
// in the order of packed. It reports false if it found no position to cut at.
func (f *windowFiller) shrink() bool {
	var buffer [256]position
	sample := buffer[:min(len(buffer), len(f.entries))]
	for i := range sample {
		sample[i] = f.entries[i*len(f.entries)/len(sample)].position()
	}
	slices.SortFunc(sample, position.compare)
	f.through = sample[(len(sample)-1)*3/4]
	entries, packed := f.entries[:0], f.packed[:0]
	for i, e := range f.entries {
		end := len(f.packed)
		if i+1 < len(f.entries) {
			end = int(f.entries[i+1].offset)
		}
		if e.position().compare(f.through) <= 0 {
			entries = append(entries, windowEntry{e.rev, e.op, uint32(len(packed))})
			packed = append(packed, f.packed[e.offset:end]...)
		}
	}
	shrunk := len(entries) < len(f.entries)
	f.entries, f.packed = entries, packed
	return shrunk
}
