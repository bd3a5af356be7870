package keyspace

import (
	"context"
	"maps"
	"math"
	"sync"
	"time"

	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// holdLimit is how long watchers can keep compacted history from being removed.
	holdLimit = 30 * time.Second
	// holdCallTimeout is how long a node that does not answer delays HoldHistory.
	holdCallTimeout = time.Second
)

// historyHolds records how far each node's watchers have read, so that sweeps keep the history that they have yet to read (R9).
type historyHolds struct {
	node *node
	room Room

	mu      sync.Mutex
	byStore map[wire.StoreID]revisionAt
}

// revisionAt is a revision, and when it was learned.
type revisionAt struct {
	revision int64
	at       time.Time
}

// HoldHistory asks every node, since any may come to lead a range, not to remove
// the changes after a revision yet. It replaces this node's last request, and
// expires after holdLimit. A node that misses one request gets the next.
func (h *historyHolds) HoldHistory(ctx context.Context, after int64) {
	ctx, cancel := context.WithTimeout(ctx, holdCallTimeout)
	defer cancel()
	var calls sync.WaitGroup
	for _, store := range h.node.stores() {
		calls.Go(func() {
			_, _ = holdRPC(ctx, h.node, store, &wire.HoldRequest{StoreId: uint64(h.node.id), After: after})
		})
	}
	calls.Wait()
}

func (h *historyHolds) set(store wire.StoreID, after int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.byStore[store] = revisionAt{after, time.Now()}
}

// heldAfter returns the highest compaction point that may be swept: the last revision that all nodes' watchers have read.
// Sweeping one further would remove the previous values of their next events. Holds are ignored while any store is full.
func (h *historyHolds) heldAfter() int64 {
	lowest := int64(math.MaxInt64)
	for _, store := range h.node.stores() {
		if full, _ := h.room(store); full {
			return lowest
		}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	maps.DeleteFunc(h.byStore, func(_ wire.StoreID, hold revisionAt) bool { return time.Since(hold.at) >= holdLimit })
	for _, hold := range h.byStore {
		lowest = min(lowest, hold.revision)
	}
	return lowest
}
