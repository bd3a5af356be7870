package placement

import (
	"slices"

	"github.com/flotilla-kv/flotilla/wire"
)

// Ahead returns the report of a node whose copy of the whole store is better than that on self, or nil.
// Its replicas are sound, none has applied less than the one on self, and some have applied more.
func Ahead(reports []*wire.NodeReport, self wire.StoreID) *wire.NodeReport {
	own := map[uint64]uint64{}
	for _, report := range reports {
		for _, replica := range report.Replicas {
			if wire.StoreID(report.StoreId) == self {
				own[replica.Status.RangeId] = replica.Status.AppliedIndex
			}
		}
	}
	for _, report := range reports {
		worse := func(r *wire.ReplicaReport) bool {
			return r.Status.QuarantineCause != "" || r.Status.AppliedIndex < own[r.Status.RangeId]
		}
		better := func(r *wire.ReplicaReport) bool { return r.Status.AppliedIndex > own[r.Status.RangeId] }
		if Whole(Ranges([]*wire.NodeReport{report}, nil)) && !slices.ContainsFunc(report.Replicas, worse) && slices.ContainsFunc(report.Replicas, better) {
			return report
		}
	}
	return nil
}
