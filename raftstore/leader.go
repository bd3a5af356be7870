package raftstore

import (
	"context"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// firstCampaignDelay gives the other followers time to notice too that the leader's connection has closed.
	firstCampaignDelay = 3 * time.Millisecond
	// campaignStagger separates the candidates, so that they do not split the vote.
	campaignStagger = 25 * time.Millisecond
	campaignRounds  = 3
)

// leaderState is what a group keeps while it leads. Each term has a new one.
type leaderState struct {
	term uint64
	// ctx ends when the group stops leading.
	ctx    context.Context
	cancel context.CancelFunc

	followers followers
	fencing   fencing
	// rotation indexes the candidates for a leadership transfer. It rises with each transfer, so that a retry picks another.
	rotation uint64
	// pendingChange is true from the proposal of a replica change until it is applied and no longer joint.
	pendingChange bool
}

func (g *group) campaign() {
	_ = g.node.Campaign() // It never fails.
	g.wake()
}

// campaignStaggered schedules this replica's campaign. Each voter has its own time slot, so that they do not split the vote.
// The voter on the store failed, if there is one, gets no slot.
func (g *group) campaignStaggered(delay time.Duration, failed wire.StoreID) {
	voters := slices.DeleteFunc(g.log.desc.Voters(), func(r *wire.Replica) bool { return r.Store() == failed })
	if slot := slices.IndexFunc(voters, func(r *wire.Replica) bool { return r.ID() == g.id }); slot >= 0 {
		// The range ID rotates the order, so that one store does not win every range.
		slot = (slot + int(g.rangeID)) % len(voters)
		g.campaignAfter(delay+time.Duration(slot)*campaignStagger, time.Duration(len(voters))*campaignStagger, campaignRounds)
	}
}

// campaignAfter campaigns up to rounds times, and stops when the term rises or a leader is known.
func (g *group) campaignAfter(delay, period time.Duration, rounds int) {
	term := g.term()
	time.AfterFunc(delay, func() {
		g.post(func() {
			if status := g.node.BasicStatus(); status.Lead != raft.None || status.GetTerm() != term {
				return
			}
			g.campaign()
			if rounds > 1 {
				g.campaignAfter(period, period, rounds-1)
			}
		})
	})
}

// updateLeadership makes g.leader and the replica's Leadership match the RawNode. Any step may
// change the RawNode's role, so call it before reading g.leader or Leadership.
func (g *group) updateLeadership() {
	status := g.node.BasicStatus()
	term, leads := status.GetTerm(), status.RaftState == raft.StateLeader
	if g.leader != nil && (!leads || g.leader.term != term) {
		g.dropLeaderState()
	}
	if leads && g.leader == nil {
		g.becomeLeader(term)
	}
	now := Leadership{Term: term, Leader: g.storeOf(wire.ReplicaID(status.Lead))}
	if leads {
		fencing := &g.leader.fencing
		if g.alarm == "" && fencing.tryComplete(&g.log) {
			g.replica.log.Info("leading", "term", term)
			g.reads.resend = true
			for _, m := range fencing.heldReads {
				g.step(m)
			}
			fencing.heldReads = nil
		}
		now.Serving = fencing.complete && g.alarm == "" && status.LeadTransferee == raft.None && !g.replica.quarantined()
	}
	if before := g.replica.publish(now); now.Leader != before.Leader || now.Term != before.Term {
		g.reads.resend = true
	}
}

func (g *group) becomeLeader(term uint64) {
	l := &leaderState{
		term:      term,
		rotation:  term,
		followers: followers{node: g.node, log: &g.log, peers: g.store.peers, self: g.id, byID: map[wire.ReplicaID]*follower{}},
		fencing:   fencing{term: term, states: map[wire.ReplicaID]fenceState{}},
	}
	l.ctx, l.cancel = context.WithCancel(g.store.ctx)
	g.leader, g.alarm = l, ""
	g.wake()
	for _, voter := range g.log.desc.Voters() {
		g.requestFence(voter.ID())
	}
}

func (g *group) dropLeaderState() {
	if g.leader != nil {
		g.leader.cancel()
		g.leader = nil
		g.wake()
	}
}

func (g *group) tickLeader() {
	g.updateLeadership()
	l := g.leader
	if l == nil {
		return
	}
	status := g.node.BasicStatus()
	g.requestFence(g.id)
	l.followers.tick(status.GetCommit())
	g.log.truncate(l.followers.truncatableIndex(&g.scheduler.budget))
	// A new leader waits lagTicks to learn its followers' fitness. The wait also limits transfers when fitness flaps.
	mayTransfer := g.scheduler.draining || l.followers.ticks > lagTicks
	switch {
	case status.LeadTransferee != raft.None:
		g.cancelTransferIfLessFit(wire.ReplicaID(status.LeadTransferee))
	case g.fitness.level != wire.Fitness_FITNESS_GOOD && mayTransfer && g.transferToFitter():
		g.wake()
	case g.idleTicks >= quiesceTicks && l.fencing.complete && !g.log.desc.Joint() && g.idle() && l.followers.mayQuiesce():
		g.quiesce()
	}
}

// requestFence sends Fence to a replica unless it is fenced or a request is in flight (F2).
func (g *group) requestFence(id wire.ReplicaID) {
	l := g.leader
	if l.followers.get(id) == nil || !l.fencing.begin(id) {
		return
	}
	store := g.storeOf(id)
	req := &wire.FenceRequest{RangeId: uint64(g.rangeID), ReplicaId: uint64(id), Term: l.term}
	g.store.tasks.Go(func() {
		ctx, cancel := context.WithTimeout(l.ctx, fenceTimeout)
		defer cancel()
		resp, err := g.store.FenceOn(ctx, store, req)
		g.post(func() {
			if g.updateLeadership(); g.leader == l {
				g.receiveFence(id, resp, err)
			}
		})
	})
}

func (g *group) receiveFence(id wire.ReplicaID, resp *wire.FenceResponse, err error) {
	fencing := &g.leader.fencing
	var history wire.History
	if err == nil {
		history, err = wire.DecodeHistory(resp.History)
	}
	switch {
	case err != nil || resp.Term < fencing.term:
		fencing.states[id] = fenceAbsent
		g.replica.log.Debug("replica is not fenced", "replica", id, "error", err)
	case resp.Term > fencing.term:
		// The leader must step down (F3). Any message of a newer term makes the RawNode do so.
		g.step(&pb.Message{Type: pb.MsgAppResp.Enum(), From: new(uint64(id)), To: new(uint64(g.id)), Term: &resp.Term})
	default:
		fencing.states[id] = fenceDone
		if term := history.TermAt(resp.CommitIndex); fencing.lacksEntry(g.log.stored, resp.CommitIndex, term) {
			g.alarm = fmt.Sprintf("committed data was lost: store %v committed index %d in term %d, and the leader's log does not hold it",
				g.storeOf(id), resp.CommitIndex, term)
			g.replica.log.Error("range stops serving", "alarm", g.alarm)
		}
	}
}

// propose appends p's entry, or returns why it will never be applied.
func (g *group) propose(p *proposal, data []byte) error {
	g.wake()
	g.updateLeadership()
	if now := g.replica.Leadership(); !now.Serving || now.Term != p.term {
		return ErrNotLeader
	}
	p.ours.Store(true)
	if p.change == nil {
		if g.leader.followers.exceedWriteWindow() || g.node.Propose(data) != nil {
			return ErrBusy
		}
		return nil
	}
	if wire.StoreID(p.change.RemoveStore) == g.store.id {
		return fmt.Errorf("%w: store %v leads range %d", ErrChangeRefused, g.store.id, g.rangeID)
	}
	_, steps, err := changeReplicas(g.log.desc, p.change)
	switch {
	case err != nil:
		return err
	case g.leader.pendingChange: // Raft would silently replace a second change with an empty entry.
		return fmt.Errorf("%w: range %d has another change under way", ErrChangeRefused, g.rangeID)
	case g.node.ProposeConfChange(&pb.ConfChangeV2{Changes: steps, Context: data}) != nil:
		return ErrBusy
	}
	g.leader.pendingChange = true
	return nil
}

// mayReadIndex is false on a leader that has not completed fencing (F4). Raft alone would let a range's
// only voter answer reads at once, from a commit index that a crash may have set back.
func (g *group) mayReadIndex() bool {
	g.updateLeadership()
	return g.leader == nil || g.leader.fencing.complete && g.alarm == ""
}

// quorumWith reports whether this replica leads in term, and makes a quorum with replica id, as two of three do.
// If replica id was still in that term after a read began, no later leader can have been elected
// before the read, so the read needs no round of heartbeats.
func (g *group) quorumWith(id wire.ReplicaID, term uint64) bool {
	return g.mayReadIndex() && g.leader != nil && g.leader.term == term &&
		g.log.desc.Quorum(func(r *wire.Replica) bool { return r.ID() == g.id || r.ID() == id })
}

// receiveReadIndex handles a follower's request, which carries the follower's term.
func (g *group) receiveReadIndex(m *pb.Message) {
	switch may := g.mayReadIndex(); {
	case g.leader == nil: // The follower asks again when it learns who leads.
	case g.quorumWith(wire.ReplicaID(m.GetFrom()), m.GetTerm()):
		commit := g.node.BasicStatus().GetCommit()
		g.send(&pb.Message{Type: pb.MsgReadIndexResp.Enum(), From: m.To, To: m.From, Term: m.Term, Index: &commit, Entries: m.Entries})
	case may:
		g.step(m)
	case len(g.leader.fencing.heldReads) < maxHeldReads:
		g.leader.fencing.heldReads = append(g.leader.fencing.heldReads, m)
	}
}
