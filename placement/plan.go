package placement

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// At most maxActions ranges change at once, or one in rangesPerAction if that is more. The limit grows because
	// each round of planning is slower in a large cluster, and replacing a node must not also take more rounds.
	maxActions      = 32
	rangesPerAction = 16
	// maxIncoming bounds the replicas that one node is receiving at once, not
	// counting those under smallRange bytes, which cost round trips and little else.
	maxIncoming = 4
	smallRange  = 1 << 20
	// emptyWeight is added to every range's bytes, so that empty ranges are balanced too.
	emptyWeight = 512
)

// Plan returns the actions to start now, at most one for each range and the
// most urgent first. It allows for the actions already under way.
func Plan(c Cluster) []Action {
	p := newPlanner(c)
	for _, r := range c.Ranges {
		p.fixReplicas(r)
	}
	for _, r := range c.Ranges {
		p.split(r)
	}
	// A silent node may be back in a moment, and rebalancing without it would then have to be undone.
	if !slices.ContainsFunc(c.Nodes, func(n Node) bool { return n.Health == Silent }) {
		p.mergeNeighbors()
		p.balanceBytes()
	}
	p.balanceLeaders()
	return p.actions
}

// nodeLoad is a node with the load it will have once all actions are done.
type nodeLoad struct {
	Node
	weight   int64
	leaders  int
	incoming int
}

type planner struct {
	Cluster
	loads map[wire.StoreID]*nodeLoad
	// eligible lists the live nodes that stay, in the order of Cluster.Nodes.
	eligible []*nodeLoad
	// claimed ranges get no further action from this plan.
	claimed map[*Range]bool
	running int
	actions []Action
}

func newPlanner(c Cluster) *planner {
	p := &planner{Cluster: c, loads: map[wire.StoreID]*nodeLoad{}, claimed: map[*Range]bool{}}
	for _, n := range c.Nodes {
		s := &nodeLoad{Node: n}
		p.loads[n.Store] = s
		if n.eligible() {
			p.eligible = append(p.eligible, s)
		}
	}
	for _, r := range c.Ranges {
		for _, store := range r.voters() {
			p.loads[store].weight += r.weight()
		}
		if r.Leader != 0 {
			p.loads[r.Leader].leaders++
		}
		if r.Running != nil {
			p.account(r, r.Running)
		}
	}
	return p
}

func (r *Range) weight() int64 { return int64(r.Bytes) + emptyWeight }

// account updates the loads as if the action were done.
func (p *planner) account(r *Range, action Action) {
	p.running++
	switch a := action.(type) {
	case Move:
		voters := r.voters()
		if slices.Contains(voters, a.From) {
			p.loads[a.From].weight -= r.weight()
		}
		if to := p.loads[a.To]; to != nil && !slices.Contains(voters, a.To) {
			to.weight += r.weight()
			if r.Bytes >= smallRange {
				to.incoming++
			}
		}
	case TransferLeader:
		if to := p.loads[a.To]; to != nil && r.Leader != 0 {
			p.loads[r.Leader].leaders--
			to.leaders++
		}
	}
}

// start claims r, and adds the action to the plan if there is room for it.
func (p *planner) start(r *Range, action Action) {
	p.claimed[r] = true
	if p.running >= max(maxActions, len(p.Ranges)/rangesPerAction) {
		return
	}
	if m, ok := action.(Move); ok && m.To != 0 && p.loads[m.To].incoming >= maxIncoming {
		return
	}
	p.account(r, action)
	p.actions = append(p.actions, action)
}

func (p *planner) free(r *Range) bool { return r.idle() && !p.claimed[r] }

// healthy reports whether r is free and all its replicas are well, which optional actions require.
func (p *planner) healthy(r *Range) bool {
	return p.free(r) && !slices.ContainsFunc(r.Desc.Replicas, func(replica *wire.Replica) bool {
		return !p.loads[replica.Store()].eligible() || !r.ready(replica.Store())
	})
}

// split divides an oversized range, unless one part would be small enough to be
// merged again. Otherwise a key with a huge history would cause endless splits and merges.
func (p *planner) split(r *Range) {
	if !p.free(r) || p.SplitSize == 0 || r.Bytes <= p.SplitSize || len(r.SplitKey) == 0 || r.BytesBelow > r.Bytes {
		return
	}
	if min(r.BytesBelow, r.Bytes-r.BytesBelow) >= p.SplitSize/4 {
		p.start(r, Split{Range: r.Desc.ID(), Key: r.SplitKey})
	}
}

// mergeNeighbors pairs off neighbors that together hold under half the split
// size. The right one first moves to the left one's nodes.
func (p *planner) mergeNeighbors() {
	for i := 1; i < len(p.Ranges); i++ {
		left, right := p.Ranges[i-1], p.Ranges[i]
		if right.Desc.ManualStart || !bytes.Equal(left.Desc.End, right.Desc.Start) || left.Bytes+right.Bytes >= p.SplitSize/2 {
			continue
		}
		if p.healthy(left) && p.healthy(right) {
			if action, ok := p.towardsMerge(left, right); ok {
				p.start(right, action)
			}
		}
		// Claim both even if nothing was started, or balanceBytes could move them apart again.
		p.claimed[left], p.claimed[right] = true, true
		i++
	}
}

// towardsMerge returns the merge, or a move that prepares it. It avoids moves
// that add a zone conflict, since fixReplicas would undo them.
func (p *planner) towardsMerge(left, right *Range) (Action, bool) {
	moves, voters := ColocationMoves(left, right), right.voters()
	for _, move := range moves {
		if move.From != 0 && move.To != 0 && !p.loads[move.To].Full && p.zoneConflicts(move.after(voters)) <= p.zoneConflicts(voters) {
			return move, true
		}
	}
	return Merge{Left: left.Desc.ID(), Right: right.Desc.ID(), Key: right.Desc.Start}, len(moves) == 0
}

// ColocationMoves returns alternative moves, each of which puts one more of right's voters
// on left's nodes. It returns none if the two are on the same nodes already.
func ColocationMoves(left, right *Range) []Move {
	only := func(a, b *Range) []wire.StoreID {
		others := b.voters()
		return slices.DeleteFunc(a.voters(), func(s wire.StoreID) bool { return slices.Contains(others, s) })
	}
	surplus, lacking := only(right, left), only(left, right)
	switch {
	case len(surplus) == 0 && len(lacking) == 0:
		return nil
	case len(surplus) == 0:
		surplus = append(surplus, 0)
	case len(lacking) == 0:
		lacking = append(lacking, 0)
	}
	var moves []Move
	for _, from := range surplus {
		for _, to := range lacking {
			moves = append(moves, Move{Range: right.Desc.ID(), From: from, To: to, Reason: PrepareMerge})
		}
	}
	return moves
}

// balanceBytes moves replicas from heavy nodes to light ones while any node is more than 5% off the mean.
// A move needs a gap between its two nodes of a quarter more than the range's size, so that a
// little growth does not reverse it.
func (p *planner) balanceBytes() {
	var total int64
	for _, s := range p.eligible {
		total += s.weight
	}
	mean := total / int64(max(len(p.eligible), 1))
	for p.running < maxActions { // A fixed limit, unlike that in start, since each move searches all ranges.
		r, move := p.bestRebalance(mean-mean/20, mean+mean/20)
		if r == nil {
			return
		}
		p.start(r, move)
	}
}

// bestRebalance returns the move that improves the balance most, among those
// that relieve a node above high or fill one below low.
func (p *planner) bestRebalance(low, high int64) (best *Range, move Move) {
	if !slices.ContainsFunc(p.eligible, func(s *nodeLoad) bool { return s.weight < low || s.weight > high }) {
		return nil, Move{}
	}
	var bestGain float64
	for _, r := range p.Ranges {
		// Range 1 stays, because moving it can interrupt every request.
		if r.Desc.ID() == wire.FirstRange || r.Pinned || !p.healthy(r) {
			continue
		}
		voters := r.voters()
		for _, to := range p.eligible {
			if to.Full || to.incoming >= maxIncoming || to.Store == r.FailedTarget || slices.Contains(voters, to.Store) {
				continue
			}
			for _, store := range voters {
				from := p.loads[store]
				gap := from.weight - to.weight
				if gap < r.weight()+r.weight()/4 || from.weight <= high && to.weight >= low {
					continue
				}
				// gain is half of the amount by which the move lowers the sum of the nodes' squared weights.
				gain := float64(r.weight()) * float64(gap-r.weight())
				candidate := Move{Range: r.Desc.ID(), From: store, To: to.Store, Reason: BalanceBytes}
				if gain > bestGain && p.zoneConflicts(candidate.after(voters)) <= p.zoneConflicts(voters) {
					best, move, bestGain = r, candidate, gain
				}
			}
		}
	}
	return best, move
}

// balanceLeaders transfers leadership to nodes that lead clearly fewer ranges. It leaves
// range 1 alone, because clients see that leader and can choose it with MoveLeader.
func (p *planner) balanceLeaders() {
	slack := max(1, len(p.Ranges)/max(len(p.eligible), 1)/10)
	for _, r := range p.Ranges {
		if r.Desc.ID() == wire.FirstRange || !p.free(r) {
			continue
		}
		targets := slices.DeleteFunc(r.voters(), func(store wire.StoreID) bool {
			s := p.loads[store]
			// The target must reach a quorum. Otherwise the transfer would leave the range leaderless, and every round would repeat it.
			reaches := func(voter *wire.Replica) bool { return !slices.Contains(s.Unreachable, voter.StoreId) }
			return !s.eligible() || s.RecentlyUp || !r.ready(store) || !r.Desc.Quorum(reaches) || s.leaders+slack >= p.loads[r.Leader].leaders
		})
		if len(targets) > 0 {
			to := slices.MinFunc(targets, func(a, b wire.StoreID) int { return cmp.Compare(p.loads[a].leaders, p.loads[b].leaders) })
			p.start(r, TransferLeader{Range: r.Desc.ID(), To: to})
		}
	}
}
