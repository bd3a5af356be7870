package mst

import (
	"cmp"
	"math"
	"slices"
)

// Change is one version of an item.
type Change struct {
	Item  *Item
	Index int // the key's previous version, if it is kept, is at Index-1

	rev int64
}

// Version returns the version that the change made.
func (c Change) Version() Version { return c.Item.Index(c.Index) }

func compareChanges(a, b Change) int {
	if a.rev != b.rev {
		return cmp.Compare(a.rev, b.rev)
	}
	return cmp.Or(a.Version().Compare(b.Version()), cmp.Compare(a.Item.key, b.Item.key))
}

// Changes returns the lowest versions of a span in (after, through], ordered
// by revision and operation. It stops at the end of the revision in which it
// reaches limit; a limit of 0 means none. The answer holds every version up to
// the revision complete, which is through if nothing was left out.
//
// A call visits every key of the span that changed since after, whatever the
// limit. To read a long backlog use large pages, or Replay.
func (v View) Changes(start, end string, after, through int64, limit int) (changes []Change, complete int64) {
	if through <= after {
		return nil, through
	}
	if limit <= 0 || limit > math.MaxInt/4 {
		limit = math.MaxInt / 4
	}
	c := collector{after: after, through: through, limit: limit, trimAt: 2 * limit}
	for it := range v.changedAfter(start, end, after) {
		c.collect(it)
	}
	c.trim()
	slices.SortFunc(c.changes, compareChanges)
	return c.changes, c.through
}

// collector keeps the lowest versions seen, by lowering through whenever it
// holds twice what it needs.
type collector struct {
	after, through int64
	limit, trimAt  int
	changes        []Change
	revs           []int64 // scratch space for trim
}

func (c *collector) collect(it *Item) {
	if it.past == nil && it.latest.Rev > c.through {
		return
	}
	for i := it.Through(c.after); i < it.Len(); i++ {
		rev := it.Index(i).Rev
		if rev > c.through {
			return
		}
		c.changes = append(c.changes, Change{Item: it, Index: i, rev: rev})
		if len(c.changes) >= c.trimAt {
			c.trim()
		}
	}
}

// trim drops the revisions after the one in which the limit is reached.
func (c *collector) trim() {
	if len(c.changes) <= c.limit {
		return
	}
	c.revs = slices.Grow(c.revs[:0], len(c.changes))
	for _, change := range c.changes {
		c.revs = append(c.revs, change.rev)
	}
	slices.Sort(c.revs)
	if last := c.revs[c.limit-1]; last < c.revs[len(c.revs)-1] {
		c.through = last
		c.changes = slices.DeleteFunc(c.changes, func(change Change) bool { return change.rev > last })
	}
	c.trimAt = 2 * len(c.changes)
}
