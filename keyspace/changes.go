package keyspace

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// minChangesBytes is the smallest byte limit that one range gets when a request's limit is divided among many.
const minChangesBytes = 16 << 10

// changeFeed gives watchers the changes of all ranges in revision order.
type changeFeed struct {
	node   *node
	router *router
	oracle *oracleClient
	reader *reader
}

// Changes returns what happened to a span of keys, over all its ranges. The
// reply may end before r.Through, but covers at least one revision if the
// store has one after r.After.
func (f *changeFeed) Changes(ctx context.Context, r *wire.ChangesRequest) (*wire.Changes, error) {
	v, err := f.viewReaching(ctx, r.After+1)
	if err != nil {
		return nil, err
	}
	through, span := min(v.revision, r.Through), statemachine.Span{Start: r.Start, End: r.End}
	if through <= r.After || span.Empty() {
		return &wire.Changes{Through: max(through, r.After)}, nil
	}
	routes, _, _ := f.router.overlapping(span)
	whole := changesQuery(r, through, 1)
	busy := len(slices.DeleteFunc(routes, func(route *route) bool { return v.unchanged(route, whole) }))
	for {
		answers, err := v.gather(ctx, span, changesQuery(r, through, busy))
		if err != nil {
			return nil, err
		}
		parts := slicesx.Map(answers, (*wire.ReadResponse).GetChanges)
		page := statemachine.MergeChanges(through, parts)
		dense, othersThrough := densest(parts, page.Through, through)
		if dense == 0 || dense > busy/4 || othersThrough == page.Through {
			return page, nil
		}
		// A few ranges with many changes ("dense") have cut the page short. Ask again with the byte limit
		// divided among only those, or the other ranges' changes would be read and thrown away page after page.
		busy, through = dense, othersThrough
	}
}

// changesQuery returns the query for one range, with r's byte limit divided among the given number of ranges.
func changesQuery(r *wire.ChangesRequest, through int64, ranges int) *wire.ReadRequest {
	share := max(r.MaxBytes/int64(max(ranges, 1)), min(r.MaxBytes, minChangesBytes))
	return &wire.ReadRequest{Revision: through, Query: &wire.ReadRequest_Changes{Changes: &wire.ChangesRequest{
		After: r.After, MaxBytes: share, MaxRevisionBytes: r.MaxRevisionBytes, PrevKv: r.PrevKv,
	}}}
}

// densest counts the parts that cut the page short: they ended before through, and most of their changes
// are at or below pageThrough. It also returns the revision up to which all other parts are complete.
func densest(parts []*wire.Changes, pageThrough, through int64) (dense int, othersThrough int64) {
	othersThrough = through
	for _, part := range parts {
		if n := len(part.Changes); n > 0 && part.Through < through && part.Changes[n/2].Kv.ModRevision <= pageThrough {
			dense++
		} else {
			othersThrough = min(othersThrough, part.Through)
		}
	}
	return dense, othersThrough
}

// knownView returns the newest view that this node can build without calling another node.
func (f *changeFeed) knownView() *view {
	at, _ := f.oracle.last()
	if _, state := f.node.local(wire.FirstRange); state != nil && !state.Sharded() && state.Revision() >= at.revision {
		return f.reader.unsplitView(state)
	}
	return f.reader.oracleView(at, requestTimeout)
}

// viewReaching returns the known view if that is at or above revision. Otherwise it gets a current view, which may still be below.
func (f *changeFeed) viewReaching(ctx context.Context, revision int64) (*view, error) {
	if v := f.knownView(); v.revision >= revision {
		return v, nil
	}
	return f.reader.now(ctx)
}

// WaitRevision returns the store's revision once it is above after.
func (f *changeFeed) WaitRevision(ctx context.Context, after int64) (int64, error) {
	for ctx.Err() == nil {
		if v := f.knownView(); v.revision > after {
			return v.revision, nil
		}
		err := f.awaitRevision(ctx, after)
		if err == nil {
			_, err = f.viewReaching(ctx, after+1)
		}
		if err != nil && !timedOut(err) {
			return 0, err
		}
	}
	return 0, ctx.Err()
}

// awaitRevision waits until the store's revision seems to be above after. It does not wake range 1 if that is quiescent.
func (f *changeFeed) awaitRevision(ctx context.Context, after int64) error {
	replica, state := f.node.local(wire.FirstRange)
	if state != nil && !state.Sharded() && replica.Leadership().Leader != 0 && f.node.ctx.Err() == nil {
		if !awaitUnsplitRevision(ctx, replica, after) {
			return rpctypes.ErrGRPCTimeout
		}
		return nil
	}
	for {
		changed := f.router.changed.Next()
		_, err := ask(ctx, f.router.firstLeader(), awaitRPC, &wire.AwaitRequest{After: after})
		if !errors.Is(err, errRetry) {
			return err
		}
		select {
		case <-changed:
		case <-time.After(maxBackoff):
		case <-ctx.Done():
			return ctx.Err()
		case <-f.node.ctx.Done():
			return rpctypes.ErrGRPCStopped
		}
	}
}

// awaitUnsplitRevision reports whether range 1 passed a revision, or split, within awaitTimeout.
func awaitUnsplitRevision(ctx context.Context, first Replica, after int64) bool {
	return awaitState(ctx, first, awaitTimeout, func(s *statemachine.State) bool { return s.Revision() > after || s.Sharded() }) != nil
}
