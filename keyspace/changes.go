package keyspace

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// minChangesBytes is the least that one range is asked for when many share a limit.
const minChangesBytes = 16 << 10

// Changes returns what happened to a span of keys, over all its ranges. The
// reply may end before r.Through, but covers at least one revision if the
// store has one after r.After.
func (k *Keyspace) Changes(ctx context.Context, r *wire.ChangesRequest) (*wire.Changes, error) {
	v, err := k.reaching(ctx, r.After+1)
	if err != nil {
		return nil, err
	}
	through, span := min(v.revision, r.Through), statemachine.Span{Start: r.Start, End: r.End}
	if through <= r.After || span.Empty() {
		return &wire.Changes{Through: max(through, r.After)}, nil
	}
	routes, _, _ := k.routes.over(span)
	whole := changesQuery(r, through, 1)
	busy := len(slices.DeleteFunc(routes, func(route *route) bool { return v.unchanged(route, whole) }))
	for {
		answers, err := v.gather(ctx, span, changesQuery(r, through, busy))
		if err != nil {
			return nil, err
		}
		parts := make([]*wire.Changes, len(answers))
		for i, answer := range answers {
			parts[i] = answer.Changes
		}
		page := statemachine.MergeChanges(through, parts)
		dense, othersThrough := densest(parts, page.Through, through)
		if dense == 0 || dense > busy/4 || othersThrough == page.Through {
			return page, nil
		}
		// A few ranges have cut the page short. Unless they get all of it, the
		// others' parts would be read again and again, and thrown away.
		busy, through = dense, othersThrough
	}
}

// changesQuery asks each of some ranges for its share of r.
func changesQuery(r *wire.ChangesRequest, through int64, ranges int) *wire.ReadRequest {
	share := max(r.MaxBytes/int64(max(ranges, 1)), min(r.MaxBytes, minChangesBytes))
	return &wire.ReadRequest{Revision: through, Query: &wire.ReadRequest_Changes{Changes: &wire.ChangesRequest{
		After: r.After, MaxBytes: share, MaxRevisionBytes: r.MaxRevisionBytes, PrevKv: r.PrevKv,
	}}}
}

// densest counts the parts that ended before through and lie mostly in the
// page. It also returns the revision up to which the others are complete.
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

// known returns the newest view that needs no call.
func (k *Keyspace) known() *view {
	m, _ := k.clock.last()
	if _, state := k.local(wire.FirstRange); state != nil && !state.Sharded() && state.Revision() >= m.revision {
		return k.denseView(state)
	}
	return k.clockView(m)
}

// reaching returns a view at or above revision, or else a fresh one.
func (k *Keyspace) reaching(ctx context.Context, revision int64) (*view, error) {
	if v := k.known(); v.revision >= revision {
		return v, nil
	}
	return k.now(ctx)
}

// WaitRevision returns the store's revision once it is above after.
func (k *Keyspace) WaitRevision(ctx context.Context, after int64) (int64, error) {
	for ctx.Err() == nil {
		if v := k.known(); v.revision > after {
			return v.revision, nil
		}
		err := k.awaitRevision(ctx, after)
		if err == nil {
			_, err = k.reaching(ctx, after+1)
		}
		if err != nil && !gaveUp(err) {
			return 0, err
		}
	}
	return 0, ctx.Err()
}

// awaitRevision waits for a sign that the revision has passed after. It does not wake range 1.
func (k *Keyspace) awaitRevision(ctx context.Context, after int64) error {
	replica, state := k.local(wire.FirstRange)
	if state != nil && !state.Sharded() && replica.Leadership().Leader != 0 && k.ctx.Err() == nil {
		if await(ctx, replica, awaitLimit, func(s *statemachine.State) bool { return s.Revision() > after || s.Sharded() }) == nil {
			return rpctypes.ErrGRPCTimeout
		}
		return nil
	}
	for {
		news := k.routes.news.Next()
		_, err := ask(ctx, k.routes.first.outlet.Load(), Peer.AwaitRevision, &wire.AwaitRequest{After: after})
		if !errors.Is(err, errAgain) {
			return err
		}
		select {
		case <-news:
		case <-time.After(maxPause):
		case <-ctx.Done():
			return ctx.Err()
		case <-k.ctx.Done():
			return rpctypes.ErrGRPCStopped
		}
	}
}
