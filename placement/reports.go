package placement

import (
	"bytes"
	"cmp"
	"maps"
	"slices"

	"github.com/flotilla-kv/flotilla/wire"
)

// Ranges pieces the ranges together from what nodes report, in key order. Hints
// are further descriptors, which stand in for ranges that no node reports.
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

// addReports takes each range's size, leader and ready replicas from its most
// advanced replica, keeping only those that call themselves sound.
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
				cmp.Compare(ledTerm(status), ledTerm(other)),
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

// ledTerm is zero for a replica that knows no leader. Its term says nothing of the
// range: a candidate whose disk hangs has a higher one, which nobody hears of.
func ledTerm(status *wire.ReplicaStatus) uint64 {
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

// Unpublished returns the descriptors that are newer than all that the directory has for their keys. Both lists are in key order.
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

// Garbage lists, by store, the reported replicas that were removed from their
// range or merged away, each with the descriptor that proves it. An uninitialized
// replica has no keys to go by, so for it absorbed gives the last descriptors of merged ranges.
func Garbage(reports []*wire.NodeReport, ranges []*Range, absorbed func() map[wire.RangeID]*wire.Descriptor) map[wire.StoreID][]*wire.Garbage {
	byID := make(map[wire.RangeID]*Range, len(ranges))
	for _, r := range ranges {
		byID[r.Desc.ID()] = r
	}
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
			} else if last := absorbed()[wire.RangeID(status.GetRangeId())]; last.Removed(wire.ReplicaID(status.GetReplicaId())) {
				evidence = last
			}
			if evidence != nil {
				garbage[store] = append(garbage[store], &wire.Garbage{RangeId: status.RangeId, ReplicaId: status.ReplicaId, Evidence: evidence})
			}
		}
	}
	return garbage
}

// Refusals returns, by store, why members that run have no link to the nodes that gave detailed reports.
func Refusals(reports []*wire.NodeReport) map[wire.StoreID]*wire.Refusal {
	refusals := map[wire.StoreID]*wire.Refusal{}
	for _, report := range reports {
		for _, refusal := range report.Detail.GetCondition().GetRefusals() {
			refusals[wire.StoreID(refusal.StoreId)] = refusal
		}
	}
	return refusals
}
