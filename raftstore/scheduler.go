package raftstore

import (
	"context"
	"sync"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	tickInterval  = 100 * time.Millisecond
	electionTicks = 10
	// requestTimeout is etcd's: five seconds and two election timeouts.
	requestTimeout = 5*time.Second + 2*electionTicks*tickInterval
	// maxInbox bounds the envelopes that wait for the scheduler. Raft resends what is dropped.
	maxInbox = 4096
)

// scheduler is the one goroutine that drives all Raft groups. Each turn takes
// everything that has arrived, so load makes batches and messages coalesce.
type scheduler struct {
	store *Store
	work  wait.Bell

	mu sync.Mutex
	// calls is bounded by its sources: proposals, appends and applies each have a quota.
	calls   []func()
	inbox   []delivery
	stopped bool

	// The rest belongs to the scheduler's goroutine.
	groups map[wire.RangeID]*group
	awake  map[*group]struct{}
	dirty  []*group
	outbox map[wire.StoreID][]*wire.RaftMessage
	// held keeps the messages of ranges whose group is being created or restarted.
	held map[wire.RangeID][]heldMessage
	// readRound numbers ReadIndex requests across all groups and their runs.
	readRound uint64
	// crowded is true while the logs that are kept for followers exceed the store's budget.
	crowded bool
	// backlogBudget is for the unapplied log of all ranges, and backlogLimit is what one may have now.
	backlogBudget, backlogLimit uint64
	// leaving makes the store give away any leadership that it has or gets.
	leaving bool
}

type delivery struct {
	from     wire.StoreID
	messages []*wire.RaftMessage
	// closed marks the end of the sender's connection.
	closed bool
}

func (s *scheduler) init(store *Store) {
	s.store = store
	s.work = wait.NewBell()
	s.backlogBudget = storeBacklogBytes
	s.groups = map[wire.RangeID]*group{}
	s.awake = map[*group]struct{}{}
	s.outbox = map[wire.StoreID][]*wire.RaftMessage{}
	s.held = map[wire.RangeID][]heldMessage{}
}

// Receive takes Raft messages from a peer. It never blocks.
func (s *Store) Receive(from wire.StoreID, messages []*wire.RaftMessage) {
	s.scheduler.deliver(delivery{from: from, messages: messages})
}

func (s *scheduler) deliver(d delivery) {
	s.mu.Lock()
	if len(s.inbox) < maxInbox {
		s.inbox = append(s.inbox, d)
	}
	s.mu.Unlock()
	s.work.Ring()
}

// post has the scheduler run call, in order, and reports false if it has stopped.
func (s *scheduler) post(call func()) bool {
	s.mu.Lock()
	stopped := s.stopped
	if !stopped {
		s.calls = append(s.calls, call)
	}
	s.mu.Unlock()
	s.work.Ring()
	return !stopped
}

// ask returns what call returns on the scheduler's goroutine.
func ask[T any](ctx context.Context, s *scheduler, call func() T) (T, error) {
	answer := make(chan T, 1)
	s.post(func() { answer <- call() })
	return await(ctx, s.store, answer)
}

func await[T any](ctx context.Context, s *Store, answer <-chan T) (value T, err error) {
	select {
	case value = <-answer:
	case <-ctx.Done():
		err = ctx.Err()
	case <-s.ctx.Done():
		err = ErrUnavailable
	}
	return value, err
}

func (s *scheduler) run() {
	ticker := time.NewTicker(tickInterval)
	defer ticker.Stop()
	var calls []func()
	var inbox []delivery
	for {
		tick := false
		select {
		case <-s.work:
		case <-ticker.C:
			tick = true
		case <-s.store.ctx.Done():
			return
		}
		s.mu.Lock()
		calls, s.calls = s.calls, calls[:0]
		inbox, s.inbox = s.inbox, inbox[:0]
		s.mu.Unlock()

		for _, call := range calls {
			call()
		}
		for _, d := range inbox {
			for _, m := range d.messages {
				s.route(d.from, m)
			}
			if d.closed {
				s.failOver(d.from)
			}
		}
		clear(calls)
		clear(inbox)
		// Ticks come after messages, so that a turn that was merely late starts no election.
		if tick {
			s.weighLogs()
			for g := range s.awake {
				g.tick()
			}
		}
		s.flush()
	}
}

func (s *scheduler) flush() {
	for _, g := range s.dirty {
		if g.running() {
			g.advance()
		}
		// Last, since advancing touches the group, and leaves nothing undone.
		g.dirty = false
	}
	clear(s.dirty)
	s.dirty = s.dirty[:0]
	for to, messages := range s.outbox {
		s.store.peers.Send(to, messages)
	}
	clear(s.outbox)
}

// shutDown runs the calls that were left behind, with no group running, so that each fails its caller.
func (s *scheduler) shutDown() {
	s.mu.Lock()
	s.stopped = true
	calls := s.calls
	s.mu.Unlock()
	for _, g := range s.groups {
		g.stop()
	}
	for _, call := range calls {
		call()
	}
}
