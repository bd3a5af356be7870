package keyspace

import (
	"context"
	"sync"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/keyspace/clock"
	"github.com/flotilla-kv/flotilla/keyspace/commit"
	"github.com/flotilla-kv/flotilla/wire"
)

// office is what range 1's leader does for a clocked store during one term:
// it is the clock, and the coordinator of cross-range commits.
type office struct {
	k *Keyspace
	// log is an outlet of the office's own, which lasts exactly as long as the term.
	log *outlet

	requests, merges chan *request
	// vacated is closed once no further request will be taken up.
	vacated chan struct{}
	granted wait.Signal
	// busy and busyUntil belong to the goroutine that runs the rounds.
	busy      []*route
	busyUntil time.Time

	mu     sync.Mutex
	clock  *clock.Clock
	ledger *commit.Ledger
	// missing holds the ranges that failed to lock and have not answered since.
	missing map[wire.RangeID]bool
	// delivered lists the decisions that range 1 may forget.
	delivered []*wire.Round
}

// officeOf returns the office for the term in which o leads range 1, or nil if
// the store is not clocked. A term never gets a second one.
func (k *Keyspace) officeOf(o *outlet) *office {
	if o == nil || o.replica == nil {
		return nil
	}
	k.officeMu.Lock()
	defer k.officeMu.Unlock()
	if f := k.office; f != nil && f.log.term >= o.term {
		if f.log.term > o.term {
			return nil
		}
		return f
	}
	state, err := o.replica.State()
	if err != nil || !state.Sharded() {
		return nil
	}
	f := &office{
		k:        k,
		log:      k.newOutlet(wire.FirstRange, k.self, o.term),
		requests: make(chan *request, maxWaitingRequests),
		merges:   make(chan *request, 1),
		vacated:  make(chan struct{}),
		clock:    clock.New(state.Ceiling()),
		ledger:   commit.NewLedger(o.term),
		missing:  map[wire.RangeID]bool{},
	}
	if f.log == nil || !k.spawn(f.coordinate) {
		return nil
	}
	k.office = f
	k.spawn(f.attend)
	return f
}

// attend lets range 1 forget the delivered decisions, and ends the office with its term.
func (f *office) attend() {
	defer f.log.close()
	ticker := time.NewTicker(upkeepInterval)
	defer ticker.Stop()
	for {
		changed := f.k.store.LeaderChanges()
		if now := f.log.replica.Leadership(); now.Term != f.log.term || now.Leader != f.k.self || f.k.store.Replica(wire.FirstRange) == nil {
			return
		}
		select {
		case <-changed:
		case <-f.k.ctx.Done():
			return
		case <-ticker.C:
			f.k.spawn(f.forgetDelivered)
		}
	}
}

func (f *office) forgetDelivered() {
	f.mu.Lock()
	rounds := f.delivered
	f.delivered = nil
	f.mu.Unlock()
	if len(rounds) == 0 {
		return
	}
	if _, err := f.log.try(f.log.ctx, nil, forget(rounds...)); err != nil {
		f.noteDelivered(rounds...)
	}
}

func (f *office) noteDelivered(rounds ...*wire.Round) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.delivered = append(f.delivered, rounds...)
}

func forget(rounds ...*wire.Round) *wire.Control {
	return &wire.Control{Kind: &wire.Control_Forget{Forget: &wire.Rounds{Rounds: rounds}}}
}

// withRoom calls grant once the ceiling allows count more revisions, and reports whether it did.
func (f *office) withRoom(ctx context.Context, count int64, grant func(*clock.Clock)) bool {
	for {
		f.mu.Lock()
		ceiling, short := f.clock.Shortfall(count)
		if !short {
			grant(f.clock)
		}
		f.mu.Unlock()
		if !short {
			break
		}
		if _, err := f.log.try(ctx, nil, &wire.Control{Kind: &wire.Control_RaiseCeiling{RaiseCeiling: ceiling}}); err != nil {
			return false
		}
		f.mu.Lock()
		f.clock.Raise(ceiling)
		f.mu.Unlock()
	}
	if count > 0 {
		f.granted.Raise()
	}
	return true
}

// answer returns nil if there is no office, or it cannot grant the blocks.
func (f *office) answer(ctx context.Context, request *wire.ClockRequest) (answer *wire.ClockResponse) {
	if f != nil {
		f.withRoom(ctx, clock.Asked(request), func(c *clock.Clock) { answer = c.Answer(request) })
	}
	return answer
}

// awaitRevision refuses unless the clock passes after within awaitLimit.
func (f *office) awaitRevision(ctx context.Context, after int64) *wire.AwaitResponse {
	timeout := time.After(awaitLimit)
	for {
		granted := f.granted.Next()
		f.mu.Lock()
		revision := f.clock.Revision()
		f.mu.Unlock()
		if revision > after {
			return &wire.AwaitResponse{}
		}
		select {
		case <-granted:
			continue
		case <-timeout:
		case <-f.log.ctx.Done():
		case <-ctx.Done():
		}
		return &wire.AwaitResponse{Refusal: wire.Failure_BEHIND}
	}
}

// outcome returns what releases a range from a round, or nil if it must stay locked.
// It needs no ReadIndex: a decision of this term or an earlier one has been
// applied here by the time its round has ended, or never will be anywhere.
func (f *office) outcome(ctx context.Context, round *wire.Round, locked wire.RangeID) (*wire.Outcome, error) {
	f.mu.Lock()
	ended := f.ledger.Ended(round)
	f.mu.Unlock()
	state, err := f.log.replica.State()
	if !ended || err != nil || !f.leads() {
		return nil, nil
	}
	decision, err := state.Decision(ctx, round)
	if err != nil {
		return nil, err
	}
	return commit.Outcome(round, decision, locked), nil
}

// leads reports whether the replica still serves in the office's term. If so,
// no repair has put an older state in its place.
func (f *office) leads() bool {
	now := f.log.replica.Leadership()
	return now.Serving && now.Term == f.log.term
}
