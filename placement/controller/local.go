package controller

import (
	"context"
	"errors"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// Report describes this node and its replicas.
func (s *Controller) Report(ctx context.Context, req *wire.ReportRequest) (*wire.NodeReport, error) {
	report := &wire.NodeReport{StoreId: uint64(s.id), Stopping: s.stopping.Load()}
	if req.RangeId == 0 { // Alarms take a look at every range, and a move asks about its own often.
		report.Alarms = s.opts.Alarms()
		for _, store := range s.opts.Peers.Stores() {
			if !s.opts.Peers.Up(store) {
				report.UnreachableStores = append(report.UnreachableStores, uint64(store))
			}
		}
	}
	var statuses []*wire.ReplicaStatus
	if req.AllRanges {
		report.Capacity = s.opts.Capacity()
		var err error
		if statuses, err = s.opts.Store.Statuses(ctx); err != nil {
			return nil, status.Error(codes.Unavailable, err.Error())
		}
	} else if replica := s.opts.Store.Replica(wire.RangeID(req.RangeId)); replica != nil {
		statuses = append(statuses, replica.Status())
	}
	unreadable := s.opts.Unreadable()
	for _, st := range statuses {
		replica := &wire.ReplicaReport{Status: st, UnreadableKeys: unreadable[wire.RangeID(st.RangeId)]}
		if r := s.opts.Store.Replica(wire.RangeID(st.RangeId)); r != nil {
			measure(replica, r.Storage().View(), req.SplitSize)
		}
		report.Replicas = append(report.Replicas, replica)
	}
	if req.Detail {
		report.Detail = s.detail()
	}
	if req.Access {
		report.Access = s.ownAccess(ctx)
	}
	return report, nil
}

// ownAccess returns this node's newest copy of the users and roles, from a damaged replica too, or nil.
func (s *Controller) ownAccess(ctx context.Context) *wire.Access {
	var damaged *wire.Access
	if first := s.opts.Store.Replica(wire.FirstRange); first != nil && first.Storage().QuarantineCause() != "" {
		damaged, _ = statemachine.StoredAccess(ctx, first.Storage().View()) // A record that cannot be read is no copy.
	}
	return newerAccess(damaged, s.opts.Keyspace.KnownAccess())
}

// measure fills in a replica's size, and where to split it if it is over splitSize.
func measure(report *wire.ReplicaReport, view *storage.View, splitSize uint64) {
	if view == nil {
		return
	}
	tree := view.Tree()
	start, end := storage.Span(&wire.Descriptor{})
	totals := tree.SpanTotals(start, end)
	report.Bytes, report.Keys = uint64(totals.Bytes), uint64(totals.Live)
	if splitSize == 0 || report.Bytes <= splitSize || !report.Status.Serving {
		return
	}
	if middle, ok := tree.Middle(start, end); ok {
		report.SplitKey, report.BytesBelow = []byte(middle[len(start):]), uint64(tree.SpanTotals(start, middle).Bytes)
	}
}

func (s *Controller) detail() *wire.NodeDetail {
	c := s.opts.Config
	detail := &wire.NodeDetail{
		Member: s.self(), Version: s.opts.Version, Settings: describeSettings(c), Seeds: uint32(len(c.Cluster.Seeds)),
		Repairs: s.opts.Repairs(), Condition: s.opts.Condition(),
	}
	var first *statemachine.State
	if replica := s.opts.Store.Replica(wire.FirstRange); replica != nil {
		first, _ = replica.State() // The replica's status says why it has none.
	}
	if first != nil {
		detail.Members, detail.Forming, detail.OperatorAlarms = first.Members(), !first.IsOpen(), first.Access().Alarms
	}
	settings := settingsOf(c.Ranges, first)
	detail.WantedReplicas, detail.SplitSize = uint32(settings.replicas), settings.splitSize
	if r := s.reign.Load(); r != nil {
		detail.Activity = r.activity()
	}
	return detail
}

// HandleOrder carries out an order of the reigning controller.
func (s *Controller) HandleOrder(ctx context.Context, order *wire.PlacementOrder) error {
	var failures []error
	for _, store := range order.RemovedStores {
		failures = append(failures, s.opts.Peers.Retire(wire.StoreID(store), false))
	}
	for _, store := range order.ReplacedStores {
		failures = append(failures, s.opts.Peers.Retire(wire.StoreID(store), true))
	}
	for _, g := range order.Garbage {
		failures = append(failures, s.opts.Store.Collect(ctx, wire.RangeID(g.RangeId), wire.ReplicaID(g.ReplicaId), g.Evidence))
	}
	switch replica := s.opts.Store.Replica(wire.RangeID(order.RangeId)); {
	case order.RangeId == 0:
	case order.Revive != nil:
		failures = append(failures, s.opts.Store.Revive(ctx, order.Revive))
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
		return status.Error(codes.Aborted, err.Error())
	}
	return nil
}
