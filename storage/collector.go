package storage

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/storage/mst"
)

// collector finds, in the background, the records and index pages that nothing needs any more. The flusher then purges them.
type collector struct {
	engine *Engine
	wake   wait.Bell
	// mu lets one search run at a time, so that a dropped tree's pages are not purged while its records are being listed.
	mu ioMutex
	// mayList allows adding records to delete lists. It is set once the start has given every replica its index.
	mayList atomic.Bool
	// hasStrays means that damage may have left records that no tree and no delete list names.
	hasStrays atomic.Bool
}

func (c *collector) run() {
	e := c.engine
	for {
		select {
		case <-c.wake:
		case <-e.alive.Done():
			return
		}
		err := c.collect(e.alive, e.limits.grace, false)
		if errors.Is(err, mst.ErrDamaged) {
			err = c.repair(e.alive)
			c.wake.Ring()
		}
		if err != nil && e.alive.Err() == nil {
			e.log.Warn("cannot find out which space is free; trying again later", "error", err)
			wait.Sleep(e.alive, time.Minute)
		}
	}
}

// repair deals with a damaged page that a search has met.
func (c *collector) repair(ctx context.Context) error {
	e := c.engine
	if err := e.repairIndexes(ctx); err != nil {
		return err
	}
	// repairIndexes checks only the newest trees. A new index checkpoint retires any damaged page that only the stored roots use.
	e.flusher.mu.Lock()
	e.flusher.requestIndexCheckpoint()
	e.flusher.mu.Unlock()
	return e.Flush(ctx)
}

// collect adds the records of dropped trees to delete lists. Then it starts a collection of pages, if one is due or forced.
func (c *collector) collect(ctx context.Context, grace time.Duration, force bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.engine
	if err := c.listRecords(ctx); err != nil {
		return err
	}
	found, durable := e.flusher.beginCollection(force)
	if found == nil {
		return nil
	}
	// A view stays readable for the grace period, and may be pinned in that time. The second search finds such pins.
	err := c.mark(ctx, found, durable)
	if err == nil && grace > 0 {
		wait.Sleep(ctx, grace)
		err = c.mark(ctx, found, nil)
	}
	if err == nil {
		e.flusher.startPagePurge(found)
	}
	return err
}

func (c *collector) listRecords(ctx context.Context) error {
	e := c.engine
	if !c.mayList.Load() {
		return nil
	}
	for t := e.nextDropped(); t != nil; t = e.nextDropped() {
		if err := e.listRecordsOf(ctx, t); err != nil {
			return err
		}
	}
	if c.hasStrays.Swap(false) {
		if err := e.listStrays(ctx); err != nil {
			c.hasStrays.Store(true)
			return err
		}
	}
	return nil
}

// mark notes as reachable the pages of every tree in use, and of durable, the trees that a restart would open.
func (c *collector) mark(ctx context.Context, found *collection, durable []mst.Tree) error {
	e := c.engine
	// The newest trees come first, since Add skips a page that it has seen: after a repair, an older tree may still hold that page in
	// memory with its former children.
	latest, detached, pinned := e.treesInUse()
	for _, tree := range append(latest, durable...) {
		if err := found.reachable.Add(ctx, tree); err != nil {
			return err
		}
	}
	// Detached and pinned trees are not repaired. No reader gets past an unreadable page, so the pages below it may be purged.
	for _, tree := range append(detached, pinned...) {
		if err := found.reachable.Add(ctx, tree); err != nil && !errors.Is(err, mst.ErrDamaged) && !errors.Is(err, ErrGone) {
			return err
		}
	}
	return nil
}

// collection is one round of freeing index pages. A page is garbage if its ID is less than below and no tree reaches it.
type collection struct {
	below     mst.PageID
	reachable mst.Reachable
	// These are the number of indexed versions and the size of the stored pages when the collection began.
	versions, pageBytes int64
}

func (c *collection) isGarbage(id mst.PageID) bool { return id < c.below && !c.reachable.Has(id) }
