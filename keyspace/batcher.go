package keyspace

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/quota"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// A batch closes at any of these limits.
	maxBatchCommands   = 1024
	maxBatchBytes      = 1 << 20
	maxBatchReplyBytes = 32 << 20
	// While a batch is in flight the next one waits and grows, unless it is already so large that batching more would gain little.
	largeBatchCommands = 128
	largeBatchBytes    = 256 << 10
	maxInFlight        = 4

	budgetBytes = 128 << 20
	// commandOverhead is roughly the memory that a waiting request takes besides its command.
	commandOverhead = 4 << 10
)

// proposal is one caller's commands, which stay together in one log entry, or one control.
type proposal struct {
	ctx      context.Context
	account  *quota.Account
	commands []*wire.Command
	control  *wire.Control
	bytes    int
	// replyBytes is the memory that the commands' replies may take.
	replyBytes int64

	done chan struct{}
	// reply and err are set when done is closed. With an error the outcome is unknown.
	reply wire.Results
	err   error
}

func newProposal(ctx context.Context, commands []*wire.Command, control *wire.Control) *proposal {
	p := &proposal{ctx: ctx, account: quota.Writes(ctx), commands: commands, control: control, done: make(chan struct{})}
	for _, c := range commands {
		p.bytes, p.replyBytes = p.bytes+proto.Size(c), p.replyBytes+c.MaxReplyBytes
	}
	if control != nil {
		p.bytes = proto.Size(control)
	}
	return p
}

func (p *proposal) cost() int64 { return int64(p.bytes + commandOverhead*max(len(p.commands), 1)) }

// wait returns once the proposal has been applied or refused, or its context ends.
func (p *proposal) wait() (*wire.Results, error) {
	if !wait.For(p.ctx, p.done) {
		return nil, p.ctx.Err()
	}
	return &p.reply, p.err
}

// readiness says whether a batcher's next batch has just become due. A caller that gets anything but
// notReady must make sure that take is called exactly once. The batch keeps growing until then.
type readiness int

const (
	notReady readiness = iota
	readySmall
	readyLarge
)

// batcher joins waiting proposals into log entries, in order of arrival. It does no
// I/O and has no goroutine or timer: each method tells its caller whether a batch is due.
type batcher struct {
	// budget counts the bytes that wait or are in flight.
	budget *quota.Pool

	mu              sync.Mutex
	waiting         []*proposal
	commands, bytes int
	inFlight        int
	// due is set from when a batch is reported ready until it is taken.
	due, closed bool
}

// batch is the proposals of one log entry. A control gets a batch to itself, except that a lock may follow a batch's commands.
// A large ingest ends a batch.
type batch struct {
	proposals []*proposal
	entry     *wire.Entry
	from      *batcher
	to        *leaderClient
	finished  atomic.Bool
}

// add queues p, or refuses it if the budget is used up.
func (q *batcher) add(p *proposal) readiness {
	if !q.budget.Take(p.account, p.cost()) {
		p.reply.Refusal = wire.Failure_OVERLOADED
		close(p.done)
		return notReady
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.waiting = append(q.waiting, p)
	q.commands, q.bytes = q.commands+len(p.commands), q.bytes+p.bytes
	if q.closed {
		q.refuse(q.pop())
	}
	return q.checkReady()
}

// take removes the batch that is due, which the caller must finish. The batch is nil if all its
// callers have given up. next says whether the following batch is due as well.
func (q *batcher) take() (_ *batch, next readiness) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.due = false
	e := &wire.Entry{Commands: make([]*wire.Command, 0, min(q.commands, maxBatchCommands))}
	b := &batch{from: q, proposals: make([]*proposal, 0, len(q.waiting)), entry: e}
	bytes, replyBytes := 0, int64(0)
	for len(q.waiting) > 0 && e.Control == nil && len(e.Commands) < maxBatchCommands && bytes < maxBatchBytes && replyBytes < maxBatchReplyBytes {
		if c := q.waiting[0].control; c != nil && c.GetLock() == nil && len(b.proposals) > 0 {
			break
		}
		p := q.pop()
		if p.ctx.Err() != nil {
			q.refuse(p)
			continue
		}
		b.proposals, bytes, replyBytes = append(b.proposals, p), bytes+p.bytes, replyBytes+p.replyBytes
		e.Commands, e.Control = append(e.Commands, p.commands...), p.control
		if slices.ContainsFunc(p.commands, raftstore.NeedsChunk) {
			break
		}
	}
	if len(b.proposals) == 0 {
		return nil, notReady
	}
	q.inFlight++
	return b, q.checkReady()
}

// finish gives each of b's proposals its share of the results, or the error of an unknown outcome.
func (q *batcher) finish(b *batch, reply *wire.Results, err error) readiness {
	results := reply.GetResults()
	for _, p := range b.proposals {
		p.reply.Refusal, p.reply.Control, p.err = reply.GetRefusal(), reply.GetControl(), err
		if n := len(p.commands); n <= len(results) {
			p.reply.Results, results = results[:n:n], results[n:]
		}
		q.release(p)
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.inFlight--
	return q.checkReady()
}

// close refuses the proposals that have not been taken, and all later ones.
func (q *batcher) close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = true
	for len(q.waiting) > 0 {
		q.refuse(q.pop())
	}
}

// checkReady reports whether a batch has become due. It reports each batch only once. The caller holds q.mu.
func (q *batcher) checkReady() readiness {
	large := q.commands >= largeBatchCommands || q.bytes >= largeBatchBytes
	switch {
	case q.due || len(q.waiting) == 0:
	case large && q.inFlight < maxInFlight:
		q.due = true
		return readyLarge
	case q.inFlight == 0:
		q.due = true
		return readySmall
	}
	return notReady
}

func (q *batcher) pop() *proposal {
	p := q.waiting[0]
	q.waiting[0] = nil
	q.waiting = q.waiting[1:]
	q.commands, q.bytes = q.commands-len(p.commands), q.bytes-p.bytes
	return p
}

func (q *batcher) refuse(p *proposal) {
	p.reply.Refusal = wire.Failure_NOT_LEADER
	q.release(p)
}

func (q *batcher) release(p *proposal) {
	q.budget.Give(p.account, p.cost())
	close(p.done)
}
