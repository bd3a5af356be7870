package keyspace

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/keyspace/oracle"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// readRevision is the point in the store's history that a read sees.
type readRevision struct {
	revision, compacted int64
	accessEpoch         uint64
}

// oracleClient keeps one call to the revision oracle in flight, for all of this node's reads and writes. Requests that
// arrive meanwhile share the next call: the answer in flight may miss writes that were acknowledged before they arrived.
type oracleClient struct {
	node   *node
	router *router
	work   wait.Bell
	// accessEpoch is latest.accessEpoch, readable without the lock.
	accessEpoch atomic.Uint64

	mu      sync.Mutex
	next    *oracleCall
	stopped bool
	marks   oracle.Marks
	// latest is the newest answer, and sent is when its call was sent.
	latest readRevision
	sent   time.Time
}

type oracleCall struct {
	// toStamp holds the local leaders that have an ordered batch due.
	toStamp []*leaderClient

	// The remaining fields are set when done is closed.
	done     chan struct{}
	batches  []*batch
	answer   readRevision
	answered bool
}

// join returns the next call to the oracle. That call also gets revisions for the due batch of each
// leader in toStamp, and proposes those batches. After Close, join refuses the batches and returns nil.
func (c *oracleClient) join(toStamp ...*leaderClient) *oracleCall {
	c.mu.Lock()
	if c.stopped {
		c.mu.Unlock()
		refuseAll(takeOrdered(toStamp), wire.Failure_NOT_LEADER)
		return nil
	}
	defer c.mu.Unlock()
	if c.next == nil {
		c.next = &oracleCall{done: make(chan struct{})}
		c.work.Ring()
	}
	c.next.toStamp = append(c.next.toStamp, toStamp...)
	return c.next
}

// stampAndWait is like join, but returns only once the batches are finished.
func (c *oracleClient) stampAndWait(leaders []*leaderClient) {
	call := c.join(leaders...)
	if call == nil {
		return
	}
	<-call.done
	for _, b := range call.batches {
		wait.For(c.node.ctx, b.proposals[0].done)
	}
}

// now returns a revision that covers every write acknowledged before the call.
func (c *oracleClient) now(ctx context.Context) (at readRevision, err error) {
	err = c.router.retry(ctx, nil, requestTimeout, func(ctx context.Context) (err error) {
		at, err = c.tryNow(ctx)
		return err
	})
	return at, err
}

// tryNow is one attempt at now, and may return errRetry.
func (c *oracleClient) tryNow(ctx context.Context) (readRevision, error) {
	switch call := c.join(); {
	case call != nil && !wait.For(ctx, call.done):
		return readRevision{}, ctx.Err()
	case call != nil && call.answered:
		return call.answer, nil
	}
	return readRevision{}, errRetry
}

// last returns the newest answer, and when its call was sent.
func (c *oracleClient) last() (readRevision, time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.latest, c.sent
}

func (c *oracleClient) mark(id wire.RangeID) (mark int64, granted bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.marks.Of(id)
}

// finalThrough returns the newest revision at which state is known to be final.
func (c *oracleClient) finalThrough(state *statemachine.State) int64 {
	if state.Locked() {
		return state.Revision()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.marks.FinalThrough(state.Desc().ID(), state.Revision())
}

func (c *oracleClient) run() {
	for stopped := false; !stopped; {
		stopped = !wait.For(c.node.ctx, c.work)
		c.mu.Lock()
		call, since := c.next, c.marks.Since()
		c.next, c.stopped = nil, stopped
		c.mu.Unlock()
		if call != nil {
			c.send(call, since)
		}
	}
}

// send makes one call to the oracle, and proposes the call's batches in the order of their revisions.
// It closes the batches first, since a write's revision must be granted after the write arrived (R1).
func (c *oracleClient) send(call *oracleCall, since int64) {
	defer close(call.done)
	call.batches = takeOrdered(call.toStamp)
	request := &wire.ClockRequest{Since: since}
	for _, b := range call.batches {
		request.Asks = append(request.Asks, &wire.ClockRequest_Ask{RangeId: uint64(b.to.rangeID), Count: uint32(statemachine.BlockSize(b.entry))})
	}
	sent := time.Now()
	if replica := c.node.replicas.Replica(wire.FirstRange); replica != nil {
		request.CallerTerm = replica.ReportTerm()
	}
	answer, err := ask(c.node.ctx, c.router.firstLeader(), clockRPC, request)
	if err != nil {
		c.router.discover(nil)
		refuseAll(call.batches, wire.Failure_STALE_BLOCK)
		return
	}
	call.answer, call.answered = readRevision{answer.Revision, answer.Compaction, answer.AccessEpoch}, true
	c.accessEpoch.Store(answer.AccessEpoch)
	c.mu.Lock()
	c.marks.Update(answer)
	c.latest, c.sent = call.answer, sent
	c.mu.Unlock()
	for i, stamp := range oracle.Stamps(request, answer) {
		b := call.batches[i]
		b.entry.Stamp = stamp
		b.to.propose(b)
	}
}
