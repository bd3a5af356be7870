package keyspace

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"sort"
	"sync"
	"sync/atomic"
	"time"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	locateTimeout = time.Second
	// promotionTimeout is how long a request waits on a node that has won an election but does not serve
	// yet. Waiting there is quicker than making the caller ask again.
	promotionTimeout = time.Second
)

// router knows the ranges and their leaders, from this node's replicas and from
// its peers. Looking a key up takes no lock.
type router struct {
	node    *node
	clients *leaderClientFactory
	// table is in key order. It has no overlaps, and may have gaps.
	table atomic.Pointer[[]*route]
	first *rangeLeader
	// leaderLost is when range 1 last lost a leader, or else when the node started.
	leaderLost atomic.Pointer[time.Time]
	// changed is raised when a route or a leader changes.
	changed wait.Signal

	mu       sync.Mutex
	leaders  map[wire.RangeID]*rangeLeader
	inFlight map[lookup]bool
	closed   bool
}

// route is one generation of a range's descriptor.
type route struct {
	desc *wire.Descriptor
	*rangeLeader
	// applied is a revision that some replica is known to have applied under this descriptor, or zero.
	applied atomic.Int64
}

// rangeLeader tracks who leads a range, across changes of its descriptor.
type rangeLeader struct {
	id wire.RangeID
	// client is nil while no leader is known.
	client atomic.Pointer[leaderClient]
	// term is the highest Raft term known for the range.
	term atomic.Uint64
	// reported is the leadership that the local replica last reported. The router acts only when that
	// changes, because a replica that does not know it was removed reports a stale leader for ever.
	reported raftstore.Leadership
}

// lookup identifies a Locate call.
type lookup struct {
	store wire.StoreID
	start string
}

func newRouter(n *node, clients *leaderClientFactory) *router {
	rt := &router{node: n, clients: clients, first: &rangeLeader{id: wire.FirstRange}, inFlight: map[lookup]bool{}}
	rt.leaders = map[wire.RangeID]*rangeLeader{wire.FirstRange: rt.first}
	rt.leaderLost.Store(&n.started)
	rt.table.Store(new([]*route))
	return rt
}

func (rt *router) closeLeaderClients() {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	rt.closed = true
	for _, rl := range rt.leaders {
		rt.setLeader(rl, 0, 0)
	}
}

// Leader returns range 1's leader, or zero if none is known, and its term (R7).
func (rt *router) Leader() (wire.StoreID, uint64) {
	if l := rt.firstLeader(); l != nil {
		return l.store, rt.first.term.Load()
	}
	return 0, rt.first.term.Load()
}

// LocateLeader returns range 1's leader, or zero if none is known, and looks for a newer one in the background.
func (rt *router) LocateLeader() wire.StoreID {
	rt.discover(nil)
	leader, _ := rt.Leader()
	return leader
}

// Leaderless returns for how long this node has known no leader of range 1.
func (rt *router) Leaderless() time.Duration {
	if rt.HasLeader() {
		return 0
	}
	return time.Since(*rt.leaderLost.Load())
}

// Leading returns range 1's state and term, if this node serves as its leader.
func (rt *router) Leading() (_ *statemachine.State, term uint64, ok bool) {
	replica, _ := rt.node.local(wire.FirstRange)
	if replica == nil {
		return nil, 0, false
	}
	// Read the state after the leadership: if the node was serving by then, the state holds all that earlier leaders committed.
	leadership := replica.Leadership()
	state, err := replica.State()
	return state, leadership.Term, leadership.Serving && err == nil
}

// RangeStarts returns, in order, the keys at which ranges are thought to start.
func (rt *router) RangeStarts() []string {
	return slicesx.Map(*rt.table.Load(), func(r *route) string { return string(r.desc.Start) })
}

// firstLeader returns the client for range 1's leader, or nil.
func (rt *router) firstLeader() *leaderClient { return rt.first.client.Load() }

// HasLeader reports whether this node knows a leader of range 1.
func (rt *router) HasLeader() bool { return rt.firstLeader() != nil }

// leaderOf returns the client for a range's leader, or nil.
func (rt *router) leaderOf(id wire.RangeID) *leaderClient {
	if id == wire.FirstRange {
		return rt.firstLeader()
	}
	rt.mu.Lock()
	defer rt.mu.Unlock()
	if rl := rt.leaders[id]; rl != nil {
		return rl.client.Load()
	}
	return nil
}

// localLeader returns the client for a range that this node leads, or nil.
// If the node has been elected but does not serve yet, it waits.
func (rt *router) localLeader(ctx context.Context, id wire.RangeID) *leaderClient {
	var timeout <-chan time.Time
	for {
		changed := rt.changed.Next()
		if l := rt.leaderOf(id); l.isLocal() {
			return l
		}
		elected := rt.node.replicas.LeaderChanges()
		if replica := rt.node.replicas.Replica(id); replica == nil || replica.Leadership().Leader != rt.node.id {
			return nil
		}
		if timeout == nil {
			timeout = time.After(promotionTimeout)
		}
		select {
		case <-changed:
		case <-elected:
		case <-timeout:
			return nil
		case <-ctx.Done():
			return nil
		}
	}
}

// localLeaders yields the ranges that this node leads, with their states.
func (rt *router) localLeaders(yield func(*leaderClient, *statemachine.State) bool) {
	rt.mu.Lock()
	leaders := slices.Collect(maps.Values(rt.leaders))
	rt.mu.Unlock()
	for _, rl := range leaders {
		if l := rl.client.Load(); l.isLocal() {
			if state, err := l.replica.State(); err == nil && !yield(l, state) {
				return
			}
		}
	}
}

// leader returns the client for the range's leader. It is nil if r is nil or no leader is known.
func (r *route) leader() *leaderClient {
	if r == nil {
		return nil
	}
	return r.client.Load()
}

// indexAfter returns the position of the first route that starts above key.
func indexAfter(table []*route, key []byte) int {
	return sort.Search(len(table), func(i int) bool { return bytes.Compare(table[i].desc.Start, key) > 0 })
}

// find returns the route for key, or nil.
func (rt *router) find(key []byte) *route {
	table := *rt.table.Load()
	if i := indexAfter(table, key); i > 0 && table[i-1].desc.Contains(key) {
		return table[i-1]
	}
	return nil
}

// overlapping returns the routes that overlap a span. If they do not cover it, gap is a key that they miss.
func (rt *router) overlapping(span statemachine.Span) (found []*route, gap []byte, covered bool) {
	table := *rt.table.Load()
	next := span.Start
	for _, r := range table[max(indexAfter(table, next)-1, 0):] {
		if !r.desc.Contains(next) {
			break
		}
		found = append(found, r)
		if next = r.desc.End; len(next) == 0 || !span.Contains(next) {
			return found, nil, true
		}
	}
	return found, next, false
}

// followReplicas updates the routes whenever a local replica's descriptor or leader changes.
func (rt *router) followReplicas() {
	for {
		changed := rt.node.replicas.LeaderChanges()
		for _, id := range rt.node.replicas.TakeChanged() {
			if replica := rt.node.replicas.Replica(id); replica != nil {
				rt.learnLocal(replica)
			}
		}
		if !wait.For(rt.node.ctx, changed) {
			return
		}
	}
}

func (rt *router) learnLocal(replica Replica) {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	if state, err := replica.State(); err == nil {
		rt.insert(state.Desc())
	}
	rl, now := rt.leaders[replica.RangeID()], replica.Leadership()
	if rl == nil || now == rl.reported {
		return
	}
	rl.reported = now
	if now.Leader == rt.node.id && !now.Serving {
		now.Leader = 0
	}
	if now.Term >= rl.term.Load() {
		rt.setLeader(rl, now.Leader, now.Term)
	}
}

// learn adds a descriptor, and returns its route unless a newer one is known.
func (rt *router) learn(desc *wire.Descriptor) *route {
	if r := rt.find(desc.Start); r != nil && r.desc.Generation == desc.Generation {
		return r
	}
	rt.mu.Lock()
	defer rt.mu.Unlock()
	return rt.insert(desc)
}

// insert replaces the routes that desc overlaps, unless one is as new. The caller holds rt.mu.
func (rt *router) insert(desc *wire.Descriptor) *route {
	table := *rt.table.Load()
	from := indexAfter(table, desc.Start)
	if from > 0 && table[from-1].desc.Overlaps(desc) {
		from--
	}
	to := from
	for ; to < len(table) && table[to].desc.Overlaps(desc); to++ {
		if table[to].desc.Generation >= desc.Generation {
			return nil
		}
	}
	rl := rt.leaders[desc.ID()]
	if rl == nil {
		rl = &rangeLeader{id: desc.ID()}
		rt.leaders[rl.id] = rl
	}
	for _, old := range table[from:to] {
		// A range's start never changes, so if another range owns that key, the old one was merged away.
		if old.rangeLeader != rl && desc.Contains(old.desc.Start) {
			rt.setLeader(old.rangeLeader, 0, 0)
			delete(rt.leaders, old.id)
		}
	}
	r := &route{desc: desc, rangeLeader: rl}
	rt.table.Store(new(slices.Concat(table[:from], []*route{r}, table[to:])))
	rt.changed.Raise()
	return r
}

// setLeader replaces a range's client with one for leader, or with none. The caller holds rt.mu.
func (rt *router) setLeader(rl *rangeLeader, leader wire.StoreID, term uint64) {
	old := rl.client.Load()
	rl.term.Store(max(rl.term.Load(), term))
	if old == nil && leader == 0 || old != nil && old.store == leader && old.term == term {
		return
	}
	var next *leaderClient
	if leader != 0 && !rt.closed {
		next = rt.clients.open(rl.id, leader, term)
	}
	if rl == rt.first && old != nil {
		rt.leaderLost.Store(new(time.Now()))
	}
	rl.client.Store(next)
	rt.changed.Raise()
	if old != nil {
		old.close()
	}
}

// discover asks every node, in the background, about the range that owns key,
// or about the whole gap in which key lies.
func (rt *router) discover(key []byte) {
	table := *rt.table.Load()
	span := &wire.KeySpan{}
	i := indexAfter(table, key)
	if i < len(table) {
		span.End = table[i].desc.Start
	}
	switch {
	case i == 0:
	case table[i-1].desc.Contains(key):
		span.Start = table[i-1].desc.Start
		// Wake the local replica: while quiescent, it would not notice that its leader is gone.
		if replica := rt.node.replicas.Replica(table[i-1].id); replica != nil {
			replica.Wake()
		}
	default:
		span.Start = table[i-1].desc.End
	}
	stores := rt.node.stores()
	rt.mu.Lock()
	defer rt.mu.Unlock()
	for _, store := range stores {
		if q := (lookup{store, string(span.Start)}); !rt.inFlight[q] {
			rt.inFlight[q] = rt.node.tasks.Go(func() { rt.locate(q, span) })
		}
	}
}

func (rt *router) locate(q lookup, span *wire.KeySpan) {
	ctx, cancel := context.WithTimeout(rt.node.ctx, locateTimeout)
	defer cancel()
	answer, _ := locateRPC(ctx, rt.node, q.store, span) // After an error, the next retry asks again.
	rt.mu.Lock()
	defer rt.mu.Unlock()
	delete(rt.inFlight, q)
	for _, l := range answer.GetLocations() {
		rt.insert(l.Desc)
		// Accept a leader only from that node's own answer, which also shows that it can be reached.
		rl := rt.leaders[l.Desc.ID()]
		if rl != nil && l.Serving && (rl.client.Load() == nil || l.Term > rl.client.Load().term) {
			rt.setLeader(rl, q.store, l.Term)
		}
	}
}

// forgetFirstLeader drops l, a leader of range 1 that did not answer. It keeps l if that is this node and still leads:
// the local replica reports only changes, so the router would not hear of it again, and forwarded writes would fail.
func (rt *router) forgetFirstLeader(l *leaderClient) {
	if l.stillServes() {
		return
	}
	rt.mu.Lock()
	defer rt.mu.Unlock()
	if rt.firstLeader() == l {
		rt.setLeader(rt.first, 0, 0)
	}
}
