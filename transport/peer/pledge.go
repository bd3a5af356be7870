package peer

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/wire"
)

// decideRestore is for seeds of which some were restored from a snapshot (K6).
//
// A restored seed proposes a cluster by pledging to it, and founds it once most
// seeds have pledged to it too. Of two that propose, the higher store ID gives way.
//
// No two clusters are founded, because a store has one pledge, which is durable
// before anyone sees it, and which it keeps while that cluster may yet be founded
// or may exist. So the seeds wait for a founder that has gone silent.
func decideRestore(self *wire.HelloResponse, answers []answer, unused wire.ClusterID) decision {
	id, need := wire.StoreID(self.Self.StoreId), majority(self.Seeds)
	if len(self.Seeds) == 0 {
		answers = []answer{{HelloResponse: self}}
	}
	if a, b, differ := differingRestores(answers); differ {
		return waitFor("empty the directory of the one that is wrong, or restore the same file on both with the same --bump-revision",
			"seeds %s and %s were restored from different snapshots or with different bumps: %s, and %s",
			a.seed, b.seed, describeRestore(a.Restore), describeRestore(b.Restore))
	}
	counted, reasons := countSeeds(self, answers)
	if !slices.ContainsFunc(counted, func(a answer) bool { return a.store() == id }) && !foreignMajority(answers, need) {
		if self.Restore == nil && self.HadData {
			return waitFor("start that cluster's nodes, or else empty this node's directory, set-aside/ too",
				"this node has set its files aside for a cluster that does not answer, so it takes no part in a restore")
		}
		return waitFor("restore on the seeds, and start most of them; check that cluster.seeds has their peer addresses",
			"a cluster is to be founded from a snapshot, and this node is not among the seeds that answer")
	}

	proposing := self.Pledge.GetFounder() == uint64(id)
	if self.Pledge != nil && !proposing && !withdrawn(self.Pledge, answers) {
		return waitForFounder(self.Pledge)
	}
	pledged := 0
	var lowest answer
	for _, a := range counted {
		if proposing && a.Pledge.GetClusterId() == self.Pledge.ClusterId {
			pledged++
		}
		if a.Pledge.GetFounder() == uint64(a.store()) && (lowest.HelloResponse == nil || a.store() < lowest.store()) {
			lowest = a
		}
	}
	switch {
	case pledged >= need:
		return decision{founders: pledged}
	case foreignMajority(answers, need):
		return waitFor("to go back to the snapshot, stop those nodes, move their directories away and start them again; to keep their data, empty the restored directory",
			"a snapshot was restored, but most seeds belong to another cluster: %s", strings.Join(reasons, ", "))
	case len(counted) < need:
		return waitFor("start more of the seeds, each restored from the same snapshot or with an empty directory",
			"a restored cluster needs %d of its %d seeds, and has %d: %s", need, len(self.Seeds), len(counted), strings.Join(reasons, ", "))
	case lowest.HelloResponse != nil && lowest.store() != id:
		return decision{pledge: &wire.Pledge{Founder: uint64(lowest.store()), Seed: lowest.seed, ClusterId: lowest.Pledge.ClusterId}}
	case self.Restore != nil && !proposing:
		return decision{pledge: &wire.Pledge{Founder: uint64(id), ClusterId: uint64(unused)}}
	default:
		return waitFor("if this lasts, run `flotilla status` against the other seeds", "most seeds have yet to pledge to one restored seed")
	}
}

func waitForFounder(pledge *wire.Pledge) decision {
	return waitFor("start that node; if it is lost, start an empty one at its address, or empty the directories of the other seeds and restore again",
		"this node has pledged to the cluster that seed %s founds from a snapshot, which does not serve yet", pledge.Seed)
}

func differingRestores(answers []answer) (first, other answer, differ bool) {
	for _, a := range answers {
		switch {
		case a.GetClusterId() != 0 || a.GetRestore() == nil:
		case first.HelloResponse == nil:
			first = a
		case !proto.Equal(first.Restore, a.Restore):
			return first, a, true
		}
	}
	return first, other, false
}

func describeRestore(r *wire.Restore) string {
	return fmt.Sprintf("SHA-256 %.6x at revision %d with a bump of %d", r.Digest, r.Revision, r.Bump)
}

// countSeeds returns the seeds that may pledge, and says why each of the others may not.
func countSeeds(self *wire.HelloResponse, answers []answer) (counted []answer, reasons []string) {
	for _, a := range answers {
		var reason string
		switch {
		case a.err != nil:
			reason = fmt.Sprintf("does not answer (%v)", a.err)
		case a.ClusterId != 0:
			reason = fmt.Sprintf("belongs to cluster %v", wire.ClusterID(a.ClusterId))
		case a.HadData && a.Restore == nil:
			// This seed may have made a pledge that was set aside with its files, so it must not make another.
			reason = "holds the files of an earlier store"
		case !sameSeeds(a.Seeds, self.Seeds):
			reason = fmt.Sprintf("has other seeds, [%s]", strings.Join(a.Seeds, ", "))
		case slices.ContainsFunc(counted, func(b answer) bool { return b.store() == a.store() }):
			reason = "is another seed's store, or a copy of its directory"
		default:
			counted = append(counted, a)
			continue
		}
		reasons = append(reasons, a.seed+" "+reason)
	}
	return counted, reasons
}

func foreignMajority(answers []answer, need int) bool {
	return slicesx.Count(answers, answer.isMember) >= need
}

// withdrawn reports whether a pledge is void: its founder now backs another cluster, or an empty node has taken the founder's address.
func withdrawn(pledge *wire.Pledge, answers []answer) bool {
	founder := wire.StoreID(pledge.Founder)
	if i := slices.IndexFunc(answers, func(a answer) bool { return a.store() == founder }); i >= 0 {
		return cmp.Or(answers[i].ClusterId, answers[i].Pledge.GetClusterId()) != pledge.ClusterId
	}
	return slices.ContainsFunc(answers, func(a answer) bool { return a.seed == pledge.Seed && a.store() != 0 && !a.HadData })
}
