package placement

import (
	"cmp"
	"slices"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/wire"
)

// fixReplicas gives r the right number of voters, on nodes that stay, in distinct zones.
func (p *planner) fixReplicas(r *Range) {
	if !p.free(r) {
		return
	}
	move := p.neededMove(r)
	if move.risksOnlyCopy(r) || !majority(move.after(r.voters()), func(store wire.StoreID) bool { return store == move.To || r.ready(store) }) {
		move = Move{}
	}
	// Remove a learner that the move does not need. Remove a stuck one too, even if the next plan adds it on the same node again.
	if learner := r.learner(); learner != 0 && (learner != move.To || learner == r.FailedTarget) {
		move = Move{From: learner, Reason: StrayLearner}
	}
	if move != (Move{}) {
		move.Range = r.Desc.ID()
		p.start(r, move)
	}
}

// neededMove returns the zero Move if r's voters are as good as they can be.
func (p *planner) neededMove(r *Range) Move {
	voters := r.voters()
	worst := p.worstVoter(r, voters)
	swap := Move{From: worst.Store, To: p.target(r, Move{From: worst.Store}.after(voters))}
	switch {
	case len(voters) > p.Replicas && worst.Leaving:
		return Move{From: worst.Store, Reason: NodeLeaving}
	case len(voters) > p.Replicas:
		return Move{From: worst.Store, Reason: TooMany}
	case swap.To == 0:
		return p.shrink(r, voters)
	case worst.Leaving:
		swap.Reason = NodeLeaving
	case worst.Health == Dead:
		swap.Reason = NodeDead
	case len(voters) < p.Replicas:
		return Move{To: p.target(r, voters), Reason: TooFew}
	case p.zoneConflicts(swap.after(voters)) < p.zoneConflicts(voters):
		swap.Reason = SpreadZones
	default:
		return Move{}
	}
	return swap
}

// shrink removes a voter on a leaving node when no node can replace it now. A live
// voter stays while some node that is silent or full could replace it later.
func (p *planner) shrink(r *Range, voters []wire.StoreID) Move {
	leaving := slicesx.Filter(voters, func(store wire.StoreID) bool { return p.loads[store].Leaving })
	if len(leaving) == 0 {
		return Move{}
	}
	worst := p.worstVoter(r, leaving)
	if worst.Health == Live && slices.ContainsFunc(p.Nodes, func(n Node) bool {
		return !n.Leaving && n.Health != Dead && !slices.Contains(voters, n.Store)
	}) {
		return Move{}
	}
	return Move{From: worst.Store, Reason: NodeLeaving}
}

// worstVoter returns the one of voters that r should give up first.
func (p *planner) worstVoter(r *Range, voters []wire.StoreID) *nodeLoad {
	return p.loads[slices.MaxFunc(voters, func(x, y wire.StoreID) int {
		a, b := p.loads[x], p.loads[y]
		return cmp.Or(
			compareBools(a.Leaving && a.Health != Live, b.Leaving && b.Health != Live),
			compareBools(a.Health == Dead, b.Health == Dead),
			compareBools(a.Leaving, b.Leaving),
			compareBools(!r.ready(x), !r.ready(y)),
			cmp.Compare(p.inZone(a.Zone, voters), p.inZone(b.Zone, voters)),
			// Prefer a follower. Otherwise two leaving nodes could pass leadership back and forth forever.
			compareBools(x != r.Leader, y != r.Leader),
			cmp.Compare(a.weight, b.weight),
		)
	})]
}

// target returns the best node for a new voter of r, or zero if there is none. staying are the voters that r keeps.
func (p *planner) target(r *Range, staying []wire.StoreID) wire.StoreID {
	voters, learner := r.voters(), r.learner()
	candidates := slicesx.Filter(p.eligible, func(s *nodeLoad) bool { return !s.Full && !slices.Contains(voters, s.Store) })
	if len(candidates) == 0 {
		return 0
	}
	return slices.MinFunc(candidates, func(a, b *nodeLoad) int {
		return cmp.Or(
			compareBools(a.Store == r.FailedTarget, b.Store == r.FailedTarget),
			cmp.Compare(p.inZone(a.Zone, staying), p.inZone(b.Zone, staying)),
			compareBools(a.Store != learner, b.Store != learner),
			cmp.Compare(a.weight, b.weight),
		)
	}).Store
}

// inZone counts the stores that lie in zone.
func (p *planner) inZone(zone string, stores []wire.StoreID) int {
	return slicesx.Count(stores, func(store wire.StoreID) bool { return zone != "" && p.loads[store].Zone == zone })
}

// zoneConflicts counts the pairs of stores that share a zone.
func (p *planner) zoneConflicts(stores []wire.StoreID) int {
	pairs := 0
	for i, store := range stores {
		pairs += p.inZone(p.loads[store].Zone, stores[:i])
	}
	return pairs
}

// compareBools orders false before true.
func compareBools(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return 1
	}
	return -1
}

// CanLose reports whether every range has a live majority now, and would have
// one after the node on store has left.
func CanLose(c Cluster, store wire.StoreID) bool {
	loads := newPlanner(c).loads
	live := func(s wire.StoreID) bool { return loads[s].Health == Live }
	for _, r := range c.Ranges {
		voters := r.voters()
		if !slices.Contains(voters, store) {
			continue
		}
		after := slicesx.Filter(voters, func(s wire.StoreID) bool { return s != store && !loads[s].Leaving })
		for _, n := range c.Nodes {
			if len(after) < c.Replicas && n.eligible() && !n.Full && !slices.Contains(voters, n.Store) {
				after = append(after, n.Store)
			}
		}
		if !majority(voters, live) || !majority(after, live) {
			return false
		}
	}
	return true
}
