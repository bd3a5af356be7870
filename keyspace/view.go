package keyspace

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// catchUpTimeout is how long a read waits for a local replica before it goes to the leader.
	catchUpTimeout   = 20 * time.Millisecond
	maxParallelReads = 32
	// largeReplyCharge is the least memory that a read reserves before it asks another node for a large reply.
	largeReplyCharge = 1 << 20
)

var (
	errLargeReply = errors.New("the reply is large")
	// errViewCompacted means that a range was compacted past a view after the view was taken.
	errViewCompacted = errors.New("the view has been compacted")
)

// viewMode says which replicas a view may read, and how it knows that one is final.
type viewMode int

const (
	// unsplit reads view.state, which is the whole store before its first split.
	unsplit viewMode = iota
	// localOnly reads view.states and calls nobody. It serves a node with no leader.
	localOnly
	// atMarks reads any replica that has applied through its range's mark, as view.oracle knows it.
	atMarks
	// atRevision reads any replica that has applied through the revision itself.
	atRevision
	// lockedByRound reads any replica that view.round has locked.
	lockedByRound
)

// view is all the ranges at one revision, as a statemachine.Source.
type view struct {
	mode viewMode
	readRevision
	router *router
	// timeout is how long a read looks for one range, in the modes that call other nodes.
	timeout time.Duration

	// Each of these is set in one mode only.
	state  *statemachine.State
	states []*statemachine.State
	oracle *oracleClient
	round  *wire.Round
}

// runAs calls run with v, unless permissions have changed since accessEpoch. Even a
// serializable read must not see what was written after its caller lost a permission.
func (v *view) runAs(accessEpoch uint64, run func(*view) error) error {
	if accessEpoch != 0 && accessEpoch < v.accessEpoch {
		return statemachine.ErrStaleAccess
	}
	return run(v)
}

// readRange sends a query to the range that owns the start of span.
func (v *view) readRange(ctx context.Context, span statemachine.Span, query *wire.ReadRequest) (answer *wire.ReadResponse, err error) {
	keys := &wire.KeySpan{Start: span.Start, End: span.End}
	switch v.mode {
	case unsplit:
		return v.state.Answer(ctx, &wire.ReadRequest{Span: keys, Revision: query.Revision, Query: query.Query})
	case localOnly:
		for _, state := range v.states {
			if state.Desc().Contains(span.Start) && (state.Revision() >= query.Revision || !state.Locked()) {
				return state.Answer(ctx, &wire.ReadRequest{Span: keys, Revision: query.Revision, Query: query.Query})
			}
		}
		return nil, rpctypes.ErrGRPCNoLeader
	}
	err = v.router.retry(ctx, span.Start, v.timeout, func(attempt context.Context) (err error) {
		r := v.router.find(span.Start)
		if r == nil {
			return errRetry
		}
		request, expected := v.requestFor(r.id, query)
		request.Span = keys
		if state := v.finalState(attempt, request, expected); state != nil {
			answer, err = state.Answer(ctx, request)
		} else {
			answer, err = readAtLeader(ctx, r.leader(), request)
		}
		if answer.GetDesc() != nil {
			if r := v.router.learn(answer.Desc); r != nil && r.applied.Load() < answer.Applied {
				r.applied.Store(answer.Applied)
			}
		}
		if errors.Is(err, statemachine.ErrStateGone) {
			return errRetry
		} else if err != nil {
			return err
		}
		return refusalError(answer.Refusal)
	})
	return answer, err
}

// requestFor addresses query to one range. expected is false if no entry in flight would make a replica final, so waiting is useless.
func (v *view) requestFor(id wire.RangeID, query *wire.ReadRequest) (_ *wire.ReadRequest, expected bool) {
	request := &wire.ReadRequest{RangeId: uint64(id), Revision: query.Revision, Mark: query.Revision, Round: v.round, Query: query.Query}
	if v.mode == atMarks {
		request.Mark, expected = v.oracle.mark(id)
		return request, expected
	}
	return request, true
}

// finalState returns the local replica's state if it is final for request, and nil if not. If expected is set, it waits briefly for that.
func (v *view) finalState(ctx context.Context, request *wire.ReadRequest, expected bool) *statemachine.State {
	replica, state := v.router.node.local(wire.RangeID(request.RangeId))
	switch {
	case state == nil || state.Final(request):
		return state
	case expected:
		return awaitState(ctx, replica, catchUpTimeout, func(s *statemachine.State) bool { return s.Final(request) })
	}
	return nil
}

// readAtLeader reads from the range's leader, which can also bring the range up to its mark. If the reply is large,
// the leader first only says how large. That much is charged to the meter in ctx, and the read is sent again.
func readAtLeader(ctx context.Context, l *leaderClient, request *wire.ReadRequest) (*wire.ReadResponse, error) {
	answer, err := ask(ctx, l, readRPC, request)
	if !errors.Is(err, errLargeReply) {
		return answer, err
	}
	paid := max(int(answer.GetPartBytes()), largeReplyCharge)
	if err := statemachine.Charge(ctx, paid); err != nil {
		return nil, err
	}
	request.Large = true
	if answer, err = ask(ctx, l, readRPC, request); err != nil {
		return answer, err
	}
	return answer, statemachine.Charge(ctx, max(proto.Size(answer)-paid, 0))
}

// gather sends a query to every range in a span, and returns their answers in key
// order. Ranges that this node cannot answer for at once are read in parallel.
func (v *view) gather(ctx context.Context, span statemachine.Span, query *wire.ReadRequest) ([]*wire.ReadResponse, error) {
	routes, gap, covered := v.router.overlapping(span)
	answers := make([][]*wire.ReadResponse, len(routes)+1)
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(maxParallelReads)
	start := func(i int, piece statemachine.Span) {
		group.Go(func() (err error) {
			answers[i], err = v.walk(groupCtx, piece, query)
			return err
		})
	}
	var err error
	for i, r := range routes {
		piece := span.Within(r.desc)
		switch {
		case err != nil || v.unchanged(r, query):
		case len(routes) == 1 || v.finalHere(r, query):
			answers[i], err = v.walk(ctx, piece, query)
		default:
			start(i, piece)
		}
	}
	if !covered && err == nil {
		start(len(routes), statemachine.Span{Start: gap, End: span.End})
	}
	err = cmp.Or(err, group.Wait())
	return slices.Concat(answers...), err
}

// walk sends a query to the ranges in a span, one after another.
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

// beyond returns the part of span after the range in which it starts.
func beyond(span statemachine.Span, desc *wire.Descriptor) (_ statemachine.Span, more bool) {
	return statemachine.Span{Start: desc.End, End: span.End}, len(desc.End) > 0 && span.Contains(desc.End)
}

// unchanged reports whether query asks for changes and the range is known to have none, so that it need not be read.
func (v *view) unchanged(r *route, query *wire.ReadRequest) bool {
	if query.GetChanges() == nil || v.mode != atMarks {
		return false
	}
	mark, _ := v.oracle.mark(r.id)
	applied := r.applied.Load()
	return applied > 0 && mark <= applied && applied <= query.GetChanges().After
}

// finalHere reports whether this node can answer for a range without waiting.
func (v *view) finalHere(r *route, query *wire.ReadRequest) bool {
	request, _ := v.requestFor(r.id, query)
	_, state := v.router.node.local(r.id)
	return state != nil && state.Final(request)
}

// Revision implements statemachine.Source.
func (v *view) Revision() int64 { return v.revision }

// Compacted implements statemachine.Source.
func (v *view) Compacted() int64 { return v.compacted }

// Part implements statemachine.Source.
func (v *view) Part(ctx context.Context, r *pb.RangeRequest) (resp *pb.RangeResponse, err error) {
	if v.mode == unsplit {
		resp, err = v.state.At(v.revision).Part(ctx, r)
	} else {
		resp, err = v.partAcrossRanges(ctx, r)
	}
	return resp, viewError(err)
}

// viewError turns ErrGRPCCompacted from a range into errViewCompacted, so that the read is retried with a new view.
// The request has already passed a check against the view's compaction point, so the compaction came after the view.
func viewError(err error) error {
	if errors.Is(err, rpctypes.ErrGRPCCompacted) {
		return errViewCompacted
	}
	return err
}

// outdated reports whether err only says that a read needs a newer view.
func outdated(err error) bool {
	return errors.Is(err, errViewCompacted) || errors.Is(err, statemachine.ErrStateGone)
}

// stopsAtLimit reports whether r's reply holds only the first keys of its span.
func stopsAtLimit(r *pb.RangeRequest) bool {
	return r.Limit > 0 && r.SortTarget == pb.RangeRequest_KEY && r.SortOrder != pb.RangeRequest_DESCEND
}

func (v *view) partAcrossRanges(ctx context.Context, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	span := statemachine.SpanOf(r.Key, r.RangeEnd)
	if span.Empty() {
		return &pb.RangeResponse{}, nil
	}
	query := func(r *pb.RangeRequest) *wire.ReadRequest {
		return &wire.ReadRequest{Revision: cmp.Or(max(r.Revision, 0), v.revision), Query: &wire.ReadRequest_Part{Part: r}}
	}
	var parts []*pb.RangeResponse
	rest, more := r, true
	if len(r.RangeEnd) == 0 || stopsAtLimit(r) {
		// Read range by range until the limit is passed. The remaining ranges are only counted.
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

// Size implements statemachine.Source. Like Part, it stops at the range in which the limit is passed.
func (v *view) Size(ctx context.Context, r *pb.RangeRequest) (keys, bytes int64, _ error) {
	query := &wire.ReadRequest{Revision: cmp.Or(max(r.Revision, 0), v.revision), Query: &wire.ReadRequest_Size{Size: r}}
	span := statemachine.SpanOf(r.Key, r.RangeEnd)
	for more := !span.Empty(); more && (!stopsAtLimit(r) || keys < r.Limit); {
		answer, err := v.readRange(ctx, span, query)
		if err != nil {
			return 0, 0, viewError(err)
		}
		keys, bytes = keys+answer.PartKeys, bytes+answer.PartBytes
		span, more = beyond(span, answer.Desc)
	}
	return keys, bytes, nil
}

// Heads implements commit.LockedRanges.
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

// LeaseKeys reads range 1, and the spans beyond it that the lease is registered for.
func (v *view) LeaseKeys(ctx context.Context, lease *wire.Lease) ([][]byte, error) {
	query := &wire.ReadRequest{Revision: v.revision, Query: &wire.ReadRequest_LeaseKeys{LeaseKeys: lease.Id}}
	first, err := v.readRange(ctx, statemachine.Span{}, query)
	if err != nil || len(first.Desc.End) == 0 {
		return first.GetLeaseKeys(), err
	}
	keys := slices.Clip(first.LeaseKeys)
	for _, s := range lease.Spans {
		span := statemachine.Span{Start: s.Start, End: s.End}.Within(&wire.Descriptor{Start: first.Desc.End})
		if span.Empty() {
			continue
		}
		answers, err := v.walk(ctx, span, query)
		if err != nil {
			return nil, err
		}
		for _, answer := range answers {
			keys = append(keys, answer.LeaseKeys...)
		}
	}
	return keys, nil
}
