package placement

import (
	"slices"
	"testing"

	"github.com/flotilla-kv/flotilla/wire"
)

// desc makes a range whose replica IDs are their stores' IDs.
func desc(id, generation uint64, start, end string, stores ...uint64) *wire.Descriptor {
	d := &wire.Descriptor{RangeId: id, Generation: generation, Start: []byte(start), End: []byte(end), NextReplicaId: slices.Max(stores) + 1}
	for _, store := range stores {
		d.Replicas = append(d.Replicas, &wire.Replica{ReplicaId: store, StoreId: store})
	}
	return d
}

func report(store uint64, descs ...*wire.Descriptor) *wire.NodeReport {
	r := &wire.NodeReport{StoreId: store}
	for _, d := range descs {
		r.Replicas = append(r.Replicas, &wire.ReplicaReport{Status: &wire.ReplicaStatus{RangeId: d.RangeId, ReplicaId: store, Desc: d}})
	}
	return r
}

func TestStaleReplicasAreGarbage(t *testing.T) {
	reports := []*wire.NodeReport{
		report(1, desc(1, 9, "", "m", 1, 3), desc(4, 9, "m", "", 1, 3)),
		// Removed from range 1, which then absorbed 2 and 3 and split again where 3 had started.
		report(2, desc(1, 2, "", "g", 1, 2), desc(2, 2, "g", "m", 1, 2), desc(3, 2, "m", "", 1, 2)),
		// Only behind.
		report(3, desc(1, 8, "", "", 1, 3)),
		// Added by a change that no reporting replica has applied.
		{StoreId: 4, Replicas: []*wire.ReplicaReport{{Status: &wire.ReplicaStatus{RangeId: 4, ReplicaId: 4}}}},
		// Uninitialized: one left range 2 before its merge, and one is of a range that has only just been split off.
		{StoreId: 5, Replicas: []*wire.ReplicaReport{
			{Status: &wire.ReplicaStatus{RangeId: 2, ReplicaId: 2}},
			{Status: &wire.ReplicaStatus{RangeId: 5, ReplicaId: 2}},
		}},
	}
	ranges := Ranges(reports, nil)
	if len(ranges) != 2 || !Whole(ranges) {
		t.Fatalf("got %d ranges, whole: %v", len(ranges), Whole(ranges))
	}
	garbage := Garbage(reports, ranges, func() map[wire.RangeID]*wire.Descriptor {
		return map[wire.RangeID]*wire.Descriptor{2: desc(2, 4, "g", "m", 1, 3)}
	})
	var proofs []uint64
	for _, g := range slices.Concat(garbage[2], garbage[5]) {
		proofs = append(proofs, g.Evidence.RangeId)
	}
	if len(garbage) != 2 || !slices.Equal(proofs, []uint64{1, 1, 4, 2}) {
		t.Errorf("garbage is %v", garbage)
	}
}

func TestGapsAndOverlapsAreNotWhole(t *testing.T) {
	for name, descs := range map[string][]*wire.Descriptor{
		"nothing":      nil,
		"no first":     {desc(2, 1, "m", "", 1)},
		"no last":      {desc(1, 1, "", "m", 1)},
		"gap":          {desc(1, 1, "", "g", 1), desc(3, 1, "m", "", 1)},
		"stale parent": {desc(1, 1, "", "", 1), desc(2, 2, "m", "", 1)},
	} {
		if ranges := Ranges([]*wire.NodeReport{report(1, descs...)}, nil); Whole(ranges) || len(ranges) != len(descs) {
			t.Errorf("%s: %d ranges, whole: %v", name, len(ranges), Whole(ranges))
		}
	}
}

func TestLeaderAndReadinessComeFromTheNewestTerm(t *testing.T) {
	d := desc(1, 1, "", "", 1, 2, 3, 4)
	reports := []*wire.NodeReport{report(1, d), report(2, d), report(3, d), report(4, d)}
	deposed, leader, quarantined := reports[0].Replicas[0].Status, reports[1].Replicas[0].Status, reports[2].Replicas[0].Status
	deposed.Term, deposed.Serving, deposed.CaughtUpStores = 1, true, []uint64{1, 2, 3, 4}
	leader.Term, leader.Serving, leader.CaughtUpStores = 2, true, []uint64{2, 3, 4}
	quarantined.QuarantineCause = "outvoted"
	reports[3].Replicas[0].Status.Term = 3 // A candidate that nobody hears.
	if r := Ranges(reports, nil)[0]; r.Leader != 2 || !slices.Equal(r.Ready, []wire.StoreID{2, 4}) {
		t.Errorf("leader %v, ready %v", r.Leader, r.Ready)
	}
}

func TestUnpublished(t *testing.T) {
	directory := []*wire.Descriptor{desc(1, 5, "", "c", 1), desc(2, 5, "c", "e", 1), desc(4, 9, "g", "", 1)}
	same, changed, missing, mergedAway := desc(1, 5, "", "c", 1), desc(2, 6, "c", "e", 2), desc(3, 2, "e", "g", 1), desc(5, 7, "k", "", 1)
	got := Unpublished([]*Range{{Desc: same}, {Desc: changed}, {Desc: missing}, {Desc: mergedAway}}, directory)
	if want := []*wire.Descriptor{changed, missing}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
