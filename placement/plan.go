package placement

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// maxActions bounds the ranges that are being changed at once. In a large
	// cluster one range in rangesPerAction may be: a plan takes time for each
	// range, so the number of plans that replace a node must not grow as well.
	maxActions      = 32
	rangesPerAction = 16
	// maxArrivals bounds the replicas that one node is receiving at once, not
	// counting those under smallRange bytes, which cost round trips and little else.
	maxArrivals = 4
	smallRange  = 1 << 20
	// emptyWeight is what a range weighs besides its bytes, so that empty ones spread too.
	emptyWeight = 512
)

// Plan returns the actions to start now, at most one for each range and the
// most urgent first. It allows for the actions already under way.
func Plan(c Cluster) []Action {
	p := newPlanner(c)
	for _, r := range c.Ranges {
		p.repair(r)
	}
	for _, r := range c.Ranges {
		p.split(r)
	}
	// A silent node may be back in a moment, and whatever had been rearranged
	// around its absence would then be rearranged again.
	if !slices.ContainsFunc(c.Nodes, func(n Node) bool { return n.Health == Silent }) {
		p.mergeNeighbors()
		p.evenBytes()
	}
	p.evenLeaders()
	return p.actions
}

// site is a node with the load it will have once all actions are done.
type site struct {
	Node
	weight   int64
	leaders  int
	arrivals int
}

type planner struct {
	Cluster
	sites map[wire.StoreID]*site
	// sound lists the live nodes that stay, in the order of Cluster.Nodes.
	sound []*site
	// claimed ranges get no further action from this plan.
	claimed map[*Range]bool
	running int
	actions []Action
}

func newPlanner(c Cluster) *planner {
	p := &planner{Cluster: c, sites: map[wire.StoreID]*site{}, claimed: map[*Range]bool{}}
	for _, n := range c.Nodes {
		s := &site{Node: n}
		p.sites[n.Store] = s
		if n.sound() {
			p.sound = append(p.sound, s)
		}
	}
	for _, r := range c.Ranges {
		for _, store := range r.voters() {
			p.sites[store].weight += r.weight()
		}
		if r.Leader != 0 {
			p.sites[r.Leader].leaders++
		}
		if r.Doing != nil {
			p.account(r, r.Doing)
		}
	}
	return p
}

func (r *Range) weight() int64 { return int64(r.Bytes) + emptyWeight }

// account adds what is left of an action to the loads.
func (p *planner) account(r *Range, action Action) {
	p.running++
	switch a := action.(type) {
	case Move:
		voters := r.voters()
		if slices.Contains(voters, a.From) {
			p.sites[a.From].weight -= r.weight()
		}
		if to := p.sites[a.To]; to != nil && !slices.Contains(voters, a.To) {
			to.weight += r.weight()
			if r.Bytes >= smallRange {
				to.arrivals++
			}
		}
	case Lead:
		if to := p.sites[a.To]; to != nil && r.Leader != 0 {
			p.sites[r.Leader].leaders--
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
	if m, ok := action.(Move); ok && m.To != 0 && p.sites[m.To].arrivals >= maxArrivals {
		return
	}
	p.account(r, action)
	p.actions = append(p.actions, action)
}

func (p *planner) free(r *Range) bool { return r.idle() && !p.claimed[r] }

// healthy reports whether r is free for an action that it could do without.
func (p *planner) healthy(r *Range) bool {
	return p.free(r) && !slices.ContainsFunc(r.Desc.Replicas, func(replica *wire.Replica) bool {
		return !p.sites[replica.Store()].sound() || !r.ready(replica.Store())
	})
}

// split divides an oversized range, unless one part would be so small that it
// could be merged again: a key with a huge history would be split off forever.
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
		// Evening out bytes would pull the pair apart again.
		p.claimed[left], p.claimed[right] = true, true
		i++
	}
}

// towardsMerge returns the merge, or a move that brings it closer and crowds no
// zone: that would be undone.
func (p *planner) towardsMerge(left, right *Range) (Action, bool) {
	moves, voters := Alignments(left, right), right.voters()
	for _, move := range moves {
		if move.From != 0 && move.To != 0 && !p.sites[move.To].Full && p.crowding(move.after(voters)) <= p.crowding(voters) {
			return move, true
		}
	}
	return Merge{Left: left.Desc.ID(), Right: right.Desc.ID(), Key: right.Desc.Start}, len(moves) == 0
}

// Alignments returns the moves of which any one brings right closer to having
// its voters on left's nodes. There are none if it has.
func Alignments(left, right *Range) []Move {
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
			moves = append(moves, Move{Range: right.Desc.ID(), From: from, To: to, Reason: JoinNeighbor})
		}
	}
	return moves
}

// evenBytes moves replicas from heavy nodes to light ones while any is more
// than a twentieth off the mean. Each move narrows the gap between its two
// nodes by a margin, so that a little growth does not reverse it.
func (p *planner) evenBytes() {
	var total int64
	for _, s := range p.sound {
		total += s.weight
	}
	mean := total / int64(max(len(p.sound), 1))
	for p.running < maxActions { // Never more: each move takes a search of all ranges.
		r, move := p.bestShift(mean-mean/20, mean+mean/20)
		if r == nil {
			return
		}
		p.start(r, move)
	}
}

// bestShift returns the move that does most for the spread of bytes, among those
// that relieve a node above high or fill one below low.
func (p *planner) bestShift(low, high int64) (best *Range, move Move) {
	if !slices.ContainsFunc(p.sound, func(s *site) bool { return s.weight < low || s.weight > high }) {
		return nil, Move{}
	}
	var bestGain float64
	for _, r := range p.Ranges {
		// The first range stays: moving it can interrupt every request.
		if r.Desc.ID() == wire.FirstRange || r.Pinned || !p.healthy(r) {
			continue
		}
		voters := r.voters()
		for _, to := range p.sound {
			if to.Full || to.arrivals >= maxArrivals || to.Store == r.Shunned || slices.Contains(voters, to.Store) {
				continue
			}
			for _, store := range voters {
				from := p.sites[store]
				gap := from.weight - to.weight
				if gap < r.weight()+r.weight()/4 || from.weight <= high && to.weight >= low {
					continue
				}
				// The fall in the sum of squared weights, halved.
				gain := float64(r.weight()) * float64(gap-r.weight())
				shift := Move{Range: r.Desc.ID(), From: store, To: to.Store, Reason: EvenBytes}
				if gain > bestGain && p.crowding(shift.after(voters)) <= p.crowding(voters) {
					best, move, bestGain = r, shift, gain
				}
			}
		}
	}
	return best, move
}

// evenLeaders hands leadership to nodes that lead clearly fewer ranges. The
// first range's leader is the one that clients see and choose, and stays.
func (p *planner) evenLeaders() {
	slack := max(1, len(p.Ranges)/max(len(p.sound), 1)/10)
	for _, r := range p.Ranges {
		if r.Desc.ID() == wire.FirstRange || !p.free(r) {
			continue
		}
		heirs := slices.DeleteFunc(r.voters(), func(store wire.StoreID) bool {
			s := p.sites[store]
			// A node that cannot win the election would leave the range without a leader, in every round.
			reaches := func(voter *wire.Replica) bool { return !slices.Contains(s.Unreachable, voter.StoreId) }
			return !s.sound() || s.Fresh || !r.ready(store) || !r.Desc.Quorum(reaches) || s.leaders+slack >= p.sites[r.Leader].leaders
		})
		if len(heirs) > 0 {
			to := slices.MinFunc(heirs, func(a, b wire.StoreID) int { return cmp.Compare(p.sites[a].leaders, p.sites[b].leaders) })
			p.start(r, Lead{Range: r.Desc.ID(), To: to})
		}
	}
}
