package watch

import (
	"context"
	"math"
	"sync/atomic"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
)

const (
	// holdInterval is how often a node renews its hold.
	holdInterval = 500 * time.Millisecond
	// holdTimeout bounds the wait for the other nodes to learn of a new or released hold.
	holdTimeout = 100 * time.Millisecond
)

// NothingNeeded is the argument of HoldHistory that releases a node's hold.
const NothingNeeded = math.MaxInt64

// historyHold keeps compaction from overtaking this node's watchers (R9). If the node is
// paused or cut off, its last hold stays in force, so they get every event when it returns.
type historyHold struct {
	source       Source
	watcherAdded wait.Bell
	// active is true once the hold has been sent to the other nodes, until it is released. renewed is raised at each renewal.
	active  atomic.Bool
	renewed wait.Signal
}

// run renews the hold for as long as needed returns a revision.
func (h *historyHold) run(ctx context.Context, needed func() int64) {
	for wait.For(ctx, h.watcherAdded) {
		for after := needed(); after != NothingNeeded && ctx.Err() == nil; after = needed() {
			h.source.HoldHistory(ctx, after)
			h.active.Store(true)
			h.renewed.Raise()
			wait.Sleep(ctx, holdInterval)
		}
		h.active.Store(false)
		// Release the hold even during shutdown, or compaction would wait for it to expire.
		last, cancel := context.WithTimeout(context.WithoutCancel(ctx), holdTimeout)
		h.source.HoldHistory(last, NothingNeeded)
		cancel()
	}
}

// await returns once the hold is active, or after holdTimeout.
func (h *historyHold) await(ctx context.Context) {
	if renewed := h.renewed.Next(); !h.active.Load() {
		wait.AtMost(ctx, holdTimeout, renewed)
	}
}

// oldestNeeded returns the revision after which watchers still need history. Stalled streams do not count.
func (h *Hub) oldestNeeded() int64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.memory.watcherCount == 0 {
		return NothingNeeded
	}
	after := int64(NothingNeeded - 1)
	if h.synced.count > 0 {
		after = h.revision
	}
	if h.synced.count == h.memory.watcherCount {
		return after
	}
	for s := range h.streams {
		if s.sendingFor() < longStall {
			for _, w := range s.watchers {
				if w.phase != ended {
					after = min(after, h.queuedThrough(w))
				}
			}
		}
	}
	return after
}
