package keyspace

import (
	"context"
	"maps"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/quota"
	"github.com/flotilla-kv/flotilla/keyspace/commit"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	maxWaitingRequests = 8192
	maxRoundRequests   = 256
	maxRoundBytes      = 4 << 20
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

	done chan struct{}
	// result is set when done is closed. It is nil if the outcome is unknown.
	result *wire.Result
}

func (r *commitRequest) finish(result *wire.Result) {
	r.result = result
	close(r.done)
}

// abort tells the requests that nothing was done, so that they may be sent again.
func abort(requests ...*commitRequest) {
	for _, r := range requests {
		r.finish(&wire.Result{Failure: wire.Failure_ABORTED})
	}
}

func newCoordinator(router *router, first *leaderClient, oracle *oracleServer, budget *quota.Pool) *coordinator {
	return &coordinator{
		router: router, first: first, oracle: oracle, budget: budget,
		locker:    &locker{router: router, unresponsive: map[wire.RangeID]bool{}},
		deliverer: &deliverer{node: router.node, router: router, first: first},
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
		requests[i] = &commitRequest{ctx: ctx, command: command, bytes: proto.Size(command), done: make(chan struct{})}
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
	r := &commitRequest{ctx: ctx, merge: ranges, done: make(chan struct{})}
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
		select {
		case <-r.done:
		case <-c.stopped:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		result := &wire.Result{Failure: wire.Failure_ABORTED}
		select {
		case <-r.done:
			if result = r.result; result == nil {
				return nil, rpctypes.ErrGRPCLeaderChanged
			}
		default:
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

// fill adds queued requests until the round is full.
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
