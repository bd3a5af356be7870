package keyspace

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/semaphore"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/keyspace/oracle"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// emptyEntryDelay is how long a leader waits for its range to reach a read's mark, before it logs an empty entry to get there.
	emptyEntryDelay = 5 * time.Millisecond
	// awaitTimeout ends a wait for the next revision well inside a call's timeout.
	awaitTimeout  = 3 * time.Second
	flushTimeout  = time.Second
	maxLargeReads = 2
)

// peerService implements wire.KeyspaceServer. It answers other nodes, and this one when it calls itself.
type peerService struct {
	wire.UnsafeKeyspaceServer
	node   *node
	router *router
	roles  *roleManager
	holds  *historyHolds
	// largeReads limits how many large replies are built at a time.
	largeReads *semaphore.Weighted
}

// Propose submits the batches that another node has forwarded. It answers them all in one message, unless one takes over slowCallLimit.
func (s *peerService) Propose(request *wire.ProposeRequest, stream wire.Keyspace_ProposeServer) error {
	ctx := stream.Context()
	propose := func(i int) *wire.ProposeResponse_Answer {
		p := request.Proposals[i]
		results, err := s.router.localLeader(ctx, wire.RangeID(p.RangeId)).submit(ctx, p.Entry.GetCommands(), p.Entry.GetControl())
		if err != nil {
			return &wire.ProposeResponse_Answer{Index: uint32(i), TimedOut: errors.Is(err, rpctypes.ErrGRPCTimeout)}
		}
		return &wire.ProposeResponse_Answer{Index: uint32(i), Results: results}
	}
	if len(request.Proposals) == 1 {
		return stream.Send(&wire.ProposeResponse{Answers: []*wire.ProposeResponse_Answer{propose(0)}})
	}
	answers := make(chan *wire.ProposeResponse_Answer, len(request.Proposals))
	for i := range request.Proposals {
		go func() { answers <- propose(i) }()
	}
	reply, slow := &wire.ProposeResponse{}, time.After(slowCallLimit)
	for left := len(request.Proposals); left > 0; {
		select {
		case answer := <-answers:
			reply.Answers, left = append(reply.Answers, answer), left-1
		case <-slow:
			slow = nil
		}
		if len(reply.Answers) > 0 && (left == 0 || slow == nil && len(answers) == 0) {
			if err := stream.Send(reply); err != nil {
				return err
			}
			reply = &wire.ProposeResponse{}
		}
	}
	return nil
}

func (s *peerService) Locate(_ context.Context, span *wire.KeySpan) (*wire.Locations, error) {
	asked := &wire.Descriptor{Start: span.Start, End: span.End}
	answer := &wire.Locations{}
	var replicas []Replica
	for _, replica := range s.node.replicas.Replicas() {
		if state, err := replica.State(); err == nil && state.Desc().Overlaps(asked) {
			leadership := replica.Leadership()
			answer.Locations = append(answer.Locations, &wire.Location{Desc: state.Desc(), Term: leadership.Term, Serving: leadership.Serving})
			replicas = append(replicas, replica)
		}
	}
	// The caller is looking for this one range's leader. Wake the replica: while quiescent, it would not notice that the leader is gone.
	if len(replicas) == 1 && !answer.Locations[0].Serving {
		replicas[0].Wake()
	}
	return answer, nil
}

func (s *peerService) Read(ctx context.Context, request *wire.ReadRequest) (*wire.ReadResponse, error) {
	id := wire.RangeID(request.RangeId)
	replica, state := s.node.local(id)
	if state == nil {
		return &wire.ReadResponse{Refusal: wire.Failure_WRONG_RANGE}, nil
	}
	answerable := func(s *statemachine.State) bool {
		return s.Final(request) || !s.Desc().Contains(request.Span.GetStart())
	}
	if !answerable(state) && awaitState(ctx, replica, emptyEntryDelay, answerable) == nil && state.Sharded() && request.Round == nil {
		// The range is stuck below the mark: the entry with that block was lost, or the mark is a new oracle's
		// floor. An empty entry advances it. If that fails too, the answer says that the replica is behind.
		_, _ = s.router.localLeader(ctx, id).submit(ctx, nil, nil)
	}
	if _, state = s.node.local(id); state == nil {
		return &wire.ReadResponse{Refusal: wire.Failure_WRONG_RANGE}, nil
	}

	// The state machine calls the meter only for a large reply, which is refused unless the caller has reserved memory for it.
	meter := func(int) error { return errLargeReply }
	if request.Large {
		if err := s.largeReads.Acquire(ctx, 1); err != nil {
			return nil, err
		}
		defer s.largeReads.Release(1)
		meter = func(int) error { return nil }
	}
	answer, err := state.Answer(statemachine.WithMeter(ctx, meter), request)
	if errors.Is(err, errLargeReply) {
		return refuseLarge(ctx, state, request)
	}
	return answer, err
}

func (s *peerService) Records(ctx context.Context, request *wire.RecordsRequest) (_ *wire.RecordsResponse, err error) {
	replica, state := s.node.local(wire.FirstRange)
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

// Clock is the call to the revision oracle. It answers only once a quorum has shown that no later
// oracle existed when the call was sent. Among three replicas, the caller and this node are that quorum.
func (s *peerService) Clock(ctx context.Context, request *wire.ClockRequest) (*wire.ClockResponse, error) {
	refused := &wire.ClockResponse{Refusal: wire.Failure_NOT_LEADER}
	l := s.router.localLeader(ctx, wire.FirstRange)
	if l == nil || l.replica.ConfirmLeadership(ctx, l.term, request.CallerTerm) != nil {
		return refused, nil
	}
	state, err := l.replica.State()
	if err != nil {
		return refused, nil
	}
	// Until the first split, range 1 hands out its own revisions.
	answer := &wire.ClockResponse{Revision: state.Revision(), Floor: state.Revision()}
	if state.Sharded() || len(request.Asks) > 0 {
		o, _ := s.roles.forLeader(l)
		if o == nil || !o.allocate(ctx, oracle.Asked(request), func(a *oracle.Allocator) { answer = a.Answer(request) }) {
			return refused, nil
		}
	}
	// The compaction point must be no newer than the revision, so it comes from the state that was read
	// before the grant. The permissions must be no older, so the state is read again for them.
	answer.Compaction = state.Compacted()
	if state, err = l.replica.State(); err != nil {
		return refused, nil
	}
	answer.AccessEpoch = state.Access().Epoch
	return answer, nil
}

func (s *peerService) AwaitRevision(ctx context.Context, request *wire.AwaitRequest) (*wire.AwaitResponse, error) {
	l := s.router.localLeader(ctx, wire.FirstRange)
	if l == nil {
		return &wire.AwaitResponse{Refusal: wire.Failure_NOT_LEADER}, nil
	}
	if o, _ := s.roles.forLeader(l); o != nil && o.awaitRevision(ctx, request.After) || o == nil && awaitUnsplitRevision(ctx, l.replica, request.After) {
		return &wire.AwaitResponse{}, nil
	}
	return &wire.AwaitResponse{Refusal: wire.Failure_BEHIND}, nil
}

func (s *peerService) Commit(ctx context.Context, request *wire.CommitRequest) (*wire.Results, error) {
	_, c := s.roles.forLeader(s.router.localLeader(ctx, wire.FirstRange))
	switch {
	case c == nil:
		return &wire.Results{Refusal: wire.Failure_NOT_LEADER}, nil
	case len(request.Merge) == 2:
		return c.merge(ctx, request.Merge)
	}
	return c.commit(ctx, request.Commands)
}

func (s *peerService) Resolve(ctx context.Context, request *wire.ResolveRequest) (*wire.ResolveResponse, error) {
	_, c := s.roles.forLeader(s.router.localLeader(ctx, wire.FirstRange))
	if c == nil {
		return &wire.ResolveResponse{Refusal: wire.Failure_NOT_LEADER}, nil
	}
	outcome, err := c.outcome(ctx, request.Round, request.Desc.ID())
	return &wire.ResolveResponse{Outcome: outcome}, err
}

// Flush writes the right-hand range of a merge, or the range about to split, to disk. It first waits
// until this store's replicas match the request's descriptors and lock (L8).
func (s *peerService) Flush(ctx context.Context, request *wire.FlushRequest) (*wire.FlushResponse, error) {
	reaches := func(desc *wire.Descriptor, round *wire.Round) Replica {
		replica, _ := s.node.local(desc.ID())
		if replica == nil || awaitState(ctx, replica, flushTimeout, func(s *statemachine.State) bool {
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

func (s *peerService) Hold(_ context.Context, request *wire.HoldRequest) (*wire.HoldResponse, error) {
	s.holds.set(wire.StoreID(request.StoreId), request.After)
	return &wire.HoldResponse{}, nil
}

// refuseLarge refuses a read with a large reply, and says how much memory the calling node must reserve before it asks again.
func refuseLarge(ctx context.Context, state *statemachine.State, request *wire.ReadRequest) (*wire.ReadResponse, error) {
	refusal := &wire.ReadResponse{Refusal: wire.Failure_LARGE_REPLY}
	if request.GetPart() == nil {
		return refusal, nil
	}
	query := proto.CloneOf(request)
	query.Query = &wire.ReadRequest_Size{Size: request.GetPart()}
	size, err := state.Answer(ctx, query)
	refusal.PartBytes = size.GetPartBytes()
	return refusal, err
}
