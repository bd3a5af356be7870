package mst

import (
	"math"
	"slices"
	"sort"
	"strings"
	"sync"
	"sync/atomic"
	"weak"
)

const (
	// fewChanges is how many versions a reader sorts for itself.
	fewChanges = 1024
	// changeSize is what a Change takes in memory, besides its key.
	changeSize = 72
)

// Change is one version of a key.
type Change struct {
	Key string
	Version
}

// window is the versions of a span that come after one and up to another, in order.
type window struct {
	span
	after, through Version
	changes        []Change
}

func endOf(rev int64) Version { return Version{Rev: rev, Op: math.MaxUint32} }

// fill finds the window's versions. The tree is in key order, so that takes a walk
// over all that changed in between. If they take more than room bytes, it lowers
// through until they do not (I2). It returns how many it looked at.
func (w *window) fill(v View, room int) (visits int, err error) {
	size, byVersion := 0, func(a, b Change) int { return a.Compare(b.Version) }
	inWindow := func(t *Totals) bool {
		return endOf(t.MaxRev).Compare(w.after) > 0 && t.MinRev <= w.through.Rev
	}
	err = v.Select(w.start, w.end, inWindow, func(it Item) error {
		from, found, err := it.Search(w.after.Rev, w.after.Op)
		if found {
			from++
		}
		if err != nil {
			return err
		}
		key := strings.Clone(it.key)
		return it.Versions(from, math.MaxInt, func(version Version) error {
			if visits++; version.Compare(w.through) > 0 {
				return Stop
			}
			w.changes = append(w.changes, Change{key, version})
			if size += changeSize + len(key); size > room && len(w.changes) > 1 {
				slices.SortFunc(w.changes, byVersion)
				for last := len(w.changes) - 1; size > room*2/3 && last > 0; last-- {
					size -= changeSize + len(w.changes[last].Key)
					w.changes[last], w.changes = Change{}, w.changes[:last]
				}
				w.through = w.changes[len(w.changes)-1].Version
			}
			return nil
		})
	})
	slices.SortFunc(w.changes, byVersion)
	return visits, err
}

// windowRoom is the memory that one window may take, besides the cache.
func (v View) windowRoom() int { return max(int(v.pages.cache.budget/4), 16*fewChanges*changeSize) }

// Replay visits every version of a span in (after, through], by revision and
// operation. It walks the span once for each window's worth of them. See Stop.
func (v View) Replay(start, end string, after, through int64, visit func(Change) error) error {
	for w := (window{span: span{start, end}, through: endOf(max(after, 0))}); w.through.Compare(endOf(through)) < 0; {
		w.after, w.through, w.changes = w.through, endOf(through), w.changes[:0]
		if _, err := w.fill(v, v.windowRoom()); err != nil {
			return err
		}
		for _, c := range w.changes {
			if err := visit(c); err != nil {
				return unlessStop(err)
			}
		}
	}
	return nil
}

// Backlog is Replay for readers that take a few versions at a time from a growing
// tree. Where many follow, it keeps the windows that it has filled for later calls.
//
// The trees that it is given may differ only by versions above their highest
// revision, and by versions that none of their readers asks for. The zero
// Backlog is ready, and it is safe for concurrent use.
type Backlog struct {
	mu sync.Mutex
	// windows are the last few that were filled, newest first.
	windows [4]weak.Pointer[window]
	// inUse keeps a window from the garbage collector for a cycle after each read.
	inUse sync.Pool
	// visits counts the versions looked at.
	visits atomic.Int64
}

// Changes visits the versions above after of a span that has both bounds, by revision and operation. See Stop.
func (b *Backlog) Changes(v View, start, end string, after int64, visit func(Change) error) error {
	keys, newest := span{start, end}, endOf(v.Totals().MaxRev)
	for at := endOf(max(after, 0)); at.Compare(newest) < 0; {
		w, err := b.windowAfter(v, keys, at)
		if err != nil {
			return err
		}
		for _, c := range w.changes[sort.Search(len(w.changes), func(i int) bool { return w.changes[i].Compare(at) > 0 }):] {
			if b.visits.Add(1); c.Rev > newest.Rev {
				return nil
			}
			if start <= c.Key && c.Key < end {
				if err := visit(c); err != nil {
					return unlessStop(err)
				}
			}
		}
		at = w.through
	}
	return nil
}

// windowAfter returns a window that has the versions of keys that follow at, and perhaps others.
func (b *Backlog) windowAfter(v View, keys span, at Version) (*window, error) {
	if w := b.kept(keys, at); w != nil {
		return w, nil
	}
	w := &window{span: keys, after: at, through: endOf(v.Totals().MaxRev)}
	visits, err := w.fill(v, v.windowRoom()/len(b.windows))
	if b.visits.Add(int64(visits)); err == nil && len(w.changes) > fewChanges {
		b.mu.Lock()
		defer b.mu.Unlock()
		copy(b.windows[1:], b.windows[:])
		b.windows[0] = weak.Make(w)
		b.inUse.Put(w)
	}
	return w, err
}

func (b *Backlog) kept(keys span, at Version) *window {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, kept := range b.windows {
		if w := kept.Value(); w != nil && w.start <= keys.start && keys.end <= w.end && w.after.Compare(at) <= 0 && at.Compare(w.through) < 0 {
			b.inUse.Put(w)
			return w
		}
	}
	return nil
}
