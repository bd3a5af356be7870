package raftstore

import (
	"context"
	"encoding/binary"
	"slices"
	"sync"
	"time"

	"go.etcd.io/raft/v3"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// readResendTicks is how long a ReadIndex may go unanswered before it is sent again. Raft may drop the request silently.
const readResendTicks = 3

// ReadIndex returns a state that holds every write acknowledged before the
// call. It waits through elections, and gives up with ErrNoLeader.
func (r *Replica) ReadIndex(ctx context.Context) (*statemachine.State, error) {
	if _, err := r.State(); err != nil {
		return nil, err
	}
	return r.awaitRead(ctx, r.enqueueRead())
}

// ReportTerm returns the replica's term, for a leader's ConfirmLeadership. Leadership shows a new term before
// the replica votes in it, so the report proves that the replica has not voted in any later term.
func (r *Replica) ReportTerm() *wire.TermReport {
	return &wire.TermReport{ReplicaId: uint64(r.stored.ID()), Term: r.Leadership().Term}
}

// ConfirmLeadership returns nil if this replica leads in term, no later leader had been elected when the request began,
// and every entry committed before the call is applied. report is optional, and may save a round of heartbeats.
// It must come from a ReportTerm that was called after the request began.
func (r *Replica) ConfirmLeadership(ctx context.Context, term uint64, report *wire.TermReport) error {
	// Leadership is never regained within a term. If the replica leads both
	// before and after, its ReadIndex was not forwarded to a successor.
	leads := func() bool {
		now := r.Leadership()
		return now.Term == term && now.Leader == r.store.id
	}
	if !leads() {
		return ErrNotLeader
	}
	var batch *readBatch
	if report != nil && wire.ReplicaID(report.ReplicaId) != r.stored.ID() {
		batch, _ = ask(ctx, r.store, func() *readBatch {
			g := r.group()
			if g == nil || !g.quorumWith(wire.ReplicaID(report.ReplicaId), report.Term) {
				return nil
			}
			g.wake()
			return g.reads.addConfirmed(g.node.BasicStatus().GetCommit())
		})
	}
	if batch == nil {
		batch = r.enqueueRead()
	}
	_, err := r.awaitRead(ctx, batch)
	if !leads() {
		return ErrNotLeader
	}
	return err
}

// enqueueRead joins the batch that the next ReadIndex will serve. The batch's first reader wakes the group.
func (r *Replica) enqueueRead() *readBatch {
	batch, first := r.reads.join()
	if first && !r.store.scheduler.post(r.wakeForRead) {
		r.reads.fail(ErrUnavailable)
	}
	return batch
}

func (r *Replica) wakeForRead() {
	if g := r.group(); g != nil {
		g.wake()
	} else {
		r.reads.fail(ErrUnavailable)
	}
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
	// Check the applied index again: a repair may have installed an older state since the batch finished.
	state, err := r.State()
	if err == nil && state.View().State().AppliedIndex < batch.index {
		return nil, ErrUnavailable
	}
	return state, err
}

// readBatch is a set of readers that share one ReadIndex. No reader joins after the ReadIndex is sent.
type readBatch struct {
	deadline time.Time
	// round numbers the first ReadIndex sent for this batch. The answer to any later round also serves the batch.
	round uint64
	// index is zero until a leader has confirmed it.
	index uint64
	done  chan struct{}
	err   error
}

func newReadBatch() *readBatch {
	return &readBatch{deadline: time.Now().Add(requestTimeout), done: make(chan struct{})}
}

func (b *readBatch) finish(err error) {
	b.err = err
	close(b.done)
}

// readQueue collects the readers for which no ReadIndex has been sent. It is safe for concurrent use.
type readQueue struct {
	mu    sync.Mutex
	batch *readBatch
}

func (q *readQueue) join() (batch *readBatch, first bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if first = q.batch == nil; first {
		q.batch = newReadBatch()
	}
	return q.batch, first
}

func (q *readQueue) take() (batch *readBatch) {
	q.mu.Lock()
	defer q.mu.Unlock()
	batch, q.batch = q.batch, nil
	return batch
}

func (q *readQueue) fail(err error) {
	if batch := q.take(); batch != nil {
		batch.finish(err)
	}
}

// readRounds numbers the ReadIndex requests of a whole store, so that a restarted group never reuses a number.
type readRounds struct {
	// nonce is random for each process, so that a late answer to a request from before a restart confirms no read.
	nonce, last uint64
}

// next returns the request context of a new round.
func (r *readRounds) next() []byte {
	r.last++
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(make([]byte, 0, 16), r.nonce), r.last)
}

// pendingReads is a group's batches that wait for a read index, or for it to be
// applied. One round is in flight at a time, unless it seems lost.
type pendingReads struct {
	queue   *readQueue
	rounds  *readRounds
	batches []*readBatch
	// unconfirmed counts the batches with no index yet.
	unconfirmed int
	waitedTicks int
	// resend starts a new round without waiting for the one in flight.
	resend bool
}

// prepareRound takes the queued readers if a round may start, and reports whether any batch needs one.
func (p *pendingReads) prepareRound() bool {
	if p.unconfirmed > 0 && !p.resend {
		return false
	}
	p.resend, p.waitedTicks = false, 0
	if batch := p.queue.take(); batch != nil {
		batch.round = p.rounds.last + 1
		p.batches = append(p.batches, batch)
		p.unconfirmed++
	}
	return p.unconfirmed > 0
}

// addConfirmed returns a batch that only waits for index to be applied.
func (p *pendingReads) addConfirmed(index uint64) *readBatch {
	batch := newReadBatch()
	batch.index = index
	p.batches = append(p.batches, batch)
	return batch
}

func (p *pendingReads) confirm(states []raft.ReadState) {
	for _, state := range states {
		if len(state.RequestCtx) != 16 || binary.BigEndian.Uint64(state.RequestCtx) != p.rounds.nonce {
			continue
		}
		round := binary.BigEndian.Uint64(state.RequestCtx[8:])
		for _, batch := range p.batches {
			if batch.index == 0 && batch.round <= round {
				batch.index = state.Index
				p.unconfirmed--
			}
		}
	}
}

func (p *pendingReads) finishApplied(applied uint64) {
	p.finishIf(nil, func(b *readBatch) bool { return b.index != 0 && b.index <= applied })
}

func (p *pendingReads) tick(r *Replica) {
	if len(p.batches) == 0 {
		return
	}
	if _, err := r.State(); err != nil || r.pulling.Load() {
		p.fail(ErrUnavailable)
		return
	}
	now := time.Now()
	p.finishIf(ErrNoLeader, func(b *readBatch) bool { return now.After(b.deadline) })
	p.waitedTicks++
	p.resend = p.resend || p.waitedTicks >= readResendTicks
}

// fail ends every read, the queued ones included.
func (p *pendingReads) fail(err error) {
	p.finishIf(err, func(*readBatch) bool { return true })
	p.queue.fail(err)
}

func (p *pendingReads) finishIf(err error, matches func(*readBatch) bool) {
	p.batches = slices.DeleteFunc(p.batches, func(b *readBatch) bool {
		if !matches(b) {
			return false
		}
		if b.index == 0 {
			p.unconfirmed--
		}
		b.finish(err)
		return true
	})
}
