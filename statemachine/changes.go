package statemachine

import (
	"cmp"
	"context"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// ErrRevisionTooLarge means that one revision's changes exceed the request's MaxRevisionBytes.
var ErrRevisionTooLarge = status.Error(codes.ResourceExhausted,
	"flotilla: the events of one revision are too large for this node's memory; list the keys again, and watch from there")

// Changes returns the changes of the range's keys in r's span. The caller must know that the range is final at r.Through. A MaxBytes of
// zero is no limit.
//
// It serves history below the compaction point until a sweep begins to remove it, so that compaction does not overtake a live watcher. The
// reply stops before a revision that has lost a value or is too large, and a call that starts there fails.
func (s *State) Changes(ctx context.Context, r *wire.ChangesRequest) (*wire.Changes, error) {
	span := Span{r.Start, r.End}
	if r.After >= r.Through || span.Empty() {
		return &wire.Changes{Through: r.Through}, nil
	}
	if r.After+1 < s.header.Compaction.GetTarget() {
		return nil, errCompacted
	}
	defer s.pin()()
	start, end := span.inTree()
	reply := &wire.Changes{Through: r.Through}
	var size, earlierSize, revision int64
	var whole int // how many changes belong to earlier revisions
	err := s.backlog.Changes(s.view.Tree().View, start, end, r.After, func(c mst.Change) error {
		if c.Rev != revision {
			if c.Rev > r.Through || r.MaxBytes > 0 && size >= r.MaxBytes {
				reply.Through = min(c.Rev-1, r.Through)
				return mst.Stop
			}
			revision, whole, earlierSize = c.Rev, len(reply.Changes), size
		}
		change, err := s.readChange(ctx, c, r.PrevKv)
		tooLarge := r.MaxRevisionBytes > 0 && size-earlierSize > r.MaxRevisionBytes
		if tooLarge {
			err = ErrRevisionTooLarge
		}
		if (tooLarge || asLost(err) != nil) && revision > r.After+1 {
			reply.Changes, reply.Through = reply.Changes[:whole], revision-1
			return mst.Stop
		}
		if err == nil {
			reply.Changes, size = append(reply.Changes, change), size+changeCost(change)
		}
		return err
	})
	if err != nil {
		return nil, readError(err)
	}
	return reply, nil
}

func (s *State) readChange(ctx context.Context, c mst.Change, withPrev bool) (*wire.Change, error) {
	v, key := c.Version, c.Key
	both := new(struct {
		change wire.Change
		kv     mvccpb.KeyValue
	})
	change := &both.change
	change.Op, change.Kv = v.Op, &both.kv
	if err := (keyVersion{key, v}).read(ctx, s.view, []byte(clientKey(key)), v.Kind != mst.Tombstone, change.Kv); err != nil {
		return nil, err
	}
	// A change at the sweep's target gets no PrevKv, since the sweep may already have removed that version.
	if !withPrev || v.Create == v.Rev || v.Rev == s.header.Compaction.GetTarget() {
		return change, nil
	}
	before, live, err := liveAt(s.view.Tree().View, key, v.Rev-1)
	if !live {
		return change, err
	}
	prev := &mvccpb.KeyValue{}
	switch err := (keyVersion{key, before}).read(ctx, s.view, change.Kv.Key, true, prev); {
	case err == nil:
		change.PrevKv = prev
	case asLost(err) == nil:
		return nil, err
	}
	return change, nil
}

func changeCost(c *wire.Change) int64 {
	return int64(keyOverhead + len(c.Kv.Key) + len(c.Kv.Value) + len(c.PrevKv.GetValue()))
}

// MergeChanges joins the changes of disjoint spans, up to through or the lowest Through of any part.
func MergeChanges(through int64, parts []*wire.Changes) *wire.Changes {
	if len(parts) == 1 {
		return parts[0]
	}
	merged := &wire.Changes{Through: through}
	for _, part := range parts {
		merged.Through = min(merged.Through, part.Through)
	}
	for _, part := range parts {
		for _, c := range part.Changes {
			if c.Kv.ModRevision <= merged.Through {
				merged.Changes = append(merged.Changes, c)
			}
		}
	}
	slices.SortStableFunc(merged.Changes, func(a, b *wire.Change) int {
		return cmp.Or(cmp.Compare(a.Kv.ModRevision, b.Kv.ModRevision), cmp.Compare(a.Op, b.Op))
	})
	return merged
}
