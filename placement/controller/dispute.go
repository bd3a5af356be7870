package controller

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/wire"
)

// dispute is a range whose replicas disagree with no majority, and the stores that report it.
type dispute struct {
	*wire.Dispute
	// stores is in the order of Nodes.
	stores []wire.StoreID
}

// disputesIn collects the disputes that the reports name, by range ID.
func disputesIn(reports []*wire.NodeReport) (disputes []*dispute) {
	for _, report := range reports {
		for id, alarm := range report.Detail.GetRepairs().GetRangeAlarms() {
			if alarm.Kind != wire.RangeAlarm_DISPUTE {
				continue
			}
			i, found := slices.BinarySearchFunc(disputes, id, func(d *dispute, id uint64) int { return cmp.Compare(d.RangeId, id) })
			if !found {
				disputes = slices.Insert(disputes, i, &dispute{Dispute: &wire.Dispute{RangeId: id, Cause: alarm.Cause}})
			}
			d := disputes[i]
			d.Nodes, d.stores = append(d.Nodes, report.Detail.GetMember().GetName()), append(d.stores, wire.StoreID(report.StoreId))
		}
	}
	return disputes
}

// resolveDisputes makes the other replicas adopt the data of the node that the operator chose.
// It skips the disputes that the approved plan does not list.
func (r *Recovery) resolveDisputes(ctx context.Context, open []*dispute, approved *wire.RecoveryPlan) error {
	for _, d := range open {
		kept := slices.Index(d.Nodes, approved.KeepNode)
		if kept < 0 || !slices.ContainsFunc(approved.Disputes, func(a *wire.Dispute) bool { return a.RangeId == d.RangeId }) {
			continue
		}
		// The chosen node is told last. Otherwise it would detect the same dispute again.
		winner := d.stores[kept]
		for _, store := range append(slices.Delete(d.stores, kept, kept+1), winner) {
			settlement := &wire.Settlement{Concede: store != winner, Prevail: store == winner}
			if err := r.nodes.sendOrder(ctx, store, &wire.PlacementOrder{RangeId: d.RangeId, Settle: settlement}); err != nil {
				return status.Errorf(codes.Aborted, "range %d: %s", d.RangeId, status.Convert(err).Message())
			}
		}
	}
	return nil
}
