package keyspace

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/raftstore/keyspace/clock"
	"github.com/flotilla-kv/flotilla/raftstore/keyspace/commit"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/transport/wire"
)

const (
	maxWaitingRequests = 8192
	maxRoundRequests   = 256
	maxRoundBytes      = 4 << 20
	// A round waits this long for its locks, and a little more for each range.
	lockTimeout         = 500 * time.Millisecond
	lockTimeoutPerRange = 4 * time.Millisecond
)

// request is a command, or a merge, that waits for a round.
type request struct {
	ctx     context.Context
	command *wire.Command
	merge   []*wire.Descriptor
	bytes   int

	done chan struct{}
	// result is nil, when done is closed, if the outcome is unknown.
	result *wire.Result
}

func (r *request) finish(result *wire.Result) {
	r.result = result
	close(r.done)
}

func failAll(requests []*request, why wire.Failure) {
	for _, r := range requests {
		r.finish(&wire.Result{Failure: why})
	}
}

func (f *office) requestCommands(ctx context.Context, commands []*wire.Command) (*wire.Results, error) {
	first, err := f.log.replica.State()
	if err != nil {
		return &wire.Results{Refusal: wire.Failure_NOT_LEADER}, nil
	}
	requests, bytes := make([]*request, len(commands)), 0
	for i, c := range commands {
		requests[i] = &request{ctx: ctx, command: c, bytes: proto.Size(c), done: make(chan struct{})}
		bytes += requests[i].bytes + commandOverhead
	}
	if !f.k.keyBudget.take(bytes) {
		return &wire.Results{Refusal: wire.Failure_OVERLOADED}, nil
	}
	defer f.k.keyBudget.give(bytes)
	dead := f.probe(ctx, f.needed(requests, first))
	for _, r := range requests {
		if len(dead) > 0 && slices.ContainsFunc(f.needed([]*request{r}, first), func(needed *route) bool { return dead[needed.id] }) {
			r.finish(&wire.Result{Failure: wire.Failure_ABORTED})
		} else {
			enqueue(f.requests, r)
		}
	}
	return f.results(ctx, requests)
}

func (f *office) requestMerge(ctx context.Context, ranges []*wire.Descriptor) (*wire.Results, error) {
	r := &request{ctx: ctx, merge: ranges, done: make(chan struct{})}
	enqueue(f.merges, r)
	return f.results(ctx, []*request{r})
}

func enqueue(queue chan<- *request, r *request) {
	select {
	case queue <- r:
	default:
		r.finish(&wire.Result{Failure: wire.Failure_ABORTED})
	}
}

func (f *office) results(ctx context.Context, requests []*request) (*wire.Results, error) {
	reply := &wire.Results{}
	for _, r := range requests {
		select {
		case <-r.done:
		case <-f.vacated:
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

// needed returns the ranges that requests need, as far as the routes tell.
func (f *office) needed(requests []*request, first *statemachine.State) []*route {
	needed := map[wire.RangeID]*route{}
	for _, r := range requests {
		for _, span := range commit.Needs(r.command, first) {
			routes, gap, covered := f.k.routes.over(span)
			if !covered {
				f.k.routes.discover(gap)
			}
			for _, route := range routes {
				needed[route.id] = route
			}
		}
	}
	return slices.Collect(maps.Values(needed))
}

// probe returns those of the ranges that failed to lock before and still take
// no entry. It waits on the request's time, so that the rounds need not.
func (f *office) probe(ctx context.Context, ranges []*route) map[wire.RangeID]bool {
	f.mu.Lock()
	ranges = slices.DeleteFunc(ranges, func(r *route) bool { return !f.missing[r.id] })
	f.mu.Unlock()
	dead := map[wire.RangeID]bool{}
	f.toEach(ctx, ranges, nil, func(r *route, reply *wire.Results) {
		if reply == nil {
			dead[r.id] = true
		} else {
			delete(f.missing, r.id)
		}
	})
	return dead
}

// toEach logs a control, or an empty entry, in the ranges side by side. It calls
// done under the office's lock, with no reply for a range that took too long.
func (f *office) toEach(ctx context.Context, ranges []*route, control *wire.Control, done func(*route, *wire.Results)) {
	if len(ranges) == 0 {
		return
	}
	limit := lockTimeout + time.Duration(len(ranges))*lockTimeoutPerRange
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	var all sync.WaitGroup
	for _, r := range ranges {
		all.Go(func() {
			var reply *wire.Results
			err := f.k.persist(ctx, r.desc.Start, limit, func(ctx context.Context) (err error) {
				if now := f.k.routes.find(r.desc.Start); now != nil && now.id != r.id {
					return errMergedAway
				}
				reply, err = f.k.routes.outletOf(r.id).try(ctx, nil, control)
				return err
			})
			if err != nil {
				reply = nil
			}
			f.mu.Lock()
			defer f.mu.Unlock()
			done(r, reply)
		})
	}
	all.Wait()
}

var errMergedAway = errors.New("the range has been merged away")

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
	tried := f.needed(requests, first)
	round := f.lock(tried)
	var decision *wire.Decision
	defer func() { f.conclude(round, decision, tried) }()

	if first, err = f.log.replica.State(); err != nil {
		failAll(requests, wire.Failure_ABORTED)
		return nil
	}
	var served []*request
	var commands []*wire.Command
	for i, r := range f.fill(slices.Clip(requests)) {
		switch {
		case round.Covers(commit.Needs(r.command, first)):
			served, commands = append(served, r), append(commands, r.command)
		case i < len(requests):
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
	return later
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
	for ; f.log.ctx.Err() == nil; sleep(f.log.ctx, maxPause) {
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

// redeliver takes over the decisions of earlier terms.
func (f *office) redeliver() {
	for ; f.log.ctx.Err() == nil; sleep(f.log.ctx, upkeepInterval) {
		state, err := f.log.replica.State()
		if err != nil {
			continue
		}
		decisions, err := state.Decisions(f.log.ctx)
		if err != nil {
			f.k.log.Warn("cannot read the decisions of cross-range commits", "error", err)
			continue
		}
		for _, d := range decisions {
			f.deliver(d)
		}
		return
	}
}

// deliver sees a decision applied in every participant, however long that takes.
func (f *office) deliver(d *wire.Decision) {
	f.k.spawn(func() {
		ctx := f.log.ctx
		var all sync.WaitGroup
		for _, desc := range d.Participants {
			if outcome := commit.Outcome(d.Round, d, desc.ID()); outcome != nil {
				all.Go(func() {
					for f.k.release(ctx, desc, outcome) != nil && sleep(ctx, maxPause) {
					}
				})
			}
		}
		all.Wait()
		if ctx.Err() == nil {
			f.mu.Lock()
			defer f.mu.Unlock()
			f.delivered = append(f.delivered, d.Round)
		}
	})
}

// release logs an outcome in the range that now starts where desc did. If that
// is another range, desc's was unlocked long ago, and the outcome does nothing.
func (k *Keyspace) release(ctx context.Context, desc *wire.Descriptor, outcome *wire.Outcome) error {
	return k.persist(ctx, desc.Start, requestTimeout, func(ctx context.Context) error {
		k.routes.learn(desc)
		r := k.routes.find(desc.Start)
		if r != nil && r.id != desc.ID() && r.desc.Generation > desc.Generation {
			return nil
		}
		_, err := k.routes.outletOf(desc.ID()).try(ctx, nil, &wire.Control{Kind: &wire.Control_Outcome{Outcome: outcome}})
		return err
	})
}

// resolveLocks has each range that this node leads, and that stays locked, ask the coordinator why.
func (k *Keyspace) resolveLocks() {
	var before map[wire.RangeID]*wire.Round
	var asking sync.Map
	for sleep(k.ctx, upkeepInterval) {
		// A new leader of range 1 must take over the decisions even if nobody calls it.
		k.officeOf(k.routes.first.outlet.Load())
		locks := map[wire.RangeID]*wire.Round{}
		for o, state := range k.led() {
			if !state.Locked() {
				continue
			}
			locks[o.id] = state.Lock()
			if !state.LockedBy(before[o.id]) {
				continue
			}
			if _, busy := asking.LoadOrStore(o.id, true); !busy {
				k.spawn(func() {
					defer asking.Delete(o.id)
					k.resolve(o, state)
				})
			}
		}
		before = locks
	}
}

// resolve makes one attempt. If the range is still locked afterwards, another follows.
func (k *Keyspace) resolve(o *outlet, state *statemachine.State) {
	answer, err := ask(o.ctx, k.routes.first.outlet.Load(), Peer.Resolve, &wire.ResolveRequest{Round: state.Lock(), Desc: state.Desc()})
	if err == nil && answer.Outcome != nil {
		_, _ = o.submit(o.ctx, nil, &wire.Control{Kind: &wire.Control_Outcome{Outcome: answer.Outcome}})
	}
}
