package keyspace_test

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/keyspace"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// sim runs real keyspaces, state machines and storage on a make-believe Raft
// that keeps only Raft's promises, and breaks everything else: proposals are
// lost and reordered, replicas lag, and deposed leaders go on believing.
//
// Each range has one sequence of states, and a replica is a position in it.
type sim struct {
	t       *testing.T
	ctx     context.Context
	disk    *storage.Engine
	history *history
	tasks   sync.WaitGroup
	// applying is held while an entry is applied. A mutex would stop the simulated clock.
	applying chan struct{}

	mu     sync.Mutex
	random *rand.Rand
	nodes  []*simNode
	groups map[wire.RangeID]*simGroup
	// hostile turns on random delays and losses.
	hostile bool
	// step, if set, is called before and after each call between nodes and each commit.
	step func()
	// locking, if set, is called when a range's lock has been stamped.
	locking   func(*simGroup)
	proposals int
	changed   chan struct{}
}

// simVoters of the nodes hold replicas. The last holds none.
const (
	simNodes  = 4
	simVoters = 3
)

type simGroup struct {
	id     wire.RangeID
	term   uint64
	leader *simNode
	log    []simEntry
	// absorbed is set once the range has been merged away.
	absorbed bool
	// slowness delays every commit.
	slowness time.Duration
}

type simEntry struct {
	state          *statemachine.State
	born, absorbed wire.RangeID
}

type simNode struct {
	sim *sim
	id  wire.StoreID
	// keyspace is nil while the node is down, and run counts its starts.
	keyspace *keyspace.Keyspace
	run      int
	replicas map[wire.RangeID]*simReplica
	// A node hears nothing from Raft, and is not heard, until then.
	deafUntil time.Time
	watermark raftstore.Watermark
}

type simReplica struct {
	node       *simNode
	group      *simGroup
	applied    int
	leadership raftstore.Leadership
	// The replica applies nothing until lagUntil, and serves nothing until quarantinedUntil.
	lagUntil, quarantinedUntil time.Time
}

func newSim(t *testing.T, seed uint64) *sim {
	ctx, cancel := context.WithCancel(context.Background())
	s := &sim{
		t: t, ctx: ctx, history: newHistory(t), applying: make(chan struct{}, 1), changed: make(chan struct{}),
		disk:   must.Get(storage.Open(t.TempDir(), storage.Options{Log: slog.New(slog.DiscardHandler)})),
		random: rand.New(rand.NewPCG(seed, 0)),
	}
	desc := &wire.Descriptor{RangeId: uint64(wire.FirstRange), Generation: 1, NextReplicaId: simVoters + 1}
	for i := range uint64(simNodes) {
		n := &simNode{sim: s, id: wire.StoreID(s.disk.Identity().StoreId + i), replicas: map[wire.RangeID]*simReplica{}}
		if s.nodes = append(s.nodes, n); i < simVoters {
			desc.Replicas = append(desc.Replicas, &wire.Replica{ReplicaId: i + 1, StoreId: uint64(n.id)})
		}
	}
	stored := must.Get(s.disk.Bootstrap(1, 1, &wire.RangeState{
		Desc: desc, AppliedIndex: wire.InitialIndex, AppliedTerm: wire.InitialTerm, Machine: statemachine.Genesis(),
	}))
	first := &simGroup{id: wire.FirstRange, term: 2, leader: s.nodes[0], log: []simEntry{{state: must.Get(statemachine.Open(ctx, stored.View()))}}}
	s.groups = map[wire.RangeID]*simGroup{first.id: first}
	for _, n := range s.nodes[:simVoters] {
		n.replicas[first.id] = &simReplica{node: n, group: first}
	}
	s.locked(s.spread)
	for _, n := range s.nodes {
		n.start()
	}
	t.Cleanup(func() {
		cancel()
		for _, n := range s.nodes {
			n.crash()
		}
		s.tasks.Wait()
		must.Succeed(t, s.disk.Close())
	})
	must.Get(s.nodes[0].keyspace.Submit(ctx, &wire.Command{Op: &wire.Command_OpenCluster{OpenCluster: &wire.OpenCluster{}}}))
	return s
}

func (s *sim) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

func (s *sim) intN(n int) (i int) {
	s.locked(func() { i = s.random.IntN(n) })
	return i
}

// unlucky is true once in n times while the simulation is hostile.
func (s *sim) unlucky(n int) (bad bool) {
	s.locked(func() { bad = s.hostile && s.random.IntN(n) == 0 })
	return bad
}

func (s *sim) sleep(d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-s.ctx.Done():
		return false
	}
}

// travel takes the time of a message or a commit.
func (s *sim) travel() {
	var step func()
	s.locked(func() { step = s.step })
	if step != nil {
		step()
	}
	delay := time.Duration(100+s.intN(900)) * time.Microsecond
	if s.unlucky(12) {
		delay *= 40
	}
	s.sleep(delay)
}

// after calls f, under the lock, when d has passed.
func (s *sim) after(d time.Duration, f func()) {
	s.tasks.Go(func() {
		if s.sleep(d) {
			s.locked(f)
		}
	})
}

// spread tells every replica that can hear it all that has happened.
func (s *sim) spread() {
	now := time.Now()
	for _, n := range s.nodes {
		for again := !n.deaf(); again; {
			again = false
			for _, r := range slices.Collect(maps.Values(n.replicas)) {
				g := r.group
				leads := g.leader == n
				for ; r.applied < len(g.log)-1 && (leads || !now.Before(r.lagUntil)); r.applied++ {
					e := g.log[r.applied+1]
					n.watermark.NoteState(e.state)
					if born := s.groups[e.born]; born != nil {
						n.replicas[e.born], again = &simReplica{node: n, group: born}, true
					}
					if right := n.replicas[e.absorbed]; right != nil && right.group.log[right.applied].state.Revision() != right.group.tip().Revision() {
						s.t.Errorf("L8: a node merged range %d before its replica had caught up", e.absorbed)
					}
					delete(n.replicas, e.absorbed)
				}
				r.leadership = raftstore.Leadership{Term: g.term, Leader: g.leader.id, Serving: leads}
			}
		}
	}
	close(s.changed)
	s.changed = make(chan struct{})
}

func (n *simNode) deaf() bool { return time.Now().Before(n.deafUntil) }

// elect gives a range a new term, under a voter that is up if there is one.
func (s *sim) elect(g *simGroup) {
	for _, i := range s.random.Perm(simVoters) {
		if n := s.nodes[i]; n.keyspace != nil && !n.deaf() && n.replicas[g.id] != nil && !n.replicas[g.id].quarantined() {
			g.term, g.leader = g.term+1, n
			s.spread()
			return
		}
	}
	if !g.absorbed {
		s.after(50*time.Millisecond, func() { s.elect(g) })
	}
}

// depose replaces n as leader wherever it leads, after an election timeout.
func (s *sim) depose(n *simNode) {
	s.after(time.Duration(5+s.random.IntN(60))*time.Millisecond, func() {
		for _, id := range slices.Sorted(maps.Keys(s.groups)) {
			if g := s.groups[id]; g.leader == n {
				s.elect(g)
			}
		}
	})
}

// stall cuts n off from Raft for a while. It notices nothing, and its clients and peers still call it.
func (n *simNode) stall(d time.Duration) {
	n.sim.locked(func() {
		n.deafUntil = time.Now().Add(d)
		n.sim.depose(n)
		n.sim.after(d, n.sim.spread)
	})
}

func (n *simNode) start() {
	s := n.sim
	var run int
	s.locked(func() {
		// No term is led twice, and so nothing that was only in memory is missed.
		for _, g := range s.groups {
			if g.leader == n {
				g.term++
			}
		}
		n.deafUntil, run = time.Time{}, n.run
		s.spread()
	})
	k := keyspace.New(keyspace.Options{
		Cluster: func() wire.ClusterID { return 1 }, Store: simStore{n, run}, Peers: simPeers{n, run}, Log: slog.New(slog.DiscardHandler),
		Room: func(wire.StoreID) (bool, int64) { return false, math.MaxInt64 },
	})
	s.locked(func() { n.keyspace = k })
}

// crash reports whether the node was up.
func (n *simNode) crash() bool {
	var k *keyspace.Keyspace
	n.sim.locked(func() {
		if k, n.keyspace = n.keyspace, nil; k != nil {
			n.run++
			n.sim.depose(n)
		}
	})
	if k != nil {
		n.sim.tasks.Go(k.Close)
	}
	return k != nil
}

// serving returns the node's keyspace, or nil.
func (n *simNode) serving() (k *keyspace.Keyspace) {
	n.sim.locked(func() { k = n.keyspace })
	return k
}

// commit applies an entry if r still leads in term, and returns nil otherwise.
func (s *sim) commit(r *simReplica, term uint64, entry *wire.Entry) *wire.Results {
	s.applying <- struct{}{}
	defer func() { <-s.applying }()
	g := r.group
	var before *statemachine.State
	s.locked(func() {
		if g.term == term && g.leader == r.node && !r.node.deaf() && !g.absorbed {
			before = g.tip()
		}
	})
	if before == nil {
		return nil
	}
	batch := s.disk.Replica(g.id).Begin()
	applier := before.Begin(batch, func(_ context.Context, id wire.RangeID) (state *statemachine.State, _ error) {
		s.locked(func() { state = s.groups[id].tip() })
		return state, nil
	})
	batch.Advance(batch.State().AppliedIndex+1, term)
	results, err := applier.Apply(context.Background(), term, entry, true)
	applier.Close()
	view, commitErr := batch.Commit(context.Background())
	if err := errors.Join(err, commitErr); err != nil {
		s.t.Errorf("apply %v: %v", entry, err)
		return nil
	}
	logged := simEntry{state: applier.State(view), born: applier.SplitOff().ID(), absorbed: applier.Absorbed()}
	s.history.applied(before, logged.state, entry)
	var born *statemachine.State
	if logged.born != 0 {
		if born, err = statemachine.Open(context.Background(), s.disk.Replica(logged.born).View()); err != nil {
			s.t.Error(err)
		}
	}
	s.locked(func() {
		g.log = append(g.log, logged)
		if born != nil {
			s.groups[logged.born] = &simGroup{id: logged.born, term: 2, leader: g.leader, log: []simEntry{{state: born}}}
			if g.leader.keyspace == nil {
				s.depose(g.leader)
			}
		}
		if logged.absorbed != 0 {
			s.groups[logged.absorbed].absorbed = true
		}
		s.spread()
	})
	return results
}

func (g *simGroup) tip() *statemachine.State { return g.log[len(g.log)-1].state }

// until waits for done, which it calls under the lock, and reports false after a timeout.
func (s *sim) until(ctx context.Context, done func() bool) bool {
	timeout := time.After(7 * time.Second)
	for {
		var ok bool
		var changed chan struct{}
		if s.locked(func() { ok, changed = done(), s.changed }); ok {
			return true
		}
		select {
		case <-changed:
			continue
		case <-timeout:
		case <-ctx.Done():
		}
		return false
	}
}

// simStore is a node's replicas as one of its runs sees them.
type simStore struct {
	*simNode
	startedIn int
}

type simHandle struct {
	*simReplica
	startedIn int
}

func (st simStore) Watermark() *raftstore.Watermark { return &st.watermark }

func (st simStore) ID() wire.StoreID { return st.id }

func (st simStore) Replica(id wire.RangeID) (r keyspace.Replica) {
	st.sim.locked(func() {
		if replica := st.replicas[id]; replica != nil {
			r = simHandle{replica, st.startedIn}
		}
	})
	return r
}

func (st simStore) Replicas() (all []keyspace.Replica) {
	st.sim.locked(func() {
		for _, r := range st.replicas {
			all = append(all, simHandle{r, st.startedIn})
		}
	})
	return all
}

func (st simStore) LeaderChanges() (changed <-chan struct{}) {
	st.sim.locked(func() { changed = st.sim.changed })
	return changed
}

func (st simStore) TakeChanged() (ids []wire.RangeID) {
	for _, r := range st.Replicas() {
		ids = append(ids, r.RangeID())
	}
	return ids
}

func (r *simReplica) quarantined() bool { return time.Now().Before(r.quarantinedUntil) }

func (r simHandle) gone() bool {
	return r.node.run != r.startedIn || r.node.replicas[r.group.id] != r.simReplica
}

func (r simHandle) RangeID() wire.RangeID       { return r.group.id }
func (r simHandle) Wake()                       {}
func (r simHandle) Flush(context.Context) error { return nil }
func (r simHandle) Changed() <-chan struct{}    { return simStore{simNode: r.node}.LeaderChanges() }

func (r simHandle) State() (state *statemachine.State, err error) {
	r.node.sim.locked(func() {
		if state = r.group.log[r.applied].state; r.gone() || r.quarantined() {
			state, err = nil, raftstore.ErrUnavailable
		}
	})
	return state, err
}

func (r simHandle) Leadership() (leadership raftstore.Leadership) {
	r.node.sim.locked(func() {
		if !r.gone() {
			leadership = r.leadership
		}
	})
	return leadership
}

func (r simHandle) Propose(term uint64, entry *wire.Entry, done func(*wire.Results, error)) {
	s := r.node.sim
	if now := r.Leadership(); !now.Serving || now.Term != term {
		done(nil, raftstore.ErrNotLeader)
		return
	}
	entry = proto.CloneOf(entry)
	var slowness time.Duration
	s.locked(func() {
		slowness = r.group.slowness
		if s.proposals++; entry.Control.GetLock() != nil && s.locking != nil {
			s.locking(r.group)
		}
	})
	s.tasks.Go(func() {
		s.sleep(slowness)
		s.travel()
		var results *wire.Results
		lost := s.unlucky(60)
		if !lost {
			results = s.commit(r.simReplica, term, entry)
		}
		s.travel()
		if lost || s.unlucky(100) {
			done(nil, raftstore.ErrUnknownOutcome)
			return
		}
		var gone bool
		heard := s.until(s.ctx, func() bool { gone = r.gone(); return gone || !r.node.deaf() })
		switch {
		case gone || !heard:
			done(nil, raftstore.ErrUnknownOutcome)
		case results == nil:
			done(nil, raftstore.ErrNotLeader)
		default:
			done(results, nil)
		}
	})
}

// ReadIndex works on any replica: a deposed leader ends up asking its successor.
func (r simHandle) ReadIndex(ctx context.Context) (*statemachine.State, error) {
	s, index := r.node.sim, math.MaxInt
	s.travel()
	if !s.until(ctx, func() bool {
		if !r.node.deaf() {
			index = min(index, len(r.group.log)-1)
		}
		return r.gone() || r.applied >= index
	}) {
		return nil, raftstore.ErrNoLeader
	}
	return r.State()
}

func (simHandle) Stage(*wire.Command) func() { return func() {} }

func (simHandle) ReportTerm() *wire.TermReport { return nil }

func (r simHandle) ConfirmLeadership(ctx context.Context, term uint64, _ *wire.TermReport) error {
	_, err := r.ReadIndex(ctx)
	if now := r.Leadership(); !now.Serving || now.Term != term {
		return raftstore.ErrNotLeader
	}
	return err
}
