package controller

import (
	"cmp"
	"context"
	"errors"
	"strconv"
	"sync/atomic"

	"github.com/dustin/go-humanize"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// Agent reports on this node, and executes orders on its replicas.
type Agent struct {
	opts Options
	// activity returns what the executor is doing, if this node leads range 1.
	activity func() map[uint64]string
	stopping atomic.Bool
}

// Report describes this node and its replicas.
func (a *Agent) Report(ctx context.Context, req *wire.ReportRequest) (*wire.NodeReport, error) {
	report := &wire.NodeReport{StoreId: uint64(a.opts.Store.ID()), Stopping: a.stopping.Load()}
	if req.RangeId == 0 { // Skipped for a report on one range: a move asks for those often, and Alarms visits every range.
		report.Alarms = a.opts.Alarms()
		for _, store := range a.opts.Peers.Stores() {
			if !a.opts.Peers.Up(store) {
				report.UnreachableStores = append(report.UnreachableStores, uint64(store))
			}
		}
	}
	var statuses []*wire.ReplicaStatus
	if req.AllRanges {
		report.Capacity = a.opts.Capacity()
		var err error
		if statuses, err = a.opts.Store.Statuses(ctx); err != nil {
			return nil, status.Error(codes.Unavailable, err.Error())
		}
	} else if replica := a.opts.Store.Replica(wire.RangeID(req.RangeId)); replica != nil {
		statuses = append(statuses, replica.Status())
	}
	unreadable := a.opts.Unreadable()
	for _, st := range statuses {
		replica := &wire.ReplicaReport{Status: st, UnreadableKeys: unreadable[wire.RangeID(st.RangeId)]}
		if r := a.opts.Store.Replica(wire.RangeID(st.RangeId)); r != nil {
			measure(replica, r.Storage().View(), req.SplitSize)
		}
		report.Replicas = append(report.Replicas, replica)
	}
	if req.Detail {
		report.Detail = a.detail()
	}
	if req.Access {
		report.Access = a.ownAccess(ctx)
	}
	return report, nil
}

// ownAccess returns this node's newest copy of the users and roles, or nil. A quarantined replica's copy counts.
func (a *Agent) ownAccess(ctx context.Context) *wire.Access {
	var damaged *wire.Access
	if first := a.opts.Store.Replica(wire.FirstRange); first != nil && first.Storage().QuarantineCause() != "" {
		damaged, _ = statemachine.StoredAccess(ctx, first.Storage().View()) // An unreadable record counts as absent.
	}
	return newerAccess(damaged, a.opts.Keyspace.KnownAccess())
}

// measure fills in a replica's size, and where to split it if it is over splitSize.
func measure(report *wire.ReplicaReport, view *storage.View, splitSize uint64) {
	if view == nil {
		return
	}
	tree := view.Tree().Impatient() // A report must not wait for the repair of a page.
	start, end := storage.Span(&wire.Descriptor{})
	totals, err := tree.SpanTotals(start, end)
	if err != nil {
		totals = tree.Totals() // A little too much, where nothing would get the range merged.
	}
	report.Bytes, report.Keys = uint64(totals.Bytes), uint64(totals.Live)
	if splitSize == 0 || report.Bytes <= splitSize || !report.Status.Serving {
		return
	}
	if middle, err := tree.Middle(start, end); err == nil && middle != "" {
		if below, err := tree.SpanTotals(start, middle); err == nil {
			report.SplitKey, report.BytesBelow = []byte(middle[len(start):]), uint64(below.Bytes)
		}
	}
}

func (a *Agent) detail() *wire.NodeDetail {
	c := a.opts.Config
	detail := &wire.NodeDetail{
		Member: memberOf(a.opts), Version: a.opts.Version, Settings: describeSettings(c), Seeds: uint32(len(c.Cluster.Seeds)),
		Repairs: a.opts.Repairs(), Condition: a.opts.Condition(), Activity: a.activity(),
	}
	var first *statemachine.State
	if replica := a.opts.Store.Replica(wire.FirstRange); replica != nil {
		first, _ = replica.State() // The error is dropped, since the replica's status reports the cause.
	}
	if first != nil {
		detail.Members, detail.Forming, detail.OperatorAlarms = first.Members(), !first.IsOpen(), first.Access().Alarms
	}
	replicas, splitSize := rangeSettings(c.Ranges, first)
	detail.WantedReplicas, detail.SplitSize = uint32(replicas), splitSize
	return detail
}

// memberOf returns this node's entry for the member list.
func memberOf(opts Options) *wire.Member {
	c := opts.Config
	return &wire.Member{StoreId: uint64(opts.Store.ID()), Name: c.Name, PeerAddress: c.Peer.Advertise, ClientUrls: []string{c.Client.URL()}, Zone: c.Zone}
}

// Order executes an order from range 1's leader, or from a recovery.
func (a *Agent) Order(ctx context.Context, order *wire.PlacementOrder) (*wire.PlacementDone, error) {
	var failures []error
	for _, store := range order.RemovedStores {
		failures = append(failures, a.opts.Peers.Retire(wire.StoreID(store), false))
	}
	for _, store := range order.ReplacedStores {
		failures = append(failures, a.opts.Peers.Retire(wire.StoreID(store), true))
	}
	for _, g := range order.Garbage {
		failures = append(failures, a.opts.Store.Collect(ctx, wire.RangeID(g.RangeId), wire.ReplicaID(g.ReplicaId), g.Evidence))
	}
	switch replica := a.opts.Store.Replica(wire.RangeID(order.RangeId)); {
	case order.RangeId == 0:
	case order.Revive != nil:
		failures = append(failures, a.opts.Store.Revive(ctx, order.Revive))
	case replica == nil:
		failures = append(failures, raftstore.ErrUnavailable)
	case order.Settle != nil:
		failures = append(failures, replica.Settle(ctx, order.Settle))
	case order.Change != nil:
		failures = append(failures, replica.ChangeReplicas(ctx, order.Change))
	default:
		failures = append(failures, replica.TransferLeader(ctx, wire.StoreID(order.TransferTarget)))
	}
	if err := errors.Join(failures...); err != nil {
		return nil, status.Error(codes.Aborted, err.Error())
	}
	return &wire.PlacementDone{}, nil
}

// rangeSettings returns ranges.replicas and ranges.split_size with their defaults applied. A split size
// of zero splits nothing. first is range 1's state, or nil on a node that has none.
func rangeSettings(set config.Ranges, first *statemachine.State) (replicas int, splitSize uint64) {
	if first == nil {
		return cmp.Or(set.Replicas, placement.FewReplicas), uint64(set.SplitSize)
	}
	replicas = cmp.Or(set.Replicas, first.DefaultReplicas(), placement.FewReplicas)
	// Until the first split, range 1 is the whole store.
	var whole wire.ReplicaReport
	measure(&whole, first.View(), 0)
	members := memberList(first.Members()).staying()
	return replicas, cmp.Or(uint64(set.SplitSize), placement.DefaultSplitSize(first.Sharded(), whole.Bytes, members, replicas))
}

// describeSettings returns this node's values of the settings that should be the same on all nodes (J3).
func describeSettings(c config.Config) map[string]string {
	settings := map[string]string{
		"ranges.replicas":   "unset",
		"ranges.split_size": "unset",
		"ranges.dead_after": c.Ranges.DeadAfter.String(),
		"history.retention": c.History.Retention.String(),
	}
	if c.Ranges.Replicas != 0 {
		settings["ranges.replicas"] = strconv.Itoa(c.Ranges.Replicas)
	}
	if c.Ranges.SplitSize != 0 {
		settings["ranges.split_size"] = humanize.IBytes(uint64(c.Ranges.SplitSize))
	}
	return settings
}
