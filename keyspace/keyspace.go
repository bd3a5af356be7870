package keyspace

import (
	"context"
	"log/slog"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/flotilla-kv/flotilla/internal/quota"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/keyspace/auth"
	"github.com/flotilla-kv/flotilla/wire"
)

// Options are what a Keyspace works with.
type Options struct {
	// Cluster returns the cluster's ID, or zero until the node has joined.
	Cluster func() wire.ClusterID
	Store   LocalReplicas
	Peers   Peers
	// Retention is how long history is kept while this node leads range 1 (J3). Zero keeps it all.
	Retention time.Duration
	Room      Room
	Log       *slog.Logger
}

// Keyspace is the whole store as one node serves it. Its methods are those of the parts embedded here,
// each of which uses only the parts listed before it. It is safe for concurrent use.
type Keyspace struct {
	node *node
	*router
	*revisionTracker
	*recordCache
	*reader
	*writer
	*changeFeed
	*historyHolds
	*compactor
	*rangeAdmin
	*kvService
}

// New builds the parts and starts their background work.
func New(options Options) *Keyspace {
	n := &node{id: options.Store.ID(), replicas: options.Store, peers: options.Peers, log: options.Log, started: time.Now()}
	n.tasks, n.ctx = wait.NewTasks(context.Background())
	clients := &leaderClientFactory{node: n, keyBudget: quota.Pool{Size: budgetBytes}, recordBudget: quota.Pool{Size: budgetBytes}}
	router := newRouter(n, clients)
	oracle := &oracleClient{node: n, router: router, work: wait.NewBell(), latest: readRevision{compacted: -1}}
	// These are set late because of a cycle: the router needs clients, and clients need the oracle and the router's leader of range 1.
	clients.oracle, clients.first = oracle, router.first

	revisions := &revisionTracker{node: n, router: router, oracle: oracle, cluster: options.Cluster}
	revisions.fetchedCompaction.Store(-1)
	records := &recordCache{node: n, router: router, oracle: oracle, revisions: revisions, opened: make(chan struct{})}
	reader := &reader{node: n, router: router, oracle: oracle, revisions: revisions, records: records, verified: make(chan struct{})}
	writer := &writer{node: n, router: router, revisions: revisions, records: records, admission: newAdmission(router, options.Room)}
	holds := &historyHolds{node: n, room: options.Room, byStore: map[wire.StoreID]revisionAt{}}
	k := &Keyspace{
		node: n, router: router, revisionTracker: revisions, recordCache: records, reader: reader, writer: writer, historyHolds: holds,
		changeFeed: &changeFeed{node: n, router: router, oracle: oracle, reader: reader},
		compactor:  &compactor{node: n, router: router, revisions: revisions, records: records, reader: reader, writer: writer, holds: holds},
		rangeAdmin: &rangeAdmin{node: n, router: router, reader: reader},
	}
	k.kvService = &kvService{gate: auth.NewGate(k), revisions: revisions, records: records, reader: reader}
	roles := &roleManager{node: n, router: router}
	n.self = &peerService{node: n, router: router, roles: roles, holds: holds, largeReads: semaphore.NewWeighted(maxLargeReads)}

	n.tasks.Go(router.followReplicas)
	n.tasks.Go(oracle.run)
	n.tasks.Go(func() { oracle.followWrites(records) })
	n.tasks.Go(oracle.followElections)
	n.tasks.Go(reader.verifyState)
	n.tasks.Go(records.follow)
	n.tasks.Go(func() { resolveLocks(n.ctx, router, roles) })
	n.tasks.Go(k.sweep)
	if options.Retention > 0 {
		n.tasks.Go(func() { k.compactByAge(options.Retention) })
	}
	return k
}

// Close fails the requests in progress, and waits for all background work to end.
func (k *Keyspace) Close() {
	k.node.tasks.Cancel()
	k.closeLeaderClients()
	k.node.tasks.Stop()
}

// Service returns what this node does for its peers.
func (k *Keyspace) Service() wire.KeyspaceServer { return k.node.self }

// Gate returns the permission check that clients' requests pass.
func (k *Keyspace) Gate() *auth.Gate { return k.gate }
