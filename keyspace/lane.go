package keyspace

import (
	"context"
	"sync"
	"sync/atomic"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/quota"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// A batch closes at any of these limits.
	maxBatchCommands   = 1024
	maxBatchBytes      = 1 << 20
	maxBatchReplyBytes = 32 << 20
	// While one batch is in flight the next only grows, unless it is already
	// large enough that its fixed costs do not matter.
	eagerCommands = 128
	eagerBytes    = 256 << 10
	maxInFlight   = 4

	budgetBytes = 128 << 20
	// commandOverhead is roughly what a waiting request costs besides its command.
	commandOverhead = 4 << 10
)

// job is commands that stay together in one entry, or a control.
type job struct {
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

func (j *job) cost() int64 { return int64(j.bytes + commandOverhead*max(len(j.commands), 1)) }

// lane turns waiting jobs into entries, first come first served. It has no
// goroutine and no timer: whoever adds a job or finishes a batch announces the next.
type lane struct {
	// budget counts the bytes that wait in queues or are in flight.
	budget *quota.Pool
	// ready announces a batch, and must not block. One call of take must follow,
	// as late as possible: the batch grows until then.
	ready func(l *lane, large bool)

	mu                sync.Mutex
	waiting           []*job
	commands, bytes   int
	inFlight          int
	announced, closed bool
}

// batch is the jobs that travel as one entry. A control travels alone, except that a lock may end a batch.
type batch struct {
	lane     *lane
	jobs     []*job
	entry    *wire.Entry
	finished atomic.Bool
}

// submit returns once the commands or the control have been applied or refused, or ctx ends.
func (l *lane) submit(ctx context.Context, commands []*wire.Command, control *wire.Control) (*wire.Results, error) {
	j := &job{ctx: ctx, account: quota.Writes(ctx), commands: commands, control: control, done: make(chan struct{})}
	for _, c := range commands {
		j.bytes, j.replyBytes = j.bytes+proto.Size(c), j.replyBytes+c.MaxReplyBytes
	}
	if control != nil {
		j.bytes = proto.Size(control)
	}
	if !l.budget.Take(j.account, j.cost()) {
		return &wire.Results{Refusal: wire.Failure_OVERLOADED}, nil
	}
	l.mu.Lock()
	l.waiting = append(l.waiting, j)
	l.commands, l.bytes = l.commands+len(commands), l.bytes+j.bytes
	l.announce()
	select {
	case <-j.done:
		return &j.reply, j.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// close refuses the jobs that have not been sent, and all later ones.
func (l *lane) close() {
	l.mu.Lock()
	l.closed = true
	l.announce()
}

// announce calls ready if a batch is due, and releases the lock.
func (l *lane) announce() {
	for l.closed && len(l.waiting) > 0 {
		l.refuse(l.pop())
	}
	large := l.commands >= eagerCommands || l.bytes >= eagerBytes
	due := !l.announced && len(l.waiting) > 0 && (l.inFlight == 0 || large && l.inFlight < maxInFlight)
	l.announced = l.announced || due
	l.mu.Unlock()
	if due {
		l.ready(l, large)
	}
}

// take closes the announced batch, which the caller must see finished. It
// returns nil if all the jobs have gone meanwhile.
func (l *lane) take() *batch {
	l.mu.Lock()
	defer l.announce()
	l.announced = false
	b := &batch{lane: l, jobs: make([]*job, 0, len(l.waiting)), entry: &wire.Entry{}}
	e := b.entry
	e.Commands = make([]*wire.Command, 0, min(l.commands, maxBatchCommands))
	bytes, replyBytes := 0, int64(0)
	for len(l.waiting) > 0 && e.Control == nil && len(e.Commands) < maxBatchCommands && bytes < maxBatchBytes && replyBytes < maxBatchReplyBytes {
		if c := l.waiting[0].control; c != nil && c.GetLock() == nil && len(b.jobs) > 0 {
			break
		}
		j := l.pop()
		if j.ctx.Err() != nil {
			l.refuse(j)
			continue
		}
		b.jobs, bytes, replyBytes = append(b.jobs, j), bytes+j.bytes, replyBytes+j.replyBytes
		e.Commands, e.Control = append(e.Commands, j.commands...), j.control
	}
	if len(b.jobs) == 0 {
		return nil
	}
	l.inFlight++
	return b
}

func (l *lane) pop() *job {
	j := l.waiting[0]
	l.waiting[0] = nil
	l.waiting = l.waiting[1:]
	l.commands, l.bytes = l.commands-len(j.commands), l.bytes-j.bytes
	return j
}

func (l *lane) refuse(j *job) {
	j.reply.Refusal = wire.Failure_NOT_LEADER
	l.end(j)
}

func (l *lane) end(j *job) {
	l.budget.Give(j.account, j.cost())
	close(j.done)
}

// finish hands each job its share of the results, or the error of an unknown outcome.
// Only the first call counts, and a nil batch ignores it.
func (b *batch) finish(reply *wire.Results, err error) {
	if b == nil || b.finished.Swap(true) {
		return
	}
	results := reply.GetResults()
	for _, j := range b.jobs {
		j.reply.Refusal, j.reply.Control, j.err = reply.GetRefusal(), reply.GetControl(), err
		if n := len(j.commands); n <= len(results) {
			j.reply.Results, results = results[:n:n], results[n:]
		}
		b.lane.end(j)
	}
	b.lane.mu.Lock()
	b.lane.inFlight--
	b.lane.announce()
}

func (b *batch) refuse(why wire.Failure) { b.finish(&wire.Results{Refusal: why}, nil) }
