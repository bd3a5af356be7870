package statemachine

import (
	"cmp"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

func memberIndex(members []*wire.Member, store uint64) (int, bool) {
	return slices.BinarySearchFunc(members, store, func(m *wire.Member, store uint64) int {
		return cmp.Compare(m.StoreId, store)
	})
}

// clusterWriter writes range 1's Cluster record: the members and the cluster-wide flags.
type clusterWriter struct {
	batch  *storage.Batch
	record *wire.Cluster
}

// register adds or updates a member. A known member keeps its state, so that a
// node cannot undo its own removal by announcing itself.
func (w *clusterWriter) register(m *wire.Member) {
	m = proto.CloneOf(m)
	w.edit(func(c *wire.Cluster) {
		if i, known := memberIndex(c.Members, m.StoreId); known {
			m.State, c.Members[i] = c.Members[i].State, m
		} else {
			c.Members = slices.Insert(c.Members, i, m)
		}
	})
}

func (w *clusterWriter) setMemberState(to *wire.SetMemberState) wire.Failure {
	i, known := memberIndex(w.record.Members, to.StoreId)
	if !known || w.record.Members[i].State == wire.Member_REMOVED && to.State != wire.Member_REMOVED {
		return wire.Failure_MEMBER_NOT_FOUND
	}
	m := proto.CloneOf(w.record.Members[i])
	m.State = to.State
	w.edit(func(c *wire.Cluster) { c.Members[i] = m })
	return wire.Failure_NO_FAILURE
}

// edit saves a changed copy of the record. change may replace members, but must not modify one.
func (w *clusterWriter) edit(change func(*wire.Cluster)) {
	old := w.record
	w.record = &wire.Cluster{Members: slices.Clone(old.Members), Open: old.Open, DefaultReplicas: old.DefaultReplicas}
	change(w.record)
	w.batch.SetRecord(clusterRecord, wire.Canonical(w.record))
}
