package raftstore

import (
	"context"
	"encoding/binary"
	"slices"
	"time"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// resendTicks is how long a ReadIndex may go unanswered: raft drops them silently.
	resendTicks  = 3
	maxHeldReads = 64
)

// readBatch is the readers that share one ReadIndex. Nobody joins once it is sent.
type readBatch struct {
	deadline time.Time
	// round is the first that was sent for this batch. Any later one serves it as well.
	round uint64
	// index is zero until a leader has confirmed it.
	index uint64
	done  chan struct{}
	err   error
}

// readRounds is a group's reads in progress, with one round in flight unless that seems lost.
type readRounds struct {
	batches []*readBatch
	// unconfirmed counts the batches with no index yet.
	unconfirmed int
	waitedTicks int
	resend      bool
}

// ReadIndex returns a state that holds every write acknowledged before the
// call. It waits through elections, and gives up with ErrNoLeader.
func (r *Replica) ReadIndex(ctx context.Context) (*statemachine.State, error) {
	if _, err := r.State(); err != nil {
		return nil, err
	}
	return r.awaitRead(ctx, r.joinNextRead())
}

func newReadBatch() *readBatch {
	return &readBatch{deadline: time.Now().Add(requestTimeout), done: make(chan struct{})}
}

func (r *Replica) joinNextRead() *readBatch {
	r.mu.Lock()
	batch, first := r.nextRead, r.nextRead == nil
	if first {
		batch = newReadBatch()
		r.nextRead = batch
	}
	r.mu.Unlock()
	if first && !r.store.scheduler.post(r.noticeRead) {
		r.refuseNextRead(ErrUnavailable)
	}
	return batch
}

func (r *Replica) awaitRead(ctx context.Context, batch *readBatch) (*statemachine.State, error) {
	select {
	case <-batch.done:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if batch.err != nil {
		return nil, batch.err
	}
	// A repair may since have installed an older state.
	state, err := r.State()
	if err == nil && state.View().State().AppliedIndex < batch.index {
		return nil, ErrUnavailable
	}
	return state, err
}

// Witness returns the replica's word on its term. Since that rises before any
// vote is cast, the replica has not yet helped to elect a later leader.
func (r *Replica) ReportTerm() *wire.TermReport {
	return &wire.TermReport{ReplicaId: uint64(r.stored.ID()), Term: r.Leadership().Term}
}

// Confirm returns nil if no later leader had been elected when the witness, which
// may be nil, was taken, and this replica has applied all that it committed as leader in term before the call.
func (r *Replica) ConfirmLeadership(ctx context.Context, term uint64, caller *wire.TermReport) error {
	// A term's leadership is never regained, so leading before and after means
	// that the ReadIndex was not forwarded to a successor.
	leads := func() bool {
		now := r.Leadership()
		return now.Term == term && now.Leader == r.store.id
	}
	if !leads() {
		return ErrNotLeader
	}
	batch := r.witnessedRead(ctx, caller)
	if batch == nil {
		batch = r.joinNextRead()
	}
	_, err := r.awaitRead(ctx, batch)
	if !leads() {
		return ErrNotLeader
	}
	return err
}

// witnessedRead returns a read that the witness confirms, or nil if that takes a round.
func (r *Replica) witnessedRead(ctx context.Context, caller *wire.TermReport) *readBatch {
	if caller == nil || wire.ReplicaID(caller.ReplicaId) == r.stored.ID() {
		return nil
	}
	batch, _ := ask(ctx, &r.store.scheduler, func() *readBatch {
		g := r.group()
		if g == nil || !g.confirmedBy(wire.ReplicaID(caller.ReplicaId), caller.Term) {
			return nil
		}
		batch := newReadBatch()
		batch.index = g.node.BasicStatus().GetCommit()
		g.reads.batches = append(g.reads.batches, batch)
		g.wake()
		return batch
	})
	return batch
}

// confirmedBy reports whether this leader and a replica that is in its term make
// a quorum, as two of three do. Then a round of heartbeats would add nothing:
// no later leader had been elected when that replica spoke.
func (g *group) confirmedBy(id wire.ReplicaID, term uint64) bool {
	return g.mayStepReadIndex() && g.reign != nil && g.reign.term == term &&
		g.desc.Quorum(func(r *wire.Replica) bool { return r.ID() == g.id || r.ID() == id })
}

func (r *Replica) noticeRead() {
	if g := r.group(); g != nil {
		g.wake()
	} else {
		r.refuseNextRead(ErrUnavailable)
	}
}

func (r *Replica) takeNextRead() *readBatch {
	r.mu.Lock()
	defer r.mu.Unlock()
	batch := r.nextRead
	r.nextRead = nil
	return batch
}

func (r *Replica) refuseNextRead(err error) {
	if batch := r.takeNextRead(); batch != nil {
		batch.finish(err)
	}
}

func (b *readBatch) finish(err error) {
	b.err = err
	close(b.done)
}

func (g *group) sendReads() {
	reads := &g.reads
	if reads.unconfirmed > 0 && !reads.resend {
		return
	}
	reads.resend, reads.waitedTicks = false, 0
	round := g.scheduler.readRound + 1
	if batch := g.replica.takeNextRead(); batch != nil {
		batch.round = round
		reads.batches = append(reads.batches, batch)
		reads.unconfirmed++
	}
	if reads.unconfirmed > 0 && g.mayStepReadIndex() {
		g.scheduler.readRound = round
		g.node.ReadIndex(binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(make([]byte, 0, 16), g.store.readNonce), round))
	}
}

// mayStepReadIndex holds reads back from a leader that is not promoted (F4).
// Raft alone would let a single voter answer from a commit index lost in a crash.
func (g *group) mayStepReadIndex() bool {
	g.observe()
	return g.reign == nil || g.reign.promoted && g.alarm == ""
}

// askedReadIndex takes a follower's request, which bears the follower's term.
func (g *group) askedReadIndex(m *pb.Message) {
	switch may := g.mayStepReadIndex(); {
	case g.reign == nil: // The follower asks again when it learns who leads.
	case g.confirmedBy(wire.ReplicaID(m.GetFrom()), m.GetTerm()):
		commit := g.node.BasicStatus().GetCommit()
		g.send(&pb.Message{Type: pb.MsgReadIndexResp.Enum(), From: m.To, To: m.From, Term: m.Term, Index: &commit, Entries: m.Entries})
	case may:
		g.step(m)
	case len(g.reign.heldReads) < maxHeldReads:
		g.reign.heldReads = append(g.reign.heldReads, m)
	}
}

func (g *group) confirmReads(states []raft.ReadState) {
	for _, state := range states {
		if len(state.RequestCtx) != 16 || binary.BigEndian.Uint64(state.RequestCtx) != g.store.readNonce {
			continue
		}
		round := binary.BigEndian.Uint64(state.RequestCtx[8:])
		for _, batch := range g.reads.batches {
			if batch.index == 0 && batch.round <= round {
				batch.index = state.Index
				g.reads.unconfirmed--
			}
		}
	}
}

func (g *group) finishReads() {
	g.endReads(nil, func(b *readBatch) bool { return b.index != 0 && b.index <= g.applied })
}

func (g *group) tickReads() {
	if len(g.reads.batches) == 0 {
		return
	}
	if _, err := g.replica.State(); err != nil || g.replica.pulling.Load() {
		g.failReads(ErrUnavailable)
		return
	}
	now := time.Now()
	g.endReads(ErrNoLeader, func(b *readBatch) bool { return now.After(b.deadline) })
	g.reads.waitedTicks++
	g.reads.resend = g.reads.resend || g.reads.waitedTicks >= resendTicks
}

func (g *group) failReads(err error) {
	g.endReads(err, func(*readBatch) bool { return true })
	g.replica.refuseNextRead(err)
}

func (g *group) endReads(err error, matches func(*readBatch) bool) {
	g.reads.batches = slices.DeleteFunc(g.reads.batches, func(b *readBatch) bool {
		if !matches(b) {
			return false
		}
		if b.index == 0 {
			g.reads.unconfirmed--
		}
		b.finish(err)
		return true
	})
}
