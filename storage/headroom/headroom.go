// Package headroom decides when a node is too full to take more data.
//
// It reports a full node while there is still room to log, apply and compact deletes, so that the
// node can always be emptied, and clears the report when room returns. A burst of writes cannot
// overshoot: as the room shrinks, so does the window of writes that may be in flight (K2).
package headroom

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	checkInterval = 100 * time.Millisecond
	// stableChecks is how many checks in a row must agree. They outlast a flush or a checkpoint, whose brief use of disk must not count.
	stableChecks = 15
	// senders is how many nodes can fill a whole window each without touching the reserve.
	senders = 4
)

// Meter measures and limits the space that a store takes. *storage.Engine implements it.
type Meter interface {
	Usage() storage.Usage
	Trouble() storage.Trouble
	Allowance() int64
	Allow(bytes int64)
	RequestCheckpoint()
}

// Leases describes the lease table, the only one whose memory grows with what clients store (K4).
type Leases struct {
	Count  func() int
	Memory int64 // the bytes that they may take
}

// Guard watches one store.
type Guard struct {
	engine Meter
	leases Leases
	log    *slog.Logger
	last   atomic.Pointer[finding]
	// exhausted counts the consecutive checks that found no usable room, and recovered those that found no shortage.
	exhausted, recovered int
}

// finding is the outcome of one check.
type finding struct {
	shortage Shortage
	usage    storage.Usage
	room     room
	// heldWindow, unless zero, fixes the write window while the disk hangs or a salvage runs. The backlog that builds up meanwhile does not
	// mean that the disk is full, and must not slow other nodes.
	heldWindow int64
}

// New returns a guard for a store and its leases.
func New(engine Meter, leases Leases, log *slog.Logger) *Guard {
	g := &Guard{engine: engine, leases: leases, log: log}
	g.last.Store(&finding{})
	g.check()
	return g
}

// Full reports whether writes that add data to this node must be refused.
func (g *Guard) Full() bool { return g.last.Load().shortage.Of != "" }

// Shortage says why the node is Full.
func (g *Guard) Shortage() Shortage { return g.last.Load().shortage }

// Capacity returns what the node's data takes, and how much more it can take before it is Full.
func (g *Guard) Capacity() *wire.Capacity {
	last := g.last.Load()
	return &wire.Capacity{DiskUsed: last.usage.InUse, DiskRoom: max(last.room.free-last.room.reserve, 0)}
}

// Admits reports whether the node is Full, and its write window.
func (g *Guard) Admits() (full bool, window int64) { return g.Full(), g.writeWindow() }

// writeWindow returns how many bytes of data-adding writes each node may have in flight to this one.
func (g *Guard) writeWindow() int64 {
	last := g.last.Load()
	if last.heldWindow > 0 {
		return last.heldWindow
	}
	taken := last.room.spare - g.engine.Allowance()
	return max(min((last.room.open()-taken)/storage.LogCost, last.room.frame)/senders, 0)
}

// Run keeps the guard up to date until ctx ends.
func (g *Guard) Run(ctx context.Context) {
	for wait.Sleep(ctx, checkInterval) {
		g.check()
	}
}

func (g *Guard) check() {
	before, allowance := g.Shortage(), g.engine.Allowance()
	u, trouble := g.engine.Usage(), g.engine.Trouble()
	now := &finding{shortage: before, usage: u, room: roomOf(u)}
	// Adjust by the difference, so that writes during the measurement still count.
	g.engine.Allow(now.room.spare - allowance)
	if trouble.Kind == storage.Salvaging || trouble.Kind == storage.DiskHung {
		now.heldWindow = max(g.writeWindow(), largestWrite)
	} else {
		now.shortage = g.judge(u, trouble)
	}
	g.last.Store(now)
	if u.Pending < largestWrite && u.Checkpointed > u.Log+largestWrite {
		g.engine.RequestCheckpoint()
	}
	switch {
	case now.shortage.Of == before.Of:
	case now.shortage.Of != "":
		g.log.Error("refusing writes that add data; delete and compact, or give the node more room", "because", now.shortage.Reason)
	default:
		g.log.Info("there is room for writes again")
	}
}

// judge returns the shortage to report. It reports a lack of free space at once. Space that is too scattered to use, and the end of a
// shortage, must last for stableChecks.
func (g *Guard) judge(u storage.Usage, trouble storage.Trouble) Shortage {
	found := cmp.Or(
		diskShortage(u, g.Shortage().Of == Disk),
		leaseShortage(g.leases.Count(), g.leases.Memory, g.Shortage().Of == LeaseMemory),
	)
	if g.exhausted++; !roomOf(u).exhausted(u, g.Full()) {
		g.exhausted = 0
	}
	switch {
	case found.Of != "":
	case trouble.Kind == storage.DiskFull: // A quota does not show in the free space.
		found = Shortage{Disk, "the file system refuses writes for lack of space"}
	case g.exhausted >= stableChecks || g.exhausted > 0 && g.Full():
		found = Shortage{Disk, fmt.Sprintf("the file system has %s free, and the room inside the store's file is too scattered to use", size(u.DiskFree))}
	}
	if g.recovered++; found.Of != "" {
		g.recovered = 0
	} else if g.recovered < stableChecks {
		return g.Shortage()
	}
	return found
}
