package storage

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/flotilla-kv/flotilla/internal/wait"
)

// sharedTask runs a task in the background, once for all who ask while it runs.
// The zero value is ready.
type sharedTask struct {
	mu      sync.Mutex
	current *taskRun
	stopped bool
}

type taskRun struct {
	cancel context.CancelFunc
	done   chan struct{}
	err    error // set before done is closed
}

// join starts the task unless it runs, and waits for it while ctx lasts.
func (t *sharedTask) join(ctx context.Context, task func(context.Context) error) error {
	t.mu.Lock()
	if t.current == nil && !t.stopped {
		t.current = t.start(task)
	}
	run := t.current
	t.mu.Unlock()
	if run == nil {
		return ErrClosed
	}
	select {
	case <-run.done:
		return run.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (t *sharedTask) start(task func(context.Context) error) *taskRun {
	ctx, cancel := context.WithCancel(context.Background())
	run := &taskRun{cancel: cancel, done: make(chan struct{})}
	go func() {
		defer close(run.done)
		defer cancel()
		if run.err = task(ctx); errors.Is(run.err, context.Canceled) {
			run.err = ErrClosed
		}
		t.mu.Lock()
		defer t.mu.Unlock()
		t.current = nil
	}()
	return run
}

// stop ends the task for good, and waits for that.
func (t *sharedTask) stop() {
	t.mu.Lock()
	run := t.current
	t.stopped = true
	t.mu.Unlock()
	if run != nil {
		run.cancel()
		<-run.done
	}
}

// Defragment gives free pages back to the file system by copying the store to a fresh file, while reads and writes go on. If it fails, the
// old file stays in service and the copy is removed. As in etcd, the work goes on when ctx ends, until the store is closed. A call that
// finds it under way waits for the same result.
func (e *Engine) Defragment(ctx context.Context) error {
	return e.defragmentation.join(ctx, func(ctx context.Context) (err error) {
		for range readAttempts { // Each attempt starts with a flush, which salvages any damage that the last one found.
			if err = e.flusher.defragment(ctx); !errors.Is(err, errBadPage) {
				break
			}
		}
		if err != nil && ctx.Err() == nil {
			e.log.Warn("cannot defragment", "error", err) // Logged, since the caller may have left.
		}
		return err
	})
}

func (f *flusher) defragment(ctx context.Context) error {
	if err := f.purge(ctx); err != nil {
		return err
	}
	r, err := f.startCopy()
	for done := false; !done && err == nil; {
		done, err = f.continueCopy(ctx, r)
	}
	return err
}

// purge removes the records and index pages that nothing needed when it was called.
func (f *flusher) purge(ctx context.Context) error {
	const grace = 250 * time.Millisecond // for reads that are under way
	f.checkpointDue.Store(true)
	f.mu.Lock()
	f.requestIndexCheckpoint()
	f.mu.Unlock()
	collector := &f.engine.collector
	collector.mu.Lock()
	err := collector.listRecords(ctx)
	collector.mu.Unlock()
	// A collection that is under way would miss newer garbage, so finish it and start another.
	if err = errors.Join(err, f.purgeUntil(ctx, grace, time.Time{})); err != nil {
		return err
	}
	began := time.Now()
	if err := collector.collect(ctx, grace, true); err != nil {
		return err
	}
	if !wait.Sleep(ctx, grace-time.Since(began)) {
		return ctx.Err()
	}
	return f.purgeUntil(ctx, grace, began)
}

// purgeUntil flushes until the current collection's pages are purged. Unless then is zero, it also waits until the records removed by that
// time are purged, except for pinned ones.
func (f *flusher) purgeUntil(ctx context.Context, grace time.Duration, then time.Time) error {
	for {
		f.mu.Lock()
		err := f.flush(grace)
		f.engine.mu.Lock()
		serial, _ := f.engine.pinned(time.Now())
		f.engine.mu.Unlock()
		left := f.pagePurger.current != nil || !then.IsZero() && f.deletes.anyDue(horizon{serial, then})
		f.mu.Unlock()
		if err = errors.Join(err, ctx.Err()); err != nil || !left {
			return err
		}
	}
}

func (f *flusher) startCopy() (r *fileCopy, err error) {
	e := f.engine
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := e.err(); err != nil {
		return nil, err
	}
	// Filling the disk to find out would stall the writes that go on meanwhile.
	if u := e.Usage(); u.DiskFree < u.InUse+2*bulkCommitBytes {
		return nil, fmt.Errorf("no space for a copy of %s: the disk has %s free",
			humanize.IBytes(uint64(u.InUse)), humanize.IBytes(uint64(u.DiskFree)))
	}
	f.copy, err = newFileCopy(e.disk, e.dir)
	return f.copy, err
}

// continueCopy copies one part of the file between two flushes. After the last part it replaces
// the file. After an error it removes the copy.
func (f *flusher) continueCopy(ctx context.Context, r *fileCopy) (done bool, err error) {
	e := f.engine
	f.mu.Lock()
	defer f.mu.Unlock()
	if err = errors.Join(ctx.Err(), e.err()); err == nil {
		done, err = r.advance(e.file.snapshot)
	}
	if err == nil && !done {
		return false, nil
	}
	f.copy = nil
	if err == nil {
		if err = r.replace(e.file); err != nil && !isFull(err) {
			e.fail(fmt.Errorf("replace %s: %w", e.file.path, err))
		}
	}
	closeErr := r.abandon()
	if errors.Is(err, errBadPage) && !errors.Is(err, errSalvaging) {
		e.file.damage = err
	}
	return done, errors.Join(err, closeErr)
}
