package mst

import "errors"

// Damage is a node whose page cannot be used. Its parent still has its hash, so a rebuilt page can be checked.
type Damage struct {
	node *node
	body *body // set if the contents were still in memory
	keys span
	// historyOf is set for a node of a history tree, to the key whose history that is. keys then holds history keys.
	historyOf *string
}

// Check reads every page of t, even those that are cached, and calls found for
// each that is damaged. It calls pace before each page. It stops at the first error of either.
func (t Tree) Check(pace func() error, found func(Damage) error) error {
	if t.root == nil {
		return nil
	}
	return checker{t.pages.cache, pace, found}.check(Damage{node: t.root})
}

type checker struct {
	cache *Cache
	pace  func() error
	found func(Damage) error
}

func (c checker) check(d Damage) error {
	n := d.node
	b, stored := c.cache.peek(n)
	if stored {
		if err := c.pace(); err != nil {
			return err
		}
		fromPage, err := c.cache.read(n)
		if errors.Is(err, ErrDamaged) {
			d.body = b
			err = c.found(d)
		}
		if b == nil {
			b = fromPage
		}
		if b == nil || err != nil {
			return err
		}
	}
	for _, below := range d.parts(b) {
		if err := c.check(below); err != nil {
			return err
		}
	}
	return nil
}

// peek returns n's contents if they are in memory, and whether n's page should be readable.
func (c *Cache) peek(n *node) (b *body, stored bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	b = n.body.Load()
	return b, b == nil || n.slot != 0
}

// parts returns a Damage for each child of the node, or each history tree of a leaf, with the keys that it covers.
func (d Damage) parts(b *body) (parts []Damage) {
	if d.node.level > 0 {
		for i, c := range b.children {
			keys := span{c.first, d.keys.end}
			if i+1 < len(b.children) {
				keys.end = b.children[i+1].first
			}
			parts = append(parts, Damage{node: c.node, keys: keys, historyOf: d.historyOf})
		}
	} else if len(b.children) > 0 {
		for _, it := range b.unpack(nil, d.node.first, span{}, nil) {
			if oldest := it.inlineVersions(make([]Version, maxInline))[0]; it.history != nil {
				parts = append(parts, Damage{node: it.history, keys: span{end: historyKey(oldest.Rev, oldest.Op)}, historyOf: &it.key})
			}
		}
	}
	return parts
}

// Span returns the keys whose versions Restore needs. It needs none if the contents are still in memory.
func (d Damage) Span() (start, end string, needed bool) {
	if d.historyOf != nil {
		return *d.historyOf, *d.historyOf + "\x00", d.body == nil
	}
	return d.node.first, d.keys.end, d.body == nil
}

// Readable visits, in order, the versions that the sound pages of t list. It does not wait for a repair.
func (t Tree) Readable(pace func() error, visit func(key string, v Version) error) error {
	from, more := "", true
	ascendTo := func(end string) error {
		err := t.Impatient().Ascend(from, end, func(it Item) error {
			return it.All(func(v Version) error { return visit(it.Key(), v) })
		})
		if errors.Is(err, ErrDamaged) { // A page has failed since it was checked.
			return nil
		}
		return err
	}
	err := t.Check(pace, func(d Damage) (err error) {
		start, end, _ := d.Span()
		if more && from < start {
			err = ascendTo(start)
		}
		from, more = max(from, end), more && end != ""
		return err
	})
	if err != nil || !more {
		return err
	}
	return ascendTo("")
}

// Has reports whether the damaged node may be part of t. It does not wait for a repair.
func (t Tree) Has(d Damage) bool {
	found := false
	err := func() (err error) {
		t = t.Impatient()
		defer t.pages.catch(&err)
		if d.historyOf != nil {
			t.root = t.pages.get(t.root, *d.historyOf, new(path)).history
		}
		n, _ := t.nodeAt(d.node.level, d.node.first)
		found = n != nil && n.pageID() == d.node.pageID()
		return nil
	}()
	return found || err != nil
}

// Collect adds a version of a key in the Span to e, if the node held it. e starts empty.
func (d Damage) Collect(e *Editor, key string, v Version) {
	if t := &d.node.totals; v.Rev < t.MinRev || v.Rev > t.MaxRev { // The file may have other versions, such as a pull's.
		return
	}
	if d.historyOf != nil {
		if key = historyKey(v.Rev, v.Op); key < d.node.first || key >= d.keys.end {
			return
		}
	}
	e.Insert(key, v)
}

// Restore makes the damaged page again from what was collected, under its old ID, so that every tree that shares the node is repaired. It
// returns ErrDamaged if collected does not have the node's hash.
func (cp *Checkpoint) Restore(d Damage, collected Tree) (err error) {
	b := d.body
	if b == nil {
		if collected.root == nil {
			return ErrDamaged
		}
		top := raise(collected.root, d.node.level)
		if top.digest() != d.node.digest() {
			return ErrDamaged
		}
		defer cp.cache.impatient.catch(&err)
		b = cp.cache.impatient.load(top, once)
	}
	for _, c := range b.children {
		cp.add(c.node)
	}
	cp.pages = append(cp.pages, Page{d.node.pageID(), b.encode(d.node, cp.room)})
	return nil
}
