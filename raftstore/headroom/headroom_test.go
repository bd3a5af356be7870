package headroom

import (
	"strings"
	"testing"

	"github.com/flotilla-kv/flotilla/raftstore/storage"
)

func TestShortage(t *testing.T) {
	const mib, gib = 1 << 20, 1 << 30
	for name, tc := range map[string]struct {
		usage   storage.Usage
		wasFull bool
		want    string
	}{
		"a small disk with room":     {storage.Usage{DiskFree: 60 * mib}, false, ""},
		"a small disk, nearly full":  {storage.Usage{DiskFree: 20 * mib, FileSize: 40 * mib, InUse: 40 * mib}, false, "20 MiB of disk"},
		"a large disk, nearly full":  {storage.Usage{DiskFree: 900 * mib, FileSize: 99 * gib, InUse: 99 * gib}, false, "900 MiB of disk"},
		"room inside the file":       {storage.Usage{DiskFree: mib, FileSize: 99 * gib, InUse: 50 * gib}, true, ""},
		"just above the reserve":     {storage.Usage{DiskFree: 25 * mib}, false, ""},
		"and coming back from below": {storage.Usage{DiskFree: 25 * mib}, true, "25 MiB of disk"},
		"a large index":              {storage.Usage{DiskFree: gib, IndexBytes: 2 * gib}, false, "2.0 GiB of 4.0 GiB of memory"},
	} {
		if got := shortage(tc.usage, 4*gib, tc.wasFull); (got == "") != (tc.want == "") || !strings.Contains(got, tc.want) {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}
