package watch

import (
	"context"
	"math"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
)

const (
	// holdInterval is how often the hub says what history its watchers still need.
	holdInterval = 500 * time.Millisecond
	// holdTimeout is how long the first watcher waits for the other nodes to hear of it.
	holdTimeout = 100 * time.Millisecond
)

// holdHistory keeps compaction from overtaking the watchers. If the node is
// paused or cut off, its last word stands, and they get every event on its return.
func (h *Hub) holdHistory(ctx context.Context) {
	for {
		select {
		case <-h.watched:
		case <-ctx.Done():
			return
		}
		for after := h.needed(); after != NothingNeeded && ctx.Err() == nil; after = h.needed() {
			h.source.HoldHistory(ctx, after)
			h.holding.Store(true)
			h.held.Raise()
			wait.Sleep(ctx, holdInterval)
		}
		h.holding.Store(false)
		// Also when the node stops, or the others would wait for it.
		last, cancel := context.WithTimeout(context.WithoutCancel(ctx), holdTimeout)
		h.source.HoldHistory(last, NothingNeeded)
		cancel()
	}
}

// NothingNeeded is the revision that a node without watchers holds history after.
const NothingNeeded = math.MaxInt64

// needed returns the revision after which some watcher has yet to read.
func (h *Hub) needed() int64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.stats.Watchers == 0 {
		return NothingNeeded
	}
	after := int64(NothingNeeded - 1)
	if h.stats.Live > 0 {
		after = h.revision
	}
	if h.stats.Live == h.stats.Watchers {
		return after
	}
	for s := range h.streams {
		if s.sendingFor() < longStall {
			for _, w := range s.watchers {
				if w.phase != ended {
					after = min(after, h.position(w))
				}
			}
		}
	}
	return after
}

// awaitHold returns once the other nodes know that this one has watchers, or soon.
func (h *Hub) awaitHold(ctx context.Context) {
	if held := h.held.Next(); !h.holding.Load() {
		select {
		case <-held:
		case <-time.After(holdTimeout):
		case <-ctx.Done():
		}
	}
}
