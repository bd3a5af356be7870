package statemachine

import (
	"slices"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// prefetchKeys is about how many paths through the index fit in the CPU cache.
const prefetchKeys = 128

// kvWriter writes versions of clients' keys, and keeps the range's revision and
// its index of keys by lease in step with them.
type kvWriter struct {
	batch    *storage.Batch
	header   *wire.Header
	attached attachments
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
			for i, next := range w.following(key, c) {
				w.delete(next, kv.ModRevision, c.Op+1+uint32(i))
			}
		} else {
			w.put(treeKey(kv.Key), kv.Value, kv.Lease, kv.ModRevision, c.Op)
		}
	}
}

// following expands Change.Following: it returns the keys that c deletes after its own, which must be deleted already.
func (w *kvWriter) following(deleted string, c *wire.Change) (keys []string) {
	n := int(c.Following)
	if n == 0 {
		return nil
	}
	if c.RevokedLease != 0 {
		keys = w.attached.treeKeys(c.RevokedLease)
		return keys[:min(n, len(keys))]
	}
	_, end := Span{}.inTree()
	for item := range w.batch.Index().Ascend(deleted, end) {
		if _, live := latestLive(item); live {
			if keys = append(keys, item.Key()); len(keys) == n {
				break
			}
		}
	}
	return keys
}

func (w *kvWriter) put(treeKey string, value []byte, lease, revision int64, op uint32) {
	var oldLease int64
	w.batch.AppendVersion(treeKey, value, func(item *mst.Item) (mst.Version, bool) {
		v := mst.Version{Rev: revision, Op: op, Create: revision, Count: 1, Lease: lease}
		if old, ok := latestLive(item); ok {
			v.Create, v.Count, oldLease = old.Create, old.Count+1, old.Lease
		}
		return v, true
	})
	w.wrote(treeKey, revision, oldLease, lease)
}

func (w *kvWriter) delete(treeKey string, revision int64, op uint32) {
	var oldLease int64
	w.batch.AppendVersion(treeKey, nil, func(item *mst.Item) (mst.Version, bool) {
		old, ok := latestLive(item)
		oldLease = old.Lease
		return mst.Version{Rev: revision, Op: op, Kind: mst.Tombstone}, ok
	})
	w.wrote(treeKey, revision, oldLease, 0)
}

func (w *kvWriter) wrote(treeKey string, revision, oldLease, newLease int64) {
	w.header.Revision = max(w.header.Revision, revision)
	if oldLease == newLease {
		return
	}
	if oldLease != 0 {
		w.attached.remove(attachment{oldLease, treeKey})
	}
	if newLease != 0 {
		w.attached.put(attachment{newLease, treeKey})
	}
}

// markLost discards a version's value, and keeps its entry in the index. Only logs of data format 1 contain this command.
func (w *kvWriter) markLost(m *wire.MarkLost) {
	key := treeKey(m.Key)
	item := w.batch.Index().Get(key)
	if item == nil {
		return
	}
	if i, ok := item.Search(m.Revision, m.Op); ok && item.Index(i).Kind == mst.Live {
		w.batch.MarkLost(key, item.Index(i).Digest)
	}
}

func latestLive(item *mst.Item) (mst.Version, bool) {
	if item == nil {
		return mst.Version{}, false
	}
	v := item.Latest()
	return v, v.Kind != mst.Tombstone
}
