package raftstore

import (
	"fmt"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/wire"
)

const (
	maxHeldMessages = 16
	maxHeldRanges   = 256
)

type heldMessage struct {
	from wire.StoreID
	*wire.RaftMessage
}

// route gives a peer's message to its group, which it may first have to create.
func (s *scheduler) route(from wire.StoreID, m *wire.RaftMessage) {
	if !fromPeer(m.GetMessage()) {
		return
	}
	id, to := wire.RangeID(m.RangeId), wire.ReplicaID(m.Message.GetTo())
	g := s.groups[id]
	if g != nil && to <= g.id {
		if to == g.id {
			g.receive(from, m)
		}
		return
	}
	held, starting := s.held[id]
	if !starting {
		if !createsReplica(m.Message.GetType()) || len(s.held) >= maxHeldRanges {
			return
		}
		s.store.spawn(func() { s.store.create(id, to) })
	}
	if len(held) < maxHeldMessages {
		s.held[id] = append(held, heldMessage{from, m})
	}
}

// release hands a range's held messages to its group, if it now has one.
func (s *scheduler) release(id wire.RangeID) {
	held := s.held[id]
	delete(s.held, id)
	if g := s.groups[id]; g != nil {
		for _, m := range held {
			if wire.ReplicaID(m.Message.GetTo()) == g.id {
				g.receive(m.from, m.RaftMessage)
			}
		}
	}
}

// fromPeer reports whether m is something that one replica says to another.
func fromPeer(m *pb.Message) bool {
	if m.GetFrom() == 0 || m.GetTo() == 0 || m.GetFrom() > maxReplicaID || m.GetTo() > maxReplicaID {
		return false
	}
	switch m.GetType() {
	case pb.MsgReadIndex, pb.MsgReadIndexResp:
		return m.GetTerm() > 0 && len(m.Entries) == 1
	case pb.MsgHeartbeat, pb.MsgHeartbeatResp:
		return m.GetTerm() > 0 && (len(m.Context) == 0 || len(m.Context) == 8)
	case pb.MsgApp, pb.MsgAppResp, pb.MsgVote, pb.MsgVoteResp, pb.MsgPreVote, pb.MsgPreVoteResp, pb.MsgSnap, pb.MsgTimeoutNow:
		return m.GetTerm() > 0
	default:
		return false
	}
}

// maxReplicaID keeps clear of the IDs that raft gives its local threads.
const maxReplicaID = 1 << 62

func createsReplica(t pb.MessageType) bool {
	return fromLeader(t) || t == pb.MsgVote || t == pb.MsgPreVote
}

func fromLeader(t pb.MessageType) bool {
	return t == pb.MsgApp || t == pb.MsgHeartbeat || t == pb.MsgSnap
}

func (g *group) receive(from wire.StoreID, rm *wire.RaftMessage) {
	m := rm.Message
	if g.desc.On(from).ID() != wire.ReplicaID(m.GetFrom()) {
		g.strangers[wire.ReplicaID(m.GetFrom())] = from
	}
	if m.GetType() != pb.MsgHeartbeatResp {
		g.wake()
	}
	switch m.GetType() {
	case pb.MsgHeartbeat:
		// A leader never claims more than this replica acknowledged, and raft would panic (A8).
		if last := g.stored.LastIndex(); m.GetCommit() > last {
			g.store.fail(fmt.Errorf("%w: range %d ends at index %d, but its leader saw it reach %d",
				ErrLostWrites, g.rangeID, last, m.GetCommit()))
			return
		}
		g.step(m)
		g.heardHeartbeat(rm)
	case pb.MsgSnap:
		g.offeredSnapshot(from, rm)
	case pb.MsgReadIndex:
		g.askedReadIndex(m)
	case pb.MsgApp:
		if !g.backlogged && g.hasRoomFor(m) {
			g.step(m)
		}
	case pb.MsgAppResp, pb.MsgHeartbeatResp:
		g.heardFollower(rm)
		g.step(m)
	case pb.MsgTimeoutNow:
		// The sender may not have heard yet. It calls the transfer off when it does.
		if g.checkup.fitness <= rm.Fitness {
			g.step(m)
		}
	default:
		g.step(m)
	}
}

// send queues a message for the end of this turn.
func (g *group) send(m *pb.Message) {
	if g.yields(m) {
		return
	}
	rm := &wire.RaftMessage{RangeId: uint64(g.rangeID), Message: m, Fitness: g.checkup.fitness}
	switch m.GetType() {
	case pb.MsgHeartbeat:
		rm.TruncatedIndex, rm.Quiesce = g.spent, g.asleep
	case pb.MsgReadIndex:
		m.Term = new(g.term())
	case pb.MsgSnap:
		if f := g.follower(wire.ReplicaID(m.GetTo())); f != nil {
			f.offerTicks = 0
		}
	default:
	}
	if to := g.storeOf(wire.ReplicaID(m.GetTo())); to != 0 {
		g.scheduler.outbox[to] = append(g.scheduler.outbox[to], rm)
	}
}

// storeOf returns where a replica lives, or zero.
func (g *group) storeOf(id wire.ReplicaID) wire.StoreID {
	if r := g.desc.Replica(id); r != nil {
		return r.Store()
	}
	return g.strangers[id]
}
