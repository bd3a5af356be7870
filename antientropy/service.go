// Package antientropy finds damaged, diverged and lagging replicas, and brings
// them back by moving only what differs.
//
// Three things find damage: the checksum on every read, a paced scrub, and a
// comparison of roots that gossip sets off. A damaged record is mended from any
// copy. A wrong or lagging replica pulls the difference from a sound one.
//
// Invariants:
//
//  1. A replica judges only itself, and only by roots at one index (A3).
//  2. Repair has a direction: a sound replica is never overwritten, and one whose
//     root is in dispute is not copied (A4).
//  3. Nothing is installed before it is proved: a record by its digest, a pulled
//     state by its root, and a replica's own state by its count and sum (A6, A7).
//  4. A record that no replica can read is kept as it is, and tried again (K1).
package antientropy

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/flotilla-kv/flotilla/antientropy/gossip"
	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// maxJobs limits the repairs, comparisons and checks that run at once.
	maxJobs = 4
	// reviewInterval is the mean time between looks for work.
	reviewInterval = 200 * time.Millisecond
	// reviewPerReplica is added for each replica, so that many idle ones cost little.
	reviewPerReplica = time.Millisecond
	// retryInterval is the mean time between attempts at a repair or a dispute.
	retryInterval = 500 * time.Millisecond
	// askTimeout bounds a question whose answer takes no reading to speak of.
	askTimeout = 5 * time.Second
	// minRate lets a pull's calls be answered before they time out.
	minRate = batchBytes
)

// Peer is the Service of a store, which may be this one.
type Peer interface {
	Open(context.Context, *wire.PullOpen) (*wire.PullOffer, error)
	Nodes(context.Context, *wire.PullNodes) (*wire.PullNodes, error)
	Versions(context.Context, *wire.PullWants) (*wire.PullHistories, error)
	Release(context.Context, *wire.PullRelease) (*wire.ReconcileDone, error)
	Fetch(context.Context, *wire.FetchRequest) (*wire.FetchResponse, error)
	Root(context.Context, *wire.RootRequest) (*wire.RootResponse, error)
	Check(context.Context, *wire.CheckRequest) (*wire.CheckResponse, error)
	Inspect(context.Context, *wire.RootRequest) (*wire.ReplicaVerdict, error)
}

// Options are the parts of a node that a Service works with.
type Options struct {
	Store *raftstore.Store
	// Peers returns another store's Service. Its calls fail while the store is unreachable.
	Peers  func(wire.StoreID) Peer
	Gossip gossip.Network
	Config config.Repair
	Log    *slog.Logger
}

// Service is one store's anti-entropy. It answers peers and storage from the
// start, and looks for work of its own during Run.
type Service struct {
	opts   Options
	store  *raftstore.Store
	log    *slog.Logger
	gossip *gossip.Gossip
	// pace is shared by all bulk reading: for peers' pulls, and for scrubs.
	pace   *rate.Limiter
	pins   pins
	claims atomic.Pointer[claims]
	ledger ledger

	// scrubSoon brings the next scrub forward.
	scrubSoon  wait.Bell
	unreadable unreadables
	lostLines  rate.Sometimes

	mu     sync.Mutex
	ranges map[wire.RangeID]*rangeCare
}

// rangeCare is what is pending for one local replica. Service.mu guards it.
type rangeCare struct {
	busy      bool // a job is running
	notBefore time.Time

	// suspect is an index at which another store has announced a different root, or 0.
	suspect uint64
	// arbitrationDue is when a replica that is behind the log may next try to decide the others' dispute.
	arbitrationDue time.Time
	// majority is the stores that outvoted the replica.
	majority []wire.StoreID

	// failingSince and failure describe a repair that does not succeed.
	failingSince time.Time
	failure      string

	// checked is the index that needs no further check entry.
	checked  uint64
	checkDue time.Time
}

// New returns the service of a store.
func New(opts Options) *Service {
	s := &Service{
		opts:      opts,
		store:     opts.Store,
		log:       opts.Log,
		pace:      rate.NewLimiter(rate.Limit(max(opts.Config.Rate, minRate)), batchBytes),
		ledger:    ledger{log: opts.Log, mendLines: rate.Sometimes{First: 20, Interval: time.Second}},
		scrubSoon: wait.NewBell(),
		lostLines: rate.Sometimes{First: 20, Interval: time.Second},
		ranges:    map[wire.RangeID]*rangeCare{},
	}
	s.claims.Store(&claims{})
	s.gossip = gossip.New(s.store.ID(), opts.Gossip, listener{s}, opts.Log)
	return s
}

// Gossip returns the store's part in the gossip, for the peer network to serve.
func (s *Service) Gossip() *gossip.Gossip { return s.gossip }

// Run gossips, scrubs, compares and repairs until ctx ends.
func (s *Service) Run(ctx context.Context) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	tasks.Go(func() {
		if err := s.gossip.Run(ctx); err != nil {
			s.log.Error("gossip has stopped", "error", err)
		}
	})
	tasks.Go(func() { s.announce(ctx) })
	tasks.Go(func() { s.keepScrubbing(ctx) })
	tasks.Go(func() { s.retryUnreadable(ctx) })

	jobs := make(chan struct{}, maxJobs)
	var replicas []*raftstore.Replica
	for wait.Sleep(ctx, jitter(reviewInterval+time.Duration(len(replicas))*reviewPerReplica)) {
		s.pins.expire()
		s.forgetDeleted()
		replicas = s.store.Replicas()
		for _, r := range replicas {
			job := s.nextJob(r)
			if job == nil {
				continue
			}
			jobs <- struct{}{} // Every job ends with ctx.
			tasks.Go(func() {
				job(ctx, r)
				s.care(r.RangeID(), func(c *rangeCare) { c.busy, c.notBefore = false, time.Now().Add(jitter(retryInterval)) })
				<-jobs
			})
		}
	}
}

// nextJob returns the most urgent work for a replica, or nil, and notes that it has begun.
func (s *Service) nextJob(r *raftstore.Replica) (job func(context.Context, *raftstore.Replica)) {
	view := r.Storage().View()
	if view == nil {
		return nil
	}
	now, applied, wrong := time.Now(), view.State().AppliedIndex, r.Storage().QuarantineCause() != ""
	s.care(r.RangeID(), func(c *rangeCare) {
		if c.busy || now.Before(c.notBefore) {
			return
		}
		if !wrong {
			c.majority, c.failure = nil, ""
		}
		if c.checkDue.IsZero() {
			c.checked, c.checkDue = applied, now.Add(jitter(s.opts.Config.CheckInterval))
		}
		switch {
		case wrong:
			c.suspect = 0
			job = s.repair
		case r.Leadership().Serving && applied != c.checked && now.After(c.checkDue):
			job = s.logCheck
		case c.suspect != 0 || r.Storage().Dispute() != nil:
			job = s.review
		}
		c.busy = job != nil
	})
	return job
}

// care calls use with a range's record, under the lock.
func (s *Service) care(id wire.RangeID, use func(*rangeCare)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ranges[id] == nil {
		s.ranges[id] = &rangeCare{}
	}
	use(s.ranges[id])
}

func (s *Service) forgetDeleted() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, c := range s.ranges {
		if !c.busy && s.store.Replica(id) == nil {
			delete(s.ranges, id)
		}
	}
}

func (s *Service) peer(store wire.StoreID) Peer {
	if store == s.store.ID() {
		return s
	}
	return s.opts.Peers(store)
}

// others returns the replicas of a range on other stores.
func (s *Service) others(desc *wire.Descriptor) (others []*wire.Replica) {
	for _, member := range desc.GetReplicas() {
		if member.Store() != s.store.ID() {
			others = append(others, member)
		}
	}
	return others
}

// soundView returns a replica's newest view, or nil if it has none or is wrong.
func soundView(r *storage.Replica) *storage.View {
	if r.QuarantineCause() != "" { // Asked first: a repair replaces the view, and then clears this.
		return nil
	}
	return r.View()
}

// spend waits until the limiter allows that many bytes.
func spend(ctx context.Context, limiter *rate.Limiter, bytes int) error {
	for ; bytes > 0; bytes -= limiter.Burst() {
		if err := limiter.WaitN(ctx, min(bytes, limiter.Burst())); err != nil {
			return err
		}
	}
	return nil
}

// jitter spreads a duration by a quarter either way, so that stores do not act in step.
func jitter(d time.Duration) time.Duration { return d - d/4 + rand.N(d/2+1) }
