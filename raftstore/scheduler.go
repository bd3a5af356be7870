package raftstore

import (
	"math/rand/v2"
	"sync"
	"time"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	tickInterval  = 100 * time.Millisecond
	electionTicks = 10
	// requestTimeout is etcd's: five seconds and two election timeouts.
	requestTimeout = 5*time.Second + 2*electionTicks*tickInterval

	// These bound the messages that wait for the scheduler or for a group. Raft resends what is dropped.
	maxDeliveries   = 4096
	maxHeldRanges   = 256
	maxHeldMessages = 16

	// maxReplicaID stays below the IDs that raft gives its local storage threads.
	maxReplicaID = 1 << 62
)

// mailbox is how other goroutines pass work to the scheduler. It never blocks them.
type mailbox struct {
	work wait.Bell

	mu sync.Mutex
	// calls needs no limit of its own: the proposals, appends and applies that fill it are each bounded.
	calls      []func()
	deliveries []delivery
	closed     bool
}

// delivery is messages from a peer, or the news that its connection has closed.
type delivery struct {
	from     wire.StoreID
	messages []*wire.RaftMessage
	closed   bool
}

func (m *mailbox) deliver(d delivery) {
	m.mu.Lock()
	if len(m.deliveries) < maxDeliveries {
		m.deliveries = append(m.deliveries, d)
	}
	m.mu.Unlock()
	m.work.Ring()
}

// post has the scheduler run call, in order. It returns false if the scheduler has stopped.
func (m *mailbox) post(call func()) bool {
	m.mu.Lock()
	open := !m.closed
	if open {
		m.calls = append(m.calls, call)
	}
	m.mu.Unlock()
	m.work.Ring()
	return open
}

// swap returns all that is waiting, and keeps the given slices as the mailbox's next buffers.
func (m *mailbox) swap(calls []func(), deliveries []delivery) ([]func(), []delivery) {
	m.mu.Lock()
	defer m.mu.Unlock()
	calls, m.calls = m.calls, calls[:0]
	deliveries, m.deliveries = m.deliveries, deliveries[:0]
	return calls, deliveries
}

// close returns the calls that never ran.
func (m *mailbox) close() []func() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.closed = true
	return m.calls
}

// scheduler is the one goroutine that drives all Raft groups. Each turn takes all that has
// arrived, so under load writes and messages are batched. Other goroutines use only its mailbox.
type scheduler struct {
	mailbox
	store *Store

	groups map[wire.RangeID]*group
	// ticking has the groups that are not quiescent.
	ticking map[*group]struct{}
	// dirty has the groups that may have a Ready.
	dirty  []*group
	outbox map[wire.StoreID][]*wire.RaftMessage
	// held keeps the messages for each range whose group is being created or restarted. The key is present even with no message.
	held       map[wire.RangeID][]heldMessage
	readRounds readRounds
	budget     logBudget
	// draining is true once DrainLeaders has been called.
	draining bool
}

type heldMessage struct {
	from wire.StoreID
	*wire.RaftMessage
}

func newScheduler(store *Store, logBytes uint64) *scheduler {
	return &scheduler{
		mailbox:    mailbox{work: wait.NewBell()},
		store:      store,
		groups:     map[wire.RangeID]*group{},
		ticking:    map[*group]struct{}{},
		outbox:     map[wire.StoreID][]*wire.RaftMessage{},
		held:       map[wire.RangeID][]heldMessage{},
		readRounds: readRounds{nonce: rand.Uint64()},
		budget:     logBudget{maxRetained: logBytes, maxBacklog: logBytes},
	}
}

func (s *scheduler) run() {
	ticker := time.NewTicker(tickInterval)
	defer ticker.Stop()
	var calls []func()
	var deliveries []delivery
	for {
		tick := false
		select {
		case <-s.work:
		case <-ticker.C:
			tick = true
		case <-s.store.ctx.Done():
			return
		}
		calls, deliveries = s.swap(calls, deliveries)
		for _, call := range calls {
			call()
		}
		for _, d := range deliveries {
			for _, m := range d.messages {
				s.route(d.from, m)
			}
			if d.closed {
				s.failOver(d.from)
			}
		}
		clear(calls)
		clear(deliveries)
		// Handle messages before the tick, so that a heartbeat that waited in the mailbox still prevents an election.
		if tick {
			s.tick()
		}
		s.flush()
	}
}

func (s *scheduler) tick() {
	// When the disk has no room to checkpoint the logs, drop the entries that are retained only for followers.
	if s.store.disk.Allowance() <= 0 {
		for _, g := range s.groups {
			if g.log.bytes() > g.log.unappliedBytes()+smallLog {
				g.log.truncate(g.log.applied)
			}
		}
	}
	// Only ticking ranges count against the budget. A range cannot quiesce while a responsive follower still needs its log.
	var logBytes, unappliedBytes uint64
	for g := range s.ticking {
		logBytes += g.log.bytes()
		unappliedBytes += g.log.unappliedBytes()
	}
	s.budget.update(len(s.groups), logBytes, unappliedBytes)
	for g := range s.ticking {
		g.tick()
	}
}

// flush handles the Readys of this turn, and sends each peer its messages together.
func (s *scheduler) flush() {
	for _, g := range s.dirty {
		if g.running() {
			g.handleReady()
		}
		g.dirty = false // Cleared last, or handleReady would queue the group again for nothing.
	}
	clear(s.dirty)
	s.dirty = s.dirty[:0]
	for to, messages := range s.outbox {
		s.store.peers.Send(to, messages)
	}
	clear(s.outbox)
}

// shutDown stops every group, and then runs the remaining calls so that each fails its caller.
func (s *scheduler) shutDown() {
	calls := s.close()
	for _, g := range s.groups {
		g.stop()
	}
	for _, call := range calls {
		call()
	}
}

// route gives a peer's message to its group. If the group is yet to be created or restarted, the message is held until then.
func (s *scheduler) route(from wire.StoreID, m *wire.RaftMessage) {
	if !validFromPeer(m.GetMessage()) {
		return
	}
	id, to := wire.RangeID(m.RangeId), wire.ReplicaID(m.Message.GetTo())
	if g := s.groups[id]; g != nil && to <= g.id {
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
		s.store.tasks.Go(func() { s.store.create(id, to) })
	}
	if len(held) < maxHeldMessages {
		s.held[id] = append(held, heldMessage{from, m})
	}
}

// deliverHeld gives a range's held messages to its group, or drops them if it has none.
func (s *scheduler) deliverHeld(id wire.RangeID) {
	held := s.held[id]
	delete(s.held, id)
	for _, m := range held {
		if g := s.groups[id]; g != nil && wire.ReplicaID(m.Message.GetTo()) == g.id {
			g.receive(m.from, m.RaftMessage)
		}
	}
}

// validFromPeer reports whether m is well formed, and of a type that one replica sends to another.
func validFromPeer(m *pb.Message) bool {
	if m.GetTerm() == 0 || m.GetFrom() == 0 || m.GetTo() == 0 || m.GetFrom() > maxReplicaID || m.GetTo() > maxReplicaID {
		return false
	}
	switch m.GetType() {
	case pb.MsgReadIndex, pb.MsgReadIndexResp:
		return len(m.Entries) == 1
	case pb.MsgHeartbeat, pb.MsgHeartbeatResp:
		return len(m.Context) == 0 || len(m.Context) == 8
	case pb.MsgApp, pb.MsgAppResp, pb.MsgVote, pb.MsgVoteResp, pb.MsgPreVote, pb.MsgPreVoteResp, pb.MsgSnap, pb.MsgTimeoutNow:
		return true
	default:
		return false
	}
}

func createsReplica(t pb.MessageType) bool {
	return t == pb.MsgApp || t == pb.MsgHeartbeat || t == pb.MsgSnap || t == pb.MsgVote || t == pb.MsgPreVote
}

// failOver starts elections in the ranges that peer leads.
func (s *scheduler) failOver(peer wire.StoreID) {
	for _, g := range s.groups {
		if g.replica.Leadership().Leader == peer {
			_ = g.node.ForgetLeader() // It never fails.
			g.wake()
			g.campaignStaggered(firstCampaignDelay, peer)
		}
	}
}

// Receive takes Raft messages from a peer. It never blocks.
func (s *Store) Receive(from wire.StoreID, messages []*wire.RaftMessage) {
	s.scheduler.deliver(delivery{from: from, messages: messages})
}

// PeerClosed starts elections at once in the ranges led by a store whose connection has closed.
// If that store is in fact alive, the other voters reject the pre-vote, and it stays the leader.
func (s *Store) PeerClosed(peer wire.StoreID) {
	// Queue the notice behind the peer's last messages. If those were handled later, they would make the peer leader again.
	s.scheduler.deliver(delivery{from: peer, closed: true})
}

// PeerChanged wakes the ranges shared with a store that has come up or gone down.
// A store that comes up may complete a quorum, so ranges with no leader hold an election.
func (s *Store) PeerChanged(peer wire.StoreID) {
	s.scheduler.post(func() {
		for _, g := range s.scheduler.groups {
			// A follower whose leader is on another store is not woken: that leader stays quiescent, so the follower would time out.
			switch leader, shared := g.replica.Leadership().Leader, g.log.desc.On(peer) != nil; {
			case leader == peer || g.leader != nil && shared:
				g.wake()
			case leader == 0 && shared && s.peers.Up(peer):
				g.campaignStaggered(firstCampaignDelay, 0)
			}
		}
	})
}
