package keyspace

import (
	"context"
	"errors"
	"iter"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// maxOracleAge is how old an oracle answer a serializable read may use. It bounds
	// how long a node can miss the writes that its replicas have not applied.
	maxOracleAge = 100 * time.Millisecond
	// serializableTimeout is how long a serializable read waits for other nodes before it uses only local replicas.
	serializableTimeout = 500 * time.Millisecond
	// verifyTimeout is how long a node that has just started looks for a leader before it trusts its own state.
	verifyTimeout = 2 * time.Second
)

// keySpans yields the key and range_end of everything that a request reads.
type keySpans = iter.Seq2[[]byte, []byte]

// reader picks the revision of a read, and builds the view that reads at it.
type reader struct {
	node      *node
	router    *router
	oracle    *oracleClient
	revisions *revisionTracker
	records   *recordCache
	// verified is closed once this node may serve serializable reads. See verifyState.
	verified chan struct{}
}

// readLinearizable calls run with a current view, for a caller who was authorized under accessEpoch.
func (r *reader) readLinearizable(ctx context.Context, accessEpoch uint64, run func(*view) error) error {
	for {
		v, err := r.now(ctx)
		if err != nil {
			return err
		}
		if err := v.runAs(accessEpoch, run); !outdated(err) {
			return err
		}
	}
}

// readSerializable is like readLinearizable, but needs no leader if this node holds the keys.
func (r *reader) readSerializable(ctx context.Context, accessEpoch uint64, spans keySpans, run func(*view) error) error {
	if err := r.node.waitFor(ctx, r.verified); err != nil {
		return err
	}
	served, err := r.readRecent(ctx, accessEpoch, spans, run)
	// A recent view may be behind. Only a current one can tell that a revision is in the future, or get past a new compaction.
	if !served || errors.Is(err, rpctypes.ErrGRPCFutureRev) || outdated(err) {
		return r.readLinearizable(ctx, accessEpoch, run)
	}
	return err
}

// readRecent calls run with a view that holds the writes this node has acknowledged, shown in a reply or applied. If that
// takes too long, it uses an older view of the local replicas. served is false if the node has no view of the keys at all.
func (r *reader) readRecent(ctx context.Context, accessEpoch uint64, spans keySpans, run func(*view) error) (served bool, _ error) {
	shown := r.revisions.shown.Load()
	replica, state := r.node.local(wire.FirstRange)
	if state != nil && !state.Sharded() && state.Revision() < shown && r.router.HasLeader() {
		awaitState(ctx, replica, serializableTimeout, func(s *statemachine.State) bool { return s.Revision() >= shown })
		_, state = r.node.local(wire.FirstRange)
	}
	if state != nil && !state.Sharded() {
		return true, r.unsplitView(state).runAs(accessEpoch, run)
	}
	if r.router.HasLeader() {
		v, err := r.recentView(ctx, spans)
		if err == nil {
			err = v.runAs(accessEpoch, run)
		}
		if !timedOut(err) {
			return true, err
		}
	}
	if v := r.localView(accessEpoch, spans); v != nil {
		return true, v.runAs(accessEpoch, run)
	}
	return false, nil
}

// now returns a view that holds every write acknowledged before the call.
func (r *reader) now(ctx context.Context) (v *view, err error) {
	err = r.router.retry(ctx, nil, requestTimeout, func(ctx context.Context) error {
		if replica, state := r.node.local(wire.FirstRange); state != nil && !state.Sharded() && replica.Leadership().Leader != 0 {
			state, err := replica.ReadIndex(ctx)
			if err != nil {
				return errRetry
			}
			if !state.Sharded() {
				v = r.unsplitView(state)
				return nil
			}
		}
		at, err := r.oracle.tryNow(ctx)
		v = r.oracleView(at, requestTimeout)
		return err
	})
	return v, err
}

func (r *reader) unsplitView(state *statemachine.State) *view {
	return &view{mode: unsplit, readRevision: readRevision{state.Revision(), state.Compacted(), state.Access().Epoch}, router: r.router, state: state}
}

func (r *reader) oracleView(at readRevision, timeout time.Duration) *view {
	r.revisions.show(at.revision)
	return &view{mode: atMarks, readRevision: at, router: r.router, oracle: r.oracle, timeout: timeout}
}

// recentView returns a view at the newest revision that this node knows. It calls
// the oracle only if its marks are old, or it lacks a replica of some of the keys.
func (r *reader) recentView(ctx context.Context, spans keySpans) (_ *view, err error) {
	compacted := r.revisions.knownCompaction()
	known := r.revisions.known()
	at, sent := r.oracle.last()
	_, held := r.localStates(spans)
	upToDate := held && time.Since(sent) < maxOracleAge
	if !upToDate || at.revision < known {
		ctx, cancel := context.WithTimeout(ctx, serializableTimeout)
		defer cancel()
		if at, err = r.oracle.now(ctx); err != nil {
			return nil, err
		}
	}
	at.compacted = max(at.compacted, compacted)
	if upToDate {
		// Read at the revision that this node knows. The oracle's is ahead by the writes in flight, which the read need not wait for.
		at.revision = min(at.revision, max(known, at.compacted))
	}
	return r.oracleView(at, serializableTimeout), nil
}

// localView returns the newest view that this node's replicas can serve by themselves
// to a caller who was authorized under accessEpoch, or nil if there is none.
func (r *reader) localView(accessEpoch uint64, spans keySpans) *view {
	last, _ := r.oracle.last()
	states, held := r.localStates(spans)
	if !held {
		return nil
	}
	at := readRevision{revision: max(r.revisions.known(), last.revision), compacted: last.compacted}
	for _, state := range states {
		at.revision, at.compacted = min(at.revision, r.oracle.finalThrough(state)), max(at.compacted, state.Compacted())
	}
	if accessEpoch != 0 && accessEpoch < r.node.replicas.Watermark().AccessEpoch() {
		// A local replica has seen newer permissions than the caller was checked against. Hide writes that may follow that change.
		if last.revision == 0 {
			return nil
		}
		at.revision, at.accessEpoch = min(at.revision, last.revision), last.accessEpoch
	}
	r.revisions.show(at.revision)
	return &view{mode: localOnly, readRevision: at, router: r.router, states: states}
}

// localStates returns the states of the ranges that hold the keys, if this node has them all.
func (r *reader) localStates(spans keySpans) (states []*statemachine.State, held bool) {
	for key, rangeEnd := range spans {
		routes, _, covered := r.router.overlapping(statemachine.SpanOf(key, rangeEnd))
		if !covered {
			return nil, false
		}
		for _, route := range routes {
			_, state := r.node.local(route.id)
			if state == nil {
				return nil, false
			}
			states = append(states, state)
		}
	}
	return states, true
}

// verifyState holds serializable reads back at start-up until one linearizable read has succeeded,
// or no leader is found. A data directory that was rolled back must not show its old data.
func (r *reader) verifyState() {
	defer close(r.verified)
	wait.For(r.node.ctx, r.records.opened)
	for r.node.ctx.Err() == nil {
		ctx, cancel := context.WithTimeout(r.node.ctx, verifyTimeout)
		_, err := r.now(ctx)
		cancel()
		if err == nil || !r.router.HasLeader() {
			return
		}
	}
}

// Revision returns the store's revision and its compaction point. Unless it is
// linearizable, it answers at once with what this node knows.
func (r *reader) Revision(ctx context.Context, linearizable bool) (revision, compacted int64, _ error) {
	if !linearizable {
		return r.revisions.known(), r.revisions.knownCompaction(), nil
	}
	v, err := r.now(ctx)
	if err != nil {
		return 0, 0, err
	}
	return v.revision, v.compacted, nil
}

// LeaseKeys returns the keys that a lease holds, in order. It is linearizable.
func (r *reader) LeaseKeys(ctx context.Context, id int64) ([][]byte, error) {
	v, err := r.now(ctx)
	if err != nil {
		return nil, err
	}
	if v.mode == unsplit {
		return v.state.LeaseKeys(ctx, id)
	}
	lease, _, err := r.records.Lease(ctx, id)
	if lease == nil {
		return nil, err
	}
	return v.LeaseKeys(ctx, lease)
}

// HashKV hashes the history up to a revision, from this node's replicas where it has them.
func (r *reader) HashKV(ctx context.Context, request *pb.HashKVRequest) (*pb.HashKVResponse, error) {
	for {
		v, err := r.now(ctx)
		if err != nil {
			return nil, err
		}
		revision := request.Revision
		switch {
		case revision == 0:
			revision = v.revision
		case revision > v.revision:
			return nil, rpctypes.ErrGRPCFutureRev
		case revision < v.compacted || revision < 0:
			return nil, rpctypes.ErrGRPCCompacted
		}
		answers, err := v.gather(ctx, statemachine.Span{}, &wire.ReadRequest{Revision: revision, Query: &wire.ReadRequest_Hash{Hash: v.compacted}})
		if outdated(viewError(err)) {
			continue
		}
		if err != nil {
			return nil, err
		}
		var sum uint64
		for _, answer := range answers {
			sum += answer.Hash
		}
		return &pb.HashKVResponse{Header: r.revisions.Header(v.revision), Hash: uint32(sum ^ sum>>32), CompactRevision: v.compacted, HashRevision: revision}, nil
	}
}

// Cut picks the revision of a consistent snapshot, which covers every write acknowledged before
// the call. For each range, in key order, it returns what a replica must have applied to export it.
func (r *reader) Cut(ctx context.Context) ([]*wire.ExportRequest, error) {
	if err := r.records.WaitOpen(ctx); err != nil {
		return nil, err
	}
	v, err := r.now(ctx)
	if err != nil {
		return nil, err
	}
	answers, err := v.gather(ctx, statemachine.Span{}, &wire.ReadRequest{Revision: v.revision})
	if err != nil {
		return nil, err
	}
	if _, err := r.records.fetch(ctx, &wire.RecordsRequest{Linearizable: true}); err != nil {
		return nil, err
	}
	cut := make([]*wire.ExportRequest, len(answers))
	for i, answer := range answers {
		cut[i] = &wire.ExportRequest{Desc: answer.Desc, Applied: answer.Applied, Revision: v.revision, Compacted: v.compacted}
	}
	cut[0].RecordsIndex = r.records.applied.Load()
	return cut, nil
}
