package controller

import (
	"context"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// recentlyUpFor is how long a node that has come back is given no leaders, since it may fail again.
const recentlyUpFor = 3 * time.Second

// observer turns the nodes' reports into the input of a plan.
type observer struct {
	nodes    *Surveyor
	executor *executor
	config   config.Ranges

	mu       sync.Mutex
	liveness map[wire.StoreID]liveness
}

// liveness is whether a store answers, and when that last changed.
type liveness struct {
	up    bool
	since time.Time
}

// observe surveys all nodes. first is range 1's state.
func (o *observer) observe(ctx context.Context, first *statemachine.State) (placement.Cluster, []*wire.NodeReport) {
	members := memberList(first.Members())
	var cluster placement.Cluster
	cluster.Replicas, cluster.SplitSize = rangeSettings(o.config, first)
	// List the running actions before the survey. One that ends meanwhile may not show in the reports, and would be planned again.
	running := o.executor.runningActions()
	reports := o.nodes.reports(ctx, reportTimeout, o.nodes.allStores(), &wire.ReportRequest{AllRanges: true, SplitSize: cluster.SplitSize})
	cluster.Ranges = placement.Ranges(reports, nil)
	o.executor.annotate(cluster.Ranges, running)

	stores := placement.Stores(cluster.Ranges)
	for _, m := range members {
		if m.State != wire.Member_REMOVED && !slices.Contains(stores, wire.StoreID(m.StoreId)) {
			stores = append(stores, wire.StoreID(m.StoreId))
		}
	}
	slices.Sort(stores)
	for _, store := range stores {
		cluster.Nodes = append(cluster.Nodes, o.describeNode(store, members, placement.ReportFrom(reports, store)))
	}
	return cluster, reports
}

// describeNode updates a store's liveness, and returns the node as Plan sees it. report is nil if the node did not answer.
func (o *observer) describeNode(store wire.StoreID, members memberList, report *wire.NodeReport) placement.Node {
	o.mu.Lock()
	defer o.mu.Unlock()
	up := report != nil && !report.Stopping
	if last, known := o.liveness[store]; !known && up {
		o.liveness[store] = liveness{up: true}
	} else if !known || last.up != up {
		o.liveness[store] = liveness{up: up, since: time.Now()}
	}
	node := placement.Node{
		Store:       store,
		Zone:        members.find(store).GetZone(),
		Leaving:     members.leaving(store),
		Full:        slices.Contains(report.GetAlarms(), pb.AlarmType_NOSPACE),
		Capacity:    report.GetCapacity(),
		Unreachable: report.GetUnreachableStores(),
	}
	switch lasted := time.Since(o.liveness[store].since); {
	case up:
		node.RecentlyUp = lasted < recentlyUpFor
	case lasted < o.config.DeadAfter:
		node.Health = placement.Silent
	default:
		node.Health = placement.Dead
	}
	return node
}
