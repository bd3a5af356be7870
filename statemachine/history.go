package statemachine

import (
	"context"
	"iter"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/flotilla-kv/flotilla/antientropy/mst"
	"github.com/flotilla-kv/flotilla/raftstore/storage"
	"github.com/flotilla-kv/flotilla/transport/wire"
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
	// KV has no value, and is overwritten for the next version.
	KV        *mvccpb.KeyValue
	ValueSize int
	// Newest says that no later version of the key is in the history.
	Newest bool
}

// Outlines yields every version in key order, and reads nothing from disk.
func (h History) Outlines() iter.Seq[Outline] {
	return func(yield func(Outline) bool) {
		kv := &mvccpb.KeyValue{}
		for item := range h.view.Tree().Ascend(Span{}.inTree()) {
			key := append(kv.Key[:0], clientKey(item.Key())...)
			for i, n := obsolete(item, h.compacted), item.Through(h.revision); i < n; i++ {
				v := item.Index(i)
				kv.Key, kv.CreateRevision, kv.ModRevision, kv.Version, kv.Lease = key, v.Create, v.Rev, v.Count, v.Lease
				if !yield(Outline{kv, storage.ValueSize(item.Key(), v), i == n-1}) {
					return
				}
			}
		}
	}
}

// Replay passes every version to visit, in the order in which they were written.
func (h History) Replay(ctx context.Context, visit func(*wire.Change) error) error {
	start, end := Span{}.inTree()
	for c := range h.view.Tree().Replay(start, end, 0, h.revision) {
		if c.Index < obsolete(c.Item, h.compacted) {
			continue
		}
		v, key := c.Version(), c.Item.Key()
		change := &wire.Change{Op: v.Op, Kv: &mvccpb.KeyValue{Key: []byte(clientKey(key)), CreateRevision: v.Create, ModRevision: v.Rev, Version: v.Count, Lease: v.Lease}}
		var err error
		if v.Kind != mst.Tombstone {
			change.Kv.Value, err = h.view.Value(ctx, key, v)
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
