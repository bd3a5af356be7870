package peer

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"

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
	// standalone is true if the seeds name no other node.
	standalone bool
}

// ForeignSeeds returns the seeds of other clusters, by address, and whether they
// outnumber this node's own cluster, so that it must take no clients (K6).
func (n *Network) ForeignSeeds() (seeds []ForeignSeed, outnumbered bool) {
	if r := n.seeds.report.Load(); r != nil {
		return r.foreign, r.outnumbered
	}
	return nil, false
}

// SeedsAsked reports whether the seeds have been asked once. Until then ForeignSeeds returns nothing.
func (n *Network) SeedsAsked() bool { return n.seeds.report.Load() != nil }

// isOutnumbered reports whether seeds of other clusters outnumber this cluster's stores. Stores that are down count too, so that
// one stray seed cannot stop a cluster after a failure. A store that has always been alone is outnumbered by any such seed.
func isOutnumbered(id *wire.Identity, peers []*wire.Peer, foreign map[string]answer) bool {
	known := max(1+len(peers), int(id.Founders))
	// Count stores, not seeds: two seed addresses may lead to one node.
	addresses := map[wire.StoreID]string{}
	for _, a := range foreign {
		if a.ClusterId != 0 {
			addresses[a.store()] = a.Self.GetAddress()
		}
	}
	ours, theirs := known, len(addresses)
	for _, address := range addresses {
		// Do not count a member whose address now belongs to a node of another cluster.
		if slices.ContainsFunc(peers, func(p *wire.Peer) bool { return p.Address == address }) {
			ours--
		}
	}
	alwaysAlone := known == 1 && len(id.RemovedStores) == 0
	return theirs > ours || theirs > 0 && alwaysAlone
}

// seedMonitor keeps asking the seeds that no link reaches. That finds members
// which have moved, and seeds that belong to another cluster.
type seedMonitor struct {
	opts     Options
	registry *registry
	// report is nil until the seeds have been asked once.
	report atomic.Pointer[seedReport]

	// members and foreign are by seed address. Only run uses them.
	members map[string]wire.StoreID
	foreign map[string]answer
}

func (m *seedMonitor) run(ctx context.Context) {
	var last seedReport
	for first := true; first || wait.Sleep(ctx, maxSeedPause); first = false {
		unlinked := slices.DeleteFunc(slices.Clone(m.opts.Seeds), func(seed string) bool { return m.registry.up(m.members[seed]) })
		answers := askSeeds(ctx, m.opts, unlinked, &wire.HelloRequest{})
		if first {
			last.standalone = !slices.ContainsFunc(answers, func(a answer) bool { return a.store() != m.registry.self })
		}
		id := m.registry.disk.Identity()
		for _, a := range answers {
			// While outnumbered, keep the last answer of a silent seed, so that a restart of the other cluster
			// does not open this node to clients.
			if a.err == nil || !last.outnumbered {
				m.record(id, a)
			}
		}
		last.outnumbered, last.foreign = isOutnumbered(id, m.registry.peers(), m.foreign), nil
		for _, seed := range slices.Sorted(maps.Keys(m.foreign)) {
			a := m.foreign[seed]
			last.foreign = append(last.foreign, ForeignSeed{Address: seed, Name: a.Self.GetName(), Cluster: wire.ClusterID(a.ClusterId)})
		}
		m.report.Store(new(last))
	}
}

func (m *seedMonitor) record(id *wire.Identity, a answer) {
	switch theirs := a.GetClusterId(); {
	case theirs == id.ClusterId:
		delete(m.foreign, a.seed)
		m.members[a.seed] = a.store()
		if l := m.registry.learn(a.Self); l != nil {
			l.setAddress(a.Self.Address)
		}
	case theirs != 0 || a.GetRestore() != nil && !proto.Equal(a.Restore, id.Restore):
		if m.foreign[a.seed].store() != a.store() {
			m.opts.Log.Error("refusing a seed of another cluster", "seed", a.seed, "name", a.Self.GetName(),
				"its_cluster", wire.ClusterID(theirs), "this_cluster", wire.ClusterID(id.ClusterId), "restored", a.Restore != nil)
		}
		m.foreign[a.seed] = a
		// Forget the member that had this address. Otherwise, once that member is up elsewhere, run would never ask this seed again.
		delete(m.members, a.seed)
	default:
		delete(m.foreign, a.seed)
	}
}
