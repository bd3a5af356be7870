package antientropy

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	announceInterval = time.Second
	// checkPinTTL keeps a check entry's index readable long enough for gossip to report a mismatch, and for the differing keys to be found.
	checkPinTTL = 15 * time.Second
)

// announcer is the store's gossip.Listener. It supplies the roots that this
// store announces, and tells the comparer when another store announces a different one.
type announcer struct {
	store    *raftstore.Store
	comparer *comparer

	mu    sync.Mutex
	roots map[wire.RangeID][]*wire.AnnouncedRoot
}

// run keeps the roots current. A replica announces its root at its last check entry, and its present root if it is idle. The present root
// of a busy range would cost much hashing, and no other replica would announce that index (A3).
func (a *announcer) run(ctx context.Context) {
	var lastApplied map[wire.RangeID]uint64
	var cached map[*storage.View]*wire.AnnouncedRoot // saves hashing an idle range's state each time
	for wait.Sleep(ctx, announceInterval) {
		applied, roots := map[wire.RangeID]uint64{}, map[wire.RangeID][]*wire.AnnouncedRoot{}
		used := make(map[*storage.View]*wire.AnnouncedRoot, len(cached))
		add := func(id wire.RangeID, view *storage.View) {
			if used[view] = cached[view]; used[view] == nil {
				root := view.Root()
				used[view] = &wire.AnnouncedRoot{RangeId: uint64(id), Index: view.State().AppliedIndex, Root: root[:]}
			}
			roots[id] = append(roots[id], used[view])
		}
		for _, r := range a.store.Replicas() {
			id, view := r.RangeID(), soundView(r.Storage())
			if view == nil || ctx.Err() != nil {
				continue
			}
			check := r.LastCheck()
			if check != nil {
				if cached[check] == nil && len(check.State().Desc.Replicas) > 1 {
					check.PinIndex(checkPinTTL)
				}
				add(id, check)
			}
			if applied[id] = view.State().AppliedIndex; applied[id] == lastApplied[id] && view != check {
				add(id, view)
			}
		}
		lastApplied, cached = applied, used
		a.mu.Lock()
		a.roots = roots
		a.mu.Unlock()
	}
}

func (a *announcer) Roots() []*wire.AnnouncedRoot {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Concat(slices.Collect(maps.Values(a.roots))...)
}

func (a *announcer) Heard(_ wire.StoreID, heard []*wire.AnnouncedRoot) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, other := range heard {
		id := wire.RangeID(other.RangeId)
		for _, own := range a.roots[id] {
			if own.Index == other.Index && !bytes.Equal(own.Root, other.Root) {
				a.comparer.mismatches.update(id, func(index *uint64) { *index = own.Index })
			}
		}
	}
}

// Died wakes the quiescent followers of the dead store, so that they elect a new leader.
func (a *announcer) Died(store wire.StoreID) {
	for _, r := range a.store.Replicas() {
		if r.Leadership().Leader == store {
			r.Wake()
		}
	}
}
