// Package headroom decides when a node is too full to take more data.
//
// It speaks up while there is still room to log, apply and compact deletes, so
// that a full node can always be emptied. It takes its word back by itself.
package headroom

import (
	"context"
	"fmt"
	"log/slog"
	"math"
	"runtime/debug"
	"sync/atomic"
	"time"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/dustin/go-humanize"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/raftstore/storage"
)

const (
	checkInterval = 100 * time.Millisecond
	// An eighth of the room that the store could have is kept free, within these bounds.
	minReserve = 24 << 20
	maxReserve = 1 << 30
	// indexShare leaves memory for the collector's slack, the log and replies.
	indexShare = 0.45
	// margin is how far below a limit a full node must get, so that it does not flap.
	margin = 0.1
)

// Guard watches one store.
type Guard struct {
	usage  func() storage.Usage
	memory int64
	log    *slog.Logger
	full   atomic.Bool
}

// New returns a guard for a node that may use so many bytes of memory.
func New(usage func() storage.Usage, memory int64, log *slog.Logger) *Guard {
	g := &Guard{usage: usage, memory: memory, log: log}
	g.check()
	return g
}

// Full reports whether writes that add data to this node must be refused.
func (g *Guard) Full() bool { return g.full.Load() }

// Run keeps Full up to date until ctx ends.
func (g *Guard) Run(ctx context.Context) {
	for wait.Sleep(ctx, checkInterval) {
		g.check()
	}
}

func (g *Guard) check() {
	reason := shortage(g.usage(), g.memory, g.Full())
	switch full := reason != ""; {
	case g.full.Swap(full) == full:
	case full:
		g.log.Error("refusing writes that add data; delete and compact, or give the node more room", "because", reason)
	default:
		g.log.Info("there is room for writes again")
	}
}

// shortage says what the node is short of, or returns "".
func shortage(u storage.Usage, memory int64, wasFull bool) string {
	reserve := float64(min(max((u.DiskFree+u.FileSize)/8, minReserve), maxReserve))
	indexLimit := indexShare * float64(memory)
	if wasFull {
		reserve, indexLimit = reserve*(1+margin), indexLimit*(1-margin)
	}
	// Free pages inside the file count, so compacting is enough without a Defragment.
	if room := max(u.DiskFree+u.FileSize-u.InUse, 0); float64(room) < reserve {
		return fmt.Sprintf("%s of disk is left", humanize.IBytes(uint64(room)))
	}
	if float64(u.IndexBytes) > indexLimit {
		return fmt.Sprintf("the key index takes %s of %s of memory", humanize.IBytes(uint64(u.IndexBytes)), humanize.IBytes(uint64(memory)))
	}
	return ""
}

// MemoryLimit returns the lower of GOMEMLIMIT and what the container, or else the machine, has.
func MemoryLimit() int64 {
	limit := debug.SetMemoryLimit(-1)
	if system, err := memlimit.ApplyFallback(memlimit.FromCgroup, memlimit.FromSystem)(); err == nil {
		limit = min(limit, int64(min(system, math.MaxInt64)))
	}
	return limit
}
