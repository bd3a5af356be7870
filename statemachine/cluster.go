package statemachine

import (
	"cmp"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/wire"
)

func memberIndex(members []*wire.Member, store uint64) (int, bool) {
	return slices.BinarySearchFunc(members, store, func(m *wire.Member, store uint64) int {
		return cmp.Compare(m.StoreId, store)
	})
}

// registerMember keeps a known member's state, so that a node which announces
// itself cannot undo its own removal.
func (a *Applier) registerMember(m *wire.Member) {
	m = proto.CloneOf(m)
	members := slices.Clone(a.state.cluster.Members)
	if i, known := memberIndex(members, m.StoreId); known {
		m.State, members[i] = members[i].State, m
	} else {
		members = slices.Insert(members, i, m)
	}
	a.editCluster(func(c *wire.Cluster) { c.Members = members })
}

func (a *Applier) setMemberState(c *wire.SetMemberState) wire.Failure {
	members := slices.Clone(a.state.cluster.Members)
	i, known := memberIndex(members, c.StoreId)
	if !known || members[i].State == wire.Member_REMOVED && c.State != wire.Member_REMOVED {
		return wire.Failure_MEMBER_NOT_FOUND
	}
	members[i] = proto.CloneOf(members[i])
	members[i].State = c.State
	a.editCluster(func(c *wire.Cluster) { c.Members = members })
	return wire.Failure_NO_FAILURE
}

// editCluster saves a changed copy of the cluster's record. The copy shares its members with the original.
func (a *Applier) editCluster(edit func(*wire.Cluster)) {
	old := a.state.cluster
	a.state.cluster = &wire.Cluster{Members: old.Members, Open: old.Open, DefaultReplicas: old.DefaultReplicas}
	edit(a.state.cluster)
	a.saveRecord(clusterRecord, a.state.cluster)
}

// DefaultReplicas returns the replica count that range 1 has recorded (K7), or zero.
func (s *State) DefaultReplicas() int { return int(s.cluster.DefaultReplicas) }
