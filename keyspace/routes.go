package keyspace

import (
	"bytes"
	"context"
	"iter"
	"slices"
	"sort"
	"sync"
	"sync/atomic"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const locateTimeout = time.Second

// routes is what this node has heard of the ranges and their leaders, from its
// own replicas and from its peers'. Looking a key up takes no lock.
type routes struct {
	k *Keyspace
	// table is in key order. It has no overlaps, and may have gaps.
	table atomic.Pointer[[]*route]
	first *group
	// lastLed is when range 1 last lost a leader, or else when the node started.
	lastLed atomic.Pointer[time.Time]
	// news is raised when a range or a leader changes.
	news wait.Signal

	mu     sync.Mutex
	groups map[wire.RangeID]*group
	asking map[question]bool
	closed bool
}

// route is one generation of a range.
type route struct {
	desc *wire.Descriptor
	*group
	// applied is a last block that some replica had with this descriptor.
	applied atomic.Int64
}

// group is who leads a range.
type group struct {
	id wire.RangeID
	// outlet is nil while no leader is known.
	outlet atomic.Pointer[outlet]
	// term only rises.
	term atomic.Uint64
	// seen is what the local replica said last. Only a change in that is news:
	// a replica that was removed without being told repeats itself for ever.
	seen raftstore.Leadership
}

// question is a Locate call in flight.
type question struct {
	store wire.StoreID
	start string
}

func (rs *routes) init(k *Keyspace) {
	rs.k, rs.first = k, &group{id: wire.FirstRange}
	rs.groups = map[wire.RangeID]*group{wire.FirstRange: rs.first}
	rs.asking = map[question]bool{}
	rs.lastLed.Store(&k.started)
	rs.table.Store(new([]*route))
}

func (rs *routes) close() {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	rs.closed = true
	for _, g := range rs.groups {
		rs.setLeader(g, 0, 0)
	}
}

// after returns the position of the first route that starts above key.
func after(table []*route, key []byte) int {
	return sort.Search(len(table), func(i int) bool { return bytes.Compare(table[i].desc.Start, key) > 0 })
}

// find returns the route for key, or nil.
func (rs *routes) find(key []byte) *route {
	table := *rs.table.Load()
	if i := after(table, key); i > 0 && table[i-1].desc.Contains(key) {
		return table[i-1]
	}
	return nil
}

// leader returns the way to the range's leader. It is nil if either is unknown.
func (r *route) leader() *outlet {
	if r == nil {
		return nil
	}
	return r.outlet.Load()
}

// over returns the routes that overlap a span. If they do not cover it, gap is a key that they miss.
func (rs *routes) over(span statemachine.Span) (found []*route, gap []byte, covered bool) {
	table := *rs.table.Load()
	next := span.Start
	for _, r := range table[max(after(table, next)-1, 0):] {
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

// RangeStarts returns, in order, the keys at which ranges are thought to start.
func (k *Keyspace) RangeStarts() (starts []string) {
	for _, r := range *k.routes.table.Load() {
		starts = append(starts, string(r.desc.Start))
	}
	return starts
}

// followStore takes in every change among the local replicas.
func (rs *routes) followStore() {
	for {
		changed := rs.k.store.LeaderChanges()
		for _, id := range rs.k.store.TakeChanged() {
			if replica := rs.k.store.Replica(id); replica != nil {
				rs.learnLocal(replica)
			}
		}
		select {
		case <-changed:
		case <-rs.k.ctx.Done():
			return
		}
	}
}

func (rs *routes) learnLocal(replica Replica) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if state, err := replica.State(); err == nil {
		rs.enter(state.Desc())
	}
	g, now := rs.groups[replica.RangeID()], replica.Leadership()
	if g == nil || now == g.seen {
		return
	}
	g.seen = now
	if now.Leader == rs.k.self && !now.Serving {
		now.Leader = 0
	}
	if now.Term >= g.term.Load() {
		rs.setLeader(g, now.Leader, now.Term)
	}
}

// learn takes in a descriptor, and returns its route unless a newer one is known.
func (rs *routes) learn(desc *wire.Descriptor) *route {
	if r := rs.find(desc.Start); r != nil && r.desc.Generation == desc.Generation {
		return r
	}
	rs.mu.Lock()
	defer rs.mu.Unlock()
	return rs.enter(desc)
}

func (rs *routes) enter(desc *wire.Descriptor) *route {
	table := *rs.table.Load()
	from := after(table, desc.Start)
	if from > 0 && table[from-1].desc.Overlaps(desc) {
		from--
	}
	to := from
	for ; to < len(table) && table[to].desc.Overlaps(desc); to++ {
		if table[to].desc.Generation >= desc.Generation {
			return nil
		}
	}
	g := rs.groups[desc.ID()]
	if g == nil {
		g = &group{id: desc.ID()}
		rs.groups[g.id] = g
	}
	for _, old := range table[from:to] {
		// A range's start never changes, so whoever takes it over proves the range gone.
		if old.group != g && desc.Contains(old.desc.Start) {
			rs.setLeader(old.group, 0, 0)
			delete(rs.groups, old.id)
		}
	}
	r := &route{desc: desc, group: g}
	rs.table.Store(new(slices.Concat(table[:from], []*route{r}, table[to:])))
	rs.news.Raise()
	return r
}

// setLeader opens an outlet to a range's leader, or to none, and closes the last.
func (rs *routes) setLeader(g *group, leader wire.StoreID, term uint64) {
	old := g.outlet.Load()
	g.term.Store(max(g.term.Load(), term))
	if old == nil && leader == 0 || old != nil && old.leader == leader && old.term == term {
		return
	}
	var next *outlet
	if leader != 0 && !rs.closed {
		next = rs.k.newOutlet(g.id, leader, term)
	}
	if g == rs.first && old != nil {
		rs.lastLed.Store(new(time.Now()))
	}
	g.outlet.Store(next)
	rs.news.Raise()
	if old != nil {
		old.close()
	}
}

// Leaderless returns for how long this node has known no leader of range 1.
func (k *Keyspace) Leaderless() time.Duration {
	if k.hasLeader() {
		return 0
	}
	return time.Since(*k.routes.lastLed.Load())
}

// forget drops a leader that does not answer. It keeps this node while it still leads:
// its replica would not say so again, and writes that others forward would find no way in.
func (rs *routes) forget(g *group, o *outlet) {
	if o != nil && o.replica != nil && o.replica.Leadership() == (raftstore.Leadership{Term: o.term, Leader: rs.k.self, Serving: true}) {
		return
	}
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if g.outlet.Load() == o {
		rs.setLeader(g, 0, 0)
	}
}

// discover asks every node, in the background, about the range that owns key,
// or about the whole gap in which key lies.
func (rs *routes) discover(key []byte) {
	table := *rs.table.Load()
	span := &wire.KeySpan{}
	i := after(table, key)
	if i < len(table) {
		span.End = table[i].desc.Start
	}
	switch {
	case i == 0:
	case table[i-1].desc.Contains(key):
		span.Start = table[i-1].desc.Start
		// A sleeping replica would not notice that its leader is gone.
		if replica := rs.k.store.Replica(table[i-1].id); replica != nil {
			replica.Wake()
		}
	default:
		span.Start = table[i-1].desc.End
	}
	stores := append(rs.k.peers.Stores(), rs.k.self)
	rs.mu.Lock()
	defer rs.mu.Unlock()
	for _, store := range stores {
		if q := (question{store, string(span.Start)}); !rs.asking[q] {
			rs.asking[q] = rs.k.spawn(func() { rs.locate(q, span) })
		}
	}
}

func (rs *routes) locate(q question, span *wire.KeySpan) {
	ctx, cancel := context.WithTimeout(rs.k.ctx, locateTimeout)
	defer cancel()
	var answer *wire.Locations
	if peer, err := rs.k.peer(q.store); err == nil {
		answer, _ = peer.Locate(ctx, span) // whoever still needs it asks again
	}
	rs.mu.Lock()
	defer rs.mu.Unlock()
	delete(rs.asking, q)
	for _, l := range answer.GetLocations() {
		rs.enter(l.Desc)
		// Only a leader's own word counts: it also shows that it can be reached.
		g := rs.groups[l.Desc.ID()]
		if g != nil && l.Serving && (g.outlet.Load() == nil || l.Term > g.outlet.Load().term) {
			rs.setLeader(g, q.store, l.Term)
		}
	}
}

// outletOf returns the way to a range's leader, or nil.
func (rs *routes) outletOf(id wire.RangeID) *outlet {
	if id == wire.FirstRange {
		return rs.first.outlet.Load()
	}
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if g := rs.groups[id]; g != nil {
		return g.outlet.Load()
	}
	return nil
}

// led yields the ranges that this node leads.
func (rs *routes) led() iter.Seq2[*outlet, *statemachine.State] {
	var outlets []*outlet
	rs.mu.Lock()
	defer rs.mu.Unlock()
	for _, g := range rs.groups {
		if o := g.outlet.Load(); o != nil && o.replica != nil {
			outlets = append(outlets, o)
		}
	}
	return func(yield func(*outlet, *statemachine.State) bool) {
		for _, o := range outlets {
			if state, err := o.replica.State(); err == nil && !yield(o, state) {
				return
			}
		}
	}
}

// LocateLeader returns range 1's leader as far as it is known, or zero, and asks every node for a newer one in the background.
func (k *Keyspace) LocateLeader() wire.StoreID {
	k.routes.discover(nil)
	leader, _ := k.Leader()
	return leader
}
