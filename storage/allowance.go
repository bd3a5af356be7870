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
	// RecordCost is the most disk that a byte of a record takes, since a page may be half empty.
	RecordCost = 2
	// LogCost is the same for a byte of log, which is also written to the journal and to a checkpoint.
	LogCost = RecordCost + 2

	// unlimited leaves room to add and subtract.
	unlimited = math.MaxInt64 / 2
	// smallPull is what a pull may add on any disk, so that a full node is still repaired.
	smallPull = 1 << 20
	// remeasure is long enough for whoever sets the allowance to see what a flush has changed.
	remeasure = 300 * time.Millisecond
	// maxPreallocated covers what can be on its way to the file when the disk fills up.
	maxPreallocated = 256 << 20
)

// ErrNoRoom refuses a pull that would use up the room which the store needs to go on (K2).
var ErrNoRoom = errors.New("the disk has no room for the replica")

// Allowance returns how many more bytes of disk the log and pulls may take (K2).
// Every such write lowers it at once, so it is never out of date in the way that
// a measurement is. It has no limit until Allow is called.
func (s *Engine) Allowance() int64 { return s.allowance.Load() }

// Allow adds to the Allowance, or with a negative number takes from it.
func (s *Engine) Allow(bytes int64) { s.allowance.Add(bytes) }

// RequestCheckpoint has the entries that the logs have dropped removed from the file soon.
func (s *Engine) RequestCheckpoint() { s.flusher.requestCheckpoint() }

// Fits returns ErrNoRoom if the stage cannot grow to hold so many bytes of records.
func (st *Stage) Fits(recordBytes int64) error {
	// An eighth is for keys and pages. If that is too little, Add finds out.
	need := (recordBytes - st.base.Totals().Bytes) * 9 / 8
	if lack := need - st.replica.store.Allowance(); need > smallPull && lack > 0 {
		return st.replica.refusal(fmt.Errorf("%w: it needs %s more", ErrNoRoom, humanize.IBytes(uint64(lack))))
	}
	return nil
}

// charge takes a record from the allowance, or returns ErrNoRoom.
func (st *Stage) charge(ctx context.Context, record Record) error {
	s := st.replica.store
	if st.added += int64(len(record)); st.added > smallPull && s.Allowance() < 0 {
		// What is unflushed counts for more than it will take.
		if err := s.Flush(ctx); err != nil {
			return err
		}
		if !wait.Sleep(ctx, remeasure) {
			return ctx.Err()
		}
		if s.Allowance() < 0 {
			return st.replica.refusal(fmt.Errorf("%w: it needs more than the %s that fitted", ErrNoRoom, humanize.IBytes(uint64(st.added))))
		}
	}
	s.Allow(-RecordCost * int64(len(record)))
	return nil
}

// preallocate takes room from the file system ahead of need. If another program
// fills the disk, the writes under way still fit, and so do the deletes after them.
func (s *Engine) preallocate() {
	size := int64(len(s.file.data))
	want, have := min(size/2, maxPreallocated), s.dir.allocated(storeName)-size
	if want < journalStep || have >= want/2 {
		return
	}
	if want = min(want, (s.dir.free(s.disk)+have)/4); have < want/2 {
		_ = preallocate(s.file.path, size, want) // Not every file system can, and the store works without.
	}
}
