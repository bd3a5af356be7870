package keyspace

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/internal/quota"
	"github.com/flotilla-kv/flotilla/keyspace/auth"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// Options are what a Keyspace works with.
type Options struct {
	// Cluster returns zero until the node has joined one.
	Cluster func() wire.ClusterID
	Store   Store
	Peers   Peers
	// Retention is how long history is kept while this node leads range 1 (J3). Zero keeps it all.
	Retention time.Duration
	// Room, if set, limits the writes that add data to each store.
	Room Room
	Log  *slog.Logger
}

// Keyspace is the whole store as one node serves it. It is safe for concurrent use.
type Keyspace struct {
	cluster   func() wire.ClusterID
	self      wire.StoreID
	store     Store
	peers     Peers
	admission *admission
	log       *slog.Logger
	started   time.Time

	service  *service
	gate     *auth.Gate
	routes   routes
	clock    clockClient
	settings settings
	holds    holds
	// keyBudget and recordBudget bound the queues of all ranges together. They are
	// apart so that a flood of puts cannot keep leases from being renewed.
	keyBudget, recordBudget quota.Pool

	// shown is the highest revision that this node has shown in a reply, or read at.
	shown atomic.Int64
	// opened is closed once the cluster serves clients (J2), and settled once
	// this node may answer from its own state.
	opened, settled chan struct{}

	// couriers maps a wire.StoreID to its *courier.
	couriers sync.Map

	officeMu sync.Mutex
	// office is that of the last term in which this node led a clocked store.
	office *office

	ctx    context.Context
	cancel context.CancelFunc
	tasks  sync.WaitGroup
	// closing orders the start of a task before Close's wait.
	closing sync.RWMutex
}

// New starts a node's view of the store.
func New(options Options) *Keyspace {
	k := &Keyspace{
		cluster: options.Cluster,
		self:    options.Store.ID(),
		store:   options.Store,
		peers:   options.Peers,
		log:     options.Log,
		started: time.Now(),
		opened:  make(chan struct{}),
		settled: make(chan struct{}),
	}
	k.ctx, k.cancel = context.WithCancel(context.Background())
	k.service = &service{k: k, largeReads: make(chan struct{}, maxLargeReads)}
	k.keyBudget.Size, k.recordBudget.Size = budgetBytes, budgetBytes
	k.gate = auth.NewGate(k)
	k.settings.compacted.Store(-1)
	k.routes.init(k)
	k.admission = newAdmission(&k.routes, options.Room)
	k.clock.init(k)
	k.spawn(k.routes.followStore)
	k.spawn(k.clock.run)
	k.spawn(clockFollower{k}.followWrites)
	k.spawn(clockFollower{k}.followElections)
	k.spawn(k.settle)
	k.spawn(k.followSettings)
	k.spawn(k.resolveLocks)
	k.spawn(k.sweep)
	if options.Retention > 0 {
		k.spawn(func() { k.retain(options.Retention) })
	}
	return k
}

// Close fails the requests in progress, and waits for all background work to end.
func (k *Keyspace) Close() {
	k.closing.Lock()
	k.cancel()
	k.closing.Unlock()
	k.routes.close()
	k.tasks.Wait()
}

// Service returns what this node does for its peers.
func (k *Keyspace) Service() Peer { return k.service }

// Gate returns the check that clients' requests pass.
func (k *Keyspace) Gate() *auth.Gate { return k.gate }

// Leader returns range 1's leader, or zero if none is known, and its term (R7).
func (k *Keyspace) Leader() (wire.StoreID, uint64) {
	first := k.routes.first
	if o := first.outlet.Load(); o != nil {
		return o.leader, first.term.Load()
	}
	return 0, first.term.Load()
}

func (k *Keyspace) hasLeader() bool { return k.routes.first.outlet.Load() != nil }

// Leading returns range 1's state and term, if this node serves as its leader.
func (k *Keyspace) Leading() (_ *statemachine.State, term uint64, ok bool) {
	replica, _ := k.local(wire.FirstRange)
	if replica == nil {
		return nil, 0, false
	}
	// In this order, the state holds all that earlier leaders committed.
	leadership := replica.Leadership()
	state, err := replica.State()
	return state, leadership.Term, leadership.Serving && err == nil
}

// Header returns a new reply header for a revision, or for the newest one known if that is zero.
func (k *Keyspace) Header(revision int64) *pb.ResponseHeader {
	if revision == 0 {
		revision = k.knownRevision()
	}
	return k.fill(&pb.ResponseHeader{Revision: revision})
}

func (k *Keyspace) fill(header *pb.ResponseHeader) *pb.ResponseHeader {
	header.ClusterId, header.MemberId, header.RaftTerm = uint64(k.cluster()), uint64(k.self), k.routes.first.term.Load()
	return header
}

func (k *Keyspace) show(revision int64) {
	for old := k.shown.Load(); old < revision && !k.shown.CompareAndSwap(old, revision); {
		old = k.shown.Load()
	}
}

// spawn runs task in a goroutine that Close waits for, and reports whether it did.
func (k *Keyspace) spawn(task func()) bool {
	k.closing.RLock()
	defer k.closing.RUnlock()
	if k.ctx.Err() != nil {
		return false
	}
	k.tasks.Go(task)
	return true
}
