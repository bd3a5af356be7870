package storage

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

// progress is what one commit made durable. Logs and journal files are released only after the
// next commit, since bbolt falls back one commit if the newest is damaged (S4).
type progress struct {
	serial   uint64              // of applied changes
	applied  map[*raftLog]uint64 // the applied indexes that changed
	sequence uint64              // of the journal
}

func (p progress) empty() bool { return p.serial == 0 && p.sequence == 0 && len(p.applied) == 0 }

// flusher makes every commit to the store's file: flushes of the backlog to the
// state bucket, and checkpoints of the journal to the raft bucket.
type flusher struct {
	engine *Engine

	wake, urgent  wait.Bell
	checkpointDue atomic.Bool
	trouble       atomic.Pointer[Trouble]   // nil unless a salvage runs, or the last flush lacked room
	checkpointed  atomic.Int64              // the bytes of entries that the raft bucket holds
	commitDue     atomic.Pointer[time.Time] // when the commit under way should have ended

	mu         ioMutex // held across commits
	ranges     map[wire.RangeID]write
	taken      takenState
	index      indexWriter
	pagePurger pagePurger
	deletes    deferredDeletes
	newest     progress  // of the last commit
	copy       *fileCopy // receives every commit while Defragment runs
}

func (f *flusher) requestCheckpoint() {
	f.checkpointDue.Store(true)
	f.urgent.Ring()
}

// run flushes a while after the first change, or at once when asked. With nothing to write or purge it sleeps.
func (f *flusher) run() {
	e := f.engine
	timer := time.NewTimer(e.limits.flushDelay)
	defer timer.Stop()
	wake, urgent := wait.Bell(nil), f.urgent
	for e.alive.Err() == nil {
		select {
		case <-wake:
			wake = nil
			timer.Reset(e.limits.flushDelay)
			continue
		case <-urgent:
		case <-timer.C:
		case <-e.alive.Done():
			return
		}
		f.mu.Lock()
		err := f.flush(e.limits.grace)
		unfinished := !f.newest.empty() || f.deletes.any() || f.pagePurger.current != nil
		f.mu.Unlock()
		switch wake, urgent = nil, f.urgent; {
		case err != nil:
			urgent = nil
			timer.Reset(fullRetry)
		case unfinished:
			timer.Reset(e.limits.flushDelay)
		default:
			wake = f.wake
			timer.Stop()
		}
	}
}

// flush writes all that is due, and purges some of the deferred deletes that are older than grace.
// A damaged page starts a salvage. A full disk loses nothing, and the next call tries again. Any
// other error stops the engine. The caller holds f.mu.
func (f *flusher) flush(grace time.Duration) error {
	e := f.engine
	if err := e.err(); err != nil {
		return err
	}
	before := f.trouble.Load()
	trouble := Trouble{DiskFull, "the disk is full"}
	err := e.file.damage
	if err == nil {
		err = f.writeAll(grace)
	}
	if err == nil {
		err = e.salvager.checkSuspect()
	}
	if errors.Is(err, errBadPage) {
		f.trouble.Store(&Trouble{Salvaging, "the store's file is damaged, and is being salvaged"})
		if err = f.salvage(err); err == nil {
			err = f.writeAll(grace)
		} else {
			trouble = Trouble{Salvaging, fmt.Sprint("the store's file is damaged, and its salvage waits for room: ", err)}
		}
	}
	if !isFull(err) {
		if f.trouble.Store(nil); err != nil {
			e.fail(fmt.Errorf("write %s: %w", e.file.path, err))
		}
		return err
	}
	f.trouble.Store(&trouble)
	if e.committed.Raise(); before == nil { // A treeBuilder stops waiting once the store cannot write.
		e.log.Warn("the disk is full; applied writes wait in memory and in the log", "error", err)
	}
	return err
}

// finish makes the last flushes, so that the next start needs nothing from the journal and has no index edits to repeat.
func (f *flusher) finish() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.requestIndexCheckpoint()
	err := f.flush(f.engine.limits.grace)
	if err == nil {
		f.checkpointDue.Store(true)
		err = f.flush(f.engine.limits.grace)
	}
	if isFull(err) { // Nothing is lost: the next start replays the logs.
		return nil
	}
	return err
}

func (f *flusher) writeAll(grace time.Duration) error {
	e, before := f.engine, f.engine.file.txid
	checkpointed := f.checkpointDue.Swap(false)
	var checkpointErr error
	if checkpointed {
		// A full disk does not end the flush: it may fit where the checkpoint did not, and lets the logs shrink.
		if checkpointErr = f.checkpoint(); checkpointErr != nil {
			if f.checkpointDue.Store(true); !isFull(checkpointErr) {
				return checkpointErr
			}
		}
	}
	c := f.cut(grace)
	f.take(c)
	if f.taken.serial > 0 || f.index.hasWrites() || f.deletes.anyDue(c.purge) || f.pagePurger.current != nil {
		if more, err := f.writeState(c); err != nil {
			return err
		} else if more {
			f.urgent.Ring()
		}
	}
	// A commit is settled once another follows it. Under load the next flush does that, so an empty
	// commit is made only if someone is waiting or the store is idle.
	hurried := f.newest.sequence > 0 || c.awaited > e.settled
	if !f.newest.empty() && (hurried || e.file.txid == before) {
		if err := f.commit(stateBatch{}, progress{}); err != nil {
			return err
		}
	}
	return checkpointErr
}

// requestIndexCheckpoint makes the next flush an index checkpoint, if any index has edits since the last. The caller holds f.mu.
func (f *flusher) requestIndexCheckpoint() {
	e := f.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	if f.index.tail.edits > 0 || len(e.backlog.edits) > 0 {
		e.enqueueNewRoots(nil)
	}
}

func (f *flusher) checkpoint() error {
	var entryBytes uint64
	for _, r := range f.engine.Replicas() {
		entryBytes += r.log.ownBytes()
	}
	b, sequence, err := f.engine.raft.checkpoint(f.engine.file.snapshot)
	if err == nil {
		err = f.commit(b, progress{sequence: sequence})
	}
	if err == nil {
		f.checkpointed.Store(int64(entryBytes))
	}
	return err
}

// commit writes b, which makes p durable, and settles the progress of the previous commit.
func (f *flusher) commit(b batch, p progress) error {
	e := f.engine
	f.commitDue.Store(new(time.Now().Add(commitTimeout(sizeOf(b)))))
	err := e.file.commit(b)
	if f.commitDue.Store(nil); err != nil {
		return err
	}
	if f.copy != nil {
		f.copy.mirror(b)
	}
	settled := f.newest
	f.newest = p
	for log, applied := range settled.applied {
		log.settle(applied)
	}
	if settled.sequence > 0 {
		e.journal.released.Store(settled.sequence)
	}
	e.mu.Lock()
	e.settled = max(e.settled, settled.serial)
	e.mu.Unlock()
	e.committed.Raise()
	return nil
}
