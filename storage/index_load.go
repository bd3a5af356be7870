package storage

import (
	"errors"
	"fmt"
	"iter"
	"sync"
	"sync/atomic"

	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

var errNoIndex = errors.New("it has no index yet")

// loadIndex returns a range's index twice: roots as of the last checkpoint, and now with the tail's edits repeated. It reads only the pages
// that those edits touch (I1), unless check is set.
func (e *Engine) loadIndex(stored *wire.StoredRange, tail []indexEdits, check bool) (roots, now index, err error) {
	if stored.Index == nil {
		return roots, now, errNoIndex
	}
	var keys, attachments [][]byte
	for _, edits := range tail {
		keys, attachments = append(keys, edits.keys), append(attachments, edits.attachments)
	}
	if roots.keys, now.keys, err = e.loadTree(stored.TreeSeed, stored.Index.Keys, keys, check); err == nil {
		roots.attachments, now.attachments, err = e.loadTree(stored.TreeSeed, stored.Index.Attachments, attachments, check)
	}
	if err != nil {
		return roots, now, err
	}
	if found := storedIndex(roots, now); found.Versions != stored.Index.Versions || found.Sum != stored.Index.Sum {
		return roots, now, fmt.Errorf("%w: some of its latest changes are missing", mst.ErrDamaged)
	}
	return roots, now, nil
}

func (e *Engine) loadTree(seed uint64, link []byte, logs [][]byte, check bool) (root, now mst.Tree, err error) {
	if root = e.cache.Open(seed, link); check {
		if err := root.Check(func() error { return nil }, func(mst.Damage) error { return mst.ErrDamaged }); err != nil {
			return root, now, err
		}
	}
	readAhead(root, logs, mst.KeysOf)
	editor := root.Impatient().Edit()
	for _, log := range logs {
		editor.Redo(log)
	}
	now, err = editor.Tree()
	return root, now, err
}

// readAhead brings the pages on the way to keys into the cache. A disk serves many reads at once much faster than in turn.
func readAhead[Source any](tree mst.Tree, sources []Source, keysOf func(Source) iter.Seq[string]) {
	const readers = 32
	tree = tree.Impatient()
	var running sync.WaitGroup
	var taken atomic.Int64
	for range min(readers, len(sources)) {
		running.Go(func() {
			for i := taken.Add(1); i <= int64(len(sources)); i = taken.Add(1) {
				for key := range keysOf(sources[i-1]) {
					if _, err := tree.Get(key); err != nil {
						return // The edit will meet the same error.
					}
				}
			}
		})
	}
	running.Wait()
}
