package mst

import (
	"cmp"
	"slices"
	"sort"
	"sync/atomic"
)

// Kind says what a version did to its key.
type Kind uint8

const (
	// Live gives the key a value.
	Live Kind = iota
	// Tombstone deletes the key.
	Tombstone
	// Lost is a live version whose value no replica holds.
	Lost
)

// Version is one change to a key. Rev and Op identify it and order it.
type Version struct {
	Rev    int64
	Op     uint32 // position among the changes of Rev
	Size   uint32 // bytes of the stored record
	Digest uint64 // covers the key, the value and every other field
	Create int64  // revision that created the key
	Count  int64  // changes since then, this one included
	Lease  int64
	Kind   Kind
}

// Compare orders versions by revision, then by operation.
func (v Version) Compare(w Version) int {
	if v.Rev != w.Rev {
		return cmp.Compare(v.Rev, w.Rev)
	}
	return cmp.Compare(v.Op, w.Op)
}

// Item is a key with its versions, oldest first. It is immutable. A nil *Item
// stands for an absent key: Len, At, Through and Sum accept it.
type Item struct {
	key    string
	past   *history // nil for a key with one version
	latest Version
}

// history is every version of an item but the latest.
type history struct {
	versions []Version
	array    *sharedArray // nil while the array holds one version
	sum      uint64
	bytes    int64
}

// sharedArray guards the spare capacity of an array that successive histories
// share. Only the history that ends where the free slots begin may take one,
// so items that fork from one ancestor never overwrite each other.
type sharedArray struct {
	free atomic.Int64
	size int
}

// Key returns the item's key.
func (it *Item) Key() string { return it.key }

// Latest returns the newest version.
func (it *Item) Latest() Version { return it.latest }

// Len returns the number of versions.
func (it *Item) Len() int {
	if it == nil {
		return 0
	}
	return len(it.older()) + 1
}

// Index returns version i, counting from the oldest.
func (it *Item) Index(i int) Version {
	older := it.older()
	if i == len(older) {
		return it.latest
	}
	return older[i]
}

// Through returns the number of versions at or below rev.
func (it *Item) Through(rev int64) int {
	if it == nil || it.latest.Rev <= rev {
		return it.Len()
	}
	older := it.older()
	return sort.Search(len(older), func(i int) bool { return older[i].Rev > rev })
}

// At returns the newest version at or below rev, which may be a tombstone.
func (it *Item) At(rev int64) (Version, bool) {
	n := it.Through(rev)
	if n == 0 {
		return Version{}, false
	}
	return it.Index(n - 1), true
}

// Search returns the index that the version (rev, op) has or would have, and
// whether it is there.
func (it *Item) Search(rev int64, op uint32) (int, bool) {
	if it == nil {
		return 0, false
	}
	v := Version{Rev: rev, Op: op}
	switch order := v.Compare(it.latest); {
	case order > 0:
		return it.Len(), false
	case order == 0:
		return it.Len() - 1, true
	}
	return slices.BinarySearchFunc(it.older(), v, Version.Compare)
}

// Sum returns the wrapping sum of the versions' digests.
func (it *Item) Sum() uint64 {
	if it == nil {
		return 0
	}
	return it.totals().Sum
}

func (it *Item) older() []Version {
	if it.past == nil {
		return nil
	}
	return it.past.versions
}

func (it *Item) history() history {
	if it.past == nil {
		return history{}
	}
	return *it.past
}

func (it *Item) totals() Totals {
	t := Totals{Keys: 1, Versions: 1, Bytes: int64(it.latest.Size), Sum: it.latest.Digest, MaxRev: it.latest.Rev}
	if it.latest.Kind != Tombstone {
		t.Live = 1
	}
	if it.latest.Kind == Lost {
		t.Lost = 1
	}
	if h := it.past; h != nil {
		t.Versions += int64(len(h.versions))
		t.Bytes += h.bytes
		t.Sum += h.sum
	}
	if t.Live > 0 || t.Versions > 1 {
		t.KeyBytes = int64(len(it.key))
	}
	return t
}

func newItem(key string, past history, latest Version) *Item {
	if len(past.versions) == 0 {
		return &Item{key: key, latest: latest}
	}
	both := &struct {
		item Item
		past history
	}{Item{key: key, latest: latest}, past}
	both.item.past = &both.past
	return &both.item
}

// itemOf takes over versions, which must be in order and not empty.
func itemOf(key string, versions []Version) *Item {
	last := len(versions) - 1
	past := history{versions: versions[:last], array: guard(versions[:last])}
	for _, v := range past.versions {
		past.sum += v.Digest
		past.bytes += int64(v.Size)
	}
	return newItem(key, past, versions[last])
}

// with returns the item with v in its place, replacing an equal (Rev, Op).
func (it *Item) with(v Version) *Item {
	i, found := it.Search(v.Rev, v.Op)
	older := it.older()
	switch {
	case i > len(older):
		return newItem(it.key, it.history().plus(it.latest), v)
	case found && i == len(older):
		return newItem(it.key, it.history(), v)
	case found:
		return itemOf(it.key, slices.Concat(older[:i], []Version{v}, older[i+1:], []Version{it.latest}))
	}
	return itemOf(it.key, slices.Concat(older[:i], []Version{v}, older[i:], []Version{it.latest}))
}

// without returns the item less version i, or nil if that was the only one.
func (it *Item) without(i int) *Item {
	older := it.older()
	switch i {
	case 0:
		return it.withoutOldest(1)
	case len(older):
		past, latest := it.history(), older[i-1]
		past.versions, past.sum, past.bytes = older[:i-1], past.sum-latest.Digest, past.bytes-int64(latest.Size)
		return newItem(it.key, past, latest)
	}
	return itemOf(it.key, slices.Concat(older[:i], older[i+1:], []Version{it.latest}))
}

// withoutOldest returns the item less its n oldest versions, or nil if it has
// no more.
func (it *Item) withoutOldest(n int) *Item {
	switch {
	case n <= 0:
		return it
	case n >= it.Len():
		return nil
	case n == it.Len()-1:
		return &Item{key: it.key, latest: it.latest}
	}
	past := it.history()
	for _, v := range past.versions[:n] {
		past.sum -= v.Digest
		past.bytes -= int64(v.Size)
	}
	past.versions = past.versions[n:]
	if len(past.versions) <= past.array.size/4 {
		past.versions = slices.Clone(past.versions)
		past.array = guard(past.versions)
	}
	return newItem(it.key, past, it.latest)
}

// plus returns the history followed by v, in amortised constant time.
func (h history) plus(v Version) history {
	free := int64(cap(h.versions) - len(h.versions))
	if free > 0 && h.array.free.CompareAndSwap(free, free-1) {
		h.versions = append(h.versions, v)
	} else {
		h.versions = append(slices.Clip(h.versions), v)
		h.array = guard(h.versions)
	}
	h.sum += v.Digest
	h.bytes += int64(v.Size)
	return h
}

// guard returns the guard for a fresh array.
func guard(versions []Version) *sharedArray {
	if cap(versions) <= 1 {
		return nil
	}
	a := &sharedArray{size: cap(versions)}
	a.free.Store(int64(cap(versions) - len(versions)))
	return a
}
