package placement

import (
	"cmp"
	"slices"

	"github.com/flotilla-kv/flotilla/wire"
)

// repair gives r the right number of voters, on nodes that stay, in distinct zones.
func (p *planner) repair(r *Range) {
	if !p.free(r) {
		return
	}
	move := p.neededMove(r)
	if move.risksOnlyCopy(r) || !majority(move.after(r.voters()), func(store wire.StoreID) bool { return store == move.To || r.ready(store) }) {
		move = Move{}
	}
	// A learner that got stuck starts afresh, even if its node is the only choice.
	if learner := r.learner(); learner != 0 && (learner != move.To || learner == r.Shunned) {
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
	if len(voters) > p.Replicas && worst.Leaving {
		return Move{From: worst.Store, Reason: NodeLeaving}
	} else if len(voters) > p.Replicas {
		return Move{From: worst.Store, Reason: TooMany}
	}
	swap := Move{From: worst.Store, To: p.target(r, Move{From: worst.Store}.after(voters))}
	switch {
	case swap.To == 0:
		return p.shrink(r, voters)
	case worst.Leaving:
		swap.Reason = NodeLeaving
	case worst.Health == Dead:
		swap.Reason = NodeDead
	case len(voters) < p.Replicas:
		return Move{To: p.target(r, voters), Reason: TooFew}
	case p.crowding(swap.after(voters)) < p.crowding(voters):
		swap.Reason = SpreadZones
	default:
		return Move{}
	}
	return swap
}

// shrink drops a voter on a leaving node, which no node can replace now. A live
// one stays while a node that is only silent or full could yet replace it.
func (p *planner) shrink(r *Range, voters []wire.StoreID) Move {
	leavers := slices.DeleteFunc(slices.Clone(voters), func(store wire.StoreID) bool { return !p.sites[store].Leaving })
	if len(leavers) == 0 {
		return Move{}
	}
	leaver := p.worstVoter(r, leavers)
	if leaver.Health == Live && slices.ContainsFunc(p.Nodes, func(n Node) bool {
		return !n.Leaving && n.Health != Dead && !slices.Contains(voters, n.Store)
	}) {
		return Move{}
	}
	return Move{From: leaver.Store, Reason: NodeLeaving}
}

// worstVoter returns the voter that r would miss least.
func (p *planner) worstVoter(r *Range, voters []wire.StoreID) *site {
	return p.sites[slices.MaxFunc(voters, func(x, y wire.StoreID) int {
		a, b := p.sites[x], p.sites[y]
		return cmp.Or(
			compareBools(a.Leaving && a.Health != Live, b.Leaving && b.Health != Live),
			compareBools(a.Health == Dead, b.Health == Dead),
			compareBools(a.Leaving, b.Leaving),
			compareBools(!r.ready(x), !r.ready(y)),
			cmp.Compare(p.inZone(a.Zone, voters), p.inZone(b.Zone, voters)),
			// Two leaving nodes would otherwise hand the lead to each other for ever.
			compareBools(x != r.Leader, y != r.Leader),
			cmp.Compare(a.weight, b.weight),
		)
	})]
}

// target returns the best node to join the voters that stay, or zero.
func (p *planner) target(r *Range, staying []wire.StoreID) wire.StoreID {
	voters, learner := r.voters(), r.learner()
	candidates := slices.DeleteFunc(slices.Clone(p.sound), func(s *site) bool {
		return s.Full || slices.Contains(voters, s.Store)
	})
	if len(candidates) == 0 {
		return 0
	}
	return slices.MinFunc(candidates, func(a, b *site) int {
		return cmp.Or(
			compareBools(a.Store == r.Shunned, b.Store == r.Shunned),
			cmp.Compare(p.inZone(a.Zone, staying), p.inZone(b.Zone, staying)),
			compareBools(a.Store != learner, b.Store != learner),
			cmp.Compare(a.weight, b.weight),
		)
	}).Store
}

// inZone counts the stores that lie in zone.
func (p *planner) inZone(zone string, stores []wire.StoreID) int {
	n := 0
	for _, store := range stores {
		if zone != "" && p.sites[store].Zone == zone {
			n++
		}
	}
	return n
}

// crowding counts the pairs of stores that share a zone.
func (p *planner) crowding(stores []wire.StoreID) int {
	pairs := 0
	for i, store := range stores {
		pairs += p.inZone(p.sites[store].Zone, stores[:i])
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
	live, staying := map[wire.StoreID]bool{}, map[wire.StoreID]bool{}
	for _, n := range c.Nodes {
		live[n.Store] = n.Health == Live
		staying[n.Store] = !n.Leaving && n.Store != store
	}
	isLive := func(s wire.StoreID) bool { return live[s] }
	for _, r := range c.Ranges {
		voters := r.voters()
		if !slices.Contains(voters, store) {
			continue
		}
		after := slices.DeleteFunc(slices.Clone(voters), func(s wire.StoreID) bool { return !staying[s] })
		for _, n := range c.Nodes {
			if len(after) < c.Replicas && staying[n.Store] && live[n.Store] && !n.Full && !slices.Contains(voters, n.Store) {
				after = append(after, n.Store)
			}
		}
		if !majority(voters, isLive) || !majority(after, isLive) {
			return false
		}
	}
	return true
}
