package keyspace

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/keyspace/commit"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// A round waits this long for its locks, and a little more for each range.
	lockTimeout         = 500 * time.Millisecond
	lockTimeoutPerRange = 4 * time.Millisecond
	lockScanInterval    = time.Second
)

var errMergedAway = errors.New("the range has been merged away")

// locker locks ranges for the coordinator, and keeps those that are down out of its rounds.
type locker struct {
	router *router

	mu sync.Mutex
	// unresponsive holds the ranges that failed to lock and have not answered since.
	unresponsive map[wire.RangeID]bool
}

// lock locks the ranges in parallel, and adds to round those that succeed in time.
func (lk *locker) lock(ctx context.Context, round *commit.Round, ranges []*route) {
	lk.applyInEach(ctx, ranges, &wire.Control{Kind: &wire.Control_Lock{Lock: round.ID}}, func(r *route, reply *wire.Results, err error) {
		if err != nil {
			lk.unresponsive[r.id] = true
		} else {
			round.Hold(reply.Control.Desc)
		}
	})
	for _, desc := range round.Held() {
		lk.router.learn(desc)
	}
}

// probe returns those of the ranges that failed to lock before and still accept
// no entry. It runs in the request's goroutine, so that no round waits for it.
func (lk *locker) probe(ctx context.Context, ranges []*route) (down map[wire.RangeID]bool) {
	lk.mu.Lock()
	ranges = slices.DeleteFunc(ranges, func(r *route) bool { return !lk.unresponsive[r.id] })
	lk.mu.Unlock()
	if len(ranges) == 0 {
		return nil
	}
	down = map[wire.RangeID]bool{}
	lk.applyInEach(ctx, ranges, nil, func(r *route, _ *wire.Results, err error) {
		if err != nil {
			down[r.id] = true
		} else {
			delete(lk.unresponsive, r.id)
		}
	})
	return down
}

// applyInEach logs a control, or an empty entry, in the ranges in parallel. It calls done for each under lk.mu.
func (lk *locker) applyInEach(ctx context.Context, ranges []*route, control *wire.Control, done func(*route, *wire.Results, error)) {
	limit := lockTimeout + time.Duration(len(ranges))*lockTimeoutPerRange
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	var all sync.WaitGroup
	for _, r := range ranges {
		all.Go(func() {
			var reply *wire.Results
			err := lk.router.retry(ctx, r.desc.Start, limit, func(ctx context.Context) (err error) {
				if now := lk.router.find(r.desc.Start); now != nil && now.id != r.id {
					return errMergedAway
				}
				reply, err = lk.router.leaderOf(r.id).apply(ctx, nil, control)
				return err
			})
			lk.mu.Lock()
			defer lk.mu.Unlock()
			done(r, reply, err)
		})
	}
	all.Wait()
}

// deliverer takes the outcomes of the coordinator's rounds to the locked ranges, until the term ends.
type deliverer struct {
	router *router
	first  *leaderClient

	mu sync.Mutex
	// delivered lists the rounds whose decisions range 1 no longer needs.
	delivered []*wire.Round
}

// start takes over the decisions of earlier terms, and starts the clean-up of delivered ones.
func (dl *deliverer) start() {
	dl.router.node.tasks.Go(dl.forgetDelivered)
	for ctx := dl.first.ctx; ctx.Err() == nil; wait.Sleep(ctx, upkeepInterval) {
		state, err := dl.first.replica.State()
		if err != nil {
			continue
		}
		decisions, err := state.Decisions(ctx)
		if err != nil {
			dl.router.node.log.Warn("cannot read the decisions of cross-range commits", "error", err)
			continue
		}
		for _, d := range decisions {
			dl.deliver(d)
		}
		return
	}
}

// deliver has every participant apply a decision, in the background, however long that takes.
func (dl *deliverer) deliver(d *wire.Decision) {
	dl.router.node.tasks.Go(func() {
		ctx := dl.first.ctx
		var all sync.WaitGroup
		for _, desc := range d.Participants {
			if outcome := commit.Outcome(d.Round, d, desc.ID()); outcome != nil {
				all.Go(func() {
					for dl.unlock(desc, outcome) != nil && wait.Sleep(ctx, maxBackoff) {
					}
				})
			}
		}
		all.Wait()
		if ctx.Err() == nil {
			dl.markDelivered(d.Round)
		}
	})
}

// unlock logs an outcome in desc's range. If a newer range now owns desc's start key, the old range
// must have been unlocked already, and there is nothing to do.
func (dl *deliverer) unlock(desc *wire.Descriptor, outcome *wire.Outcome) error {
	return dl.router.retry(dl.first.ctx, desc.Start, requestTimeout, func(ctx context.Context) error {
		dl.router.learn(desc)
		if r := dl.router.find(desc.Start); r != nil && r.id != desc.ID() && r.desc.Generation > desc.Generation {
			return nil
		}
		_, err := dl.router.leaderOf(desc.ID()).apply(ctx, nil, &wire.Control{Kind: &wire.Control_Outcome{Outcome: outcome}})
		return err
	})
}

func (dl *deliverer) markDelivered(rounds ...*wire.Round) {
	dl.mu.Lock()
	defer dl.mu.Unlock()
	dl.delivered = append(dl.delivered, rounds...)
}

// forgetDelivered removes delivered decisions from range 1 until the term ends.
func (dl *deliverer) forgetDelivered() {
	for wait.Sleep(dl.first.ctx, upkeepInterval) {
		dl.mu.Lock()
		rounds := dl.delivered
		dl.delivered = nil
		dl.mu.Unlock()
		if len(rounds) > 0 {
			if _, err := dl.first.apply(dl.first.ctx, nil, forget(rounds...)); err != nil {
				dl.markDelivered(rounds...)
			}
		}
	}
}

func forget(rounds ...*wire.Round) *wire.Control {
	return &wire.Control{Kind: &wire.Control_Forget{Forget: &wire.Rounds{Rounds: rounds}}}
}

// resolveLocks periodically calls resolveLock for each range that this node leads and that the same round
// has kept locked since the last scan. This covers idle ranges; a waiting write calls resolveLock sooner.
func resolveLocks(ctx context.Context, router *router, roles *roleManager) {
	var before map[wire.RangeID]*wire.Round
	for wait.Sleep(ctx, lockScanInterval) {
		// Start the coordinator if this node now leads range 1: it must deliver earlier terms' decisions even if nobody calls it.
		roles.forLeader(router.firstLeader())
		locks := map[wire.RangeID]*wire.Round{}
		for l, state := range router.localLeaders {
			if state.Locked() {
				locks[l.rangeID] = state.Lock()
			}
			if state.LockedBy(before[l.rangeID]) {
				l.resolveLock()
			}
		}
		before = locks
	}
}
