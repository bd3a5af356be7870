package keyspace

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/quota"
	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/keyspace/commit"
	"github.com/flotilla-kv/flotilla/keyspace/oracle"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	maxWaitingRequests = 8192
	maxRoundRequests   = 256
	maxRoundBytes      = 4 << 20
	// hotFor is how long after a busy round the next round also locks its ranges, because the same clients will probably write again.
	hotFor = 10 * time.Millisecond
)

// coordinator runs the cross-range commits of one term of range 1's leader. Waiting
// requests share a round of two-phase commit, and rounds run one at a time.
type coordinator struct {
	router *router
	// first proposes to range 1, and its context ends with the term.
	first     *leaderClient
	oracle    *oracleServer
	locker    *locker
	deliverer *deliverer
	ledger    *commit.Ledger
	budget    *quota.Pool

	commands, merges chan *commitRequest
	// stopped is closed once no further request will be taken from the queues.
	stopped chan struct{}
	// hot holds the ranges of a round that has just served many requests. Only run uses these two.
	hot      []*route
	hotUntil time.Time
}

// commitRequest is a command, or a merge, that waits for a round.
type commitRequest struct {
	ctx     context.Context
	command *wire.Command
	merge   []*wire.Descriptor
	bytes   int

	// result gets one value, which is nil if the outcome is unknown.
	result chan *wire.Result
}

// abort tells the requests that nothing was done, so that they may be sent again.
func abort(requests ...*commitRequest) {
	for _, r := range requests {
		r.result <- &wire.Result{Failure: wire.Failure_ABORTED}
	}
}

func newCoordinator(router *router, first *leaderClient, oracle *oracleServer, budget *quota.Pool) *coordinator {
	return &coordinator{
		router: router, first: first, oracle: oracle, budget: budget,
		locker:    &locker{router: router, unresponsive: map[wire.RangeID]bool{}},
		deliverer: &deliverer{router: router, first: first},
		ledger:    commit.NewLedger(first.term),
		commands:  make(chan *commitRequest, maxWaitingRequests),
		merges:    make(chan *commitRequest, 1),
		stopped:   make(chan struct{}),
	}
}

// commit queues the commands for a round, and waits for their results.
func (c *coordinator) commit(ctx context.Context, commands []*wire.Command) (*wire.Results, error) {
	first, err := c.first.replica.State()
	if err != nil {
		return &wire.Results{Refusal: wire.Failure_NOT_LEADER}, nil
	}
	requests, bytes := make([]*commitRequest, len(commands)), 0
	for i, command := range commands {
		requests[i] = &commitRequest{ctx: ctx, command: command, bytes: proto.Size(command), result: make(chan *wire.Result, 1)}
		bytes += requests[i].bytes + commandOverhead
	}
	account := quota.Writes(ctx)
	if !c.budget.Take(account, int64(bytes)) {
		return &wire.Results{Refusal: wire.Failure_OVERLOADED}, nil
	}
	defer c.budget.Give(account, int64(bytes))
	down := c.locker.probe(ctx, c.rangesOf(first, requests...))
	for _, r := range requests {
		if len(down) > 0 && slices.ContainsFunc(c.rangesOf(first, r), func(needed *route) bool { return down[needed.id] }) {
			abort(r)
		} else {
			enqueue(c.commands, r)
		}
	}
	return c.awaitResults(ctx, requests...)
}

// merge queues the merge of two ranges, and waits for its result.
func (c *coordinator) merge(ctx context.Context, ranges []*wire.Descriptor) (*wire.Results, error) {
	r := &commitRequest{ctx: ctx, merge: ranges, result: make(chan *wire.Result, 1)}
	enqueue(c.merges, r)
	return c.awaitResults(ctx, r)
}

func enqueue(queue chan<- *commitRequest, r *commitRequest) {
	select {
	case queue <- r:
	default:
		abort(r)
	}
}

func (c *coordinator) awaitResults(ctx context.Context, requests ...*commitRequest) (*wire.Results, error) {
	reply := &wire.Results{}
	for _, r := range requests {
		result := &wire.Result{Failure: wire.Failure_ABORTED}
		select {
		case result = <-r.result:
		case <-c.stopped:
			if len(r.result) > 0 {
				result = <-r.result
			}
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		if result == nil {
			return nil, rpctypes.ErrGRPCLeaderChanged
		}
		reply.Results = append(reply.Results, result)
	}
	return reply, nil
}

// rangesOf returns the ranges that the requests need, as far as the router knows. first is range 1's state.
func (c *coordinator) rangesOf(first *statemachine.State, requests ...*commitRequest) []*route {
	needed := map[wire.RangeID]*route{}
	for _, r := range requests {
		for _, span := range commit.Needs(r.command, first) {
			routes, gap, covered := c.router.overlapping(span)
			if !covered {
				c.router.discover(gap)
			}
			for _, route := range routes {
				needed[route.id] = route
			}
		}
	}
	return slices.Collect(maps.Values(needed))
}

// outcome returns what releases a range from a round, or nil if it must stay locked.
// It needs no ReadIndex: once a round of this term or an earlier one has ended,
// its decision has been applied here, or never will be anywhere.
func (c *coordinator) outcome(ctx context.Context, round *wire.Round, locked wire.RangeID) (*wire.Outcome, error) {
	ended := c.ledger.Ended(round)
	state, err := c.first.replica.State()
	if !ended || err != nil || !c.first.stillServes() {
		return nil, nil
	}
	decision, err := state.Decision(ctx, round)
	if err != nil {
		return nil, err
	}
	return commit.Outcome(round, decision, locked), nil
}

// run runs rounds until the term ends.
func (c *coordinator) run() {
	defer close(c.stopped)
	c.deliverer.start()
	var waiting []*commitRequest
	for c.first.ctx.Err() == nil {
		if len(waiting) == 0 {
			select {
			case r := <-c.commands:
				waiting = append(waiting, r)
			case r := <-c.merges:
				c.mergeRound(r)
			case <-c.first.ctx.Done():
			}
		}
		if len(waiting) > 0 {
			waiting = c.commandRound(waiting)
		}
		if len(c.merges) > 0 {
			c.mergeRound(<-c.merges)
		}
	}
}

// fill appends requests from the queue until the round is full or the queue is empty.
func (c *coordinator) fill(requests []*commitRequest) []*commitRequest {
	bytes := 0
	for _, r := range requests {
		bytes += r.bytes
	}
	for len(requests) < maxRoundRequests && bytes < maxRoundBytes && len(c.commands) > 0 {
		r := <-c.commands
		if r.ctx.Err() == nil {
			requests, bytes = append(requests, r), bytes+r.bytes
		}
	}
	return requests
}

// commandRound runs one round for the requests, and for queued ones that can share it. It returns the
// requests that it took from the queue but must leave to the next round.
func (c *coordinator) commandRound(requests []*commitRequest) (later []*commitRequest) {
	requests = c.fill(requests)
	first, err := c.first.replica.State()
	if err != nil {
		abort(requests...)
		return nil
	}
	ranges, round := c.withHotRanges(c.rangesOf(first, requests...)), c.ledger.Begin()
	c.locker.lock(c.first.ctx, round, ranges)
	var decision *wire.Decision
	defer func() { c.endRound(round, decision, ranges) }()

	// Take the requests that arrived during locking, and only then read range 1's state. It then holds
	// every lease and permission that was acknowledged before any of the requests.
	planned := len(requests)
	requests = c.fill(requests)
	if first, err = c.first.replica.State(); err != nil {
		abort(requests...)
		return nil
	}
	var served []*commitRequest
	var commands []*wire.Command
	for i, r := range requests {
		switch {
		case round.Covers(commit.Needs(r.command, first)):
			served, commands = append(served, r), append(commands, r.command)
		case i < planned:
			abort(r)
		default:
			later = append(later, r)
		}
	}
	last, ok := c.takeRevisions(round, len(served))
	if !ok {
		abort(served...)
		return later
	}
	before := readRevision{revision: last - int64(len(served)), compacted: first.Compacted()}
	locked := &view{mode: lockedByRound, readRevision: before, router: c.router, round: round.ID, timeout: lockTimeout}
	proposed, results, err := round.Evaluate(c.first.ctx, locked, first, commands)
	if err != nil {
		abort(served...)
		return later
	}
	decision = c.decide(proposed, served, results)
	if used := c.rangesOf(first, served...); len(served) >= len(used) {
		c.hot, c.hotUntil = used, time.Now().Add(hotFor)
	}
	return later
}

// withHotRanges adds the ranges of the previous round, if that was busy and has just ended. Most requests
// arrive while a round takes its locks, and can join that round only if it has locked their ranges.
func (c *coordinator) withHotRanges(ranges []*route) []*route {
	hot := c.hot
	if c.hot = nil; time.Now().After(c.hotUntil) {
		return ranges
	}
	ranges = append(ranges, hot...)
	slices.SortStableFunc(ranges, func(a, b *route) int { return cmp.Compare(a.id, b.id) })
	return slices.CompactFunc(ranges, func(a, b *route) bool { return a.id == b.id })
}

// mergeRound merges two adjacent ranges, once every replica of the right-hand range is locked and flushed to disk (L8).
func (c *coordinator) mergeRound(r *commitRequest) {
	left, right := c.router.learn(r.merge[0]), c.router.learn(r.merge[1])
	if left == nil || right == nil || r.ctx.Err() != nil {
		abort(r)
		return
	}
	ranges, round := []*route{left, right}, c.ledger.Begin()
	c.locker.lock(c.first.ctx, round, ranges)
	var decision *wire.Decision
	defer func() { c.endRound(round, decision, ranges) }()

	if round.CanMerge() && flushAll(c.first.ctx, c.router.node, round.Held()[0], round.Held()[1], round.ID) == nil {
		if revision, ok := c.takeRevisions(round, 1); ok {
			decision = c.decide(round.Merge(revision), []*commitRequest{r}, []*wire.Result{{Revision: revision}})
			return
		}
	}
	abort(r)
}

// takeRevisions gets count revisions, and makes the last the mark of every range that the round holds.
func (c *coordinator) takeRevisions(round *commit.Round, count int) (last int64, ok bool) {
	ids := slicesx.Map(round.Held(), (*wire.Descriptor).ID)
	ok = count > 0 && c.oracle.allocate(c.first.ctx, int64(count), func(a *oracle.Allocator) { last = a.Grant(int64(count), ids...) })
	return last, ok
}

// decide logs a decision in range 1, and then replies to the requests. It logs even a decision that writes
// nothing, because the replies reveal the round's revisions. It returns nil unless the decision was committed.
func (c *coordinator) decide(d *wire.Decision, requests []*commitRequest, results []*wire.Result) *wire.Decision {
	// Use the node's context, not the term's: after a leadership transfer, the proposal still gets a definite answer.
	reply, err := c.first.submit(c.router.node.ctx, nil, &wire.Control{Kind: &wire.Control_Decision{Decision: d}})
	switch {
	case err != nil:
		for _, r := range requests {
			r.result <- nil
		}
		return c.findDecision(d.Round)
	case reply.Refusal != wire.Failure_NO_FAILURE:
		abort(requests...)
		return nil
	}
	for i, r := range requests {
		r.result <- results[i]
	}
	return d
}

// findDecision learns whether a decision was committed, by logging a no-op after it and then
// reading range 1. If the term ends first it returns nil, and the next coordinator finds out.
func (c *coordinator) findDecision(round *wire.Round) *wire.Decision {
	for ctx := c.first.ctx; ctx.Err() == nil; wait.Sleep(ctx, maxBackoff) {
		if _, err := c.first.apply(ctx, nil, forget()); err != nil {
			continue
		}
		if state, err := c.first.replica.State(); err == nil && c.first.stillServes() {
			if d, err := state.Decision(ctx, round); err == nil {
				return d
			}
		}
	}
	return nil
}

// endRound ends a round, and unlocks in the background all the ranges that it tried to lock.
func (c *coordinator) endRound(round *commit.Round, d *wire.Decision, ranges []*route) {
	if c.first.ctx.Err() != nil {
		// The term is over, so a nil decision may mean unknown rather than aborted. The next coordinator unlocks the ranges.
		return
	}
	c.ledger.End(round)
	if d != nil {
		c.deliverer.deliver(d)
	}
	for _, r := range ranges {
		if outcome := commit.Outcome(round.ID, d, r.id); outcome != nil && outcome.Commit == nil {
			// If this abort is lost, the range asks for it in resolveLock.
			c.router.node.tasks.Go(func() { _ = c.deliverer.unlock(r.desc, outcome) })
		}
	}
}
