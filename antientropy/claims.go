package antientropy

import (
	"bytes"
	"context"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// claimInterval is how often a store brings its claims up to date.
const claimInterval = time.Second

// claims is the roots that this store announces, by range. It is replaced, never changed.
type claims map[wire.RangeID][]*wire.RootClaim

// announce keeps the claims current. A replica claims its root at its last check
// entry, and its present root if it is at rest: the present root of a busy range
// would cost much hashing, and no other replica would have that index (A3).
func (s *Service) announce(ctx context.Context) {
	var before map[wire.RangeID]uint64
	// made spares an idle range the hashing of its state each time.
	var made map[*storage.View]*wire.RootClaim
	for wait.Sleep(ctx, claimInterval) {
		applied, byRange := map[wire.RangeID]uint64{}, claims{}
		kept := make(map[*storage.View]*wire.RootClaim, len(made))
		claim := func(id wire.RangeID, view *storage.View) {
			if kept[view] = made[view]; kept[view] == nil {
				kept[view] = claimOf(view)
			}
			byRange[id] = append(byRange[id], kept[view])
		}
		for _, r := range s.store.Replicas() {
			id, view := r.RangeID(), soundView(r.Storage())
			if view == nil || ctx.Err() != nil {
				continue
			}
			check := r.LastCheck()
			if check != nil {
				claim(id, check)
			}
			if applied[id] = view.State().AppliedIndex; applied[id] == before[id] && view != check {
				claim(id, view)
			}
		}
		before, made = applied, kept
		s.claims.Store(&byRange)
	}
}

func claimOf(view *storage.View) *wire.RootClaim {
	root, state := view.Root(), view.State()
	return &wire.RootClaim{RangeId: state.Desc.RangeId, Index: state.AppliedIndex, Root: root[:]}
}

// listener is the service as gossip sees it.
type listener struct{ *Service }

func (l listener) Claims() (all []*wire.RootClaim) {
	for _, own := range *l.claims.Load() {
		all = append(all, own...)
	}
	return all
}

func (l listener) Heard(_ wire.StoreID, heard []*wire.RootClaim) {
	byRange := *l.claims.Load()
	for _, other := range heard {
		id := wire.RangeID(other.RangeId)
		for _, own := range byRange[id] {
			if own.Index == other.Index && !bytes.Equal(own.Root, other.Root) {
				l.care(id, func(c *rangeCare) { c.suspect = own.Index })
			}
		}
	}
}

func (l listener) Died(store wire.StoreID) {
	for _, r := range l.store.Replicas() {
		if r.Leadership().Leader == store {
			r.Wake()
		}
	}
}
