package storage_test

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
)

// TestFileStopsGrowing overwrites and compacts the same keys without end. Flushes take single
// pages and checkpoints long runs, so the file grows for as long as the former break up the latter.
func TestFileStopsGrowing(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		n, r := bootstrapped(t, func(dir string, opts storage.Options) (*storage.Engine, error) {
			opts.JournalBytes = 1 << 20
			return storage.Open(dir, opts)
		})
		keys, logged := numbered("k", 1000), strings.Repeat("e", 300<<10)
		var peak int64
		for rev := int64(1); rev <= 200; rev++ {
			must.Succeed(t, n.apply(r, logged, func(b *storage.Batch) {
				for op, key := range keys {
					b.DropOldest(kv(key), 1)
					appendVersion(b, key, rev, op)
				}
			}))
			r.Truncate(r.LastIndex())
			time.Sleep(250 * time.Millisecond)
			peak = max(peak, n.Usage().InUse)
		}
		if size := n.Usage().FileSize; size > 2*peak {
			t.Errorf("the file has %d KiB, and never more than %d KiB were in use", size>>10, peak>>10)
		}
	})
}
