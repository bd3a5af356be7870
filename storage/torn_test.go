package storage_test

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
)

// TestTornFrameIsKept guards K1: a last frame that looks torn may have been acknowledged, and damaged afterwards.
func TestTornFrameIsKept(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) { // No time passes, so no empty frame follows the write.
		n, r := bootstrapped(t, storage.OpenUnhurried)
		must.Succeed(t, n.wait(r, nil, entry(r.LastIndex()+1, 1, "damaged, and the rest")))
		n.crash()
		n.spoil("damaged", 0)
		n.restart()
		n.restart()
		if kept := n.setAside("journal.frame"); len(kept) != 1 || !bytes.Contains(kept[0], []byte("and the rest")) {
			t.Fatalf("set-aside/ holds %q", kept)
		}
		wantEqual(t, "HasSetAside", storage.HasSetAside(n.dir), false)
	})
}

func TestMovedDirectoryIsNotFull(t *testing.T) {
	t.Parallel()
	dir := filepath.Join(t.TempDir(), "data")
	store := must.Get(storage.Open(dir, storage.Options{}))
	must.Succeed(t, os.Rename(dir, dir+".moved"))
	wantEqual(t, "the disk has room", store.Usage().DiskFree > 0, true)
	must.Succeed(t, os.Rename(dir+".moved", dir))
	must.Succeed(t, store.Close())
}

// K2: a start must not let in writes that only the reserve could hold.
func TestScatteredPagesAreNoRoomForLargeValuesAfterAStart(t *testing.T) {
	t.Parallel()
	n, r := bootstrapped(t, storage.Open)
	must.Succeed(t, n.apply(r, "large", func(b *storage.Batch) {
		b.AppendVersion(kv("large"), make([]byte, 1<<20), func(mst.Version, bool) (mst.Version, bool) { return mst.Version{Rev: 2, Create: 2, Count: 1}, true })
	}))
	must.Succeed(t, n.Close())
	store := must.Get(storage.Open(n.dir, storage.Options{}))
	if n.Engine = nil; store.Usage().FileSize == store.Usage().InUse {
		t.Error("no page is free")
	}
	wantEqual(t, "the free pages that fit", store.Usage().FittingRuns, 0)
	must.Succeed(t, store.Close())
}
