package keyspace

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// pollInterval is how often a node without a working replica of range 1 asks for its records.
	pollInterval = 500 * time.Millisecond
	pollTimeout  = 2 * time.Second
)

// recordCache reads the cluster's own records in range 1: members, permissions,
// leases and the directory. It caches the first two, so that they need no leader.
type recordCache struct {
	node      *node
	router    *router
	oracle    *oracleClient
	revisions *revisionTracker
	// opened is closed once the cluster serves clients (J2).
	opened chan struct{}

	// mu orders the updates. Readers take no lock.
	mu      sync.Mutex
	cluster atomic.Pointer[wire.Cluster]
	access  atomic.Pointer[wire.Access]
	// applied is the index in range 1's log at which the cached records were read.
	applied atomic.Uint64
}

// WaitOpen returns once the cluster serves clients (J2).
func (c *recordCache) WaitOpen(ctx context.Context) error { return c.node.waitFor(ctx, c.opened) }

// Cluster returns the list of members. Unless it must be fresh, it needs no leader.
func (c *recordCache) Cluster(ctx context.Context, fresh bool) (*wire.Cluster, error) {
	state, err := c.newestState(ctx, fresh)
	if state != nil {
		return &wire.Cluster{Members: state.Members(), Open: state.IsOpen()}, nil
	}
	return c.cluster.Load(), err
}

// Access returns the users, roles and alarms. It needs a leader only if fresh is set. While there is a
// leader, the record is at least as new as any revision that this node has read at.
func (c *recordCache) Access(ctx context.Context, fresh bool) (*wire.Access, error) {
	state, err := c.newestState(ctx, fresh)
	if err != nil {
		return nil, err
	}
	access := c.access.Load()
	if state != nil {
		access = state.Access()
	}
	if !fresh && access.Epoch < c.oracle.accessEpoch.Load() && c.router.HasLeader() {
		return c.Access(ctx, true)
	}
	return access, nil
}

// KnownAccess returns this node's newest copy of the Access record, or nil. It makes no call.
func (c *recordCache) KnownAccess() *wire.Access {
	cached := c.access.Load()
	if _, state := c.node.local(wire.FirstRange); state != nil && state.Access().Epoch > cached.GetEpoch() {
		return state.Access()
	}
	return cached
}

// Lease returns a lease, or nil, and the lease clock. It is linearizable.
func (c *recordCache) Lease(ctx context.Context, id int64) (_ *wire.Lease, now int64, _ error) {
	answer, err := c.fetch(ctx, &wire.RecordsRequest{Kind: wire.RecordsRequest_LEASE, Linearizable: true, LeaseId: id})
	return answer.GetLease(), answer.GetLeaseClock(), err
}

// Leases returns the IDs of all leases, the one that ends soonest first. It is linearizable.
func (c *recordCache) Leases(ctx context.Context) ([]int64, error) {
	answer, err := c.fetch(ctx, &wire.RecordsRequest{Kind: wire.RecordsRequest_LEASE_IDS, Linearizable: true})
	return answer.GetLeaseIds(), err
}

// Directory returns range 1's list of the ranges, in key order. It is a hint:
// a range changes first, and Publish records that in range 1 afterwards.
func (c *recordCache) Directory(ctx context.Context) ([]*wire.Descriptor, error) {
	answer, err := c.fetch(ctx, &wire.RecordsRequest{Kind: wire.RecordsRequest_DIRECTORY, Linearizable: true})
	return answer.GetDirectory(), err
}

// newestState returns the state of the local replica of range 1 if that is as new as the cache, and nil if the caller
// should use the cache. It fills the cache first if fresh is set, or if the node has neither a state nor a cache.
func (c *recordCache) newestState(ctx context.Context, fresh bool) (*statemachine.State, error) {
	_, state := c.node.local(wire.FirstRange)
	if fresh || state == nil && c.applied.Load() == 0 {
		_, err := c.fetch(ctx, &wire.RecordsRequest{Linearizable: fresh})
		return nil, err
	}
	if state != nil && state.View().State().AppliedIndex >= c.applied.Load() {
		return state, nil
	}
	return nil, nil
}

// fetch reads range 1's records, from the local replica if that has a leader.
// After a linearizable fetch, headers cover every write acknowledged before it.
func (c *recordCache) fetch(ctx context.Context, request *wire.RecordsRequest) (answer *wire.RecordsResponse, err error) {
	if request.Linearizable {
		if err := c.revisions.refresh(ctx); err != nil {
			return nil, err
		}
	}
	request.KnownAccessEpoch = c.access.Load().GetEpoch()
	err = c.router.retry(ctx, nil, requestTimeout, func(ctx context.Context) (err error) {
		if replica, _ := c.node.local(wire.FirstRange); replica == nil || replica.Leadership().Leader == 0 {
			answer, err = ask(ctx, c.router.firstLeader(), recordsRPC, request)
		} else if answer, err = c.node.self.Records(ctx, request); err == nil {
			err = refusalError(answer.Refusal)
		}
		return err
	})
	if err == nil {
		c.update(answer)
	}
	return answer, err
}

func (c *recordCache) update(answer *wire.RecordsResponse) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if answer.AppliedIndex <= c.applied.Load() {
		return
	}
	if answer.Access != nil {
		c.access.Store(answer.Access)
	}
	c.cluster.Store(answer.Cluster)
	c.revisions.fetchedCompaction.Store(answer.Compaction)
	c.applied.Store(answer.AppliedIndex)
}

// follow waits for the cluster to open, and then polls while this node has no replica of range 1 with a leader.
func (c *recordCache) follow() {
	c.awaitOpen()
	for wait.Sleep(c.node.ctx, pollInterval) {
		if replica, _ := c.node.local(wire.FirstRange); replica == nil || replica.Leadership().Leader == 0 {
			c.poll()
		}
	}
}

func (c *recordCache) awaitOpen() {
	for c.node.ctx.Err() == nil {
		var applied <-chan struct{}
		changed := c.router.changed.Next()
		if replica := c.node.replicas.Replica(wire.FirstRange); replica != nil {
			applied = replica.Changed()
		}
		replica, state := c.node.local(wire.FirstRange)
		if state == nil || !state.IsOpen() && replica.Leadership().Leader == 0 {
			c.poll()
		}
		if state != nil && state.IsOpen() || c.cluster.Load().GetOpen() {
			close(c.opened)
			return
		}
		select {
		case <-applied:
		case <-changed:
		case <-time.After(maxBackoff):
		case <-c.node.ctx.Done():
		}
	}
}

// poll refreshes the cache, and notices if range 1's leader is gone. It does not wake the range.
func (c *recordCache) poll() {
	ctx, cancel := context.WithTimeout(c.node.ctx, pollTimeout)
	defer cancel()
	l := c.router.firstLeader()
	answer, err := ask(ctx, l, recordsRPC, &wire.RecordsRequest{KnownAccessEpoch: c.access.Load().GetEpoch()})
	if err == nil {
		c.update(answer)
	} else {
		c.router.forgetFirstLeader(l)
	}
	if err != nil || answer.Term != l.term {
		c.router.discover(nil)
	}
}
