package controller

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/wire"
)

// retireDelay lets a node that asked for its own removal get the reply before the others disconnect it.
const retireDelay = 500 * time.Millisecond

// cleaner finishes the removal of members, and has nodes delete the replicas that no range needs.
type cleaner struct {
	leader *leaderState
	nodes  *Surveyor
	// Only the control loop uses removedAt.
	removedAt map[wire.StoreID]time.Time

	mu       sync.Mutex
	progress map[wire.StoreID]cleanupProgress
}

// cleanupProgress tracks the cleanup orders to one node.
type cleanupProgress struct {
	inFlight bool
	// retired counts the stores that the node has retired.
	retired int
}

// finishRemovals marks the leaving members that hold no replica as removed. It does nothing while any range
// lacks a leader, because only a leader is sure to report the range's current descriptor.
func (c *cleaner) finishRemovals(members memberList, cluster placement.Cluster) {
	for _, node := range cluster.Nodes {
		if !node.Leaving || members.find(node.Store).GetState() == wire.Member_REMOVED || !placement.Whole(cluster.Ranges) {
			continue
		}
		needed := slices.ContainsFunc(cluster.Ranges, func(rng *placement.Range) bool {
			move, _ := rng.Running.(placement.Move)
			return rng.Leader == 0 || rng.Desc.On(node.Store) != nil || move.To == node.Store
		})
		if !needed && c.leader.setMemberState(c.leader.ctx, members, node.Store, wire.Member_REMOVED) == nil {
			c.removedAt[node.Store] = time.Now()
		}
	}
}

// sendOrders tells each node which replicas to delete, and which stores to retire. A node refuses connections from a retired store.
func (c *cleaner) sendOrders(members memberList, reports []*wire.NodeReport, ranges []*placement.Range) {
	var removed, replaced []uint64
	for _, m := range members {
		switch store := wire.StoreID(m.StoreId); {
		case m.State != wire.Member_REMOVED || time.Since(c.removedAt[store]) < retireDelay:
		case members.replaced(store):
			replaced = append(replaced, m.StoreId)
		default:
			removed = append(removed, m.StoreId)
		}
	}
	garbage := placement.Garbage(reports, ranges, sync.OnceValue(c.mergedRanges))
	for _, report := range reports {
		store := wire.StoreID(report.StoreId)
		c.send(store, &wire.PlacementOrder{Garbage: garbage[store], RemovedStores: removed, ReplacedStores: replaced})
	}
}

// mergedRanges returns the last descriptor of each range that was merged into its neighbor.
func (c *cleaner) mergedRanges() map[wire.RangeID]*wire.Descriptor {
	state := c.leader.state()
	if state == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(c.leader.ctx, reportTimeout)
	defer cancel()
	merges, _ := state.Merges(ctx) // The next round asks again.
	last := map[wire.RangeID]*wire.Descriptor{}
	for _, merge := range merges {
		last[merge.Participants[1].ID()] = merge.Participants[1]
	}
	return last
}

// send sends an order in the background, unless it has nothing new or the node is busy with the last one.
func (c *cleaner) send(store wire.StoreID, order *wire.PlacementOrder) {
	c.mu.Lock()
	defer c.mu.Unlock()
	before, retired := c.progress[store], len(order.RemovedStores)+len(order.ReplacedStores)
	if before.inFlight || len(order.Garbage) == 0 && before.retired == retired {
		return
	}
	c.progress[store] = cleanupProgress{inFlight: true}
	c.leader.tasks.Go(func() {
		if err := c.nodes.sendOrder(c.leader.ctx, store, order); err != nil {
			c.leader.log.Debug("a cleanup order failed", "store", store, "error", err)
			retired = before.retired
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		c.progress[store] = cleanupProgress{retired: retired}
	})
}
