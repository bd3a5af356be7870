package watch

import "math/rand/v2"

// group is the watchers of one span, and a node of the index.
type group struct {
	span     span
	watchers map[*watcher]struct{}
	// matched collects the changes to the span during one call of fanOut.
	matched chunk

	priority    uint64
	left, right *group
	// maxEnd is the highest span end in this subtree.
	maxEnd string
}

// index finds the watchers of a key. Single keys are looked up in the map. Wider
// spans are also in an interval tree, which is a treap ordered by span.
type index struct {
	root   *group
	groups map[span]*group
}

// add inserts w, and reports whether it is the first watcher of its span.
func (x *index) add(w *watcher) bool {
	g, known := x.groups[w.span]
	if !known {
		g = &group{span: w.span, watchers: map[*watcher]struct{}{}, priority: rand.Uint64(), maxEnd: w.span.end}
		x.groups[w.span] = g
		if !w.span.isOneKey() {
			low, high := x.root.split(w.span)
			x.root = merge(merge(low, g), high)
		}
	}
	g.watchers[w] = struct{}{}
	return !known
}

// remove deletes w, and reports whether it was the last watcher of its span.
func (x *index) remove(w *watcher) bool {
	g := x.groups[w.span]
	delete(g.watchers, w)
	if len(g.watchers) > 0 {
		return false
	}
	delete(x.groups, w.span)
	if !w.span.isOneKey() {
		x.root = x.root.without(w.span)
	}
	return true
}

// stab visits the groups whose span holds key.
func (x *index) stab(key []byte, visit func(*group)) {
	one := oneKey(key)
	if g := x.groups[one]; g != nil {
		visit(g)
	}
	x.root.stab(one.start, visit)
}

func (g *group) stab(key string, visit func(*group)) {
	for ; g != nil && before(key, g.maxEnd); g = g.right {
		g.left.stab(key, visit)
		if key < g.span.start {
			return
		}
		if before(key, g.span.end) {
			visit(g)
		}
	}
}

// split returns the groups ordered before at, and the rest.
func (g *group) split(at span) (low, high *group) {
	if g == nil {
		return nil, nil
	}
	if g.span.compare(at) < 0 {
		g.right, high = g.right.split(at)
		return g.refreshed(), high
	}
	low, g.left = g.left.split(at)
	return low, g.refreshed()
}

func merge(low, high *group) *group {
	switch {
	case low == nil:
		return high
	case high == nil:
		return low
	case low.priority > high.priority:
		low.right = merge(low.right, high)
		return low.refreshed()
	}
	high.left = merge(low, high.left)
	return high.refreshed()
}

func (g *group) without(s span) *group {
	switch order := s.compare(g.span); {
	case order == 0:
		return merge(g.left, g.right)
	case order < 0:
		g.left = g.left.without(s)
	default:
		g.right = g.right.without(s)
	}
	return g.refreshed()
}

func (g *group) refreshed() *group {
	g.maxEnd = g.span.end
	for _, child := range [...]*group{g.left, g.right} {
		if child != nil {
			g.maxEnd = laterEnd(g.maxEnd, child.maxEnd)
		}
	}
	return g
}
