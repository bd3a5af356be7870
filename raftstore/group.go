package raftstore

import (
	"fmt"
	"slices"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	maxMessageBytes     = 1 << 20
	maxInflightMessages = 512
	maxInflightBytes    = 16 << 20
	maxApplyBytes       = 16 << 20
	maxUncommittedBytes = 64 << 20

	// quiesceTicks is how long a range must be idle before it stops ticking.
	quiesceTicks = 10
)

// group drives one replica's RawNode: it feeds it ticks, messages and requests,
// and carries out its Readys. A group stops before the replica's storage is
// replaced, and a new one then starts from storage, as after a crash.
//
// Only the scheduler's goroutine uses a group.
type group struct {
	store     *Store
	scheduler *scheduler
	replica   *Replica
	applier   *applier
	rangeID   wire.RangeID
	id        wire.ReplicaID

	// node is nil unless the group is running.
	node    *raft.RawNode
	log     raftLog
	reads   pendingReads
	fitness fitnessTracker
	appends heldAppends
	// leader is nil unless the RawNode leads.
	leader *leaderState
	// alarm is set when fencing finds that committed entries were lost (F4).
	alarm string

	// unlisted maps replicas that have sent messages but are not in the descriptor yet to their stores, so that replies reach them.
	unlisted map[wire.ReplicaID]wire.StoreID
	// lastAck is the last append that this group acknowledged.
	lastAck logPosition
	// backlogged is true while too much of the log is unapplied to accept more.
	backlogged bool

	// dirty is true while the group is in scheduler.dirty.
	dirty bool
	// A quiescent group does not tick until wake is called.
	quiescent bool
	idleTicks int
}

type logPosition struct{ term, index uint64 }

func newGroup(r *Replica) *group {
	s := r.store
	g := &group{
		store: s, scheduler: s.scheduler, replica: r, rangeID: r.RangeID(), id: r.stored.ID(),
		log:      raftLog{stored: r.stored},
		reads:    pendingReads{queue: &r.reads, rounds: &s.scheduler.readRounds},
		unlisted: map[wire.ReplicaID]wire.StoreID{},
	}
	g.applier = &applier{group: g, replica: r, work: wait.NewBell()}
	g.fitness = fitnessTracker{replica: r, applier: g.applier}
	g.appends.group = g
	return g
}

// start builds the RawNode from storage and begins to run it.
func (g *group) start() {
	if g.store.ctx.Err() != nil {
		return
	}
	if view := g.log.stored.View(); view != nil {
		g.log.setApplied(view.State())
	}
	node, err := raft.NewRawNode(&raft.Config{
		ID:                        uint64(g.id),
		ElectionTick:              electionTicks,
		HeartbeatTick:             1,
		Storage:                   &g.log,
		Applied:                   g.log.applied,
		AsyncStorageWrites:        true,
		MaxSizePerMsg:             maxMessageBytes,
		MaxCommittedSizePerReady:  maxApplyBytes,
		MaxUncommittedEntriesSize: maxUncommittedBytes,
		MaxInflightMsgs:           maxInflightMessages,
		MaxInflightBytes:          maxInflightBytes,
		CheckQuorum:               true,
		PreVote:                   true,
		DisableProposalForwarding: true,
		StepDownOnRemoval:         true,
		Logger:                    raftLogger{g.replica.log},
	})
	if err != nil {
		panic(fmt.Sprintf("range %d: %v", g.rangeID, err))
	}
	g.node = node
	g.scheduler.groups[g.rangeID] = g
	g.scheduler.ticking[g] = struct{}{}
	g.wake()
	g.fitness.diagnose(g.scheduler.draining)
	if voters := g.log.desc.Voters(); len(voters) == 1 && voters[0].ID() == g.id {
		g.campaign()
	}
	// Answer the leader's snapshot offer if a pull or a split has brought the replica up to the offered index.
	if offer := g.replica.snapshotOffer; offer != nil && snapshotIndex(offer) <= g.log.applied {
		g.step(offer)
	}
	g.replica.snapshotOffer = nil
	g.scheduler.deliverHeld(g.rangeID)
}

// stop ends the group. The scheduler holds the range's messages until the range lock is released.
func (g *group) stop() {
	if !g.running() {
		return
	}
	g.dropLeaderState() // Before the deletes: it wakes the group, which may add it to scheduler.ticking.
	delete(g.scheduler.groups, g.rangeID)
	delete(g.scheduler.ticking, g)
	if _, holding := g.scheduler.held[g.rangeID]; !holding {
		g.scheduler.held[g.rangeID] = nil
	}
	g.reads.fail(ErrUnavailable)
	g.appends.drop(len(g.appends.queue))
	g.replica.publish(Leadership{Term: g.term()})
	g.node = nil
}

func (g *group) running() bool { return g.node != nil }

func (g *group) term() uint64 { return g.node.BasicStatus().GetTerm() }

// markDirty makes the scheduler call handleReady at the end of this turn.
func (g *group) markDirty() {
	if !g.dirty {
		g.dirty = true
		g.scheduler.dirty = append(g.scheduler.dirty, g)
	}
}

// post has the scheduler run call, unless the group has stopped by then. Any goroutine may call it.
func (g *group) post(call func()) {
	g.scheduler.post(func() {
		if g.running() {
			call()
			g.markDirty()
		}
	})
}

func (g *group) step(m *pb.Message) {
	_ = g.node.Step(m) // It fails only for senders that have left the range.
	g.markDirty()
}

// wake records activity, and makes a quiescent group tick again.
func (g *group) wake() {
	g.idleTicks = 0
	g.markDirty()
	if g.quiescent {
		g.quiescent = false
		g.fitness.diagnose(g.scheduler.draining)
		g.scheduler.ticking[g] = struct{}{}
	}
}

// quiesce stops the group's ticks. On a leader, the heartbeats of the last tick tell the followers to quiesce too.
func (g *group) quiesce() {
	g.quiescent = true
	g.fitness.reset()
	delete(g.scheduler.ticking, g)
}

// idle reports whether the whole log is applied and no request is pending.
func (g *group) idle() bool {
	return g.log.applied == g.log.stored.LastIndex() && len(g.reads.batches) == 0 && g.replica.proposals.empty()
}

func (g *group) tick() {
	g.markDirty()
	g.replica.proposals.expire()
	status := g.node.BasicStatus()
	g.fitness.tick(status, g.leader != nil, g.scheduler.draining)
	g.reads.tick(g.replica)
	// Refuse appends only while committed entries wait to be applied. An uncommitted backlog needs an append to commit or replace it.
	g.backlogged = g.log.unappliedBytes() > g.scheduler.budget.backlogLimit && g.log.applied < status.GetCommit()
	g.idleTicks++
	if g.leader != nil {
		g.tickLeader()
	}
	g.node.Tick()
}

// handleReady processes Readys until the RawNode has none left.
func (g *group) handleReady() {
	for {
		g.updateLeadership()
		if g.reads.prepareRound() && g.mayReadIndex() {
			g.node.ReadIndex(g.reads.rounds.next())
		}
		if !g.node.HasReady() {
			break
		}
		ready := g.node.Ready()
		g.dispatch(ready.Messages)
		g.reads.confirm(ready.ReadStates)
	}
	g.reads.finishApplied(g.log.applied)
}

// dispatch passes each message of a Ready to the journal, the applier or a peer.
func (g *group) dispatch(messages []*pb.Message) {
	var voteRequests []*pb.Message
	for _, m := range messages {
		switch m.GetType() {
		case pb.MsgStorageAppend:
			g.append(m, voteRequests)
			voteRequests = nil
		case pb.MsgStorageApply:
			g.applier.push(m)
		case pb.MsgVote:
			// Hold vote requests until the next append, which stores the candidate's own vote, has synced.
			// A candidate that won before its term was durable could crash and win the same term again.
			voteRequests = append(voteRequests, m)
		default:
			g.send(m)
		}
	}
}

// append writes m to the journal. Once that has synced, it delivers voteRequests and m's responses (S3).
func (g *group) append(m *pb.Message, voteRequests []*pb.Message) {
	if m.Snapshot != nil {
		panic(fmt.Sprintf("range %d: raft took a snapshot that was not pulled", g.rangeID))
	}
	g.store.disk.Allow(-diskCost(m.Entries))
	var hard *pb.HardState
	if m.Term != nil {
		hard = &pb.HardState{Term: m.Term, Vote: m.Vote, Commit: m.Commit}
	}
	afterSync := voteRequests
	for _, response := range m.Responses {
		if response.GetType() == pb.MsgAppResp && !response.GetReject() {
			// Skip a repeat of the last ack if the append only raised the commit index. If the first ack was lost,
			// the leader sends another append. That one changes no hard state, so it is acknowledged.
			ack := logPosition{response.GetTerm(), response.GetIndex()}
			if ack == g.lastAck && hard != nil {
				continue
			}
			g.lastAck = ack
		}
		afterSync = append(afterSync, response)
	}
	if len(afterSync) == 0 {
		g.log.stored.Append(hard, m.Entries, nil)
		return
	}
	g.log.stored.Append(hard, m.Entries, func() {
		// A vote is sent even if the group has stopped, because a split may restart the new range's group during its first election.
		g.scheduler.post(func() {
			for _, response := range afterSync {
				switch own := wire.ReplicaID(response.GetTo()) == g.id; {
				case own && g.running():
					g.step(response)
				case !own && (g.running() || response.GetType() == pb.MsgVoteResp):
					g.send(response)
				}
			}
		})
	})
}

// ackApplied tells the RawNode that the entries of messages are applied, with state as the result.
func (g *group) ackApplied(state *wire.RangeState, messages []*pb.Message) {
	g.log.setApplied(state)
	for _, m := range messages {
		for _, response := range m.Responses {
			g.step(response)
		}
		if g.leader != nil && slices.ContainsFunc(m.Entries, func(e *pb.Entry) bool { return e.GetType() == pb.EntryConfChangeV2 }) {
			g.leader.pendingChange = state.Desc.Joint()
		}
	}
}

// receive handles a message from a replica on another store.
func (g *group) receive(from wire.StoreID, rm *wire.RaftMessage) {
	m := rm.Message
	sender := wire.ReplicaID(m.GetFrom())
	if g.log.desc.On(from).ID() != sender {
		g.unlisted[sender] = from
	}
	if m.GetType() != pb.MsgHeartbeatResp {
		g.wake()
	}
	switch m.GetType() {
	case pb.MsgHeartbeat:
		g.receiveHeartbeat(rm)
	case pb.MsgReadIndex:
		g.receiveReadIndex(m)
	case pb.MsgSnap:
		// A snapshot offer carries no data, so the RawNode gets it only once the replica has reached the offered index (A6).
		// The RawNode then just answers with its commit index, and the leader goes back to sending entries.
		switch status := g.node.BasicStatus(); {
		case m.GetTerm() < status.GetTerm():
		case snapshotIndex(m) <= status.GetCommit():
			g.step(m)
		default:
			g.replica.startCatchUp(from, m)
		}
	case pb.MsgApp:
		if g.accepts(m) {
			g.appends.receive(from, m)
		}
	case pb.MsgAppResp, pb.MsgHeartbeatResp:
		if l := g.leader; l != nil && m.GetTerm() == l.term {
			l.followers.heardFrom(sender, rm.Fitness)
			g.requestFence(sender)
		}
		g.step(m)
	case pb.MsgTimeoutNow:
		// Ignore a transfer from a fitter leader. The leader cancels the transfer once it learns this replica's fitness.
		if g.fitness.level <= rm.Fitness {
			g.step(m)
		}
	default:
		g.step(m)
	}
}

// accepts reports whether a follower can take an append now.
func (g *group) accepts(m *pb.Message) bool {
	return !g.backlogged && g.replica.hasRoomFor(m, g.fitness.stuck() != "")
}

func (g *group) receiveHeartbeat(rm *wire.RaftMessage) {
	m := rm.Message
	// A heartbeat's commit index never exceeds what this replica has acknowledged. If the log is shorter, the store
	// has lost writes (A8). Fail the store here, because raft would panic.
	if last := g.log.stored.LastIndex(); m.GetCommit() > last {
		g.store.fail(fmt.Errorf("%w: range %d ends at index %d, but its leader saw it reach %d",
			ErrLostWrites, g.rangeID, last, m.GetCommit()))
		return
	}
	g.step(m)
	if status := g.node.BasicStatus(); status.GetTerm() != m.GetTerm() || status.Lead != m.GetFrom() {
		return
	}
	g.alarm, g.fitness.leaderLevel = "", rm.Fitness
	g.log.truncate(rm.TruncatedIndex)
	if rm.Quiesce && g.idle() {
		g.quiesce()
	}
}

// send queues a message, which leaves at the end of the scheduler's turn.
func (g *group) send(m *pb.Message) {
	if g.fitness.withholds(m) {
		return
	}
	to := wire.ReplicaID(m.GetTo())
	rm := &wire.RaftMessage{RangeId: uint64(g.rangeID), Message: m, Fitness: g.fitness.level}
	switch m.GetType() {
	case pb.MsgHeartbeat:
		rm.TruncatedIndex, rm.Quiesce = g.log.truncated, g.quiescent
	case pb.MsgReadIndex:
		m.Term = new(g.term()) // The term may spare the leader a round of heartbeats; see quorumWith.
	case pb.MsgSnap:
		if g.leader != nil {
			g.leader.followers.offeredSnapshot(to)
		}
	}
	if store := g.storeOf(to); store != 0 {
		g.scheduler.outbox[store] = append(g.scheduler.outbox[store], rm)
	}
}

// storeOf returns the store of a replica, or zero if it is unknown.
func (g *group) storeOf(id wire.ReplicaID) wire.StoreID {
	if r := g.log.desc.Replica(id); r != nil {
		return r.Store()
	}
	return g.unlisted[id]
}
