package storage

import (
	"context"
	"slices"
	"sync"

	"github.com/flotilla-kv/flotilla/wire"
)

// change stores record at a location. If record is nil, it removes the record that is there.
type change struct {
	at     location
	record Record
}

// pending holds the changes that are not yet on disk, oldest first. Few are read that early, so records is built on demand.
type pending struct {
	mu      sync.Mutex
	batches [][]change
	records recordMap // covers batches[:indexed]
	indexed int
	recent  recentSizes
}

// recentSizes tracks the largest record among the last 32 to 64 MiB written.
type recentSizes struct{ before, largest, bytes int }

func (r *recentSizes) add(size int) {
	r.largest = max(r.largest, size)
	if r.bytes += size; r.bytes > 32<<20 {
		*r = recentSizes{before: r.largest}
	}
}

// largestRecent returns the size of the largest record that was added lately.
func (p *pending) largestRecent() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return max(p.recent.before, p.recent.largest)
}

func (p *pending) add(changes []change) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.batches = append(p.batches, changes)
	for _, c := range changes {
		p.recent.add(len(c.record))
	}
}

func (p *pending) all() [][]change {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.batches
}

// drop forgets the n oldest batches.
func (p *pending) drop(n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.batches, p.records, p.indexed = slices.Clone(p.batches[n:]), nil, 0
}

// record returns the record at a location, or nil.
func (p *pending) record(at location) Record {
	p.mu.Lock()
	defer p.mu.Unlock()
	for ; p.indexed < len(p.batches); p.indexed++ {
		p.records.add(p.batches[p.indexed])
	}
	return p.records[at]
}

// recordMap holds the records that changes carry. The zero value is ready.
type recordMap map[location]Record

func (m *recordMap) add(changes []change) {
	for _, c := range changes {
		if c.record == nil {
			continue
		}
		if *m == nil {
			*m = recordMap{}
		}
		(*m)[c.at] = c.record
	}
}

// backlog describes what has been enqueued and not yet taken by the flusher.
type backlog struct {
	ranges map[wire.RangeID]*Replica // the replicas whose stored state must be rewritten; nil if the backlog is empty
	trees  map[uint64]struct{}       // the detached trees whose rows must be rewritten
	edits  []indexEdits
	// newRoots means that an index has changed in a way that no edit describes, so the flush must be an index checkpoint.
	newRoots bool
	bytes    int
}

func (b *backlog) noteTree(t *detachedTree) {
	if b.trees == nil {
		b.trees = map[uint64]struct{}{}
	}
	b.trees[t.id] = struct{}{}
}

// enqueueNewRoots is enqueue for replicas whose indexes have been replaced.
func (e *Engine) enqueueNewRoots(changes []change, replicas ...*Replica) {
	e.backlog.newRoots = true
	e.enqueue(changes, replicas...)
}

// enqueue hands changes, and the present state of replicas, to the next flush. It keeps the slice. The caller holds Engine.mu.
func (e *Engine) enqueue(changes []change, replicas ...*Replica) {
	e.serial++
	b := &e.backlog
	idle := b.ranges == nil
	if idle {
		b.ranges = map[wire.RangeID]*Replica{}
	}
	for _, r := range replicas {
		b.ranges[r.rangeID] = r
	}
	if len(changes) > 0 {
		e.pending.add(changes)
	}
	const changeOverhead = 128
	size := 0
	for _, c := range changes {
		size += changeOverhead + len(c.record)
	}
	b.bytes += size
	e.unflushed += size
	if b.bytes >= e.limits.flushBytes {
		e.flusher.urgent.Ring()
	} else if idle {
		e.flusher.wake.Ring()
	}
}

// await waits until ready returns true. It calls ready under Engine.mu, at once and after each commit.
func (e *Engine) await(ctx context.Context, ready func() bool) error {
	for {
		committed := e.committed.Next()
		e.mu.RLock()
		ok := ready()
		e.mu.RUnlock()
		if err := e.err(); ok || err != nil {
			return err
		}
		select {
		case <-committed:
		case <-e.alive.Done():
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// awaitRoom holds a writer back while too much is unflushed.
func (e *Engine) awaitRoom(ctx context.Context) error {
	return e.await(ctx, func() bool { return e.unflushed < e.limits.unflushedBytes && e.indexHasRoom() })
}

// dirtyIndex returns the memory that changed index pages take. The caller holds Engine.mu.
func (e *Engine) dirtyIndex() int64 { return e.cache.Stats().Dirtied - e.dirtiedBefore }

// indexHasRoom reports whether more index pages may change, and if not asks for a checkpoint. The caller holds Engine.mu.
func (e *Engine) indexHasRoom() bool {
	const least = 16 << 20 // Without this floor, a tiny cache would make every batch wait for a checkpoint.
	if e.dirtyIndex() <= max(2*e.limits.dirtyIndex, least) {
		return true
	}
	e.flusher.urgent.Ring()
	return false
}

// Flush waits until all that has been applied is durable, even if bbolt falls back one commit.
func (e *Engine) Flush(ctx context.Context) error {
	e.mu.Lock()
	serial := e.serial
	e.awaited = serial
	e.mu.Unlock()
	e.flusher.urgent.Ring()
	return e.await(ctx, func() bool { return e.settled >= serial })
}
