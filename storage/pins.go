package storage

import (
	"math"
	"time"

	"github.com/flotilla-kv/flotilla/storage/mst"
)

// pin keeps on disk what a reader needs. Engine.mu guards it.
type pin struct {
	// No record is purged that a view with this serial number, or a later one, can read.
	serial uint64
	// No page of these trees is purged.
	trees   []mst.Tree
	expires time.Time // zero for never
}

// newPin returns a pin that holds nothing yet. A ttl of zero is no limit.
func (e *Engine) newPin(ttl time.Duration) *pin {
	p := &pin{serial: math.MaxUint64}
	if ttl > 0 {
		p.expires = time.Now().Add(ttl)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.pins[p] = struct{}{}
	return p
}

func (e *Engine) unpin(p *pin) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.pins, p)
}

// Pin keeps the view readable until release is called or ttl has passed (A1).
// Meanwhile no range's removed records leave the disk, so pin only while
// reading. To renew a pin, take another and release the first.
func (v *View) Pin(ttl time.Duration) (release func()) {
	e := v.replica.engine
	p := &pin{serial: v.serial, trees: v.trees(), expires: time.Now().Add(ttl)}
	e.mu.Lock()
	defer e.mu.Unlock()
	if v.replica.latest == v {
		p.serial = e.serial
	}
	e.pins[p] = struct{}{}
	return func() { e.unpin(p) }
}

// PinIndex keeps the view's index readable for ttl, but not its records.
func (v *View) PinIndex(ttl time.Duration) {
	e := v.replica.engine
	p := e.newPin(ttl)
	e.mu.Lock()
	defer e.mu.Unlock()
	p.trees = v.trees()
}

// pinLatest returns the state of every initialized replica, and a pin of their indexes.
func (e *Engine) pinLatest() ([]*View, *pin) {
	p := e.newPin(0)
	e.mu.Lock()
	defer e.mu.Unlock()
	views := e.holders().views
	for _, v := range views {
		p.trees = append(p.trees, v.trees()...)
	}
	return views, p
}

// pinned returns the lowest serial number that is pinned, and the pinned trees. The caller holds Engine.mu for writing.
func (e *Engine) pinned(now time.Time) (oldest uint64, trees []mst.Tree) {
	oldest = math.MaxUint64
	for p := range e.pins {
		if !p.expires.IsZero() && now.After(p.expires) {
			delete(e.pins, p)
		} else {
			oldest, trees = min(oldest, p.serial), append(trees, p.trees...)
		}
	}
	return oldest, trees
}

// treesInUse returns every tree in memory whose pages must stay.
func (e *Engine) treesInUse() (latest, detached, pinned []mst.Tree) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, r := range e.replicas {
		if r.latest != nil {
			latest = append(latest, r.latest.trees()...)
		}
	}
	for _, t := range e.detached {
		detached = append(detached, t.tree)
	}
	_, pinned = e.pinned(time.Now())
	return latest, detached, pinned
}
