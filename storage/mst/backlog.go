package mst

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// fewChanges is the most versions that a reader collects in a window of its own. For more it uses a shared window.
	fewChanges = 1024
	// largeWindow is the size in bytes above which only one window is filled at a time, to bound memory.
	largeWindow = 1 << 20
	// idleWindowTime is how long a window is kept after its last use.
	idleWindowTime = 30 * time.Second
)

var (
	errManyChanges = errors.New("many changes")
	errWindowKept  = errors.New("another reader has filled the window")
)

// Backlog is View.Replay for readers that take a few versions at a time from a growing tree. If many versions remain, it keeps their sorted
// window for later calls, and readers whose spans overlap share it. All the backlogs of a Cache have one budget (I2).
//
// The trees that it is given may differ only by versions above their highest revision, and by versions that none of their readers asks for.
// The zero Backlog is ready, and it is safe for concurrent use.
type Backlog struct {
	// visits counts the versions looked at.
	visits atomic.Int64
}

// Changes visits a span's versions above the revision after, by revision and operation. end must not be empty. See Stop.
func (b *Backlog) Changes(v View, start, end string, after int64, visit func(Change) error) error {
	newest, visits := v.Totals().MaxRev, 0
	defer func() { b.visits.Add(int64(visits)) }()
	for at := endOf(max(after, 0)); at.compare(endOf(newest)) < 0; {
		w, err := b.windowAfter(v, span{start, end}, at)
		if err != nil {
			return err
		}
		for _, e := range w.above(at) {
			if visits++; e.rev > newest {
				break
			}
			if key, version := w.unpack(e); start <= string(key) && string(key) < end {
				if err := visit(changeOf(key, version)); err != nil {
					return unlessStop(err)
				}
			}
		}
		at = w.through
		w.finished.Store(true)
	}
	return nil
}

// windowAfter returns a window that has the versions of keys that follow at, and perhaps others.
func (b *Backlog) windowAfter(v View, keys span, at position) (*backlogWindow, error) {
	kept, newest := &v.pages.cache.windows, endOf(v.Totals().MaxRev)
	if w := kept.find(b, keys, at); w != nil && w.span == keys {
		return w, nil
	}
	// Try a small private window first, so that a reader with few changes need not search a wider, shared one.
	w := &backlogWindow{window: window{span: keys, after: at, through: newest}, owner: b}
	err := b.fill(v, w, largeWindow, func() error {
		if len(w.entries) > fewChanges || w.through != newest {
			return errManyChanges
		}
		return nil
	})
	if !errors.Is(err, errManyChanges) {
		return w, err
	}
	for {
		if w := kept.find(b, keys, at); w != nil {
			return w, nil
		}
		if w, err := b.fillAndKeep(v, keys, at); !errors.Is(err, errWindowKept) {
			return w, err
		}
	}
}

func (b *Backlog) fillAndKeep(v View, keys span, at position) (*backlogWindow, error) {
	kept, budget := &v.pages.cache.windows, v.pages.cache.windowBudget()
	shared, room := kept.plan(b, keys, budget)
	w, large := &backlogWindow{window: window{span: shared, after: at, through: endOf(v.Totals().MaxRev)}, owner: b}, false
	defer func() {
		if large {
			<-kept.filling
		}
	}()
	err := b.fill(v, w, room, func() error {
		if !large && w.size() > largeWindow {
			kept.filling <- struct{}{}
			if large = true; kept.find(b, keys, at) != nil {
				return errWindowKept
			}
		}
		return nil
	})
	if err == nil {
		kept.add(w, budget)
	}
	return w, err
}

func (b *Backlog) fill(v View, w *backlogWindow, room int, added func() error) error {
	f := windowFiller{window: &w.window, room: room, added: added}
	defer func() { b.visits.Add(int64(f.visits)) }()
	return f.fill(v)
}

// backlogWindow is a window that does not change once it is filled.
type backlogWindow struct {
	window
	owner *Backlog
	// finished says that some reader has reached the end.
	finished atomic.Bool
	expiry   *time.Timer
}

// keptWindows holds the windows of all the backlogs of a cache.
type keptWindows struct {
	// filling is a semaphore for the one large window that may be under way.
	filling chan struct{}

	mu sync.Mutex
	// list has the least recently used first.
	list []*backlogWindow
}

// find returns a window that has the versions of keys that follow at, or nil.
func (k *keptWindows) find(owner *Backlog, keys span, at position) *backlogWindow {
	k.mu.Lock()
	defer k.mu.Unlock()
	for i, w := range slices.Backward(k.list) {
		if w.owner == owner && w.start <= keys.start && keys.end <= w.end && w.after.compare(at) <= 0 && at.compare(w.through) < 0 {
			k.list = append(slices.Delete(k.list, i, i+1), w)
			w.expiry.Reset(idleWindowTime)
			return w
		}
	}
	return nil
}

// plan returns the span and the room of a new window for keys. It widens the span to cover overlapping windows that are being read, since
// one window costs less than several. The more windows are being read, the less room the new one gets.
func (k *keptWindows) plan(owner *Backlog, keys span, budget int) (_ span, room int) {
	k.mu.Lock()
	defer k.mu.Unlock()
	readers := 1
	for _, w := range k.list {
		if w.finished.Load() {
			continue
		}
		if readers++; w.owner == owner && w.start < keys.end && keys.start < w.end {
			keys = span{min(keys.start, w.start), max(keys.end, w.end)}
		}
	}
	return keys, max(budget/(2*readers), minWindowRoom)
}

// add keeps w, in place of the windows that were used least recently if need be.
func (k *keptWindows) add(w *backlogWindow, budget int) {
	k.mu.Lock()
	defer k.mu.Unlock()
	w.expiry = time.AfterFunc(idleWindowTime, func() { k.remove(w) })
	k.list = append(k.list, w)
	first, size := len(k.list)-1, w.size()
	for ; first > 0 && size+k.list[first-1].size() <= budget; first-- {
		size += k.list[first-1].size()
	}
	for _, old := range k.list[:first] {
		old.expiry.Reset(0) // Fire it now: a stopped timer might keep the window in memory.
	}
	k.list = slices.Delete(k.list, 0, first)
}

func (k *keptWindows) remove(w *backlogWindow) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.list = slices.DeleteFunc(k.list, func(kept *backlogWindow) bool { return kept == w })
}
