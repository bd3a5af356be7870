package admin

import (
	"cmp"
	"maps"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/raftstore/placement"
	"github.com/flotilla-kv/flotilla/transport/wire"
)

// survey is the nodes' reports, indexed.
type survey struct {
	ranges []*placement.Range
	// nodes are ordered by name.
	nodes   []*node
	byStore map[wire.StoreID]*node
	// authority is range 1's leader, or else the node that has applied most of
	// that range, or else any that answers. Its member list and settings count.
	authority *wire.NodeDetail
}

// node is a store that is a member, answers, or holds a replica.
type node struct {
	store wire.StoreID
	// member is nil for a store that is known by its replicas alone.
	member     *wire.Member
	membership membership
	// report is nil if the node does not answer.
	report   *wire.NodeReport
	replicas map[wire.RangeID]*wire.ReplicaStatus
}

type membership string

const (
	active   membership = "active"
	joining  membership = "joining"
	draining membership = "draining"
	replaced membership = "replaced"
	unknown  membership = "unknown"
)

func (n *node) name() string { return cmp.Or(n.member.GetName(), n.store.String()) }

func newSurvey(reports []*wire.NodeReport, ranges []*placement.Range) *survey {
	s := &survey{ranges: ranges, byStore: map[wire.StoreID]*node{}}
	var furthest *wire.ReplicaStatus
	for _, report := range reports {
		n := s.add(wire.StoreID(report.StoreId))
		n.report, n.member, n.replicas = report, report.Detail.GetMember(), map[wire.RangeID]*wire.ReplicaStatus{}
		for _, replica := range report.Replicas {
			n.replicas[wire.RangeID(replica.Status.GetRangeId())] = replica.Status
		}
		first := n.replicas[wire.FirstRange]
		if len(report.Detail.GetMembers()) == 0 {
			first = nil
		}
		if s.authority == nil || further(first, furthest) {
			s.authority, furthest = report.Detail, first
		}
	}
	s.addMembers(s.authority.GetMembers())
	for _, r := range ranges {
		for _, replica := range r.Desc.Replicas {
			s.add(replica.Store())
		}
	}
	s.nodes = slices.SortedFunc(maps.Values(s.byStore), func(a, b *node) int {
		return cmp.Or(cmp.Compare(a.name(), b.name()), cmp.Compare(a.store, b.store))
	})
	return s
}

// further reports whether a knows more of range 1 than b. Either may be nil.
func further(a, b *wire.ReplicaStatus) bool {
	if a.GetTerm() != b.GetTerm() {
		return a.GetTerm() > b.GetTerm()
	}
	return a.GetServing() || !b.GetServing() && a.GetAppliedIndex() > b.GetAppliedIndex()
}

func (s *survey) add(store wire.StoreID) *node {
	if s.byStore[store] == nil {
		s.byStore[store] = &node{store: store, membership: unknown}
	}
	return s.byStore[store]
}

func (s *survey) addMembers(members []*wire.Member) {
	if len(members) == 0 {
		return
	}
	for _, n := range s.byStore {
		n.membership = joining
	}
	for _, m := range members {
		if m.State == wire.Member_REMOVED {
			delete(s.byStore, wire.StoreID(m.StoreId))
			continue
		}
		n := s.add(wire.StoreID(m.StoreId))
		if n.member, n.membership = cmp.Or(n.member, m), active; m.State == wire.Member_DRAINING {
			n.membership = draining
		}
	}
	for _, m := range members {
		for _, store := range m.Replaces {
			if n := s.byStore[wire.StoreID(store)]; n != nil {
				n.membership = replaced
			}
		}
	}
}

// name returns a store's name, or its ID if it has left.
func (s *survey) name(store wire.StoreID) string {
	if n := s.byStore[store]; n != nil {
		return n.name()
	}
	return store.String()
}

// wantedVoters is how many voters a range should have, given the nodes there are.
func (s *survey) wantedVoters() int {
	staying := 0
	for _, n := range s.nodes {
		if n.membership == active || n.membership == joining {
			staying++
		}
	}
	return min(staying, int(s.authority.GetWantedReplicas()))
}

// storeCalled finds a node by its name or its store ID.
func (s *survey) storeCalled(text string) (wire.StoreID, error) {
	var found []wire.StoreID
	for _, n := range s.nodes {
		if n.store.String() == text || n.name() == text && n.membership != replaced {
			found = append(found, n.store)
		}
	}
	switch len(found) {
	case 0:
		return 0, status.Errorf(codes.NotFound, "no node is called %q; `flotilla status` lists them", text)
	case 1:
		return found[0], nil
	default:
		return 0, status.Errorf(codes.InvalidArgument, "several nodes are called %q; give one of the IDs %v", text, found)
	}
}
