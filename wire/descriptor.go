package wire

import (
	"bytes"
	"slices"
)

// FirstDescriptor describes range 1 of a new cluster, with its only replica on store.
func FirstDescriptor(store StoreID) *Descriptor {
	return &Descriptor{
		RangeId: uint64(FirstRange), Generation: 1, NextReplicaId: 2,
		Replicas: []*Replica{{ReplicaId: 1, StoreId: uint64(store)}},
	}
}

// ID returns the range's ID.
func (d *Descriptor) ID() RangeID { return RangeID(d.GetRangeId()) }

// Contains reports whether the range owns key.
func (d *Descriptor) Contains(key []byte) bool {
	return bytes.Compare(d.Start, key) <= 0 && below(key, d.End)
}

// Covers reports whether the range owns all of [start, end). An empty end is unbounded.
func (d *Descriptor) Covers(start, end []byte) bool {
	return d.Contains(start) && (len(d.End) == 0 || len(end) > 0 && bytes.Compare(end, d.End) <= 0)
}

// Overlaps reports whether the two ranges own a key in common.
func (d *Descriptor) Overlaps(other *Descriptor) bool {
	return below(d.Start, other.End) && below(other.Start, d.End)
}

// Absorbed reports whether d proves that other was merged away: a range's
// start never changes, so a newer range can only surround it after a merge.
func (d *Descriptor) Absorbed(other *Descriptor) bool {
	return d.Generation > other.Generation && d.Contains(other.Start) && !bytes.Equal(d.Start, other.Start)
}

// On returns the range's replica on store, or nil.
func (d *Descriptor) On(store StoreID) *Replica {
	for _, r := range d.GetReplicas() {
		if r.Store() == store {
			return r
		}
	}
	return nil
}

// Replica returns the replica with the given ID, or nil.
func (d *Descriptor) Replica(id ReplicaID) *Replica {
	for _, r := range d.GetReplicas() {
		if r.ID() == id {
			return r
		}
	}
	return nil
}

// Removed reports whether the range once had the replica and no longer does.
func (d *Descriptor) Removed(id ReplicaID) bool {
	return uint64(id) < d.GetNextReplicaId() && d.Replica(id) == nil
}

// Voters returns the replicas that vote, in either half of a joint change.
func (d *Descriptor) Voters() []*Replica {
	return slices.DeleteFunc(slices.Clone(d.GetReplicas()), func(r *Replica) bool { return r.Role == Replica_LEARNER })
}

// Joint reports whether the range is in the middle of a joint change.
func (d *Descriptor) Joint() bool {
	return slices.ContainsFunc(d.GetReplicas(), func(r *Replica) bool { return r.Role == Replica_INCOMING || r.Role == Replica_OUTGOING })
}

// Quorum reports whether the replicas for which has is true make a majority,
// of both configurations during a joint change.
func (d *Descriptor) Quorum(has func(*Replica) bool) bool {
	majorityWithout := func(absent Replica_Role) bool {
		margin := 0
		for _, r := range d.GetReplicas() {
			switch {
			case r.Role == Replica_LEARNER || r.Role == absent:
			case has(r):
				margin++
			default:
				margin--
			}
		}
		return margin > 0
	}
	return majorityWithout(Replica_INCOMING) && majorityWithout(Replica_OUTGOING)
}

// ID returns the replica's ID.
func (r *Replica) ID() ReplicaID { return ReplicaID(r.GetReplicaId()) }

// Store returns the store that holds the replica.
func (r *Replica) Store() StoreID { return StoreID(r.GetStoreId()) }

func below(key, end []byte) bool { return len(end) == 0 || bytes.Compare(key, end) < 0 }
