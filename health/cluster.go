package health

import (
	"cmp"
	"maps"
	"slices"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/wire"
)

// Cluster is an index of the reports of the nodes that answer, and the verdict on them.
type Cluster struct {
	Verdict *wire.Verdict
	// Ranges are in key order, and Nodes by name.
	Ranges []*placement.Range
	Nodes  []*Node
	// Authority is the report from which the member list and settings are taken. It comes from the most up-to-date replica
	// of range 1 (by its leader's term, then leadership, then applied index), or from any node if no such replica answers.
	Authority *wire.NodeDetail

	byStore  map[wire.StoreID]*Node
	refusals map[wire.StoreID]*wire.Refusal
}

// Node is a store that is a member, answers, or holds a replica.
type Node struct {
	Store wire.StoreID
	// Member is nil for a store that appears only in range descriptors.
	Member     *wire.Member
	Membership Membership
	// Report is nil if the node does not answer.
	Report   *wire.NodeReport
	Replicas map[wire.RangeID]*wire.ReplicaStatus
	// partitioned is true if the surveying node cannot reach this one, but some range's leader can.
	partitioned bool
}

// Membership is a store's place in the member list.
type Membership string

// The values of Membership. It is Unknown while no replica of range 1 answers.
const (
	Active   Membership = "active"
	Joining  Membership = "joining"
	Draining Membership = "draining"
	Replaced Membership = "replaced"
	Unknown  Membership = "unknown"
)

// Name returns the node's name, or its store ID if that is all that is known.
func (n *Node) Name() string { return cmp.Or(n.Member.GetName(), n.Store.String()) }

func (n *Node) condition() *wire.NodeCondition { return n.Report.GetDetail().GetCondition() }

// NewCluster judges a cluster from detailed reports, and the ranges that they add up to.
func NewCluster(reports []*wire.NodeReport, ranges []*placement.Range) *Cluster {
	c := &Cluster{Ranges: ranges, byStore: map[wire.StoreID]*Node{}, refusals: placement.Refusals(reports)}
	var newest *wire.ReplicaStatus
	for _, report := range reports {
		n := c.add(wire.StoreID(report.StoreId))
		n.Report, n.Member, n.Replicas = report, report.Detail.GetMember(), map[wire.RangeID]*wire.ReplicaStatus{}
		for _, replica := range report.Replicas {
			n.Replicas[wire.RangeID(replica.Status.GetRangeId())] = replica.Status
		}
		first := n.Replicas[wire.FirstRange]
		if len(report.Detail.GetMembers()) == 0 {
			first = nil
		}
		if c.Authority == nil || newer(first, newest) {
			c.Authority, newest = report.Detail, first
		}
	}
	c.addMembers(c.Authority.GetMembers())
	for _, store := range placement.Stores(ranges) {
		c.add(store)
	}
	c.findPartitioned()
	c.Nodes = slices.SortedFunc(maps.Values(c.byStore), func(a, b *Node) int {
		return cmp.Or(cmp.Compare(a.Name(), b.Name()), cmp.Compare(a.Store, b.Store))
	})
	c.Verdict = c.judge()
	return c
}

// newer reports whether a is a more up-to-date replica than b. Either may be nil.
func newer(a, b *wire.ReplicaStatus) bool {
	// Only the terms of leaders count: a candidate whose disk hangs has a higher one, and knows less.
	if a.GetLeaderStore() != 0 && b.GetLeaderStore() != 0 && a.GetTerm() != b.GetTerm() {
		return a.GetTerm() > b.GetTerm()
	}
	return a.GetServing() || !b.GetServing() && a.GetAppliedIndex() > b.GetAppliedIndex()
}

func (c *Cluster) add(store wire.StoreID) *Node {
	if c.byStore[store] == nil {
		c.byStore[store] = &Node{Store: store, Membership: Unknown}
	}
	return c.byStore[store]
}

func (c *Cluster) addMembers(members []*wire.Member) {
	if len(members) == 0 {
		return
	}
	for _, n := range c.byStore {
		n.Membership = Joining
	}
	for _, m := range members {
		if m.State == wire.Member_REMOVED {
			delete(c.byStore, wire.StoreID(m.StoreId))
			continue
		}
		n := c.add(wire.StoreID(m.StoreId))
		if n.Member, n.Membership = cmp.Or(n.Member, m), Active; m.State == wire.Member_DRAINING {
			n.Membership = Draining
		}
	}
	for _, m := range members {
		for _, store := range m.Replaces {
			if n := c.byStore[wire.StoreID(store)]; n != nil {
				n.Membership = Replaced
			}
		}
	}
}

func (c *Cluster) findPartitioned() {
	unreachable := map[uint64]bool{}
	for _, n := range c.byStore {
		for _, store := range n.Report.GetUnreachableStores() {
			unreachable[store] = true
		}
	}
	for _, r := range c.Ranges {
		for _, store := range c.caughtUp(r) {
			if n := c.byStore[wire.StoreID(store)]; n != nil && n.Report == nil && unreachable[store] {
				n.partitioned = true
			}
		}
	}
}

// caughtUp returns the stores whose replicas the range's leader considers caught up.
func (c *Cluster) caughtUp(r *placement.Range) []uint64 {
	if leader := c.byStore[r.Leader]; leader != nil {
		return leader.Replicas[r.Desc.ID()].GetCaughtUpStores()
	}
	return nil
}

// Node returns the node of a store, which is never nil for a store in a range descriptor.
func (c *Cluster) Node(store wire.StoreID) *Node { return c.byStore[store] }

// Name returns a store's name, or its ID if it has left.
func (c *Cluster) Name(store wire.StoreID) string {
	if n := c.byStore[store]; n != nil {
		return n.Name()
	}
	return store.String()
}

// linked reports whether both nodes answer, and each can reach the other.
func linked(a, b *Node) bool {
	return a.Report != nil && b.Report != nil &&
		!slices.Contains(a.Report.GetUnreachableStores(), uint64(b.Store)) &&
		!slices.Contains(b.Report.GetUnreachableStores(), uint64(a.Store))
}

// activeMembers counts the members that are not draining or replaced.
func (c *Cluster) activeMembers() int {
	return slicesx.Count(c.Nodes, func(n *Node) bool { return n.Membership == Active || n.Membership == Joining })
}

// wantedVoters is how many voters a range should have with the present members.
func (c *Cluster) wantedVoters() int {
	return min(c.activeMembers(), int(c.Authority.GetWantedReplicas()))
}

// possibleVoters is how many voters a range should have, if every seed and member ran.
func (c *Cluster) possibleVoters() int {
	nodes := c.activeMembers()
	for _, n := range c.Nodes {
		nodes = max(nodes, int(n.Report.GetDetail().GetSeeds()))
	}
	return min(nodes, int(c.Authority.GetWantedReplicas()))
}
