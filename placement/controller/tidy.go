package controller

import (
	"context"
	"sync"
	"time"

	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/wire"
)

// retireDelay lets the answer to a removal reach a node that asked for its own.
const retireDelay = 500 * time.Millisecond

// chores is what a reign has asked of one node, besides changes to ranges.
type chores struct {
	busy bool
	// retired counts the stores that the node has been told to retire.
	retired int
}

// tidy tells each node which replicas to delete and which stores to retire.
func (r *reign) tidy(members roster, reports []*wire.NodeReport, ranges []*placement.Range) {
	var removed, replaced []uint64
	for _, m := range members {
		switch store := wire.StoreID(m.StoreId); {
		case m.State != wire.Member_REMOVED || time.Since(r.removedAt[store]) < retireDelay:
		case members.replaced(store):
			replaced = append(replaced, m.StoreId)
		default:
			removed = append(removed, m.StoreId)
		}
	}
	garbage := placement.Garbage(reports, ranges, sync.OnceValue(r.absorbed))
	for _, report := range reports {
		store := wire.StoreID(report.StoreId)
		r.assign(store, &wire.PlacementOrder{Garbage: garbage[store], RemovedStores: removed, ReplacedStores: replaced})
	}
}

// absorbed returns the last descriptor of each range that was merged away, or none if it cannot now.
func (r *reign) absorbed() map[wire.RangeID]*wire.Descriptor {
	state := r.state()
	if state == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(r.ctx, reportTimeout)
	defer cancel()
	merges, _ := state.Merges(ctx) // The next round asks again.
	last := map[wire.RangeID]*wire.Descriptor{}
	for _, merge := range merges {
		last[merge.Participants[1].ID()] = merge.Participants[1]
	}
	return last
}

// assign sends a node its chores, if there is anything new and it is not busy with earlier ones.
func (r *reign) assign(store wire.StoreID, order *wire.PlacementOrder) {
	retired := len(order.RemovedStores) + len(order.ReplacedStores)
	r.mu.Lock()
	if r.chores[store] == nil {
		r.chores[store] = &chores{}
	}
	c := r.chores[store]
	send := !c.busy && (len(order.Garbage) > 0 || c.retired != retired)
	c.busy = c.busy || send
	r.mu.Unlock()
	if !send {
		return
	}
	r.spawn(func() {
		err := r.order(r.ctx, store, order)
		r.mu.Lock()
		defer r.mu.Unlock()
		if c.busy = false; err == nil {
			c.retired = retired
		} else {
			r.opts.Log.Debug("node did not tidy up", "store", store, "error", err)
		}
	})
}
