package headroom

import (
	"log/slog"
	"strings"
	"testing"

	"github.com/flotilla-kv/flotilla/storage"
)

const mib, gib = 1 << 20, 1 << 30

func TestDiskShortage(t *testing.T) {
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
		"writes on their way":        {storage.Usage{DiskFree: 60 * mib, Pending: 40 * mib}, false, "20 MiB of disk"},
		"entries that will go":       {storage.Usage{DiskFree: mib, FileSize: 40 * mib, InUse: 40 * mib, Checkpointed: 30 * mib}, false, ""},
		"a copy that will go":        {storage.Usage{DiskFree: mib, Copy: 40 * mib}, false, ""},
		"many keys to delete":        {storage.Usage{DiskFree: 60 * mib, Tombstones: 40 * mib}, false, "free 10 MiB more"},
		"index pages to be written":  {storage.Usage{DiskFree: 60 * mib, DirtyPages: 40 * mib}, false, "20 MiB of disk"},
	} {
		if got := diskShortage(tc.usage, tc.wasFull).Reason; (got == "") != (tc.want == "") || !strings.Contains(got, tc.want) {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}

// TestLeaseShortage guards K4.
func TestLeaseShortage(t *testing.T) {
	for _, tc := range []struct {
		count          int
		wasShort, want bool
	}{{1000, false, false}, {1001, false, true}, {901, true, true}, {900, true, false}} {
		if got := leaseShortage(tc.count, 1000*leaseBytes, tc.wasShort); (got.Of != "") != tc.want {
			t.Errorf("%+v: got %q", tc, got.Reason)
		}
	}
}

// gauge is a store whose measurements the test sets.
type gauge struct {
	usage     storage.Usage
	trouble   storage.Trouble
	allowance int64
}

func (s *gauge) Usage() storage.Usage     { return s.usage }
func (s *gauge) Trouble() storage.Trouble { return s.trouble }
func (s *gauge) Allowance() int64         { return s.allowance }
func (s *gauge) Allow(bytes int64)        { s.allowance += bytes }
func (s *gauge) RequestCheckpoint()       {}

func TestGuardOverTime(t *testing.T) {
	roomy := storage.Usage{DiskFree: 200 * mib}
	scattered := storage.Usage{DiskFree: 8 * mib, FileSize: 200 * mib, InUse: 100 * mib}
	// Changed index pages may wait for ever on an idle store, so they are not writes under way.
	scattered.DirtyPages = 4 * mib
	fitting := scattered
	fitting.FittingRuns = 90 * mib
	store := &gauge{usage: roomy}
	g := New(store, Leases{Count: func() int { return 0 }}, slog.New(slog.DiscardHandler))
	for _, step := range []struct {
		what       string
		usage      storage.Usage
		trouble    storage.TroubleKind
		checks     int
		full, open bool
	}{
		{"writes under way close the window", storage.Usage{DiskFree: 200 * mib, Pending: 80 * mib, Log: 80 * mib}, storage.NoTrouble, 100, false, false},
		{"until they are written", roomy, storage.NoTrouble, 1, false, true},
		{"a salvage holds up nobody", storage.Usage{Pending: gib}, storage.Salvaging, 100, false, true},
		{"a refused write counts at once", roomy, storage.DiskFull, 1, true, true},
		{"room must last", roomy, storage.NoTrouble, stableChecks - 1, true, true},
		{"and then counts", roomy, storage.NoTrouble, 1, false, true},
		{"scattered pages close the window", scattered, storage.NoTrouble, 1, false, false},
		{"and in the end make the node full", scattered, storage.NoTrouble, stableChecks, true, false},
		{"and keep it so", scattered, storage.NoTrouble, 100, true, false},
		{"unless the writes fit them", fitting, storage.NoTrouble, stableChecks, false, true},
	} {
		store.usage, store.trouble.Kind = step.usage, step.trouble
		for range step.checks {
			g.check()
		}
		if full, window := g.Admits(); full != step.full || (window > 0) != step.open {
			t.Fatalf("%s: full is %v, and the window %d", step.what, full, window)
		}
	}
}
