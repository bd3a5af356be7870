// Package antientropy finds damaged, diverged and lagging replicas, and repairs
// them by copying only what differs.
//
// Each job has its own type, and a repair passes through them in one direction:
//
//   - A damaged record is found by any read or by the scrubber. The ReadRepairer
//     fetches it from another replica.
//   - A diverged replica is found by the announcer, which gossips roots. The
//     comparer quarantines it if it is outvoted. The replicaRepairer then has the
//     Puller copy the difference from the pullSource of another store.
//   - A replica that is behind its leader's log goes straight to the Puller.
//
// The scheduler starts the work on each replica, and the repairLog records it.
//
// Invariants:
//
//  1. A replica judges only itself, and only by roots at one index (A3).
//  2. Repair has a direction: a sound replica is never overwritten, and one whose
//     root is in dispute is not copied (A4).
//  3. Nothing is installed before it is checked: a record by its digest, a pulled
//     state by its root, and a backfilled state by its count and sum (A6, A7).
//  4. A record that no replica can read is kept as it is, and tried again (K1).
package antientropy

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/flotilla-kv/flotilla/antientropy/gossip"
	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/wire"
)

// Options are the parts of a node that a Service works with.
type Options struct {
	Store *raftstore.Store
	// Peers returns a client for another store. Its calls fail while the store is unreachable.
	Peers  func(wire.StoreID) wire.ReconcileClient
	Gossip gossip.Network
	Config config.Repair
	Log    *slog.Logger
}

// Service is one store's anti-entropy. Its exported parts work from the start;
// the background work happens during Run.
type Service struct {
	Server   wire.ReconcileServer // answers other stores
	Reads    *ReadRepairer
	Puller   *Puller
	Verifier *Verifier

	gossip     *gossip.Gossip
	announcer  *announcer
	scrubber   *scrubber
	scheduler  *scheduler
	repairer   *replicaRepairer
	repairs    *repairLog
	unreadable *unreadableSet
	log        *slog.Logger
}

// New returns the service of a store.
func New(opts Options) *Service {
	store, log := opts.Store, opts.Log
	peers := peers{self: store.ID(), client: opts.Peers}
	repairs := &repairLog{log: log, readRepairLines: rate.Sometimes{First: 20, Interval: time.Second}}
	unreadable := &unreadableSet{store: store, records: map[uint64]unreadableRecord{}}
	scrubSoon := wait.NewBell()
	// Pulls and verifies share the rate. At less than a batch a second, a pull's calls could time out.
	limiter := rate.NewLimiter(rate.Limit(max(opts.Config.Rate, batchBytes)), batchBytes)

	reads := &ReadRepairer{
		store: store, peers: peers, unreadable: unreadable, repairs: repairs, scrubSoon: scrubSoon,
		log: log, lostLines: rate.Sometimes{First: 20, Interval: time.Second},
	}
	scrubber := &scrubber{store: store, reads: reads, repairs: repairs, interval: opts.Config.ScrubInterval, limiter: limiter, soon: scrubSoon, log: log}
	source := &pullSource{store: store, reads: reads, limiter: limiter}
	puller := &Puller{peers: peers, repairs: repairs, scrubSoon: scrubSoon, log: log}
	repairer := &replicaRepairer{store: store, peers: peers, reads: reads, puller: puller, scrubSoon: scrubSoon, log: log}
	comparer := &comparer{store: store, peers: peers, repairer: repairer, log: log}
	checker := &checker{store: store, interval: opts.Config.CheckInterval, log: log}
	announcer := &announcer{store: store, comparer: comparer}
	verifier := &Verifier{store: store, peers: peers, checker: checker, comparer: comparer, scrubber: scrubber, unreadable: unreadable, scanning: make(chan struct{}, 1)}
	return &Service{
		Reads: reads, Puller: puller, Verifier: verifier,
		Server:    server{pullSource: source, ReadRepairer: reads, comparer: comparer, checker: checker, Verifier: verifier},
		gossip:    gossip.New(store.ID(), opts.Gossip, announcer, log),
		scheduler: &scheduler{store: store, checker: checker, comparer: comparer, repairer: repairer, puller: puller, pins: &source.pins},
		announcer: announcer, scrubber: scrubber, repairer: repairer, repairs: repairs, unreadable: unreadable, log: log,
	}
}

// server gathers the parts that answer other stores.
type server struct {
	wire.UnsafeReconcileServer
	*pullSource   // Open, Nodes, Versions, Release
	*ReadRepairer // Fetch
	*comparer     // Root
	*checker      // Check
	*Verifier     // Inspect
}

// Gossip returns the store's part in the gossip, for the peer network to serve.
func (s *Service) Gossip() *gossip.Gossip { return s.gossip }

// Run gossips, scrubs, compares and repairs until ctx ends.
func (s *Service) Run(ctx context.Context) {
	var tasks sync.WaitGroup
	tasks.Go(func() { s.announcer.run(ctx) })
	tasks.Go(func() { s.scrubber.run(ctx) })
	tasks.Go(func() { s.Reads.retryUnreadable(ctx) })
	tasks.Go(func() { s.scheduler.run(ctx) })
	if err := s.gossip.Run(ctx); err != nil {
		s.log.Error("gossip has stopped", "error", err)
	}
	tasks.Wait()
}

// Report says what this store is repairing, has repaired, and cannot repair.
func (s *Service) Report() *wire.RepairReport {
	report := s.repairs.report()
	// This is read before the lost keys, so that a scrub which ends in between cannot hide both.
	report.ScrubDue = s.scrubber.store.Storage().ScrubDue()
	report.RangeAlarms = s.repairer.alarms()
	report.LostKeys, report.LostKeyCount, report.LostKeysByRange = s.unreadable.lostKeys()
	report.LostHistoryByRange = s.unreadable.lostHistory()
	return report
}

// Alarmed reports whether a replica is quarantined and cannot be repaired, or is in dispute.
func (s *Service) Alarmed() bool { return len(s.repairer.alarms()) > 0 }

// RangesWithUnreadableKeys returns the ranges in which some key's current value is damaged here, and no other replica has supplied it.
func (s *Service) RangesWithUnreadableKeys() map[wire.RangeID]bool { return s.unreadable.ranges() }
