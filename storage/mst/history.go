package mst

import (
	"math"
	"slices"
)

// This file changes the versions of one item, which are partly in its leaf and partly in its history tree.

// versionOverhead is about what a new version takes in memory, with its share of the nodes above it.
const versionOverhead = 64

func (e *nodeEditor) insertVersion(it *Item, v Version) delta {
	e.added += versionOverhead
	switch {
	case it.inline == 0:
		e.added += int64(len(it.key))
		it.latest, it.inline = v, 1
		return deltaOf(Totals{}, it.totals())
	case it.inline < maxInline && v.Compare(it.latest) > 0:
		// The common case decodes no older version.
		d := deltaOf(totalsOfOne(&it.latest), totalsOfOne(&v))
		d.counts.Versions, d.counts.Bytes, d.counts.Sum, d.removedMin = 1, int64(v.Size), v.Digest, -1
		e.older = append(it.latest.appendTo(e.older[:0]), it.older...)
		it.latest, it.older, it.inline = v, e.older, it.inline+1
		return d
	}
	before, inline := it.totals(), it.inlineVersions(make([]Version, maxInline+1))
	switch i, found := slices.BinarySearchFunc(inline, v, Version.Compare); {
	case found:
		inline[i] = v
	case i == 0 && it.history != nil:
		it.history = e.setInHistory(it.history, v, true)
	default:
		inline = slices.Insert(inline, i, v)
	}
	return e.settle(it, inline, before)
}

func (e *nodeEditor) removeVersion(it *Item, rev int64, op uint32) (_ delta, changed bool) {
	v, before, inline := Version{Rev: rev, Op: op}, it.totals(), it.inlineVersions(make([]Version, maxInline))
	if i, found := slices.BinarySearchFunc(inline, v, Version.Compare); found {
		inline = slices.Delete(inline, i, i+1)
	} else if it.history = e.setInHistory(it.history, v, false); int64(it.Len()) == before.Versions {
		return delta{}, false
	}
	return e.settle(it, inline, before), true
}

func (e *nodeEditor) dropOldest(it *Item, n int) (_ delta, changed bool) {
	if n = min(n, it.Len()); n <= 0 {
		return delta{}, false
	}
	before, inline := it.totals(), it.inlineVersions(make([]Version, maxInline))
	if n >= it.inHistory() {
		inline, it.history = inline[n-it.inHistory():], nil
	} else {
		oldest := e.versionsOf(it.history, int64(n), int64(n)+1)[0]
		_, kept := e.split(it.history, historyKey(oldest.Rev, oldest.Op))
		it.history = e.lower(kept)
	}
	return e.settle(it, inline, before), true
}

// settle sets an item's inline versions. It first moves some to or from the history tree, to keep between 1 and maxInline.
func (e *nodeEditor) settle(it *Item, inline []Version, before Totals) delta {
	switch older := int64(it.inHistory()); {
	case len(inline) > maxInline:
		// Moving all at once leaves the history tree alone for the next several writes.
		it.history, inline = e.extendHistory(it.history, inline[:maxInline]), inline[maxInline:]
	case older == 0:
	case int(older)+len(inline) <= maxInline:
		inline, it.history = append(e.versionsOf(it.history, 0, math.MaxInt64), inline...), nil
	case len(inline) == 0:
		inline = e.versionsOf(it.history, older-1, older)
		it.history = e.setInHistory(it.history, inline[0], false)
	}
	e.older = e.older[:0]
	for i := len(inline) - 2; i >= 0; i-- {
		e.older = inline[i].appendTo(e.older)
	}
	if it.older, it.inline = e.older, len(inline); it.inline > 0 {
		it.latest = inline[it.inline-1]
	}
	return deltaOf(before, it.totals())
}

// extendHistory returns the root of a history tree with versions added that follow all its others.
func (e *nodeEditor) extendHistory(root *node, versions []Version) *node {
	leaf := make([]Item, 0, maxInline)
	for _, v := range versions {
		key := historyKey(v.Rev, v.Op)
		if rankOf(e.seed, key) > 0 {
			root, leaf = e.join(e.seed, root, newLeaf(leaf)), leaf[:0]
		}
		leaf = append(leaf, Item{key: key, latest: v, inline: 1})
	}
	return e.join(e.seed, root, newLeaf(leaf))
}

// setInHistory returns the root of a history tree with or without v.
func (e *nodeEditor) setInHistory(root *node, v Version, present bool) *node {
	var p path
	it := e.get(root, historyKey(v.Rev, v.Op), &p)
	before, existed := it.totals(), it.inline > 0
	if it.latest, it.inline = v, 0; present {
		it.inline = 1
	} else if !existed {
		return root
	}
	return e.store(root, &itemEdit{&it, &p, deltaOf(before, it.totals())}, existed)
}

func (e *nodeEditor) versionsOf(history *node, from, to int64) (versions []Version) {
	// There is no error to handle: a failed read panics, and the callback returns nil.
	_ = e.walkNumbered(history, from, to, func(v Version) error {
		versions = append(versions, v)
		return nil
	})
	return versions
}
