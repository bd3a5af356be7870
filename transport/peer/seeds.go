package peer

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

// ForeignSeed is a seed that belongs to another cluster, or waits to found one.
type ForeignSeed struct {
	Address, Name string
	// Cluster is zero for a seed that was restored from a snapshot which this cluster did not start from.
	Cluster wire.ClusterID
}

func (s ForeignSeed) String() string {
	if s.Cluster == 0 {
		return fmt.Sprintf("%s (%s, restored from a snapshot)", s.Address, s.Name)
	}
	return fmt.Sprintf("%s (%s, of cluster %v)", s.Address, s.Name, s.Cluster)
}

// seedReport is what a member last learned from its seeds.
type seedReport struct {
	foreign     []ForeignSeed
	outnumbered bool
	// solitary is true if the seeds name no other node.
	solitary bool
}

// ForeignSeeds returns the seeds of other clusters, by address, and whether they
// outnumber this node's own cluster, so that it must take no clients (K6).
func (n *Network) ForeignSeeds() (seeds []ForeignSeed, outnumbered bool) {
	if r := n.seeds.Load(); r != nil {
		return r.foreign, r.outnumbered
	}
	return nil, false
}

// SeedsAsked reports whether ForeignSeeds knows anything yet.
func (n *Network) SeedsAsked() bool { return n.seeds.Load() != nil }

// isOutnumbered weighs the foreign seeds against the stores that id knows of its own
// cluster, up or not, so that no failure lets one stray seed stop a cluster.
func isOutnumbered(id *wire.Identity, peers []*wire.Peer, foreign map[string]answer) bool {
	known := max(1+len(peers), int(id.Founders))
	// Two seeds may be names of one node.
	addresses := map[wire.StoreID]string{}
	for _, a := range foreign {
		if a.ClusterId != 0 {
			addresses[a.store()] = a.Self.GetAddress()
		}
	}
	ours, theirs := known, len(addresses)
	for _, address := range addresses {
		// A member whose address another cluster has taken is gone.
		if slices.ContainsFunc(peers, func(p *wire.Peer) bool { return p.Address == address }) {
			ours--
		}
	}
	alwaysAlone := known == 1 && len(id.RemovedStores) == 0
	return theirs > ours || theirs > 0 && alwaysAlone
}

// courtSeeds keeps asking the seeds that no link reaches. That finds members
// which have moved, and the seeds that belong to another cluster.
func (n *Network) courtSeeds() {
	known, foreign := map[string]wire.StoreID{}, map[string]answer{}
	solitary := false
	for first := true; ; first = false {
		missing := slices.DeleteFunc(slices.Clone(n.opts.Seeds), func(seed string) bool { return n.Up(known[seed]) })
		answers := askSeeds(n.ctx, n.opts, missing, &wire.HelloRequest{})
		if first {
			solitary = !slices.ContainsFunc(answers, func(a answer) bool { return a.store() != n.id })
		}
		id := n.disk.Identity()
		_, outnumbered := n.ForeignSeeds()
		for _, a := range answers {
			switch theirs := a.GetClusterId(); {
			case a.err != nil && outnumbered:
				// The other cluster is still the right one while it restarts.
			case theirs == id.ClusterId:
				delete(foreign, a.seed)
				known[a.seed] = a.store()
				if l := n.learn(a.Self); l != nil {
					l.relocate(a.Self.Address)
				}
			case theirs != 0 || a.GetRestore() != nil && !proto.Equal(a.Restore, id.Restore):
				if foreign[a.seed].store() != a.store() {
					n.opts.Log.Error("refusing a seed of another cluster", "seed", a.seed, "name", a.Self.GetName(),
						"its_cluster", wire.ClusterID(theirs), "this_cluster", wire.ClusterID(id.ClusterId), "restored", a.Restore != nil)
				}
				foreign[a.seed] = a
				delete(known, a.seed) // Or it would never be asked again once the member that had this address is back.
			default:
				delete(foreign, a.seed)
			}
		}
		report := &seedReport{outnumbered: isOutnumbered(id, n.book(), foreign), solitary: solitary}
		for _, a := range slices.SortedFunc(maps.Values(foreign), func(a, b answer) int { return strings.Compare(a.seed, b.seed) }) {
			report.foreign = append(report.foreign, ForeignSeed{Address: a.seed, Name: a.Self.GetName(), Cluster: wire.ClusterID(a.ClusterId)})
		}
		n.seeds.Store(report)
		if !wait.Sleep(n.ctx, maxSeedPause) {
			return
		}
	}
}
