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
	// holdCallTimeout is how long a node that does not answer delays the next round of holds.
	holdCallTimeout = time.Second
)

// HoldHistory asks every node, since any may come to lead a range, not to remove
// the changes after a revision yet. It replaces this node's last request, and
// lapses after holdLimit. A node that misses it hears the next.
func (k *Keyspace) HoldHistory(ctx context.Context, after int64) {
	ctx, cancel := context.WithTimeout(ctx, holdCallTimeout)
	defer cancel()
	var calls sync.WaitGroup
	for _, store := range append(k.peers.Stores(), k.self) {
		if peer, err := k.peer(store); err == nil {
			calls.Go(func() { _, _ = peer.Hold(ctx, &wire.HoldRequest{StoreId: uint64(k.self), After: after}) })
		}
	}
	calls.Wait()
}

func (s *service) Hold(_ context.Context, request *wire.HoldRequest) (*wire.HoldResponse, error) {
	s.k.holds.set(wire.StoreID(request.StoreId), request.After, time.Now())
	return &wire.HoldResponse{}, nil
}

// holds is how far each node's watchers have read.
type holds struct {
	mu      sync.Mutex
	byStore map[wire.StoreID]revisionAt
}

// revisionAt is a revision, and when it was learned.
type revisionAt struct {
	revision int64
	at       time.Time
}

func (h *holds) set(store wire.StoreID, after int64, now time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.byStore == nil {
		h.byStore = map[wire.StoreID]revisionAt{}
	}
	h.byStore[store] = revisionAt{after, now}
}

// lowest returns the highest compaction point whose history no watcher needs.
// One that has yet to read the point itself would lose its previous values.
func (h *holds) lowest(now time.Time) int64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	maps.DeleteFunc(h.byStore, func(_ wire.StoreID, hold revisionAt) bool { return now.Sub(hold.at) >= holdLimit })
	lowest := int64(math.MaxInt64)
	for _, hold := range h.byStore {
		lowest = min(lowest, hold.revision)
	}
	return lowest
}

// sweepQueue is the compaction points that wait for watchers to pass them.
type sweepQueue struct {
	waiting []revisionAt
	// newest is the last point added, and due the last that has left the queue.
	newest, due int64
}

func (q *sweepQueue) add(point int64, now time.Time) {
	if point > q.newest {
		q.waiting, q.newest = append(q.waiting, revisionAt{point, now}), point
	}
}

// next returns the newest point that is no longer held, or has been for too long.
func (q *sweepQueue) next(held int64, now time.Time) int64 {
	for len(q.waiting) > 0 && (q.waiting[0].revision <= held || now.Sub(q.waiting[0].at) >= holdLimit) {
		q.due, q.waiting = q.waiting[0].revision, q.waiting[1:]
	}
	return q.due
}
