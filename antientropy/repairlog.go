package antientropy

import (
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	keptRepairs = 32
	// Read repairs of one range from one source within readRepairWindow are reported as one repair.
	readRepairWindow = time.Minute
)

// progress is a pull that is under way.
type progress struct {
	kind    wire.Repair_Kind
	rangeID wire.RangeID
	reason  string
	source  wire.StoreID // zero for several
	started time.Time
	// firstCopy is true for a new replica's pull, which is not reported as a repair.
	firstCopy bool

	records, removed, bytes, comparisons atomic.Uint64
}

func (p *progress) snapshot() *wire.Repair {
	return &wire.Repair{
		Kind: p.kind, RangeId: uint64(p.rangeID), Reason: p.reason, SourceStore: uint64(p.source),
		Records: p.records.Load(), Removed: p.removed.Load(), Bytes: p.bytes.Load(), Comparisons: p.comparisons.Load(),
		StartedAt: p.started.Unix(), Milliseconds: uint64(time.Since(p.started).Milliseconds()),
	}
}

// repairLog records running and recent repairs, and writes their log lines.
type repairLog struct {
	log             *slog.Logger
	readRepairLines rate.Sometimes

	mu      sync.Mutex
	running []*progress
	past    wire.RepairReport
}

func (l *repairLog) begin(target *storage.Replica, source wire.StoreID) *progress {
	p := &progress{rangeID: target.RangeID(), reason: target.QuarantineCause(), source: source, started: time.Now()}
	switch {
	case p.reason != "":
		p.kind = wire.Repair_REPLACE
	case target.View() == nil:
		p.firstCopy = true
		return p
	default:
		p.reason = "the replica is behind its leader's log"
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.running = append(l.running, p)
	return p
}

func (l *repairLog) end(p *progress, succeeded bool) {
	r, took := p.snapshot(), time.Since(p.started).Round(time.Millisecond)
	l.mu.Lock()
	l.running = slices.DeleteFunc(l.running, func(other *progress) bool { return other == p })
	if succeeded && !p.firstCopy {
		l.remember(r)
	}
	if succeeded && p.kind == wire.Repair_REPLACE {
		l.past.ReplacedReplicas++
	}
	l.mu.Unlock()

	if succeeded && p.firstCopy {
		l.log.Info("copied a range to this node", "range", p.rangeID, "source", p.source, "records", r.Records, "bytes", r.Bytes, "took", took)
	} else if succeeded {
		source := p.source.String()
		if p.source == 0 {
			source = "all other replicas"
		}
		l.log.Info("pulled the difference", "range", p.rangeID, "reason", p.reason, "source", source,
			"records", r.Records, "removed", r.Removed, "bytes", r.Bytes, "comparisons", r.Comparisons, "took", took)
	}
}

func (l *repairLog) remember(r *wire.Repair) {
	l.past.Recent = slices.Insert(l.past.Recent[:min(len(l.past.Recent), keptRepairs-1)], 0, r)
}

func (l *repairLog) pulling(id wire.RangeID) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.ContainsFunc(l.running, func(p *progress) bool { return p.rangeID == id })
}

// readRepaired records the repair of one record.
func (l *repairLog) readRepaired(id wire.RangeID, source wire.StoreID, record string, size int) {
	l.mu.Lock()
	i := slices.IndexFunc(l.past.Recent, func(r *wire.Repair) bool {
		return r.Kind == wire.Repair_MEND && r.RangeId == uint64(id) && r.SourceStore == uint64(source) &&
			time.Since(time.Unix(r.StartedAt, 0)) < readRepairWindow
	})
	if i < 0 {
		i = 0
		l.remember(&wire.Repair{
			Kind: wire.Repair_MEND, RangeId: uint64(id), SourceStore: uint64(source),
			Reason: "damaged records, the first being " + record, StartedAt: time.Now().Unix(),
		})
	}
	l.past.Recent[i].Records++
	l.past.Recent[i].Bytes += uint64(size)
	l.past.RepairedRecords++
	total := l.past.RepairedRecords
	l.mu.Unlock()
	l.readRepairLines.Do(func() {
		l.log.Warn("repaired a damaged record", "range", id, "record", record, "source", source, "bytes", size, "repaired_so_far", total)
	})
}

func (l *repairLog) scrubbed() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.past.ScrubbedAt = time.Now().Unix()
}

func (l *repairLog) report() *wire.RepairReport {
	l.mu.Lock()
	defer l.mu.Unlock()
	report := proto.CloneOf(&l.past)
	for _, p := range l.running {
		report.Running = append(report.Running, p.snapshot())
	}
	return report
}
