package storage

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

const PageSize = pageSize

// OpenSmall opens a store that flushes only when asked, purges at once, caches
// one index page, and changes journal files every few writes.
func OpenSmall(dir string, opts Options) (*Engine, error) {
	opts.CacheBytes = 1
	return open(dir, opts, limits{flushDelay: time.Hour, flushBytes: 1 << 30, unflushedBytes: 1 << 30, journalFile: 2 << 10})
}

// OpenUnhurried opens a store that commits only when asked.
func OpenUnhurried(dir string, opts Options) (*Engine, error) {
	return open(dir, opts, limits{flushDelay: time.Hour, flushBytes: 1 << 30, unflushedBytes: 1 << 30, journalFile: 1 << 30})
}

// FlushOnce does what one tick of the background flusher does.
func (e *Engine) FlushOnce() error {
	e.flusher.mu.Lock()
	defer e.flusher.mu.Unlock()
	return e.flusher.flush(0)
}

// PurgeAll removes from the file every record and index page that nothing holds.
func (e *Engine) PurgeAll() error {
	flush := func() error { return errors.Join(e.FlushOnce(), e.FlushOnce(), e.FlushOnce()) }
	return errors.Join(flush(), e.collector.collect(context.Background(), 0, true), flush())
}

// Rows returns the keys and values that have a prefix in the contents of a file.
func Rows(data []byte, prefix byte) (rows [][]byte, err error) {
	m, _ := newestMeta(data)
	err = snapshot{meta: m, data: data}.scan(nil, nil, func(key, value []byte) error {
		if key[0] == prefix {
			rows = append(rows, slices.Concat(key, value))
		}
		return nil
	})
	return rows, err
}

// DropIndex leaves the file as format 1 has it, as the last thing that the store does.
func (e *Engine) DropIndex() error {
	e.flusher.mu.Lock()
	defer e.flusher.mu.Unlock()
	e.stop(ErrClosed)
	var b stateBatch
	ranges := map[wire.RangeID]write{}
	for _, r := range e.Replicas() {
		ranges[r.rangeID] = rangeWrite(r.rangeID, r.stored())
		b = append(b, ranges[r.rangeID])
	}
	err := e.file.audit(func(key, _ []byte) error {
		if holdsIndex(key) || key[0] == countersPrefix {
			b = append(b, write{key: slices.Clone(key)})
		}
		return nil
	})
	return errors.Join(err, e.file.commit(append(b, numberRow(manifestPrefix, manifestOf(ranges)))))
}

// DropInterruptedPulls does what the next apply of each replica would.
func (e *Engine) DropInterruptedPulls() {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, r := range e.replicas {
		e.dropPartial(r)
	}
}

// IndexStats returns the counters of the index cache.
func (e *Engine) IndexStats() mst.Stats { return e.cache.Stats() }

// RecordsOnDisk counts the records in the file, live or not, and checks its structure.
func (e *Engine) RecordsOnDisk() (n int64, err error) {
	e.flusher.mu.Lock()
	defer e.flusher.mu.Unlock()
	err = e.file.audit(func(key, _ []byte) error {
		if holdsRecord(key) {
			n++
		}
		return nil
	})
	return n, err
}

// Pages returns where the newest meta page, the freelist and the state bucket's top page are.
func (e *Engine) Pages() (meta, freelist, top int64) {
	e.flusher.mu.Lock()
	defer e.flusher.mu.Unlock()
	p, _ := e.file.bucket(stateBucket)
	return int64(e.file.txid%2) * pageSize, int64(e.file.freelist) * pageSize, int64(p.ID()) * pageSize
}

// NewestMeta returns where the newest meta page of a file's contents is.
func NewestMeta(data []byte) int64 {
	m, _ := newestMeta(data)
	return int64(m.txid%2) * pageSize
}

// SetFormat stores another format version, as the last thing that the store does.
func (e *Engine) SetFormat(version uint64) error {
	e.flusher.mu.Lock()
	defer e.flusher.mu.Unlock()
	e.stop(ErrClosed)
	return errors.Join(e.file.commit(raftBatch{numberRow(formatPrefix, version)}), e.file.commit(raftBatch{}))
}

// Formats returns the format that each commit of a file's contents states, newest first.
func Formats(data []byte) (formats []uint64) {
	for _, m := range validMetas(data) {
		formats = append(formats, snapshot{meta: m, data: data}.format())
	}
	return formats
}

// WakeCollector makes a collection of index pages due.
func (e *Engine) WakeCollector() {
	e.flusher.mu.Lock()
	defer e.flusher.mu.Unlock()
	e.flusher.pagePurger.versionBytes = 0
	e.collector.wake.Ring()
}

// PurgeChunks does one round of the background purge.
func (e *Engine) PurgeChunks() { e.chunks.purge() }
