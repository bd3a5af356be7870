package mst

// Totals sums up every item. It reads no page.
func (v View) Totals() Totals { return v.pages.totals(v.root, span{}) }

// SpanTotals sums up the items of a span. It reads only the pages at the span's two edges.
func (v View) SpanTotals(start, end string) (_ Totals, err error) {
	defer v.pages.catch(&err)
	return v.pages.totals(v.root, span{start, end}), nil
}

func (r *pageReader) totals(n *node, s span) (t Totals) {
	switch {
	case n == nil:
		return t
	case s.end == "" && s.start <= n.first:
		return n.totals
	}
	b := r.load(n, lookup)
	if n.level == 0 {
		return b.leafTotals(n.first, s)
	}
	for lo, hi := b.clip(s); lo < hi; lo, s.start = lo+1, "" {
		part := r.totals(b.children[lo].node, s.within(lo, lo, hi))
		t.add(&part)
	}
	return t
}

// CountAt returns how many keys of a span were live at rev. Beyond the span's
// two edges it reads only the subtrees that changed both before and after rev.
func (v View) CountAt(start, end string, rev int64) (_ int64, err error) {
	defer v.pages.catch(&err)
	return v.pages.countAt(v.root, span{start, end}, rev), nil
}

func (r *pageReader) countAt(n *node, s span, rev int64) (count int64) {
	switch {
	case n == nil || n.totals.MinRev > rev:
		return 0
	case n.totals.MaxRev <= rev:
		return r.totals(n, s).Live
	}
	b := r.load(n, s.use())
	if n.level > 0 {
		for lo, hi := b.clip(s); lo < hi; lo, s.start = lo+1, "" {
			count += r.countAt(b.children[lo].node, s.within(lo, lo, hi), rev)
		}
		return count
	}
	it := Item{pages: r}
	for c, end := b.bounds(n.first, s); c.end < end && c.next(); {
		c.read(&it)
		if v, ok, err := it.At(rev); err != nil {
			panic(readFailure{err})
		} else if ok && v.Kind != Tombstone {
			count++
		}
	}
	return count
}

// KeyAfter returns the key that has n keys of a span below it, or "" if the span has no more than n.
// It reads only the pages on the way to that key and to the span's edges.
func (v View) KeyAfter(start, end string, n int64) (key string, err error) {
	defer v.pages.catch(&err)
	if n >= v.pages.totals(v.root, span{start, end}).Keys {
		return "", nil
	}
	at, s, n := v.leafAt(span{start, end}, n, func(t Totals) int64 { return t.Keys })
	return v.pages.load(at, lookup).unpack(nil, at.first, s, nil)[n].key, nil
}

// Middle returns the key that divides the bytes of a span most evenly into
// the items below it and the rest. Neither part is empty; it returns "" for a
// span of fewer than two keys.
func (v View) Middle(start, end string) (middle string, err error) {
	defer v.pages.catch(&err)
	total := v.pages.totals(v.root, span{start, end})
	if total.Keys < 2 {
		return "", nil
	}
	n, _, left := v.leafAt(span{start, end}, total.Bytes/2, func(t Totals) int64 { return t.Bytes })
	// The result is the first key, other than the lowest, whose middle lies at or past half of the bytes; or else the last key.
	from := max(start, n.first)
	below := v.pages.totals(v.root, span{start, from}).Keys
	if from == "" {
		below = 0
	}
	err = v.Ascend(from, end, func(it Item) error {
		size := it.totals().Bytes
		if middle = it.key; below > 0 && left*2 <= size {
			return Stop
		}
		left, below = left-size, below+1
		return nil
	})
	return middle, err
}

// leafAt goes down to the leaf at an offset into a span, counted in the units of measure. It also returns the span narrowed on the way, and
// the offset into that leaf's part of it.
func (v View) leafAt(s span, offset int64, measure func(Totals) int64) (*node, span, int64) {
	n := v.root
	for n.level > 0 {
		b := v.pages.load(n, lookup)
		lo, hi := b.clip(s)
		i := lo
		for ; i < hi-1; i++ {
			size := measure(v.pages.totals(b.children[i].node, s.within(i, lo, hi)))
			if offset < size {
				break
			}
			offset -= size
		}
		n, s = b.children[i].node, s.within(i, lo, hi)
	}
	return n, s, offset
}
