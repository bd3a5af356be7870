package keyspace

import (
	"context"
	"sync"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/keyspace/oracle"
	"github.com/flotilla-kv/flotilla/wire"
)

// upkeepInterval is how often the coordinator cleans up delivered decisions, or retries reading them.
const upkeepInterval = 250 * time.Millisecond

// roleManager runs the two roles of range 1's leader in a split store: the revision oracle and the
// commit coordinator. They are started at most once in each term.
type roleManager struct {
	node   *node
	router *router

	mu sync.Mutex
	// These belong to the last term in which this node led range 1 of a split store.
	term        uint64
	oracle      *oracleServer
	coordinator *coordinator
}

// forLeader returns the roles of the term in which l leads range 1, and starts them if need be.
// It returns nils if l is not this node, its term is over, or the store has not split.
func (m *roleManager) forLeader(l *leaderClient) (*oracleServer, *coordinator) {
	if !l.isLocal() {
		return nil, nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if l.term > m.term {
		m.start(l)
	}
	if l.term != m.term {
		return nil, nil
	}
	return m.oracle, m.coordinator
}

func (m *roleManager) start(l *leaderClient) {
	state, err := l.replica.State()
	if err != nil || !state.Sharded() {
		return
	}
	// The router may replace l within a term, so the roles get a client that lasts exactly as long as the term.
	first := m.router.clients.open(wire.FirstRange, m.node.id, l.term)
	if first == nil {
		return
	}
	o := &oracleServer{first: first, allocator: oracle.NewAllocator(state.Ceiling())}
	if c := newCoordinator(m.router, first, o, &m.router.clients.keyBudget); m.node.tasks.Go(c.run) {
		m.term, m.oracle, m.coordinator = l.term, o, c
		m.node.tasks.Go(func() { m.closeAfterTerm(first) })
	}
}

// closeAfterTerm waits until this node no longer leads range 1 in first's term. It then closes first, which stops both roles.
func (m *roleManager) closeAfterTerm(first *leaderClient) {
	defer first.close()
	for m.node.ctx.Err() == nil {
		changed := m.node.replicas.LeaderChanges()
		if now := first.replica.Leadership(); now.Term != first.term || now.Leader != m.node.id || m.node.replicas.Replica(wire.FirstRange) == nil {
			return
		}
		wait.AtMost(m.node.ctx, upkeepInterval, changed)
	}
}

// oracleServer is the revision oracle of one term. It grants revisions, and logs a higher ceiling when they run out.
type oracleServer struct {
	first   *leaderClient
	granted wait.Signal

	mu        sync.Mutex
	allocator *oracle.Allocator
}

// allocate calls grant under the lock once the ceiling allows count more revisions, and reports whether it did.
func (o *oracleServer) allocate(ctx context.Context, count int64, grant func(*oracle.Allocator)) bool {
	for {
		o.mu.Lock()
		ceiling, short := o.allocator.Shortfall(count)
		if !short {
			grant(o.allocator)
		}
		o.mu.Unlock()
		if !short {
			break
		}
		if _, err := o.first.apply(ctx, nil, &wire.Control{Kind: &wire.Control_RaiseCeiling{RaiseCeiling: ceiling}}); err != nil {
			return false
		}
		o.mu.Lock()
		o.allocator.Raise(ceiling)
		o.mu.Unlock()
	}
	if count > 0 {
		o.granted.Raise()
	}
	return true
}

// awaitRevision waits at most awaitTimeout for a revision above after to be granted, and reports whether one was.
func (o *oracleServer) awaitRevision(ctx context.Context, after int64) bool {
	timeout := time.After(awaitTimeout)
	for {
		granted := o.granted.Next()
		o.mu.Lock()
		revision := o.allocator.Revision()
		o.mu.Unlock()
		if revision > after {
			return true
		}
		select {
		case <-granted:
			continue
		case <-timeout:
		case <-o.first.ctx.Done():
		case <-ctx.Done():
		}
		return false
	}
}
