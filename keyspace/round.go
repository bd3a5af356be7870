package keyspace

import (
	"cmp"
	"slices"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/keyspace/commit"
	"github.com/flotilla-kv/flotilla/keyspace/oracle"
	"github.com/flotilla-kv/flotilla/wire"
)

// hotFor is how long after a busy round its clients are expected back with more.
const hotFor = 10 * time.Millisecond

// commandRound finishes the requests and any others that can share their
// round. It returns those that it took from the queue but could not serve.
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

	// Read range 1 after the last request has joined, so that it holds every
	// lease and permission that was acknowledged before any of them.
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

// withHotRanges adds the ranges of a round that has just served many requests. Most of the next
// requests arrive while the locks are taken, and can join only if their ranges are among them.
func (c *coordinator) withHotRanges(ranges []*route) []*route {
	hot := c.hot
	if c.hot = nil; time.Now().After(c.hotUntil) {
		return ranges
	}
	ranges = append(ranges, hot...)
	slices.SortStableFunc(ranges, func(a, b *route) int { return cmp.Compare(a.id, b.id) })
	return slices.CompactFunc(ranges, func(a, b *route) bool { return a.id == b.id })
}

// mergeRound merges two ranges once every store has the right one locked and flushed (L8).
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
	var ids []wire.RangeID
	for _, desc := range round.Held() {
		ids = append(ids, desc.ID())
	}
	ok = count > 0 && c.oracle.allocate(c.first.ctx, int64(count), func(a *oracle.Allocator) { last = a.Grant(int64(count), ids...) })
	return last, ok
}

// decide logs a decision and only then replies, even if nothing is written, because a
// reply shows the round's revisions. It returns nil unless the decision was committed.
func (c *coordinator) decide(d *wire.Decision, requests []*commitRequest, results []*wire.Result) *wire.Decision {
	// Wait beyond the term: after a leadership transfer, a definite answer still comes.
	reply, err := c.first.submit(c.router.node.ctx, nil, &wire.Control{Kind: &wire.Control_Decision{Decision: d}})
	switch {
	case err != nil:
		for _, r := range requests {
			r.finish(nil)
		}
		return c.findDecision(d.Round)
	case reply.Refusal != wire.Failure_NO_FAILURE:
		abort(requests...)
		return nil
	}
	for i, r := range requests {
		r.finish(results[i])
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
		// After the term, a nil decision may mean unknown rather than aborted.
		return
	}
	c.ledger.End(round)
	if d != nil {
		c.deliverer.deliver(d)
	}
	for _, r := range ranges {
		if outcome := commit.Outcome(round.ID, d, r.id); outcome != nil && outcome.Commit == nil {
			// If this abort is lost, the range asks for it in resolveLock.
			c.router.node.spawn(func() { _ = c.deliverer.unlock(r.desc, outcome) })
		}
	}
}
