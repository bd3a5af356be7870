package keyspace

import (
	"cmp"
	"context"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"golang.org/x/sync/errgroup"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/keyspace/clock"
	"github.com/flotilla-kv/flotilla/keyspace/commit"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	maxRoundRequests = 256
	maxRoundBytes    = 4 << 20
	// busyFor is how long after a busy round its clients are expected back.
	busyFor = 10 * time.Millisecond
)

// coordinate runs rounds, one at a time, until the term ends.
func (f *office) coordinate() {
	defer close(f.vacated)
	f.redeliver()
	var waiting []*request
	for f.log.ctx.Err() == nil {
		if len(waiting) == 0 {
			select {
			case r := <-f.requests:
				waiting = append(waiting, r)
			case r := <-f.merges:
				f.mergeRound(r)
			case <-f.log.ctx.Done():
			}
		}
		if len(waiting) > 0 {
			waiting = f.commandRound(waiting)
		}
		if len(f.merges) > 0 {
			f.mergeRound(<-f.merges)
		}
	}
}

// fill adds waiting requests until the round is full.
func (f *office) fill(requests []*request) []*request {
	bytes := 0
	for _, r := range requests {
		bytes += r.bytes
	}
	for len(requests) < maxRoundRequests && bytes < maxRoundBytes && len(f.requests) > 0 {
		r := <-f.requests
		if r.ctx.Err() == nil {
			requests, bytes = append(requests, r), bytes+r.bytes
		}
	}
	return requests
}

// commandRound finishes the requests and any others that can share their
// round. It returns those that it took from the queue but could not serve.
func (f *office) commandRound(requests []*request) (later []*request) {
	requests = f.fill(requests)
	first, err := f.log.replica.State()
	if err != nil {
		failAll(requests, wire.Failure_ABORTED)
		return nil
	}
	tried := f.withBusy(f.needed(requests, first))
	round := f.lock(tried)
	var decision *wire.Decision
	defer func() { f.conclude(round, decision, tried) }()

	// In this order, range 1 holds every lease and permission acknowledged before any of the requests.
	planned := len(requests)
	requests = f.fill(requests)
	if first, err = f.log.replica.State(); err != nil {
		failAll(requests, wire.Failure_ABORTED)
		return nil
	}
	var served []*request
	var commands []*wire.Command
	for i, r := range requests {
		switch {
		case round.Covers(commit.Needs(r.command, first)):
			served, commands = append(served, r), append(commands, r.command)
		case i < planned:
			r.finish(&wire.Result{Failure: wire.Failure_ABORTED})
		default:
			later = append(later, r)
		}
	}
	last, ok := f.takeRevisions(round, len(served))
	if !ok {
		failAll(served, wire.Failure_ABORTED)
		return later
	}
	held := &view{k: f.k, moment: moment{revision: last - int64(len(served)), compacted: first.Compacted()}, round: round.ID, patience: lockTimeout}
	proposed, results, err := round.Evaluate(f.log.ctx, held, first, commands)
	if err != nil {
		failAll(served, wire.Failure_ABORTED)
		return later
	}
	decision = f.decide(proposed, served, results)
	if used := f.needed(served, first); len(served) >= len(used) {
		f.busy, f.busyUntil = used, time.Now().Add(busyFor)
	}
	return later
}

// withBusy adds the ranges of a round that has just served many requests. Most of
// the next ones arrive while the locks are taken, and can join only if they are covered.
func (f *office) withBusy(ranges []*route) []*route {
	busy := f.busy
	if f.busy = nil; time.Now().After(f.busyUntil) {
		return ranges
	}
	ranges = append(ranges, busy...)
	slices.SortStableFunc(ranges, func(a, b *route) int { return cmp.Compare(a.id, b.id) })
	return slices.CompactFunc(ranges, func(a, b *route) bool { return a.id == b.id })
}

// Heads implements commit.Store.
func (v *view) Heads(ctx context.Context, keysByRange [][][]byte) ([]*mvccpb.KeyValue, error) {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxParallelReads)
	found := make([][]*mvccpb.KeyValue, len(keysByRange))
	for i, keys := range keysByRange {
		group.Go(func() error {
			query := &wire.ReadRequest{Revision: v.revision, Query: &wire.ReadRequest_Heads{Heads: &wire.Keys{Keys: keys}}}
			answer, err := v.readRange(ctx, statemachine.Span{Start: keys[0]}, query)
			found[i] = answer.GetPart().GetKvs()
			return err
		})
	}
	err := group.Wait()
	return slices.Concat(found...), err
}

// mergeRound merges two ranges once every store has the right one frozen and flushed (L8).
func (f *office) mergeRound(r *request) {
	left, right := f.k.routes.learn(r.merge[0]), f.k.routes.learn(r.merge[1])
	if left == nil || right == nil || r.ctx.Err() != nil {
		r.finish(&wire.Result{Failure: wire.Failure_ABORTED})
		return
	}
	tried := []*route{left, right}
	round := f.lock(tried)
	var decision *wire.Decision
	defer func() { f.conclude(round, decision, tried) }()

	if round.CanMerge() && f.k.flushAll(f.log.ctx, round.Held()[0], round.Held()[1], round.ID) == nil {
		if revision, ok := f.takeRevisions(round, 1); ok {
			decision = f.decide(round.Merge(revision), []*request{r}, []*wire.Result{{Revision: revision}})
			return
		}
	}
	r.finish(&wire.Result{Failure: wire.Failure_ABORTED})
}

// lock begins a round, which holds those of the ranges that answer in time.
func (f *office) lock(ranges []*route) *commit.Round {
	f.mu.Lock()
	round := f.ledger.Begin()
	f.mu.Unlock()
	f.toEach(f.log.ctx, ranges, &wire.Control{Kind: &wire.Control_Lock{Lock: round.ID}}, func(r *route, reply *wire.Results) {
		if reply == nil {
			f.missing[r.id] = true
		} else {
			round.Hold(reply.Control.Desc)
		}
	})
	for _, desc := range round.Held() {
		f.k.routes.learn(desc)
	}
	return round
}

// takeRevisions makes the round's last revision the mark of every range that it holds.
func (f *office) takeRevisions(round *commit.Round, count int) (last int64, ok bool) {
	var ids []wire.RangeID
	for _, desc := range round.Held() {
		ids = append(ids, desc.ID())
	}
	ok = count > 0 && f.withRoom(f.log.ctx, int64(count), func(c *clock.Clock) { last = c.Grant(int64(count), ids...) })
	return last, ok
}

// decide logs a decision and only then replies, even if nothing is written: a
// reply shows the round's revisions. It returns nil unless the decision counts.
func (f *office) decide(d *wire.Decision, requests []*request, results []*wire.Result) *wire.Decision {
	// Not the office's context: after a transfer the answer still comes, and is definite.
	reply, err := f.log.submit(f.k.ctx, nil, &wire.Control{Kind: &wire.Control_Decision{Decision: d}})
	switch {
	case err != nil:
		for _, r := range requests {
			r.finish(nil)
		}
		return f.findDecision(d.Round)
	case reply.Refusal != wire.Failure_NO_FAILURE:
		failAll(requests, wire.Failure_ABORTED)
		return nil
	}
	for i, r := range requests {
		r.finish(results[i])
	}
	return d
}

// findDecision learns the fate of a proposal by following it with another. If
// it cannot, the office ends, and the next one settles the round.
func (f *office) findDecision(round *wire.Round) *wire.Decision {
	for ; f.log.ctx.Err() == nil; wait.Sleep(f.log.ctx, maxPause) {
		if _, err := f.log.try(f.log.ctx, nil, forget()); err != nil {
			continue
		}
		if state, err := f.log.replica.State(); err == nil && f.leads() {
			if d, err := state.Decision(f.log.ctx, round); err == nil {
				return d
			}
		}
	}
	return nil
}

// conclude ends a round, and releases its ranges in the background.
func (f *office) conclude(round *commit.Round, d *wire.Decision, tried []*route) {
	if f.log.ctx.Err() != nil {
		// A nil decision may now stand for an unknown one.
		return
	}
	f.mu.Lock()
	f.ledger.End(round)
	f.mu.Unlock()
	if d != nil {
		f.deliver(d)
	}
	for _, r := range tried {
		if outcome := commit.Outcome(round.ID, d, r.id); outcome != nil && outcome.Commit == nil {
			// If this is lost, the range asks for it.
			f.k.spawn(func() { _ = f.k.release(f.log.ctx, r.desc, outcome) })
		}
	}
}
