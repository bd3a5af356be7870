package statemachine

import (
	"context"
	"iter"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// History is the versions of a range, up to a revision, that a compaction keeps.
type History struct {
	view                *storage.View
	compacted, revision int64
}

// History reports false if a sweep has begun to remove some of those versions.
func (s *State) History(compacted, revision int64) (History, bool) {
	return History{s.view, compacted, revision}, s.header.Compaction.GetTarget() <= compacted
}

// Outline is what the index knows of a version.
type Outline struct {
	mst.Version
	KeySize, ValueSize int
	// Newest says that no later version of the key is in the history.
	Newest bool
}

// Outlines yields every version in key order, and reads nothing from disk.
func (h History) Outlines() iter.Seq[Outline] {
	return func(yield func(Outline) bool) {
		for item := range h.view.Tree().Ascend(Span{}.inTree()) {
			for i, n := obsolete(item, h.compacted), item.Through(h.revision); i < n; i++ {
				v, key := item.Index(i), item.Key()
				if !yield(Outline{v, len(clientKey(key)), storage.ValueSize(key, v), i == n-1}) {
					return
				}
			}
		}
	}
}

// Replay passes every version to visit, in the order in which they were written.
// The change and its bytes are overwritten for the next one.
func (h History) Replay(ctx context.Context, visit func(*wire.Change) error) error {
	var scratch storage.Record
	kv := &mvccpb.KeyValue{}
	change := &wire.Change{Kv: kv}
	start, end := Span{}.inTree()
	for c := range h.view.Tree().Replay(start, end, 0, h.revision) {
		if int(c.Index) < obsolete(c.Item, h.compacted) {
			continue
		}
		v, key := c.Version(), c.Item.Key()
		change.Op, kv.Key, kv.Value = v.Op, append(kv.Key[:0], clientKey(key)...), nil
		kv.CreateRevision, kv.ModRevision, kv.Version, kv.Lease = v.Create, v.Rev, v.Count, v.Lease
		var err error
		if v.Kind != mst.Tombstone {
			kv.Value, err = h.view.ValueIn(ctx, &scratch, key, v)
		}
		if err == nil {
			err = visit(change)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
