package storage

import (
	"errors"
	"io/fs"
	"os"
	"testing"

	"github.com/flotilla-kv/flotilla/internal/must"
)

// TestFailedCopyLeavesNothing guards K2: nothing in set-aside/ is ever deleted, so a part of a copy would hold its room for good.
func TestFailedCopyLeavesNothing(t *testing.T) {
	t.Parallel()
	// A directory can be neither linked nor read.
	unreadable, folder := t.TempDir(), t.TempDir()
	if err := linkOrCopy(unreadable, folder+"/copy"); err == nil || exists(folder, "copy") {
		t.Fatalf("got %v, and the copy exists: %v", err, exists(folder, "copy"))
	}
}

// TestInterruptedSetAsideLosesNoChunk guards A8: the start after a crash must not purge a chunk that the old log needs.
func TestInterruptedSetAsideLosesNoChunk(t *testing.T) {
	t.Parallel()
	for moves := 1; moves <= len(journalNames)+1; moves++ {
		dir, folder, data := t.TempDir(), t.TempDir(), []byte("puts")
		e, chunk := must.Get(Open(dir, Options{})), NewChunk(data)
		must.Get(e.Chunks().Stage(chunk, data))
		must.Succeed(t, e.Close())

		d, left := must.Get(lockDirectory(dir)), moves
		_ = d.transferStore(func(from, to string) error {
			if left--; left < 0 {
				return fs.ErrClosed
			}
			return os.Rename(from, to)
		}, folder)
		must.Succeed(t, d.unlock())
		e, err := Open(dir, Options{})
		if err == nil {
			must.Succeed(t, e.Close())
		}
		if !errors.Is(err, ErrUnreadable) || !exists(dir, chunk.String()) && !exists(folder, chunk.String()) {
			t.Fatalf("after %d moves the start gave %v, want an unreadable store whose chunk is kept", moves, err)
		}
	}
}
