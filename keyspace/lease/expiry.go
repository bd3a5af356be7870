package lease

import (
	"context"
	"sync"
	"time"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// tick is how often the leader logs its time, and looks for leases that are due.
	tick = 200 * time.Millisecond
	// expiryBatch is how many leases end together. Other requests go between batches.
	expiryBatch = 1000
)

// Run advances the lease clock and ends expired leases whenever this node
// leads range 1, until ctx ends. A store without leases logs nothing.
//
// Each job has its own loop, so that the clock goes on while a revocation
// waits, and a dead range delays only the leases that are registered outside
// range 1.
func (s *Service) Run(ctx context.Context) {
	var loops sync.WaitGroup
	loops.Go(func() { s.everyTick(ctx, s.logTime) })
	loops.Go(func() { s.everyTick(ctx, (&expirer{keyspace: s.keyspace}).step) })
	loops.Go(func() { s.everyTick(ctx, (&expirer{keyspace: s.keyspace, spanning: true}).step) })
	loops.Wait()
}

// everyTick calls step on the leader, and again at once if it says there is more.
func (s *Service) everyTick(ctx context.Context, step func(context.Context, *statemachine.State, uint64) (more bool)) {
	for ticks := time.Tick(tick); ctx.Err() == nil; {
		if state, term, ok := s.keyspace.Leading(); !ok || state.LeaseCount() == 0 || !step(ctx, state, term) {
			wait.For(ctx, ticks)
		}
	}
}

// logTime advances the lease clock with an empty renewal. The next tick makes up for one that fails.
func (s *Service) logTime(ctx context.Context, _ *statemachine.State, _ uint64) bool {
	_, _ = s.keyspace.SubmitAll(ctx, []*wire.Command{renew(nil)})
	return false
}

// expirer revokes expired leases: if spanning is set, those registered outside range 1, and otherwise all the others.
type expirer struct {
	keyspace Keyspace
	spanning bool
	// stuck is how many due leases this pass has failed to end. They stay first in
	// deadline order, so the pass skips that many to reach the rest.
	stuck int
}

func (e *expirer) step(ctx context.Context, state *statemachine.State, term uint64) (more bool) {
	commands := due(state, term, e.spanning, e.stuck)
	if len(commands) > 0 {
		results, _ := e.keyspace.SubmitAll(ctx, commands)
		e.stuck += len(commands) - slicesx.Count(results, func(res *wire.Result) bool { return res != nil && res.Failure == wire.Failure_NO_FAILURE })
	}
	if more = len(commands) == expiryBatch; !more {
		e.stuck = 0
	}
	return more
}

// due returns commands that expire the next batch of overdue leases of one kind, leaving out the first skip of them.
func due(state *statemachine.State, term uint64, spanning bool, skip int) (commands []*wire.Command) {
	for l := range state.Leases() {
		if !state.Expired(l) || len(commands) == expiryBatch {
			break
		}
		if spans := len(l.Spans) > 0; spans != spanning {
			continue
		}
		if skip--; skip < 0 {
			commands = append(commands, expire(l.Id, term))
		}
	}
	return commands
}
