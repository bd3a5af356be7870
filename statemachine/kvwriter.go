package statemachine

import (
	"slices"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// prefetchKeys is about how many paths through the index fit in the CPU cache.
const prefetchKeys = 128

// deleteChunk is how many keys a large deletion lists at a time, since a walk of the index must not write.
const deleteChunk = 1024

// kvWriter writes versions of clients' keys, and keeps the range's revision in step with them.
type kvWriter struct {
	batch      *storage.Batch
	header     *wire.Header
	markedLost bool
}

// prefetch loads into the CPU cache the index nodes that the leading commands' puts need. It returns how many
// commands it covered.
func (w *kvWriter) prefetch(commands []*wire.Command) (count int) {
	keys := make([]string, 0, min(len(commands), prefetchKeys))
	for ; count < len(commands) && len(keys) < prefetchKeys; count++ {
		c := commands[count]
		if put := c.GetPut(); put != nil {
			keys = append(keys, treeKey(put.Key))
		}
		for op := range txnOps(c.GetTxn()) {
			if put := op.GetRequestPut(); put != nil {
				keys = append(keys, treeKey(put.Key))
			}
		}
	}
	w.batch.Prefetch(keys)
	return count
}

// writeDecided stores the changes that a cross-range commit made to this range's keys.
func (w *kvWriter) writeDecided(changes []*wire.Change) {
	for some := range slices.Chunk(changes, prefetchKeys) {
		keys := make([]string, len(some))
		for i, c := range some {
			keys[i] = treeKey(c.Kv.Key)
		}
		w.batch.Prefetch(keys)
		w.write(some)
	}
}

// write stores the changes that an Evaluation made to this range's keys.
func (w *kvWriter) write(changes []*wire.Change) {
	for _, c := range changes {
		if kv := c.Kv; IsDeletion(kv) {
			key := treeKey(kv.Key)
			w.delete(key, kv.ModRevision, c.Op)
			if n := int(c.Following); n > 0 && c.RevokedLease != 0 {
				w.deleteListed(w.attachedTo(c.RevokedLease), "", n, kv.ModRevision, c.Op+1)
			} else if n > 0 {
				_, end := Span{}.inTree()
				w.deleteListed(w.liveKeysBelow(end), key, n, kv.ModRevision, c.Op+1)
			}
		} else {
			w.put(treeKey(kv.Key), kv.Value, kv.Lease, kv.ModRevision, c.Op)
		}
	}
}

// keyList visits a set of live tree keys in order, starting at from. visit may return mst.Stop to end the walk.
type keyList func(from string, visit func(treeKey string) error) error

func (w *kvWriter) liveKeysBelow(end string) keyList {
	anyLive := func(t *mst.Totals) bool { return t.Live > 0 }
	return func(from string, visit func(string) error) error {
		return w.batch.Index().Select(from, end, anyLive, func(item mst.Item) error { return visit(item.Key()) })
	}
}

func (w *kvWriter) attachedTo(lease int64) keyList {
	return func(from string, visit func(string) error) error { return w.batch.LeaseKeys(lease, from, visit) }
}

// deleteListed deletes up to limit keys of a list, and numbers the deletions from op on. It returns how many keys it deleted.
func (w *kvWriter) deleteListed(list keyList, from string, limit int, revision int64, op uint32) (deleted int) {
	var keys []string
	for deleted < limit {
		keys = keys[:0]
		err := list(from, func(key string) error {
			if keys = append(keys, key); len(keys) == min(deleteChunk, limit-deleted) {
				return mst.Stop
			}
			return nil
		})
		for _, key := range keys {
			w.delete(key, revision, op+uint32(deleted))
			from, deleted = key, deleted+1
		}
		if err != nil || w.batch.Err() != nil || len(keys) < deleteChunk { // Apply reports a failed read.
			break
		}
	}
	return deleted
}

func (w *kvWriter) put(treeKey string, value []byte, lease, revision int64, op uint32) {
	w.batch.AppendVersion(treeKey, value, func(old mst.Version, exists bool) (mst.Version, bool) {
		v := mst.Version{Rev: revision, Op: op, Create: revision, Count: 1, Lease: lease}
		if exists && old.Kind != mst.Tombstone {
			v.Create, v.Count = old.Create, old.Count+1
		}
		return v, true
	})
	w.header.Revision = max(w.header.Revision, revision)
}

func (w *kvWriter) delete(treeKey string, revision int64, op uint32) {
	w.batch.AppendVersion(treeKey, nil, func(old mst.Version, exists bool) (mst.Version, bool) {
		return mst.Version{Rev: revision, Op: op, Kind: mst.Tombstone}, exists && old.Kind != mst.Tombstone
	})
	w.header.Revision = max(w.header.Revision, revision)
}

// markLost discards a version's value, and keeps its entry in the index. Only logs of data format 1 contain this command.
func (w *kvWriter) markLost(m *wire.MarkLost) {
	key := treeKey(m.Key)
	item, _ := w.batch.Index().Get(key) // Apply reports a failed read.
	if v, found, _ := item.Find(m.Revision, m.Op); found && v.Kind == mst.Live {
		w.batch.MarkLost(key, v)
		w.markedLost = true
	}
}
