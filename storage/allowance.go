package storage

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/flotilla-kv/flotilla/internal/wait"
)

const (
	// RecordCost is the most bytes of disk that one byte of a record takes, since a page may be half empty.
	RecordCost = 2
	// LogCost is RecordCost for one byte of a log entry, which is also written to the journal and to a checkpoint.
	LogCost = RecordCost + 2

	// unlimited is the initial allowance. It is far enough from overflow to add to and subtract from.
	unlimited = math.MaxInt64 / 2
	// smallPull is how much a stage may add even without allowance, so that a full node can be repaired.
	smallPull = 1 << 20
	// remeasure is long enough for the headroom guard to update the allowance after a flush.
	remeasure = 300 * time.Millisecond
	// maxPreallocated covers the writes that can be in flight when the disk fills up.
	maxPreallocated = 256 << 20
)

// ErrNoRoom refuses a pull that would use up the room which the store needs to go on (K2).
var ErrNoRoom = errors.New("the disk has no room for the replica")

// Allowance returns how many more bytes of disk the log and pulls may take (K2). Each such write lowers it at once, so it stays accurate
// between two measurements of the disk. It has no limit until Allow is called.
func (e *Engine) Allowance() int64 { return e.allowance.Load() }

// Allow adds to the Allowance, or with a negative number takes from it.
func (e *Engine) Allow(bytes int64) { e.allowance.Add(bytes) }

// RequestCheckpoint asks for a checkpoint soon, which removes truncated entries from the file.
func (e *Engine) RequestCheckpoint() { e.flusher.requestCheckpoint() }

// Fits returns ErrNoRoom if the disk lacks room for the stage to grow to recordBytes of records in all.
func (st *Stage) Fits(recordBytes int64) error {
	// The extra eighth is for bbolt's keys and pages. If the estimate is too low, Add returns ErrNoRoom later.
	need := (recordBytes - st.base.Totals().Bytes) * 9 / 8
	if lack := need - st.replica.engine.Allowance(); need > smallPull && lack > 0 {
		return st.replica.rangeError(fmt.Errorf("%w: it needs %s more", ErrNoRoom, humanize.IBytes(uint64(lack))))
	}
	return nil
}

// charge subtracts a record's cost from the allowance, or returns ErrNoRoom.
func (st *Stage) charge(ctx context.Context, record Record) error {
	e := st.replica.engine
	if st.added += int64(len(record)); st.added > smallPull && e.Allowance() < 0 {
		// The allowance overestimates unflushed data, so flush and let it be measured again.
		if err := e.Flush(ctx); err != nil {
			return err
		}
		if !wait.Sleep(ctx, remeasure) {
			return ctx.Err()
		}
		if e.Allowance() < 0 {
			return st.replica.rangeError(fmt.Errorf("%w: it needs more than the %s that fitted", ErrNoRoom, humanize.IBytes(uint64(st.added))))
		}
	}
	e.Allow(-RecordCost * int64(len(record)))
	return nil
}

// preallocate reserves disk for store.db to grow into. If another program fills the disk, the writes under way still fit, and so do the
// deletes after them.
func (e *Engine) preallocate() {
	size := int64(len(e.file.data))
	want, have := min(size/2, maxPreallocated), e.dir.allocated(storeName)-size
	if want < journalStep || have >= want/2 {
		return
	}
	if want = min(want, (e.dir.free(e.disk)+have)/4); have < want/2 {
		_ = preallocate(e.file.path, size, want) // Best effort: some file systems cannot preallocate.
	}
}
