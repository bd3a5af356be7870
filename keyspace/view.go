package keyspace

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// markPatience is how long a read waits for a local replica before it goes to the leader.
	markPatience     = 20 * time.Millisecond
	maxParallelReads = 32
	// largeReplyCharge is the least that a reader pays ahead for a large reply from another node.
	largeReplyCharge = 1 << 20
)

var errLargeReply = errors.New("the reply is large")

// view is all the ranges at one moment, as a statemachine.Source.
type view struct {
	k *Keyspace
	moment
	// pinned, if set, is the only states to read. Each is final at the revision.
	pinned []*statemachine.State
	// marked says that the revision came from the clock, so that its marks apply.
	marked bool
	// round, if set, holds the ranges locked, and so final.
	round *wire.Round
	// patience is how long a read looks for one range.
	patience time.Duration

	one [1]*statemachine.State
}

func (k *Keyspace) denseView(state *statemachine.State) *view {
	v := &view{k: k, moment: moment{state.Revision(), state.Compacted(), state.Access().Epoch}, patience: requestTimeout}
	v.one[0] = state
	v.pinned = v.one[:]
	return v
}

// clockView counts m's revision as shown, so that this node's later reads do not go back before it.
func (k *Keyspace) clockView(m moment) *view {
	k.show(m.revision)
	return &view{k: k, moment: m, marked: true, patience: requestTimeout}
}

// Revision implements statemachine.Source.
func (v *view) Revision() int64 { return v.revision }

// Compacted implements statemachine.Source.
func (v *view) Compacted() int64 { return v.compacted }

// Part implements statemachine.Source.
func (v *view) Part(ctx context.Context, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	resp, err := v.part(ctx, r)
	if errors.Is(err, rpctypes.ErrGRPCCompacted) {
		// The moment's own compaction point allowed this read.
		return nil, errOvertaken
	}
	return resp, err
}

func (v *view) part(ctx context.Context, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	if state := v.one[0]; state != nil {
		return state.At(v.revision).Part(ctx, r)
	}
	span := statemachine.SpanOf(r.Key, r.RangeEnd)
	if span.Empty() {
		return &pb.RangeResponse{}, nil
	}
	revision := v.revision
	if r.Revision > 0 {
		revision = r.Revision
	}
	query := func(r *pb.RangeRequest) *wire.ReadRequest {
		return &wire.ReadRequest{Revision: revision, Query: &wire.ReadRequest_Part{Part: r}}
	}
	var parts []*pb.RangeResponse
	rest, more := r, true
	if len(r.RangeEnd) == 0 || r.Limit > 0 && r.SortTarget == pb.RangeRequest_KEY && r.SortOrder != pb.RangeRequest_DESCEND {
		// Range by range until the limit is passed. The others need only be counted.
		for found, full := int64(0), r.CountOnly && len(r.RangeEnd) > 0; more && !full; {
			answer, err := v.readRange(ctx, span, query(r))
			if err != nil {
				return nil, err
			}
			parts, found = append(parts, answer.Part), found+int64(len(answer.Part.Kvs))
			span, more = beyond(span, answer.Desc)
			full = found > r.Limit || answer.Part.More
		}
		if more {
			rest = proto.CloneOf(r)
			rest.CountOnly = true
		}
	}
	if more {
		answers, err := v.gather(ctx, span, query(rest))
		if err != nil {
			return nil, err
		}
		for _, answer := range answers {
			parts = append(parts, answer.Part)
		}
	}
	return statemachine.MergeParts(r, parts), nil
}

// beyond returns what a range leaves of a span that starts in it.
func beyond(span statemachine.Span, desc *wire.Descriptor) (_ statemachine.Span, more bool) {
	return statemachine.Span{Start: desc.End, End: span.End}, len(desc.End) > 0 && span.Contains(desc.End)
}

// gather puts a query to every range in a span, and returns their answers in key order.
func (v *view) gather(ctx context.Context, span statemachine.Span, query *wire.ReadRequest) ([]*wire.ReadResponse, error) {
	routes, gap, covered := v.k.routes.over(span)
	var (
		answers = make([][]*wire.ReadResponse, len(routes)+1)
		slow    = sync.OnceValues(func() (*errgroup.Group, context.Context) {
			group, ctx := errgroup.WithContext(ctx)
			group.SetLimit(maxParallelReads)
			return group, ctx
		})
	)
	start := func(i int, piece statemachine.Span) {
		group, ctx := slow()
		group.Go(func() (err error) {
			answers[i], err = v.walk(ctx, piece, query)
			return err
		})
	}
	var err error
	for i, r := range routes {
		piece := span.Within(r.desc)
		switch {
		case err != nil || v.unchanged(r, query):
		case len(routes) == 1 || v.atHand(r, query):
			answers[i], err = v.walk(ctx, piece, query)
		default:
			start(i, piece)
		}
	}
	if !covered && err == nil {
		start(len(routes), statemachine.Span{Start: gap, End: span.End})
	}
	group, _ := slow()
	if slowErr := group.Wait(); err == nil {
		err = slowErr
	}
	return slices.Concat(answers...), err
}

// unchanged reports whether query asks for changes that the range is known not to have.
func (v *view) unchanged(r *route, query *wire.ReadRequest) bool {
	if query.GetChanges() == nil || !v.marked {
		return false
	}
	mark, _ := v.k.clock.mark(r.id)
	applied := r.applied.Load()
	return applied > 0 && mark <= applied && applied <= query.GetChanges().After
}

// atHand reports whether this node can answer for a range without waiting.
func (v *view) atHand(r *route, query *wire.ReadRequest) bool {
	request, _ := v.address(r.id, query)
	_, state := v.k.local(r.id)
	return state != nil && state.Final(request)
}

func (v *view) walk(ctx context.Context, span statemachine.Span, query *wire.ReadRequest) (answers []*wire.ReadResponse, _ error) {
	for more := true; more; {
		answer, err := v.readRange(ctx, span, query)
		if err != nil {
			return nil, err
		}
		answers = append(answers, answer)
		span, more = beyond(span, answer.Desc)
	}
	return answers, nil
}

// address returns query for one range. coming is false if nothing is on its way to make a replica final.
func (v *view) address(id wire.RangeID, query *wire.ReadRequest) (_ *wire.ReadRequest, coming bool) {
	request := &wire.ReadRequest{RangeId: uint64(id), Revision: query.Revision, Mark: query.Revision, Round: v.round, Query: query.Query}
	if v.marked {
		request.Mark, coming = v.k.clock.mark(id)
		return request, coming
	}
	return request, true
}

// readRange puts a query to the range that owns the start of span.
func (v *view) readRange(ctx context.Context, span statemachine.Span, query *wire.ReadRequest) (answer *wire.ReadResponse, err error) {
	keys := &wire.KeySpan{Start: span.Start, End: span.End}
	if v.pinned != nil {
		i := slices.IndexFunc(v.pinned, func(s *statemachine.State) bool { return s.Desc().Contains(span.Start) })
		if i < 0 {
			return nil, rpctypes.ErrGRPCNoLeader
		}
		if state := v.pinned[i]; state.Revision() >= query.Revision || !state.Locked() {
			return state.Answer(ctx, &wire.ReadRequest{Span: keys, Revision: query.Revision, Query: query.Query})
		}
		return nil, rpctypes.ErrGRPCNoLeader
	}
	err = v.k.persist(ctx, span.Start, v.patience, func(attempt context.Context) (err error) {
		r := v.k.routes.find(span.Start)
		if r == nil {
			return errAgain
		}
		request, coming := v.address(r.id, query)
		request.Span = keys
		if state := v.k.final(attempt, request, coming); state != nil {
			answer, err = state.Answer(ctx, request)
		} else {
			answer, err = v.askLeader(ctx, r.leader(), request)
		}
		if answer.GetDesc() != nil {
			if r := v.k.routes.learn(answer.Desc); r != nil && r.applied.Load() < answer.Applied {
				r.applied.Store(answer.Applied)
			}
		}
		if err != nil {
			return err
		}
		return refusalError(answer.Refusal)
	})
	return answer, err
}

// final returns the local replica's state if it is final for request, or soon becomes so.
func (k *Keyspace) final(ctx context.Context, request *wire.ReadRequest, coming bool) *statemachine.State {
	replica, state := k.local(wire.RangeID(request.RangeId))
	switch {
	case state == nil || state.Final(request):
		return state
	case coming:
		return await(ctx, replica, markPatience, func(s *statemachine.State) bool { return s.Final(request) })
	}
	return nil
}

// askLeader reads at the range's leader, which can also bring the range up to its mark.
func (v *view) askLeader(ctx context.Context, o *outlet, request *wire.ReadRequest) (*wire.ReadResponse, error) {
	answer, err := ask(ctx, o, Peer.Read, request)
	if !errors.Is(err, errLargeReply) {
		return answer, err
	}
	paid := max(int(answer.GetPartBytes()), largeReplyCharge)
	if err := statemachine.Charge(ctx, paid); err != nil {
		return nil, err
	}
	request.Large = true
	if answer, err = ask(ctx, o, Peer.Read, request); err != nil {
		return answer, err
	}
	return answer, statemachine.Charge(ctx, max(proto.Size(answer)-paid, 0))
}
