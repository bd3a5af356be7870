package raftstore

import (
	"fmt"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// group is one run of a replica's RawNode. It ends when the replica's storage
// is about to be replaced; the next run starts from storage, as after a crash.
// Only the scheduler's goroutine touches it.
type group struct {
	store     *Store
	scheduler *scheduler
	replica   *Replica
	stored    *storage.Replica
	applier   *applier
	rangeID   wire.RangeID
	id        wire.ReplicaID

	node *raft.RawNode
	// desc matches the RawNode's configuration; nil while uninitialized.
	desc *wire.Descriptor
	// strangers locates replicas that have written to this one and are not in desc.
	strangers map[wire.ReplicaID]wire.StoreID
	// applied and appliedTerm are as far as the RawNode has been told.
	applied, appliedTerm uint64
	// spent is the index through which no replica needs the log.
	spent uint64
	// acked is the last append that this run has acknowledged.
	acked logPosition
	// reign is non-nil while the RawNode leads.
	reign   *reign
	reads   readRounds
	alarm   string
	checkup checkup

	dirty, asleep bool
	idleTicks     int
	// backlogged stops appends to a replica that has too much left to apply.
	backlogged bool
}

type logPosition struct{ term, index uint64 }

const (
	maxMessageBytes     = 1 << 20
	maxInflightMessages = 512
	maxInflightBytes    = 16 << 20
	maxApplyBytes       = 16 << 20
	maxUncommittedBytes = 64 << 20
)

// start builds the RawNode from storage and begins to run it.
func (g *group) start() {
	if g.store.ctx.Err() != nil {
		return
	}
	if view := g.stored.View(); view != nil {
		state := view.State()
		g.desc, g.applied, g.appliedTerm = state.Desc, state.AppliedIndex, state.AppliedTerm
	}
	node, err := raft.NewRawNode(&raft.Config{
		ID:                        uint64(g.id),
		ElectionTick:              electionTicks,
		HeartbeatTick:             1,
		Storage:                   raftLog{g},
		Applied:                   g.applied,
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
	g.scheduler.awake[g] = struct{}{}
	g.wake()
	g.diagnose()
	if voters := g.desc.Voters(); len(voters) == 1 && voters[0].ID() == g.id {
		g.campaign()
	}
	g.answerOffer()
	g.scheduler.release(g.rangeID)
}

// stop ends the run. Messages for the range are held until its claim is given up.
func (g *group) stop() {
	if !g.running() {
		return
	}
	g.endReign() // First, since it wakes a sleeper.
	delete(g.scheduler.groups, g.rangeID)
	delete(g.scheduler.awake, g)
	if _, holding := g.scheduler.held[g.rangeID]; !holding {
		g.scheduler.held[g.rangeID] = nil
	}
	g.failReads(ErrUnavailable)
	g.replica.publish(Leadership{Term: g.term()})
	g.node = nil
}

func (g *group) running() bool { return g.node != nil }

func (g *group) term() uint64 { return g.node.BasicStatus().GetTerm() }

// touch has the scheduler look at the group before its turn ends.
func (g *group) touch() {
	if !g.dirty {
		g.dirty = true
		g.scheduler.dirty = append(g.scheduler.dirty, g)
	}
}

func (g *group) step(m *pb.Message) {
	// The only errors concern senders that have left the range.
	_ = g.node.Step(m)
	g.touch()
}

func (g *group) campaign() {
	_ = g.node.Campaign() // It reports nothing.
	g.wake()
}

func (g *group) tick() {
	g.touch()
	g.replica.proposals.expire()
	g.tickFitness()
	g.tickReads()
	g.backlogged = g.overBacklogLimit()
	g.idleTicks++
	if g.reign != nil {
		g.tickReign()
	}
	g.node.Tick()
}

// advance carries out all that the RawNode wants done.
func (g *group) advance() {
	for {
		g.observe()
		g.sendReads()
		if !g.node.HasReady() {
			break
		}
		ready := g.node.Ready()
		g.dispatch(ready.Messages)
		g.confirmReads(ready.ReadStates)
	}
	g.finishReads()
}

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
			// A candidate that won before its term was durable could crash and win
			// the same term again. Its own vote always brings an append after this.
			voteRequests = append(voteRequests, m)
		default:
			g.send(m)
		}
	}
}

// append writes to the journal, and then delivers whatever had to wait for that.
func (g *group) append(m *pb.Message, voteRequests []*pb.Message) {
	if m.Snapshot != nil {
		panic(fmt.Sprintf("range %d: raft took a snapshot that was not pulled", g.rangeID))
	}
	g.store.disk.Allow(-costOf(m.Entries))
	var hard *pb.HardState
	if m.Term != nil {
		hard = &pb.HardState{Term: m.Term, Vote: m.Vote, Commit: m.Commit}
	}
	waiting := voteRequests
	for _, response := range m.Responses {
		if response.GetType() == pb.MsgAppResp && !response.GetReject() {
			// News of a commit needs no answer that only repeats the last one. A leader
			// that has missed that one asks again, with no such news.
			ack := logPosition{response.GetTerm(), response.GetIndex()}
			if ack == g.acked && hard != nil {
				continue
			}
			g.acked = ack
		}
		waiting = append(waiting, response)
	}
	if len(waiting) == 0 {
		g.stored.Append(hard, m.Entries, nil)
		return
	}
	g.stored.Append(hard, m.Entries, func() {
		// A vote is sent even if this run has ended: a split ends the new range's first run in mid-election.
		g.scheduler.post(func() {
			for _, response := range waiting {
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

// post has the scheduler run call, unless this run has ended by then.
func (g *group) post(call func()) {
	g.scheduler.post(func() {
		if g.running() {
			call()
			g.touch()
		}
	})
}

// observe follows the RawNode's role, and tells the rest of the node.
func (g *group) observe() {
	status := g.node.BasicStatus()
	term, leads := status.GetTerm(), status.RaftState == raft.StateLeader
	if g.reign != nil && (!leads || g.reign.term != term) {
		g.endReign()
	}
	if leads && g.reign == nil {
		g.beginReign(term)
	}
	now := Leadership{Term: term, Leader: g.storeOf(wire.ReplicaID(status.Lead))}
	if leads {
		g.promote()
		now.Serving = g.reign.promoted && g.alarm == "" && status.LeadTransferee == raft.None && g.replica.sound()
	}
	if before := g.replica.publish(now); now.Leader != before.Leader || now.Term != before.Term {
		g.reads.resend = true
	}
}
