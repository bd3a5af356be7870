package placement

import (
	"bytes"
	"cmp"
	"maps"
	"slices"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/wire"
)

// Ranges builds the list of ranges, in key order, from the nodes' reports. hints
// are more descriptors, for the ranges that no node reports.
func Ranges(reports []*wire.NodeReport, hints []*wire.Descriptor) []*Range {
	byID := map[wire.RangeID]*Range{}
	note := func(desc *wire.Descriptor) {
		if r := byID[desc.ID()]; desc != nil && (r == nil || r.Desc.Generation < desc.Generation) {
			byID[desc.ID()] = &Range{Desc: desc}
		}
	}
	for _, report := range reports {
		for _, replica := range report.Replicas {
			note(replica.GetStatus().GetDesc())
		}
	}
	for _, desc := range hints {
		note(desc)
	}
	addReports(byID, reports)

	ranges := slices.SortedFunc(maps.Values(byID), func(a, b *Range) int {
		return cmp.Or(bytes.Compare(a.Desc.Start, b.Desc.Start), cmp.Compare(b.Desc.Generation, a.Desc.Generation))
	})
	current := ranges[:0]
	for _, r := range ranges {
		if n := len(current); n == 0 || !supersedes(current[n-1].Desc, r.Desc) {
			current = append(current, r)
		}
	}
	return current
}

// supersedes reports whether a newer range owns old's first key, so that old no longer exists.
func supersedes(newer, old *wire.Descriptor) bool {
	return newer.RangeId != old.RangeId && newer.Generation > old.Generation && newer.Contains(old.Start)
}

// addReports takes each range's size and leader from its most advanced replica. A replica
// is ready if it is neither quarantined nor pulling, and the leader, if any, finds it caught up.
func addReports(byID map[wire.RangeID]*Range, reports []*wire.NodeReport) {
	best := map[*Range]*wire.ReplicaReport{}
	for _, report := range reports {
		for _, replica := range report.Replicas {
			status := replica.GetStatus()
			r := byID[wire.RangeID(status.GetRangeId())]
			if r == nil || status.Desc == nil || r.Desc.Replica(wire.ReplicaID(status.ReplicaId)) == nil {
				continue
			}
			r.UnreadableKeys = r.UnreadableKeys || replica.UnreadableKeys
			if status.QuarantineCause == "" && !status.Pulling {
				r.Ready = append(r.Ready, wire.StoreID(report.StoreId))
			}
			if other := best[r].GetStatus(); other == nil || cmp.Or(
				cmp.Compare(leaderTerm(status), leaderTerm(other)),
				compareBools(status.Serving, other.Serving),
				cmp.Compare(status.AppliedIndex, other.AppliedIndex),
			) > 0 {
				best[r] = replica
			}
		}
	}
	for r, replica := range best {
		status := replica.Status
		r.Bytes, r.Keys, r.SplitKey, r.BytesBelow = replica.Bytes, replica.Keys, replica.SplitKey, replica.BytesBelow
		if status.Serving && status.Desc.Generation == r.Desc.Generation {
			r.Leader = r.Desc.Replica(wire.ReplicaID(status.ReplicaId)).Store()
			r.Ready = slices.DeleteFunc(r.Ready, func(s wire.StoreID) bool { return !slices.Contains(status.CaughtUpStores, uint64(s)) })
		}
	}
}

// leaderTerm returns the replica's term, or zero if it knows no leader. A plain term would mislead: a candidate
// whose disk hangs has a higher term than the real leader, but never sends its vote requests.
func leaderTerm(status *wire.ReplicaStatus) uint64 {
	if status.LeaderStore == 0 && !status.Serving {
		return 0
	}
	return status.Term
}

// Whole reports whether the ranges own every key exactly once. Otherwise some
// range is missing, or known only by an old descriptor.
func Whole(ranges []*Range) bool {
	var end []byte
	for i, r := range ranges {
		if !bytes.Equal(r.Desc.Start, end) || i > 0 && len(end) == 0 {
			return false
		}
		end = r.Desc.End
	}
	return len(ranges) > 0 && len(end) == 0
}

// ByID indexes the ranges.
func ByID(ranges []*Range) map[wire.RangeID]*Range {
	byID := make(map[wire.RangeID]*Range, len(ranges))
	for _, r := range ranges {
		byID[r.Desc.ID()] = r
	}
	return byID
}

// Stores lists, once each, the stores that hold a replica of any of the ranges.
func Stores(ranges []*Range) []wire.StoreID {
	stores := map[wire.StoreID]bool{}
	for _, r := range ranges {
		for _, replica := range r.Desc.Replicas {
			stores[replica.Store()] = true
		}
	}
	return slices.Sorted(maps.Keys(stores))
}

// Owner returns the range that owns key, or nil.
func Owner(ranges []*Range, key []byte) *Range {
	i, found := slices.BinarySearchFunc(ranges, key, func(r *Range, key []byte) int { return bytes.Compare(r.Desc.Start, key) })
	if !found {
		i--
	}
	if i < 0 || !ranges[i].Desc.Contains(key) {
		return nil
	}
	return ranges[i]
}

// Unpublished returns the descriptors that are newer than the directory's for the same keys. Both lists are in key order.
func Unpublished(ranges []*Range, directory []*wire.Descriptor) (newer []*wire.Descriptor) {
	for _, r := range ranges {
		for len(directory) > 0 && len(directory[0].End) > 0 && bytes.Compare(directory[0].End, r.Desc.Start) <= 0 {
			directory = directory[1:]
		}
		known := false
		for i := 0; i < len(directory) && directory[i].Overlaps(r.Desc); i++ {
			known = known || directory[i].Generation >= r.Desc.Generation
		}
		if !known {
			newer = append(newer, r.Desc)
		}
	}
	return newer
}

// Garbage lists, by store, the reported replicas that were removed from their range or merged away, each with
// the descriptor that proves it. An uninitialized replica reports no descriptor, so its range is looked up
// in the result of merged, which has the last descriptor of each range that was merged away.
func Garbage(reports []*wire.NodeReport, ranges []*Range, merged func() map[wire.RangeID]*wire.Descriptor) map[wire.StoreID][]*wire.Garbage {
	byID := ByID(ranges)
	garbage := map[wire.StoreID][]*wire.Garbage{}
	for _, report := range reports {
		store := wire.StoreID(report.StoreId)
		for _, replica := range report.Replicas {
			status := replica.GetStatus()
			var evidence *wire.Descriptor
			if r := byID[wire.RangeID(status.GetRangeId())]; r != nil {
				if r.Desc.Removed(wire.ReplicaID(status.ReplicaId)) {
					evidence = r.Desc
				}
			} else if desc := status.GetDesc(); desc != nil {
				if r := Owner(ranges, desc.Start); r != nil && supersedes(r.Desc, desc) {
					evidence = r.Desc
				}
			} else if last := merged()[wire.RangeID(status.GetRangeId())]; last.Removed(wire.ReplicaID(status.GetReplicaId())) {
				evidence = last
			}
			if evidence != nil {
				garbage[store] = append(garbage[store], &wire.Garbage{RangeId: status.RangeId, ReplicaId: status.ReplicaId, Evidence: evidence})
			}
		}
	}
	return garbage
}

// Refusals returns, by store, why a member that is running has no connection to the reporting nodes.
func Refusals(reports []*wire.NodeReport) map[wire.StoreID]*wire.Refusal {
	refusals := map[wire.StoreID]*wire.Refusal{}
	for _, report := range reports {
		for _, refusal := range report.Detail.GetCondition().GetRefusals() {
			refusals[wire.StoreID(refusal.StoreId)] = refusal
		}
	}
	return refusals
}

// Ahead returns the report of a node that has a newer copy of all keys than self, or nil. Such a node holds every range,
// none of its replicas is quarantined or behind self's, and at least one is ahead.
func Ahead(reports []*wire.NodeReport, self wire.StoreID) *wire.NodeReport {
	own := map[uint64]uint64{}
	for _, replica := range ReportFrom(reports, self).GetReplicas() {
		own[replica.Status.RangeId] = replica.Status.AppliedIndex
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

// ReportFrom returns a store's report, or nil.
func ReportFrom(reports []*wire.NodeReport, store wire.StoreID) *wire.NodeReport {
	return slicesx.Find(reports, func(r *wire.NodeReport) bool { return r.StoreId == uint64(store) })
}
