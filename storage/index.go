package storage

import (
	"encoding/binary"
	"errors"
	"strings"

	"github.com/zeebo/xxh3"

	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// index is the two trees of a range. Both can be rebuilt from its records (I3).
type index struct {
	// keys has a version for each record.
	keys mst.Tree
	// attachments has an item for each KV key whose latest version has a lease. It is not part of the replica's root hash.
	attachments mst.Tree
}

func (e *Engine) emptyIndex(seed uint64) index { return index{e.cache.New(seed), e.cache.New(seed)} }

func (x index) trees() []mst.Tree { return []mst.Tree{x.keys, x.attachments} }

// attachmentKey is the lease's ID and then the tree key, so that a lease's keys lie together.
func attachmentKey(lease int64, key string) string {
	return string(binary.BigEndian.AppendUint64(make([]byte, 0, 8), uint64(lease))) + key
}

func attachmentVersion(attachment string) mst.Version {
	return mst.Version{Digest: xxh3.HashString(attachment)}
}

// leaseKeys visits the keys that are attached to a lease, in order, starting at the tree key from.
func leaseKeys(attachments mst.View, lease int64, from string, visit func(key string) error) error {
	return attachments.Ascend(attachmentKey(lease, from), attachmentKey(lease, kvEnd), func(it mst.Item) error {
		return visit(it.Key()[8:])
	})
}

func leaseKeyCount(attachments mst.View, lease int64) (int64, error) {
	t, err := attachments.SpanTotals(attachmentKey(lease, ""), attachmentKey(lease, kvEnd))
	return t.Keys, err
}

// eachAttachment visits the attachmentKey of each key in the tree that has a lease. They come in key order, not by lease.
func eachAttachment(keys mst.Tree, visit func(attachment string) error) error {
	return keys.Select(KVPrefix, kvEnd, func(t *mst.Totals) bool { return t.Leased > 0 }, func(it mst.Item) error {
		return visit(attachmentKey(it.Latest().Lease, it.Key()))
	})
}

// indexOf returns the index of keys, building its attachments tree. p keeps the new pages until they are part of a view.
func (e *Engine) indexOf(keys mst.Tree, p *pin) (index, error) {
	b := e.newTreeBuilder(keys.Seed(), p)
	err := eachAttachment(keys, func(attachment string) error {
		b.editor.Insert(attachment, attachmentVersion(attachment))
		return b.added()
	})
	attachments, finishErr := b.finish()
	return index{keys, attachments}, errors.Join(err, finishErr)
}

// storedIndex returns the stored form of an index: the roots from its last checkpoint, and the totals that it has now.
func storedIndex(roots, now index) *wire.StoredIndex {
	keys, attachments := now.keys.Totals(), now.attachments.Totals()
	return &wire.StoredIndex{
		Keys: roots.keys.Link(), Attachments: roots.attachments.Link(),
		Versions: keys.Versions + attachments.Versions, Sum: keys.Sum + attachments.Sum,
	}
}

// holds reports whether a tree has a version, with its digest.
func holds(tree mst.View, key string, v mst.Version) (bool, error) {
	it, err := tree.Get(key)
	if err != nil {
		return false, err
	}
	held, found, err := it.Find(v.Rev, v.Op)
	return found && held.Digest == v.Digest, err
}

// cut divides a tree into the keys in a span and the others.
func cut(t mst.Tree, start, end string) (inside, outside mst.Tree, err error) {
	below, rest, err := t.Split(start)
	if err != nil {
		return t, t, err
	}
	inside, above, err := rest.Split(end)
	if err != nil {
		return t, t, err
	}
	outside, err = mst.Join(below, above)
	return inside, outside, err
}

// replaceSpan returns t with its keys in d's span replaced by those of from.
func replaceSpan(t, from mst.Tree, d *wire.Descriptor) (mst.Tree, error) {
	start, end := Span(d)
	inside, _, err := cut(from, start, end)
	if err != nil {
		return t, err
	}
	below, rest, err := t.Split(start)
	if err != nil {
		return t, err
	}
	_, above, err := rest.Split(end)
	if err != nil {
		return t, err
	}
	return mst.Join(below, inside, above)
}

func bucketOf(key string) string {
	name, _, _ := strings.Cut(key, "\x00")
	return name
}

// bucketsOf returns KV, and the names of the other buckets in which a tree has keys.
func bucketsOf(tree mst.Tree) (names []string, err error) {
	names = []string{KV}
	for from, more := "", true; more && err == nil; {
		more = false
		err = tree.Ascend(from, "", func(it mst.Item) error {
			name := strings.Clone(bucketOf(it.Key()))
			if from, more = name+"\x01", true; name != KV {
				names = append(names, name)
			}
			return mst.Stop
		})
	}
	return names, err
}
