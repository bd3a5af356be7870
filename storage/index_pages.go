package storage

import (
	"bytes"
	"context"
	"fmt"
	"sync/atomic"

	"github.com/flotilla-kv/flotilla/storage/mst"
)

// indexPages is the store's file as the index cache sees it.
type indexPages struct {
	engine *Engine
	// unflushed holds repaired pages until a commit has stored them, so that a full disk does not hold up a repair.
	unflushed atomic.Pointer[map[mst.PageID][]byte]
	// collected is the newest collection, which tells a page that was purged from one that is lost.
	collected atomic.Pointer[collection]
	repair    sharedTask
	// rebuilding is the replica whose whole index the repair is rebuilding, or nil.
	rebuilding atomic.Pointer[Replica]
}

func pageKey(id mst.PageID) []byte { return diskKey(pagePrefix, uint64(id)) }

// ReadPage implements mst.Pages.
func (p *indexPages) ReadPage(id mst.PageID) ([]byte, error) {
	if unflushed := p.unflushed.Load(); unflushed != nil && (*unflushed)[id] != nil {
		return bytes.Clone((*unflushed)[id]), nil
	}
	page, err := p.engine.file.row(pageKey(id))
	if c := p.collected.Load(); page == nil && err == nil && c != nil && c.isGarbage(id) {
		return nil, fmt.Errorf("index page %d: %w", id, ErrGone)
	}
	return page, err
}

// AwaitRepair implements mst.Pages.
func (p *indexPages) AwaitRepair(mst.PageID) error {
	return p.engine.repairIndexes(context.Background())
}
