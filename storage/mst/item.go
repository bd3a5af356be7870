package mst

import (
	"math"
	"slices"
)

// maxInline is how many versions of a key its leaf may hold. Older ones move to
// the key's history tree, so that a write does not copy a long history.
const maxInline = 8

// Item is a key with its versions, which are numbered from the oldest. The zero
// Item stands for an absent key. Only a long history makes a method read pages.
type Item struct {
	key    string
	latest Version
	// older is the inline versions before the latest, encoded, newest first.
	older  []byte
	inline int // the latest included
	// history is the root of a tree of the versions before the inline ones, each under its historyKey, or nil.
	history *node
	pages   *pageReader
}

// Key returns the item's key.
func (it *Item) Key() string { return it.key }

// Latest returns the newest version.
func (it *Item) Latest() Version { return it.latest }

// Len returns the number of versions, which is 0 for an absent key.
func (it *Item) Len() int { return it.inline + it.inHistory() }

func (it *Item) inHistory() int {
	if it.history == nil {
		return 0
	}
	return int(it.history.totals.Keys)
}

// Sum returns the wrapping sum of the versions' digests.
func (it *Item) Sum() uint64 { return it.totals().Sum }

// At returns the newest version at or below rev, which may be a tombstone.
func (it *Item) At(rev int64) (_ Version, found bool, _ error) {
	if it.latest.Rev <= rev {
		return it.latest, it.inline > 0, nil
	}
	n, err := it.Through(rev)
	if n == 0 {
		return Version{}, false, err
	}
	v, err := it.Index(n - 1)
	return v, err == nil, err
}

// Through returns the number of versions at or below rev.
func (it *Item) Through(rev int64) (int, error) {
	switch {
	case it.latest.Rev <= rev:
		return it.Len(), nil
	case rev < 0:
		return 0, nil
	}
	n, _, err := it.Search(rev+1, 0)
	return n, err
}

// Search returns the number that the version (rev, op) has or would have, and whether it is there.
func (it *Item) Search(rev int64, op uint32) (i int, found bool, err error) {
	var buffer [maxInline]Version
	i, found = slices.BinarySearchFunc(it.inlineVersions(buffer[:]), Version{Rev: rev, Op: op}, Version.Compare)
	if found || i > 0 || it.history == nil {
		return it.inHistory() + i, found, nil
	}
	if rev < it.history.totals.MinRev {
		return 0, false, nil
	}
	defer it.pages.catch(&err)
	key := historyKey(rev, op)
	version := it.pages.get(it.history, key, new(path))
	return int(it.pages.totals(it.history, span{end: key}).Keys), version.inline > 0, nil
}

// Find returns the version that has the given revision and operation.
func (it *Item) Find(rev int64, op uint32) (_ Version, found bool, _ error) {
	if it.latest.Rev == rev && it.latest.Op == op {
		return it.latest, it.inline > 0, nil
	}
	i, found, err := it.Search(rev, op)
	if !found {
		return Version{}, false, err
	}
	v, err := it.Index(i)
	return v, err == nil, err
}

// Index returns version i.
func (it *Item) Index(i int) (v Version, err error) {
	if i == it.Len()-1 {
		return it.latest, nil
	}
	err = it.Versions(i, i+1, func(found Version) error { v = found; return nil })
	return v, err
}

// Versions visits the versions numbered [from, to), in order. See Stop.
func (it *Item) Versions(from, to int, visit func(Version) error) (err error) {
	to = min(to, it.Len())
	if from < min(to, it.inHistory()) {
		defer it.pages.catch(&err)
		if err := it.pages.walkNumbered(it.history, int64(from), int64(to), visit); err != nil {
			return unlessStop(err)
		}
	}
	var buffer [maxInline]Version
	inline := it.inlineVersions(buffer[:])
	for i := max(from, it.inHistory()); i < to; i++ {
		if err := visit(inline[i-it.inHistory()]); err != nil {
			return unlessStop(err)
		}
	}
	return nil
}

// All visits every version, oldest first. See Stop.
func (it *Item) All(visit func(Version) error) error { return it.Versions(0, math.MaxInt, visit) }

// inlineVersions decodes the versions that the leaf holds into buffer, oldest first.
func (it *Item) inlineVersions(buffer []Version) []Version {
	versions, rest := buffer[:it.inline], it.older
	if it.inline > 0 {
		versions[it.inline-1] = it.latest
	}
	for i := it.inline - 2; i >= 0; i-- {
		rest = versions[i].decode(rest)
	}
	return versions
}

func (it *Item) totals() Totals {
	if it.inline == 0 {
		return Totals{}
	}
	t := totalsOfOne(&it.latest)
	t.KeyBytes = int64(len(it.key))
	var v Version
	for rest := it.older; len(rest) > 0; {
		rest = v.decode(rest)
		t.Versions, t.Bytes, t.Sum, t.MinRev = t.Versions+1, t.Bytes+int64(v.Size), t.Sum+v.Digest, v.Rev
	}
	if it.history != nil {
		h := &it.history.totals
		t.Versions, t.Bytes, t.Sum, t.MinRev, t.Long = t.Versions+h.Versions, t.Bytes+h.Bytes, t.Sum+h.Sum, h.MinRev, 1
	}
	return t
}

// totalsOfOne returns the totals of an item that has one version, and an empty key.
func totalsOfOne(v *Version) Totals {
	t := Totals{Keys: 1, Versions: 1, Bytes: int64(v.Size), Sum: v.Digest, MinRev: v.Rev, MaxRev: v.Rev}
	if v.Kind != Tombstone {
		t.Live = 1
	}
	if v.Kind == Lost {
		t.Lost = 1
	}
	if v.Lease != 0 {
		t.Leased = 1
	}
	return t
}
