package mst

import (
	"errors"
	"slices"
)

// View reads a Tree or an Editor. The view of an editor, and the items that it
// gives, are valid until the next edit.
type View struct {
	root  *node
	pages *pageReader
}

// Stop, from a function that visits items or versions, ends the walk with no error.
var Stop = errors.New("stop") //nolint:staticcheck // It is no failure, like fs.SkipAll.

func unlessStop(err error) error {
	if errors.Is(err, Stop) {
		return nil
	}
	return err
}

// Get returns the item with the given key. Its Len is 0 if there is none.
func (v View) Get(key string) (_ Item, err error) {
	defer v.pages.catch(&err)
	return v.pages.get(v.root, key, new(path)), nil
}

// path is the way to a key, or to where it would be.
type path struct {
	children [maxLevel + 1]int32 // for each level above the leaves
	leaf     cursor
	found    bool
}

// get fills in p, unless the key is below all others.
func (r *pageReader) get(n *node, key string, p *path) Item {
	it := Item{key: key, pages: r}
	if n == nil {
		return it
	}
	for known := uint32(0); n.level > 0; {
		b := r.load(n, lookup)
		var i int
		if i, _, known = b.step(key, known); i < 0 {
			return it
		}
		p.children[n.level], n = int32(i), b.children[i].node
	}
	p.leaf = cursor{leaf: r.load(n, lookup)}
	if p.found = p.leaf.seek(n.first, key); p.found {
		p.leaf.read(&it)
	}
	return it
}

// span is the keys in [start, end). The zero span is every key.
type span struct{ start, end string }

// use returns how to cache a node that is read for s. within leaves no bounds for a node inside a span, which counts as a scan.
func (s span) use() use {
	if s == (span{}) {
		return scan
	}
	return lookup
}

// clip returns the children [lo, hi) of a branch that may hold keys of s.
func (b *body) clip(s span) (lo, hi int) {
	hi = len(b.children)
	if s.start != "" {
		i, _ := b.find(s.start)
		lo = max(i, 0)
	}
	if s.end != "" {
		i, equal := b.find(s.end)
		if hi = i; !equal {
			hi++
		}
	}
	return lo, hi
}

// within returns s for child i of the children [lo, hi) that clip chose. Only the first keeps the start, and only the last the end.
func (s span) within(i, lo, hi int) span {
	if i > lo {
		s.start = ""
	}
	if i < hi-1 {
		s.end = ""
	}
	return s
}

// Ascend visits the items of a span in key order, deleted keys included. See Stop.
func (v View) Ascend(start, end string, visit func(Item) error) error {
	return v.walk(span{start, end}, &walker{visit: visit})
}

// Descend is Ascend in reverse.
func (v View) Descend(start, end string, visit func(Item) error) error {
	return v.walk(span{start, end}, &walker{visit: visit, reverse: true})
}

// Select is Ascend for the items whose totals satisfy wanted. It skips each subtree whose totals do not, so wanted must be true for the
// totals of any set that includes a wanted item.
func (v View) Select(start, end string, wanted func(*Totals) bool, visit func(Item) error) error {
	return v.walk(span{start, end}, &walker{visit: visit, wanted: wanted})
}

type walker struct {
	pages   *pageReader
	visit   func(Item) error
	wanted  func(*Totals) bool // nil for all
	reverse bool

	items  []Item // of the current leaf
	totals Totals // of the current item
}

func (v View) walk(s span, w *walker) (err error) {
	if v.root == nil {
		return nil
	}
	w.pages = v.pages
	defer v.pages.catch(&err)
	return unlessStop(w.walk(v.root, s))
}

func (w *walker) walk(n *node, s span) error {
	if w.wanted != nil && !w.wanted(&n.totals) {
		return nil
	}
	b := w.pages.load(n, s.use())
	if n.level == 0 {
		return w.walkLeaf(n, b, s)
	}
	lo, hi := b.clip(s)
	for step := range hi - lo {
		i := lo + step
		if w.reverse {
			i = hi - 1 - step
		}
		if err := w.walk(b.children[i].node, s.within(i, lo, hi)); err != nil {
			return err
		}
	}
	return nil
}

func (w *walker) walkLeaf(n *node, b *body, s span) error {
	if w.items = b.unpack(w.items[:0], n.first, s, w.pages); w.reverse {
		slices.Reverse(w.items)
	}
	for i := range w.items {
		if w.wanted != nil {
			if w.totals = w.items[i].totals(); !w.wanted(&w.totals) {
				continue
			}
		}
		if err := w.visit(w.items[i]); err != nil {
			return err
		}
	}
	return nil
}

// walkNumbered visits the versions of a history tree that are numbered [from, to).
func (r *pageReader) walkNumbered(n *node, from, to int64, visit func(Version) error) (err error) {
	how := scan
	if from > 0 {
		how = lookup
	}
	b := r.load(n, how)
	if n.level == 0 {
		var v Version
		for c, i := (cursor{leaf: b}), int64(0); err == nil && i < to && c.next(); i++ {
			if i >= from {
				v.decode(b.items[c.versionsAt:])
				err = visit(v)
			}
		}
		return err
	}
	for i := 0; err == nil && to > 0 && i < len(b.children); i++ {
		c := b.children[i]
		if from < c.totals.Keys {
			err = r.walkNumbered(c.node, from, to, visit)
		}
		from, to = from-c.totals.Keys, to-c.totals.Keys
	}
	return err
}
