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
	// mendRun is how long mended records are counted as one repair.
	mendRun = time.Minute
	// alarmAfter gives peers that are only starting time to answer before a failed repair is an alarm.
	alarmAfter = 5 * time.Second
)

// Report says what this store is repairing, has repaired, and cannot repair.
func (s *Service) Report() *wire.RepairReport {
	report := s.ledger.report()
	report.RangeAlarms = s.alarms()
	for _, store := range s.gossip.Alive() {
		report.AliveStores = append(report.AliveStores, uint64(store))
	}
	s.reportLostKeys(report)
	return report
}

// Alarmed reports whether a replica is wrong and cannot be repaired, or is in a
// dispute that no majority settles. It clears itself with the cause.
func (s *Service) Alarmed() bool { return len(s.alarms()) > 0 }

func (s *Service) alarms() map[uint64]*wire.RangeAlarm {
	alarms := map[uint64]*wire.RangeAlarm{}
	for _, r := range s.store.Replicas() {
		if dispute := r.Storage().Dispute(); dispute != nil {
			alarms[uint64(r.RangeID())] = &wire.RangeAlarm{Kind: wire.RangeAlarm_DISPUTE, Cause: dispute.Cause}
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, c := range s.ranges {
		if c.failure != "" && time.Since(c.failingSince) > alarmAfter {
			alarms[uint64(id)] = &wire.RangeAlarm{Kind: wire.RangeAlarm_UNREPAIRED, Cause: c.failure}
		}
	}
	return alarms
}

// progress is a pull that is under way.
type progress struct {
	kind    wire.Repair_Kind
	rangeID wire.RangeID
	reason  string
	source  wire.StoreID // zero for several
	started time.Time
	// firstCopy is a new replica's pull, which repairs nothing.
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

// ledger records repairs, for the log and for Report.
type ledger struct {
	log       *slog.Logger
	mendLines rate.Sometimes

	mu      sync.Mutex
	running []*progress
	past    wire.RepairReport
}

func (l *ledger) begin(target *storage.Replica, source wire.StoreID) *progress {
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

func (l *ledger) end(p *progress, succeeded bool) {
	r := p.snapshot()
	if p.firstCopy {
		if succeeded {
			l.log.Info("copied a range to this node", "range", p.rangeID, "source", p.source, "records", r.Records, "bytes", r.Bytes,
				"took", time.Since(p.started).Round(time.Millisecond))
		}
		return
	}
	if succeeded {
		source := p.source.String()
		if p.source == 0 {
			source = "all other replicas"
		}
		l.log.Info("pulled the difference", "range", p.rangeID, "reason", p.reason, "source", source,
			"records", r.Records, "removed", r.Removed, "bytes", r.Bytes, "comparisons", r.Comparisons,
			"took", time.Since(p.started).Round(time.Millisecond))
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.running = slices.DeleteFunc(l.running, func(other *progress) bool { return other == p })
	if succeeded {
		l.remember(r)
	}
	if succeeded && p.kind == wire.Repair_REPLACE {
		l.past.ReplacedReplicas++
	}
}

func (l *ledger) remember(r *wire.Repair) {
	l.past.Recent = slices.Insert(l.past.Recent[:min(len(l.past.Recent), keptRepairs-1)], 0, r)
}

func (l *ledger) pulling(id wire.RangeID) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.ContainsFunc(l.running, func(p *progress) bool { return p.rangeID == id })
}

// mended notes one record. Those of one range and source that come close together make one repair.
func (l *ledger) mended(id wire.RangeID, source wire.StoreID, record string, size int) {
	l.mu.Lock()
	i := slices.IndexFunc(l.past.Recent, func(r *wire.Repair) bool {
		return r.Kind == wire.Repair_MEND && r.RangeId == uint64(id) && r.SourceStore == uint64(source) &&
			time.Since(time.Unix(r.StartedAt, 0)) < mendRun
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
	l.past.MendedRecords++
	total := l.past.MendedRecords
	l.mu.Unlock()
	l.mendLines.Do(func() {
		l.log.Warn("mended a damaged record", "range", id, "record", record, "source", source, "bytes", size, "mended_so_far", total)
	})
}

func (l *ledger) scrubbed() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.past.ScrubbedAt = time.Now().Unix()
}

func (l *ledger) report() *wire.RepairReport {
	l.mu.Lock()
	defer l.mu.Unlock()
	report := proto.CloneOf(&l.past)
	for _, p := range l.running {
		report.Running = append(report.Running, p.snapshot())
	}
	return report
}
