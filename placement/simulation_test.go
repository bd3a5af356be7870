package placement

import (
	"bytes"
	"encoding/binary"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/flotilla-kv/flotilla/wire"
)

const testSplitSize = 2 * smallRange

// world is a cluster that obeys plans one Raft step at a time, in random order,
// and fails the test when a step is unsafe.
type world struct {
	t    *testing.T
	rand *rand.Rand
	Cluster
	sizes  map[uint32]uint64 // by key
	lastID uint64
	// forgetful worlds now and then drop all actions, as a change of controller does.
	forgetful bool
	started   []Action
}

func newWorld(t *testing.T, seed uint64, zones ...string) *world {
	w := &world{t: t, rand: rand.New(rand.NewPCG(seed, 0)), sizes: map[uint32]uint64{}, lastID: 1}
	w.Replicas, w.SplitSize = 3, testSplitSize
	w.join(zones...)
	w.Ranges = []*Range{{Leader: 1, Desc: &wire.Descriptor{
		RangeId: 1, NextReplicaId: 2, Replicas: []*wire.Replica{{ReplicaId: 1, StoreId: 1}},
	}}}
	return w
}

func (w *world) join(zones ...string) {
	for _, zone := range zones {
		w.Nodes = append(w.Nodes, Node{Store: wire.StoreID(len(w.Nodes) + 1), Zone: zone})
	}
}

func (w *world) node(store wire.StoreID) *Node { return &w.Nodes[store-1] }
func (w *world) live(store wire.StoreID) bool  { return w.node(store).Health == Live }

func key(n uint32) []byte { return binary.BigEndian.AppendUint32(nil, n) }

// write adds about the given number of split sizes, in small keys.
func (w *world) write(splitSizes int) {
	for range splitSizes * 10 {
		w.sizes[w.rand.Uint32()] += w.rand.Uint64N(testSplitSize / 5)
	}
}

func (w *world) measure() {
	keys := slices.Sorted(maps.Keys(w.sizes))
	for _, r := range w.Ranges {
		n := 0
		for r.Bytes, r.SplitKey = 0, nil; n < len(keys) && r.Desc.Contains(key(keys[n])); n++ {
			r.Bytes += w.sizes[keys[n]]
		}
		var below, smaller uint64
		for _, k := range keys[:n] {
			if part := min(below, r.Bytes-below); part > smaller {
				r.SplitKey, r.BytesBelow, smaller = key(k), below, part
			}
			below += w.sizes[k]
		}
		keys = keys[n:]
	}
}

// elect gives each range a live leader if it has a quorum, and lets replicas catch up.
func (w *world) elect() {
	for _, r := range w.Ranges {
		r.Ready = slices.DeleteFunc(r.voters(), func(s wire.StoreID) bool { return !w.live(s) })
		if !majority(r.voters(), w.live) {
			r.Leader = 0
		} else if r.Leader == 0 || !w.live(r.Leader) {
			r.Leader = r.Ready[w.rand.IntN(len(r.Ready))]
		}
		if learner := r.learner(); learner != 0 && w.live(learner) {
			r.Ready = append(r.Ready, learner)
		}
	}
}

func (w *world) find(id wire.RangeID) int {
	return slices.IndexFunc(w.Ranges, func(r *Range) bool { return r.Desc.ID() == id })
}

// settle acts on plans until there is nothing to do, and returns the actions started.
func (w *world) settle() []Action {
	w.t.Helper()
	w.started = nil
	w.measure()
	for range 5000 {
		if !w.round() {
			return w.started
		}
	}
	w.t.Fatalf("no end in sight; the last actions were %+v", w.started[max(0, len(w.started)-10):])
	return nil
}

func (w *world) round() (busy bool) {
	w.elect()
	for _, action := range Plan(w.Cluster) {
		w.started = append(w.started, action)
		for _, id := range action.Ranges() {
			r := w.Ranges[w.find(id)]
			if r.Running != nil {
				w.t.Fatalf("%+v starts during %+v", action, r.Running)
			}
			if move, ok := action.(Move); ok {
				w.wantNeeded(r, move)
			}
			r.Running = action
		}
	}
	forget := w.forgetful && w.rand.IntN(10) == 0
	for _, r := range slices.Clone(w.Ranges) {
		if r.Running == nil {
			continue
		}
		busy = true
		if forget || w.rand.IntN(3) > 0 && w.advance(r) {
			r.Running = nil
		}
	}
	return busy
}

func (w *world) advance(r *Range) (done bool) {
	switch a := r.Running.(type) {
	case Move:
		step, done := a.Next(r)
		if step.Change != nil {
			w.change(r, step.Change)
		} else if step.TransferTarget != 0 {
			r.Leader = step.TransferTarget
			// The controller loses its place with the first range's leader.
			done = a.Range == wire.FirstRange
		} else {
			done = true // a step that stays blocked times out
		}
		return done
	case TransferLeader:
		r.Leader = a.To
	case Split:
		w.split(a.Key, false)
	case Merge:
		i := w.find(a.Left)
		left, right := w.Ranges[i], w.Ranges[i+1]
		if right.Desc.ID() != a.Right || right.Desc.ManualStart || !slices.Equal(slices.Sorted(slices.Values(left.voters())), slices.Sorted(slices.Values(right.voters()))) {
			w.t.Fatalf("cannot merge %v and %v", left.Desc, right.Desc)
		}
		left.Desc.End, left.Running, right.Running = right.Desc.End, nil, nil
		w.Ranges = slices.Delete(w.Ranges, i+1, i+2)
		w.measure()
	}
	return true
}

func (w *world) split(at []byte, manual bool) {
	left := Owner(w.Ranges, at)
	if bytes.Equal(left.Desc.Start, at) {
		return
	}
	w.lastID++
	right := &wire.Descriptor{RangeId: w.lastID, Start: at, End: left.Desc.End, ManualStart: manual, NextReplicaId: left.Desc.NextReplicaId}
	for _, r := range left.Desc.Replicas {
		right.Replicas = append(right.Replicas, &wire.Replica{ReplicaId: r.ReplicaId, StoreId: r.StoreId, Role: r.Role})
	}
	left.Desc.End = at
	w.Ranges = slices.Insert(w.Ranges, w.find(left.Desc.ID())+1, &Range{Desc: right, Leader: left.Leader})
	w.measure()
}

func (w *world) change(r *Range, c *wire.ReplicaChange) {
	d, removed := r.Desc, wire.StoreID(c.RemoveStore)
	if c.AddLearnerStore != 0 {
		if d.On(wire.StoreID(c.AddLearnerStore)) != nil {
			w.t.Fatalf("%v adds a second replica to %v", c, d)
		}
		d.Replicas = append(d.Replicas, &wire.Replica{ReplicaId: d.NextReplicaId, StoreId: c.AddLearnerStore, Role: wire.Replica_LEARNER})
		d.NextReplicaId++
	}
	if c.PromoteStore != 0 {
		d.On(wire.StoreID(c.PromoteStore)).Role = wire.Replica_VOTER
	}
	d.Replicas = slices.DeleteFunc(d.Replicas, func(r *wire.Replica) bool { return r.Store() == removed })
	if removed == r.Leader || !majority(r.voters(), w.live) {
		w.t.Fatalf("%v leaves %v without its leader or its quorum", c, d)
	}
	if move, _ := r.Running.(Move); removed != 0 && move.To != 0 && !slices.Contains(r.voters(), move.To) {
		w.t.Fatalf("%v removes a voter of %v before its replacement is one", c, d)
	}
}

// wantNeeded fails if a move leaves r short of live voters, and need not.
func (w *world) wantNeeded(r *Range, move Move) {
	live := slices.DeleteFunc(r.voters(), func(s wire.StoreID) bool { return !w.live(s) })
	if move.To != 0 || !slices.Contains(live, move.From) || len(live) > w.Replicas {
		return
	}
	spare := slices.ContainsFunc(w.Nodes, func(n Node) bool { return n.eligible() && r.Desc.On(n.Store) == nil })
	if !w.node(move.From).Leaving || spare && len(r.voters()) <= w.Replicas {
		w.t.Fatalf("%+v needlessly takes a live voter from %v on %+v", move, r.Desc, w.Nodes)
	}
}

// wantSettled checks what must hold once every node is live or dead, and all is done.
func (w *world) wantSettled() {
	w.t.Helper()
	p := newPlanner(w.Cluster)
	zones := map[string]bool{}
	for _, s := range p.eligible {
		zones[s.Zone] = true
	}
	for _, r := range w.Ranges {
		sound := slices.DeleteFunc(r.voters(), func(s wire.StoreID) bool { return !w.node(s).eligible() })
		if want := min(w.Replicas, len(p.eligible)); len(sound) != want || r.learner() != 0 || len(r.voters()) > w.Replicas {
			w.t.Fatalf("%v: want %d sound voters and no learner on %+v", r.Desc, want, w.Nodes)
		}
		if slices.ContainsFunc(r.voters(), func(s wire.StoreID) bool { return w.node(s).Leaving }) {
			w.t.Fatalf("%v stays on a leaving node of %+v", r.Desc, w.Nodes)
		}
		if len(zones) >= w.Replicas && p.zoneConflicts(sound) > 0 {
			w.t.Fatalf("%v crowds a zone of %+v", r.Desc, w.Nodes)
		}
	}
}

func (w *world) wantEven() {
	w.t.Helper()
	p := newPlanner(w.Cluster)
	var total int64
	for _, s := range p.eligible {
		total += s.weight
	}
	weight, leaders := total/int64(len(p.eligible)), len(w.Ranges)/len(p.eligible)
	for _, s := range p.eligible {
		if s.weight < weight*8/10 || s.weight > weight*12/10 {
			w.t.Errorf("store %v holds %d bytes, and the mean is %d", s.Store, s.weight, weight)
		}
		if slack := 2 + leaders/4; s.leaders < leaders-slack || s.leaders > leaders+slack {
			w.t.Errorf("store %v leads %d ranges, and the mean is %d", s.Store, s.leaders, leaders)
		}
	}
}

func count[A Action](actions []Action) int {
	n := 0
	for _, action := range actions {
		if _, ok := action.(A); ok {
			n++
		}
	}
	return n
}
