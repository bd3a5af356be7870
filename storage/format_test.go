package storage_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/storagetest"
)

// TestOlderFormatIsRaisedFirst cuts the power at each step of the first start on format 1.
func TestOlderFormatIsRaisedFirst(t *testing.T) {
	t.Parallel()
	original, _ := filled(t)
	want := original.world()
	must.Succeed(t, errors.Join(original.DropIndex(), original.SetFormat(1)))
	original.crash()
	for steps, done := 0, false; !done; steps++ {
		n, disk := stopped(t, storage.OpenUnhurried, original.dir), new(storagetest.Disk)
		disk.CutPowerAfter(steps)
		if done = n.start(disk) == nil; !done {
			n.restart()
		}
		formats := storage.Formats(must.Get(os.ReadFile(filepath.Join(n.dir, "store.db"))))
		wantEqual(t, "the formats of both commits", fmt.Sprint(formats), "[2 2]")
		wantEqual(t, "state", n.world(), want)
	}
}
