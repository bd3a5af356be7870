package peer

import (
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/wire"
)

// Wait says why a node has not joined a cluster, and what an operator can do about it.
type Wait struct{ Cause, Remedy string }

func (w Wait) String() string { return w.Cause + "; " + w.Remedy }

// decision is what a store with no cluster does next: one of its fields is set.
type decision struct {
	// found tells the store to create a new, empty cluster.
	found bool
	// founders, if not zero, tells a restored store to found its cluster. It is the number of seeds that have pledged to that cluster.
	founders int
	pledge   *wire.Pledge
	join     *wire.HelloResponse
	wait     Wait
}

func waitFor(remedy, cause string, args ...any) decision {
	return decision{wait: Wait{Cause: fmt.Sprintf(cause, args...), Remedy: remedy}}
}

// decideJoin chooses the next step of a store with no cluster from one round of its seeds' answers (J1, J2,
// K6). self is what this store would answer, and unused is a random ID for a cluster that it may propose.
func decideJoin(self *wire.HelloResponse, answers []answer, unused wire.ClusterID) decision {
	restore := self.Restore
	var members []answer
	for _, a := range answers {
		if a.isMember() {
			members = append(members, a)
		} else if restore == nil {
			restore = a.GetRestore()
		}
	}
	for _, m := range members {
		switch {
		case !m.Joinable || !belongsWith(self, restore, m, answers):
		case m.Standalone:
			return waitFor("add this node's peer address there and restart it", "seed %s takes no other nodes, because its own cluster.seeds names none", m.seed)
		default:
			return decision{join: m.HelloResponse}
		}
	}
	if restore != nil {
		return decideRestore(self, answers, unused)
	}
	if len(members) == 0 {
		return decideFounding(self, answers)
	}
	if self.Pledge != nil && !withdrawn(self.Pledge, answers) {
		return waitForFounder(self.Pledge)
	}
	for _, m := range members {
		if m.ClusterId != members[0].ClusterId {
			return waitFor("name one cluster's nodes in cluster.seeds", "seeds %s and %s belong to different clusters", members[0].seed, m.seed)
		}
	}
	return waitFor("start its other nodes, or else run `flotilla recover` on that seed", "the cluster of seed %s has no leader", members[0].seed)
}

// belongsWith reports whether self may join m's cluster. restore is the
// snapshot, if any, that self or a seed waits to found a cluster from.
func belongsWith(self *wire.HelloResponse, restore *wire.Restore, m answer, answers []answer) bool {
	switch {
	case restore != nil && proto.Equal(restore, m.Restore):
		return true
	case self.Restore != nil:
		return false
	case m.ClusterId == self.Pledge.GetClusterId():
		return true
	}
	// If the seeds offer a rival cluster, or a restore may soon found one, join m's cluster only if most seeds belong to it.
	ofCluster := func(a answer) bool { return a.GetClusterId() == m.ClusterId }
	rival := restore != nil || self.Pledge != nil && !withdrawn(self.Pledge, answers) ||
		slices.ContainsFunc(answers, func(a answer) bool { return !ofCluster(a) && a.GetJoinable() })
	return !rival || slicesx.Count(answers, ofCluster) >= majority(self.Seeds)
}

func majority(seeds []string) int { return len(seeds)/2 + 1 }

func sameSeeds(a, b []string) bool {
	return slices.Equal(slices.Sorted(slices.Values(a)), slices.Sorted(slices.Values(b)))
}

// decideFounding decides whether this store founds an empty cluster, when no seed belongs to one or holds a snapshot (J2).
func decideFounding(self *wire.HelloResponse, answers []answer) decision {
	if self.HadData {
		return waitFor("start the other nodes, or use `flotilla restore`", "this node had data before, and no seed belongs to a cluster")
	}
	id, isSeed := wire.StoreID(self.Self.StoreId), len(self.Seeds) == 0
	for _, a := range answers {
		switch {
		case a.err != nil:
			return waitFor("start it, or check cluster.seeds, the network and the peer certificates",
				"a new cluster needs all its seeds, and %s does not answer: %v", a.seed, a.err)
		case a.HadData:
			return waitFor("use `flotilla restore`, or empty its directory", "seed %s had data before, so no new cluster is founded over it", a.seed)
		case !sameSeeds(a.Seeds, self.Seeds):
			return waitFor("give all seeds the same cluster.seeds", "a new cluster needs one list of seeds, and %s has [%s]", a.seed, strings.Join(a.Seeds, ", "))
		}
		isSeed = isSeed || a.store() == id
	}
	if !isSeed || slices.ContainsFunc(answers, func(a answer) bool { return a.store() < id }) {
		return waitFor("if this lasts, run `flotilla status` against that seed", "the seed with the lowest store ID has not founded the cluster yet")
	}
	return decision{found: true}
}
