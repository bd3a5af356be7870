package mst

import "math"

// Totals sums up a set of items.
type Totals struct {
	Keys     int64  // deleted keys that still have history included
	Live     int64  // keys whose latest version is not a tombstone
	Lost     int64  // live keys whose latest version is lost
	Leased   int64  // keys whose latest version has a lease
	Long     int64  // keys that have a history tree
	Versions int64  // of all keys
	Bytes    int64  // the sum of the versions' sizes
	KeyBytes int64  // the sum of the keys' lengths
	Sum      uint64 // the wrapping sum of the versions' digests
	MinRev   int64  // the lowest revision, or 0
	MaxRev   int64  // the highest revision, or 0
}

func (t *Totals) add(u *Totals) {
	if t.Keys == 0 || u.Keys != 0 && u.MinRev < t.MinRev {
		t.MinRev = u.MinRev
	}
	t.MaxRev = max(t.MaxRev, u.MaxRev)
	t.addCounts(u, 1)
}

func (t *Totals) addCounts(u *Totals, sign int64) {
	t.Keys += sign * u.Keys
	t.Live += sign * u.Live
	t.Lost += sign * u.Lost
	t.Leased += sign * u.Leased
	t.Long += sign * u.Long
	t.Versions += sign * u.Versions
	t.Bytes += sign * u.Bytes
	t.KeyBytes += sign * u.KeyBytes
	t.Sum += uint64(sign) * u.Sum
}

// delta is how an edit of one item changes the totals of the nodes above it.
type delta struct {
	// counts holds differences, except for MinRev and MaxRev, which are those of the edited item.
	counts Totals
	// These are the item's former MinRev and MaxRev if the edit removed them, and else -1. A node that had either must be recounted.
	removedMin, removedMax int64
}

// deltaOf takes the totals of an item before and after an edit. Those of an absent item are zero.
func deltaOf(before, after Totals) delta {
	d := delta{counts: after, removedMin: -1, removedMax: -1}
	d.counts.addCounts(&before, -1)
	if after.Keys == 0 {
		d.counts.MinRev = math.MaxInt64
	}
	if before.Keys != 0 && before.MinRev < d.counts.MinRev {
		d.removedMin = before.MinRev
	}
	if before.MaxRev > after.MaxRev {
		d.removedMax = before.MaxRev
	}
	return d
}

// apply updates t. It reports false, and changes nothing, if t must be recounted instead.
func (d *delta) apply(t *Totals) bool {
	if t.MinRev == d.removedMin || t.MaxRev == d.removedMax {
		return false
	}
	t.addCounts(&d.counts, 1)
	t.MinRev, t.MaxRev = min(t.MinRev, d.counts.MinRev), max(t.MaxRev, d.counts.MaxRev)
	return true
}
