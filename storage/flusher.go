package storage

import (
	"errors"
	"fmt"
	"maps"
	"slices"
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

	mu      ioMutex // held across commits
	ranges  map[wire.RangeID]write
	deletes deferredDeletes
	newest  progress  // of the last commit
	copy    *fileCopy // receives every commit while Defragment runs

	// What has been taken from the backlog, and is not yet durable.
	taken       progress
	takenRanges map[wire.RangeID]write
	takenBytes  int
	changes     [][]change // a prefix of Engine.pending
}

func (f *flusher) requestCheckpoint() {
	f.checkpointDue.Store(true)
	f.urgent.Ring()
}

// run flushes a while after the first change, or at once when asked. With
// nothing to write and nothing to purge it sleeps.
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
		unfinished := !f.newest.empty() || len(f.deletes.lists) > 0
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
	if f.trouble.Store(&trouble); before == nil {
		e.log.Warn("the disk is full; applied writes wait in memory and in the log", "error", err)
	}
	return err
}

// finish leaves the file such that the next start needs nothing from the journal.
func (f *flusher) finish() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	err := f.flush(f.engine.limits.grace)
	if err == nil {
		f.checkpointDue.Store(true)
		err = f.flush(f.engine.limits.grace)
	}
	if isFull(err) { // The logs still hold it all.
		return nil
	}
	return err
}

func (f *flusher) writeAll(grace time.Duration) error {
	e, before := f.engine, f.engine.file.txid
	checkpointed := f.checkpointDue.Swap(false)
	var checkpointErr error
	if checkpointed {
		// With little room, a flush may fit where a checkpoint does not, and shortens the next one.
		if checkpointErr = f.checkpoint(); checkpointErr != nil {
			if f.checkpointDue.Store(true); !isFull(checkpointErr) {
				return checkpointErr
			}
		}
	}
	h, awaited := f.take(grace)
	if f.deletes.anyDue(h) || f.taken.serial > 0 {
		if err := f.writeState(f.purgeLimit(f.deletes.nextPurge(h))); err != nil {
			return err
		}
		if f.deletes.anyDue(h) {
			f.urgent.Ring()
		}
	}
	// A commit is settled once another follows it. Under load the next flush does that, so an empty
	// commit is made only if someone is waiting or the store is idle.
	hurried := f.newest.sequence > 0 || awaited > e.settled
	if !f.newest.empty() && (hurried || e.file.txid == before) {
		if err := f.commit(stateBatch{}, progress{}); err != nil {
			return err
		}
	}
	return checkpointErr
}

// purgeLimit returns how many records the next commit should purge. Deleting also needs free
// pages, so on a full disk the limit starts small and grows as pages are freed.
func (f *flusher) purgeLimit(due []location) int {
	if len(due) == 0 {
		return 0
	}
	total, used := f.engine.file.sizes()
	free := f.engine.dir.free(f.engine.disk) + max(f.engine.dir.allocated(storeName)-total, 0)
	return purgeCount(f.engine.file.snapshot, due, int(min((free+total-used)/8, purgeBytes)))
}

func (f *flusher) checkpoint() error {
	var entryBytes uint64
	for _, r := range f.engine.Replicas() {
		entryBytes += r.LogBytes(0)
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

// take adds the backlog to what the next state commit writes. It returns what
// that commit may purge, and the serial number that a Flush waits for.
func (f *flusher) take(grace time.Duration) (horizon, uint64) {
	e, now := f.engine, time.Now()
	e.mu.Lock()
	b, pending, serial, awaited := e.backlog, e.pending.all(), e.serial, e.awaited
	e.backlog = backlog{}
	h := horizon{serial: e.oldestPin(now), time: now.Add(-grace)}
	stored := make(map[*Replica]*wire.StoredRange, len(b.ranges))
	for _, r := range b.ranges {
		stored[r] = r.stored()
	}
	e.mu.Unlock()
	if b.ranges == nil {
		return h, awaited
	}
	f.taken.serial = serial
	f.takenBytes += b.bytes
	for r, state := range stored {
		f.takenRanges[r.rangeID] = rangeWrite(r.rangeID, state)
		if state != nil {
			f.taken.applied[r.log] = state.State.AppliedIndex
		}
	}
	for _, changes := range pending[len(f.changes):] {
		for _, c := range changes {
			if c.live {
				f.deletes.cancel(c.at)
			} else {
				f.deletes.schedule(c.at, serial, now)
			}
		}
	}
	f.changes = pending
	return h, awaited
}

func rangeWrite(id wire.RangeID, state *wire.StoredRange) write {
	key := diskKey(rangePrefix, uint64(id))
	if state == nil {
		return write{key: key}
	}
	return checksummedRow(key, marshal(state))
}

// manifestOf sums the checksums of all range states, so that a lost state is not mistaken for a deleted one.
func manifestOf(ranges map[wire.RangeID]write) (sum uint64) {
	for _, w := range ranges {
		sum += le.Uint64(w.value)
	}
	return sum
}

func (f *flusher) writeState(purged int) error {
	e := f.engine
	var b stateBatch
	for id, w := range f.takenRanges {
		if b = append(b, w); w.value == nil {
			delete(f.ranges, id)
		} else {
			f.ranges[id] = w
		}
	}
	b = append(f.deletes.plan(b, purged), numberRow(manifestPrefix, manifestOf(f.ranges)))
	if f.taken.serial > 0 {
		b = append(b, numberRow(serialPrefix, f.taken.serial))
	}
	if err := f.commit(appendRecords(b, f.changes), f.taken); err != nil {
		return err
	}
	f.deletes.committed(purged)
	e.pending.drop(len(f.changes))
	e.mu.Lock()
	e.unflushed -= f.takenBytes
	e.mu.Unlock()
	e.committed.Raise()
	f.resetTaken()
	e.preallocate()
	return nil
}

// appendRecords adds to b a write for each record that the changes carry.
func appendRecords(b stateBatch, batches [][]change) stateBatch {
	n := 0
	for _, changes := range batches {
		for _, c := range changes {
			if c.record != nil {
				n++
			}
		}
	}
	b, keys := slices.Grow(b, n), make([]byte, 0, n*locationSize)
	for _, changes := range batches {
		for _, c := range changes {
			if c.record != nil {
				keys = c.at.appendTo(keys)
				b = append(b, write{keys[len(keys)-locationSize:], c.record})
			}
		}
	}
	return b
}

func (f *flusher) resetTaken() {
	f.taken, f.takenRanges = progress{applied: map[*raftLog]uint64{}}, map[wire.RangeID]write{}
	f.takenBytes, f.changes = 0, nil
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

// markAllDirty makes the next flush rewrite all range states, delete lists and logs, since a
// salvage may have lost some.
func (f *flusher) markAllDirty() {
	taken := f.takenRanges
	f.takenRanges = maps.Clone(f.ranges)
	maps.Copy(f.takenRanges, taken)
	f.deletes.setDirty(true)
	f.checkpointDue.Store(true)
	f.engine.mu.Lock()
	f.engine.enqueue(nil)
	f.engine.mu.Unlock()
}
