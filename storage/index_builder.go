package storage

import (
	"context"

	"github.com/flotilla-kv/flotilla/storage/mst"
)

// treeBuilder makes a tree that may be larger than memory (I2). A pin holds the tree so far, so that index checkpoints store its pages and
// no collection purges them.
type treeBuilder struct {
	engine *Engine
	// editor never waits for a repair, since a repair may be what uses it.
	editor *mst.Editor
	pin    *pin
	slot   int // in the pin's trees
	edits  int
}

func (e *Engine) newTreeBuilder(seed uint64, p *pin) *treeBuilder {
	empty := e.cache.New(seed)
	e.mu.Lock()
	defer e.mu.Unlock()
	p.trees = append(p.trees, empty)
	return &treeBuilder{engine: e, editor: empty.Impatient().Edit(), pin: p, slot: len(p.trees) - 1}
}

// added must be called after each edit. It waits while too many changed index pages are only in memory.
func (b *treeBuilder) added() error {
	if b.edits++; b.edits%4096 != 0 {
		return nil
	}
	if _, err := b.finish(); err != nil {
		return err
	}
	// A store that cannot write must still start and repair itself (K2), so then the tree stays in memory.
	e := b.engine
	return e.await(context.Background(), func() bool { return e.indexHasRoom() || e.flusher.trouble.Load() != nil })
}

// finish returns the tree so far.
func (b *treeBuilder) finish() (mst.Tree, error) {
	tree, err := b.editor.Tree()
	if err == nil {
		b.engine.mu.Lock()
		defer b.engine.mu.Unlock()
		b.pin.trees[b.slot] = tree
	}
	return tree, err
}
