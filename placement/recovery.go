package placement

import (
	"bytes"
	"cmp"
	"errors"
	"slices"

	"github.com/flotilla-kv/flotilla/wire"
)

// lostMargin is added to the survivors' highest terms, generations and IDs, to exceed any that only the lost replicas have seen.
const lostMargin = 1000

// errFirstRangeLost means that recovery has nothing to start from.
var errFirstRangeLost = errors.New("no node that answers holds range 1, which has the members, leases and users; use `flotilla restore`")

// Survivor is a replica on a node that answers.
type Survivor struct {
	Store  wire.StoreID
	Status *wire.ReplicaStatus
	// LastIndex and LastTerm are those of the last entry in the replica's log, as its answer to Fence gave them.
	LastIndex, LastTerm uint64
}

// Rescues returns, in key order, what to do for each range that cannot serve again by itself.
func Rescues(ranges []*Range, survivors map[wire.RangeID][]Survivor) ([]*wire.RangeRescue, error) {
	if len(ranges) == 0 || ranges[0].Desc.ID() != wire.FirstRange {
		return nil, errFirstRangeLost
	}
	var rescues []*wire.RangeRescue
	for i, r := range ranges {
		// If the next range starts inside this one, the survivors have missed a split.
		var next []byte
		if i+1 < len(ranges) {
			next = ranges[i+1].Desc.Start
		}
		end := r.Desc.End
		if len(next) > 0 && r.Desc.Contains(next) {
			end = next
		}
		if rescue := rescueOf(r.Desc, survivors[r.Desc.ID()]); rescue != nil {
			rescue.End = end
			rescues = append(rescues, rescue)
		}
		if !bytes.Equal(end, next) {
			rescues = append(rescues, &wire.RangeRescue{Kind: wire.RangeRescue_RECREATE, Start: end, End: next})
		}
	}
	return rescues, nil
}

func rescueOf(desc *wire.Descriptor, survivors []Survivor) *wire.RangeRescue {
	survivors = slices.Clone(survivors)
	quorum := desc.Quorum(func(r *wire.Replica) bool {
		return slices.ContainsFunc(survivors, func(s Survivor) bool { return s.Status.ReplicaId == r.ReplicaId })
	})
	survivors = slices.DeleteFunc(survivors, func(s Survivor) bool { return s.Status.Desc == nil })
	sound := func(s Survivor) bool { return s.Status.QuarantineCause == "" }
	if len(survivors) == 0 || quorum && slices.ContainsFunc(survivors, sound) {
		return nil
	}
	// As in a Raft election, the newest log wins. It holds all that any survivor knows to be committed.
	best := slices.MaxFunc(survivors, func(a, b Survivor) int {
		return cmp.Or(cmp.Compare(a.LastTerm, b.LastTerm), cmp.Compare(a.LastIndex, b.LastIndex),
			compareBools(sound(a), sound(b)), cmp.Compare(a.Store, b.Store))
	})
	kind := wire.RangeRescue_REVIVE
	if quorum {
		kind = wire.RangeRescue_ACCEPT
	}
	return &wire.RangeRescue{
		Kind: kind, RangeId: desc.RangeId, Start: desc.Start, StoreId: uint64(best.Store),
		LastIndex: best.LastIndex, LastEpoch: best.LastTerm, Wrong: best.Status.QuarantineCause, MissingRecords: best.Status.MissingRecords,
	}
}

// SkipsRevisionsOn returns the store whose replica of range 1 must skip revisions, so that watchers learn that the rescues give up records.
// It returns zero if none are given up, or if reviving range 1 skips anyway. It also does if range 1 serves with several replicas, since
// one of them cannot change its state alone.
func SkipsRevisionsOn(first *wire.Descriptor, rescues []*wire.RangeRescue) wire.StoreID {
	switch {
	case !slices.ContainsFunc(rescues, func(r *wire.RangeRescue) bool { return r.MissingRecords != nil }):
	case wire.RangeID(rescues[0].RangeId) == wire.FirstRange:
		if rescues[0].Kind == wire.RangeRescue_ACCEPT {
			return wire.StoreID(rescues[0].StoreId)
		}
	case len(first.Replicas) == 1:
		return first.Replicas[0].Store()
	}
	return 0
}

// Revival returns the order that carries out a REVIVE or a RECREATE. rescue.RangeId and rescue.StoreId must be set.
// The other survivors stay as learners, so that they need only pull the difference.
func Revival(rescue *wire.RangeRescue, survivors map[wire.RangeID][]Survivor) *wire.Revival {
	desc := &wire.Descriptor{RangeId: rescue.RangeId, Start: rescue.Start, End: rescue.End}
	revival := &wire.Revival{Desc: desc}
	for id, replicas := range survivors {
		revival.LastRangeId = max(revival.LastRangeId, uint64(id)+lostMargin)
		for _, s := range replicas {
			desc.Generation = max(desc.Generation, s.Status.Desc.GetGeneration()+lostMargin)
		}
	}
	revival.Term, desc.NextReplicaId = lostMargin, lostMargin
	for _, s := range survivors[desc.ID()] {
		replica := &wire.Replica{ReplicaId: s.Status.ReplicaId, StoreId: uint64(s.Store), Role: wire.Replica_LEARNER}
		if replica.StoreId == rescue.StoreId {
			replica.Role, desc.ManualStart = wire.Replica_VOTER, s.Status.Desc.GetManualStart()
		}
		desc.Replicas = append(desc.Replicas, replica)
		desc.NextReplicaId = max(desc.NextReplicaId, replica.ReplicaId+lostMargin)
		revival.Term = max(revival.Term, s.Status.Term+lostMargin)
	}
	if rescue.Kind == wire.RangeRescue_RECREATE {
		desc.Replicas = []*wire.Replica{{ReplicaId: 1, StoreId: rescue.StoreId}}
	}
	return revival
}
