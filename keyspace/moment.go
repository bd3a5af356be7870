package keyspace

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/flotilla-kv/flotilla/keyspace/clock"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// moment is the state of the whole store that a read sees.
type moment struct {
	revision, compacted int64
	accessEpoch         uint64
}

// clockClient keeps one call to the clock in flight. Whoever comes meanwhile
// joins the next: an answer is only fresh for those who asked before it was sent.
type clockClient struct {
	k    *Keyspace
	work chan struct{}
	// accessEpoch is that of the newest answer.
	accessEpoch atomic.Uint64

	mu      sync.Mutex
	next    *clockCall
	stopped bool
	marks   clock.Marks
	// latest is the newest answer, and asked when its call was sent.
	latest moment
	asked  time.Time
}

type clockCall struct {
	// stamping holds the outlets whose ordered lanes have announced a batch.
	stamping []*outlet

	done     chan struct{}
	batches  []parcel
	moment   moment
	answered bool
}

func (c *clockClient) init(k *Keyspace) {
	c.k, c.work, c.latest.compacted = k, make(chan struct{}, 1), -1
}

// join returns the next call, or nil after Close. The caller holds the lock.
func (c *clockClient) join() *clockCall {
	if c.next == nil && !c.stopped {
		c.next = &clockCall{done: make(chan struct{})}
		c.work <- struct{}{}
	}
	return c.next
}

// askBlocks has the next call stamp and propose the batches that the outlets have
// announced. It returns that call, or nil after Close.
func (c *clockClient) askBlocks(outlets ...*outlet) *clockCall {
	c.mu.Lock()
	call := c.join()
	if call != nil {
		call.stamping = append(call.stamping, outlets...)
	}
	c.mu.Unlock()
	if call == nil {
		for _, b := range takeAll(outlets) {
			b.refuse(wire.Failure_NOT_LEADER)
		}
	}
	return call
}

// stampAll is askBlocks, and waits until the batches are finished.
func (c *clockClient) stampAll(outlets []*outlet) {
	call := c.askBlocks(outlets...)
	if call == nil {
		return
	}
	<-call.done
	for _, b := range call.batches {
		select {
		case <-b.jobs[0].done:
		case <-c.k.ctx.Done():
		}
	}
}

// askClock returns a moment after the call.
func (k *Keyspace) askClock(ctx context.Context) (m moment, err error) {
	err = k.persist(ctx, nil, requestTimeout, func(ctx context.Context) (err error) {
		m, err = k.clock.now(ctx)
		return err
	})
	return m, err
}

// now returns a moment after the call, or errAgain.
func (c *clockClient) now(ctx context.Context) (moment, error) {
	c.mu.Lock()
	call := c.join()
	c.mu.Unlock()
	if call == nil {
		return moment{}, errAgain
	}
	select {
	case <-call.done:
	case <-ctx.Done():
		return moment{}, ctx.Err()
	}
	if !call.answered {
		return moment{}, errAgain
	}
	return call.moment, nil
}

// last returns the newest answer, and a time that it is no older than.
func (c *clockClient) last() (moment, time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.latest, c.asked
}

func (c *clockClient) mark(id wire.RangeID) (mark int64, granted bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.marks.Of(id)
}

// finalThrough returns the newest revision at which state is known to be final.
func (c *clockClient) finalThrough(state *statemachine.State) int64 {
	if state.Locked() {
		return state.Revision()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.marks.FinalThrough(state.Desc().ID(), state.Revision())
}

func (c *clockClient) run() {
	for stopped := false; !stopped; {
		select {
		case <-c.work:
		case <-c.k.ctx.Done():
			stopped = true
		}
		c.mu.Lock()
		call, since := c.next, c.marks.Since()
		c.next, c.stopped = nil, stopped
		c.mu.Unlock()
		if call != nil {
			c.send(call, since)
		}
	}
}

// send closes the batches first, since a write's revision must be granted after
// it arrived (R1), and then proposes them in the order of their blocks.
func (c *clockClient) send(call *clockCall, since int64) {
	defer close(call.done)
	request, batches := &wire.ClockRequest{Since: since}, takeAll(call.stamping)
	call.batches = batches
	for _, b := range batches {
		request.Asks = append(request.Asks, &wire.ClockRequest_Ask{RangeId: uint64(b.to.id), Count: uint32(statemachine.BlockSize(b.entry))})
	}
	asked := time.Now()
	if replica := c.k.store.Replica(wire.FirstRange); replica != nil {
		request.CallerTerm = replica.ReportTerm()
	}
	answer, err := ask(c.k.ctx, c.k.routes.first.outlet.Load(), Peer.Clock, request)
	if err != nil {
		c.k.routes.discover(nil)
		for _, b := range batches {
			b.refuse(wire.Failure_STALE_BLOCK)
		}
		return
	}
	call.moment, call.answered = moment{answer.Revision, answer.Compaction, answer.AccessEpoch}, true
	c.accessEpoch.Store(answer.AccessEpoch)
	c.mu.Lock()
	c.marks.Update(answer)
	c.latest, c.asked = call.moment, asked
	c.mu.Unlock()
	for i, stamp := range clock.Stamps(request, answer) {
		batches[i].entry.Stamp = stamp
		batches[i].to.propose(batches[i].batch)
	}
}
