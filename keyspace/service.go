package keyspace

import (
	"context"
	"errors"
	"time"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// promotionPatience is how long a node that has won an election holds a
	// request until it serves. That is sooner than the sender could ask again.
	promotionPatience = time.Second
	// nudgeDelay is how long a leader waits for a mark before it logs an empty entry.
	nudgeDelay = 5 * time.Millisecond
	// awaitLimit ends a wait for the next revision well inside a call's timeout.
	awaitLimit    = 3 * time.Second
	flushPatience = time.Second
	maxLargeReads = 2
)

// service answers other nodes, and this one when it asks itself.
type service struct {
	k *Keyspace
	// largeReads has a place for each large reply that is being built.
	largeReads chan struct{}
}

// leading returns the outlet of a range that this node leads, or nil.
func (k *Keyspace) leading(ctx context.Context, id wire.RangeID) *outlet {
	var timeout <-chan time.Time
	for {
		news := k.routes.news.Next()
		if o := k.routes.outletOf(id); o != nil && o.replica != nil {
			return o
		}
		changed := k.store.LeaderChanges()
		if replica := k.store.Replica(id); replica == nil || replica.Leadership().Leader != k.self {
			return nil
		}
		if timeout == nil {
			timeout = time.After(promotionPatience)
		}
		select {
		case <-news:
		case <-changed:
		case <-timeout:
			return nil
		case <-ctx.Done():
			return nil
		}
	}
}

func (s *service) Locate(_ context.Context, span *wire.KeySpan) (*wire.Locations, error) {
	asked := &wire.Descriptor{Start: span.Start, End: span.End}
	answer := &wire.Locations{}
	var replicas []Replica
	for _, replica := range s.k.store.Replicas() {
		if state, err := replica.State(); err == nil && state.Desc().Overlaps(asked) {
			leadership := replica.Leadership()
			answer.Locations = append(answer.Locations, &wire.Location{Desc: state.Desc(), Term: leadership.Term, Serving: leadership.Serving})
			replicas = append(replicas, replica)
		}
	}
	// Somebody misses this very range's leader, which a sleeping replica would not notice.
	if len(replicas) == 1 && !answer.Locations[0].Serving {
		replicas[0].Wake()
	}
	return answer, nil
}

func (s *service) Read(ctx context.Context, request *wire.ReadRequest) (*wire.ReadResponse, error) {
	id := wire.RangeID(request.RangeId)
	replica, state := s.k.local(id)
	if state == nil {
		return &wire.ReadResponse{Refusal: wire.Failure_WRONG_RANGE}, nil
	}
	settled := func(s *statemachine.State) bool {
		return s.Final(request) || !s.Desc().Contains(request.Span.GetStart())
	}
	if !settled(state) && await(ctx, replica, nudgeDelay, settled) == nil && state.Sharded() && request.Round == nil {
		// The mark's block was lost, or an earlier clock's may have been. If
		// this entry fails too, the answer says that the replica is behind.
		_, _ = s.k.leading(ctx, id).submit(ctx, nil, nil)
	}
	if _, state = s.k.local(id); state == nil {
		return &wire.ReadResponse{Refusal: wire.Failure_WRONG_RANGE}, nil
	}

	holdsPlace := false
	defer func() {
		if holdsPlace {
			<-s.largeReads
		}
	}()
	answer, err := state.Answer(statemachine.WithMeter(ctx, func(int) error {
		if !request.Large {
			return errLargeReply
		}
		if !holdsPlace {
			select {
			case s.largeReads <- struct{}{}:
				holdsPlace = true
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		return nil
	}), request)
	if errors.Is(err, errLargeReply) {
		return refuseLarge(ctx, state, request)
	}
	return answer, err
}

func (s *service) Records(ctx context.Context, request *wire.RecordsRequest) (_ *wire.RecordsResponse, err error) {
	replica, state := s.k.local(wire.FirstRange)
	if state != nil && request.Linearizable {
		state, err = replica.ReadIndex(ctx)
	}
	if state == nil || err != nil || replica.Leadership().Leader == 0 {
		return &wire.RecordsResponse{Refusal: wire.Failure_NOT_LEADER}, nil
	}
	answer, err := state.Records(ctx, request)
	if err == nil {
		answer.Term = replica.Leadership().Term
	}
	return answer, err
}

// Clock answers only once a quorum has shown that no later clock existed when
// the call was closed. Among three, the caller and this node are that quorum.
func (s *service) Clock(ctx context.Context, request *wire.ClockRequest) (*wire.ClockResponse, error) {
	refused := &wire.ClockResponse{Refusal: wire.Failure_NOT_LEADER}
	o := s.k.leading(ctx, wire.FirstRange)
	if o == nil || o.replica.ConfirmLeadership(ctx, o.term, request.CallerTerm) != nil {
		return refused, nil
	}
	state, err := o.replica.State()
	if err != nil {
		return refused, nil
	}
	// Until the first split, range 1 is its own clock.
	answer := &wire.ClockResponse{Revision: state.Revision(), Floor: state.Revision()}
	if state.Sharded() || len(request.Asks) > 0 {
		if answer = s.k.officeOf(o).answer(ctx, request); answer == nil {
			return refused, nil
		}
	}
	// The compaction point must be no newer than the revision, and the permissions no older.
	answer.Compaction = state.Compacted()
	if state, err = o.replica.State(); err != nil {
		return refused, nil
	}
	answer.AccessEpoch = state.Access().Epoch
	return answer, nil
}

func (s *service) AwaitRevision(ctx context.Context, request *wire.AwaitRequest) (*wire.AwaitResponse, error) {
	o := s.k.leading(ctx, wire.FirstRange)
	if o == nil {
		return &wire.AwaitResponse{Refusal: wire.Failure_NOT_LEADER}, nil
	}
	if f := s.k.officeOf(o); f != nil {
		return f.awaitRevision(ctx, request.After), nil
	}
	state := await(ctx, o.replica, awaitLimit, func(s *statemachine.State) bool { return s.Revision() > request.After || s.Sharded() })
	if state == nil {
		return &wire.AwaitResponse{Refusal: wire.Failure_BEHIND}, nil
	}
	return &wire.AwaitResponse{}, nil
}

func (s *service) Commit(ctx context.Context, request *wire.CommitRequest) (*wire.Results, error) {
	f := s.k.officeOf(s.k.leading(ctx, wire.FirstRange))
	switch {
	case f == nil:
		return &wire.Results{Refusal: wire.Failure_NOT_LEADER}, nil
	case len(request.Merge) == 2:
		return f.requestMerge(ctx, request.Merge)
	}
	return f.requestCommands(ctx, request.Commands)
}

func (s *service) Resolve(ctx context.Context, request *wire.ResolveRequest) (*wire.ResolveResponse, error) {
	f := s.k.officeOf(s.k.leading(ctx, wire.FirstRange))
	if f == nil {
		return &wire.ResolveResponse{Refusal: wire.Failure_NOT_LEADER}, nil
	}
	outcome, err := f.outcome(ctx, request.Round, request.Desc.ID())
	return &wire.ResolveResponse{Outcome: outcome}, err
}

// Flush vouches for this store's part in a merge (L8).
func (s *service) Flush(ctx context.Context, request *wire.FlushRequest) (*wire.FlushResponse, error) {
	reaches := func(desc *wire.Descriptor, round *wire.Round) Replica {
		replica, _ := s.k.local(desc.ID())
		if replica == nil || await(ctx, replica, flushPatience, func(s *statemachine.State) bool {
			return s.Desc().Generation == desc.GetGeneration() && (round == nil || s.LockedBy(round))
		}) == nil {
			return nil
		}
		return replica
	}
	right := reaches(request.Right, request.Round)
	if right == nil || request.Left != nil && reaches(request.Left, nil) == nil || right.Flush(ctx) != nil {
		return &wire.FlushResponse{Refusal: wire.Failure_BEHIND}, nil
	}
	return &wire.FlushResponse{}, nil
}
