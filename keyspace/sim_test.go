package keyspace_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/keyspace"
	"github.com/flotilla-kv/flotilla/keyspace/oracle"
	"github.com/flotilla-kv/flotilla/wire"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the first seed of TestRandomFaults")
	seeds     = flag.Uint64("seeds", 6, "how many seeds TestRandomFaults tries")
)

const simKeys = 8

func simKey(i int) []byte { return []byte{byte('a' + i)} }

// workload makes clients' calls, and records them.
type workload struct {
	*sim
	serial atomic.Int64
	lease  atomic.Int64
}

func (w *workload) anyNode() *keyspace.Keyspace {
	for {
		if k := w.nodes[w.intN(simNodes)].serving(); k != nil {
			return k
		}
		w.sleep(time.Millisecond)
	}
}

func (w *workload) span() (key, rangeEnd []byte) {
	from := w.intN(simKeys)
	if w.intN(2) == 0 {
		return simKey(from), nil
	}
	return simKey(from), simKey(from + 1 + w.intN(simKeys-from))
}

func (w *workload) putOp(key int, lease int64) *pb.RequestOp {
	put := &pb.PutRequest{Key: simKey(key), Value: fmt.Appendf(nil, "v%d", w.serial.Add(1)), Lease: lease}
	return &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: put}}
}

func rangeOp(r *pb.RangeRequest) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: r}}
}

func (w *workload) txn(k *keyspace.Keyspace, at int64, serializable bool, request *pb.TxnRequest) error {
	return w.history.record(request, at, serializable, func() (*pb.TxnResponse, error) { return k.Txn(w.ctx, request) })
}

func (w *workload) do(k *keyspace.Keyspace, ops ...*pb.RequestOp) error {
	return w.txn(k, 0, false, &pb.TxnRequest{Success: ops})
}

func (w *workload) readAll(k *keyspace.Keyspace) error {
	return w.do(k, rangeOp(&pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}}))
}

// call makes one random call. Its error matters only to the history.
func (w *workload) call(k *keyspace.Keyspace) error {
	key, rangeEnd := w.span()
	compacted, shown := w.history.bounds()
	read := &pb.RangeRequest{Key: key, RangeEnd: rangeEnd, Limit: int64(w.intN(4))}
	switch choice := w.intN(20); {
	case choice < 4:
		return w.do(k, w.putOp(w.intN(simKeys), 0))
	case choice < 5:
		return w.do(k, w.putOp(w.intN(simKeys), w.lease.Load()))
	case choice < 6:
		return w.do(k, &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: &pb.DeleteRangeRequest{Key: key, RangeEnd: rangeEnd}}})
	case choice < 8:
		low := w.intN(simKeys - 1)
		return w.do(k, w.putOp(low, 0), w.putOp(low+1+w.intN(simKeys-1-low), 0))
	case choice < 12:
		// It reads ranges that it does not write.
		old := &pb.Compare{Key: simKey(w.intN(simKeys)), Target: pb.Compare_MOD, Result: pb.Compare_LESS, TargetUnion: &pb.Compare_ModRevision{ModRevision: max(shown-3, 1)}}
		return w.txn(k, 0, false, &pb.TxnRequest{Compare: []*pb.Compare{old}, Success: []*pb.RequestOp{rangeOp(read), w.putOp(w.intN(simKeys), 0)}})
	case choice < 14:
		read.Revision = max(shown-int64(w.intN(30)), compacted-1, 1)
	}
	read.Serializable = w.intN(5) == 0
	return w.txn(k, read.Revision, read.Serializable, &pb.TxnRequest{Success: []*pb.RequestOp{rangeOp(read)}})
}

// straggle is a leader's batch that is long on its way from the oracle to the log.
func (w *workload) straggle(key int, dawdle func()) {
	op := w.putOp(key, 0)
	var leader simHandle
	var term uint64
	var oracleNode *keyspace.Keyspace
	w.locked(func() {
		oracleNode = w.groups[wire.FirstRange].leader.keyspace
		for _, g := range w.groups {
			if r := g.leader.replicas[g.id]; r != nil && !g.absorbed && g.tip().Sharded() && g.tip().Desc().Contains(op.GetRequestPut().Key) {
				leader, term = simHandle{r, g.leader.run}, g.term
			}
		}
	})
	if term == 0 || oracleNode == nil {
		return
	}
	request := &pb.TxnRequest{Success: []*pb.RequestOp{op}}
	_ = w.history.record(request, 0, false, func() (*pb.TxnResponse, error) {
		ask := &wire.ClockRequest{Asks: []*wire.ClockRequest_Ask{{RangeId: uint64(leader.RangeID()), Count: 1}}}
		answer, err := oracleNode.Service().Clock(w.ctx, ask)
		if err != nil || answer.Refusal != wire.Failure_NO_FAILURE {
			return nil, errNoAnswer
		}
		dawdle()
		done := make(chan *wire.Results, 1)
		entry := &wire.Entry{Stamp: oracle.Stamps(ask, answer)[0], Commands: []*wire.Command{{Op: &wire.Command_Txn{Txn: request}}}}
		leader.Propose(term, entry, func(results *wire.Results, _ error) { done <- results })
		if results := (<-done).GetResults(); len(results) > 0 && results[0].Txn != nil {
			return results[0].Txn, nil
		}
		return nil, errNoAnswer
	})
}

// straddle has a batch get its block just after a range's lock, and reach the log just after the outcome.
func (w *workload) straddle(g *simGroup) {
	for _, key := range w.random.Perm(simKeys) {
		if g.tip().Desc().Contains(simKey(key)) {
			w.tasks.Go(func() {
				w.straggle(key, func() { w.until(w.ctx, func() bool { return !g.tip().Locked() }) })
			})
			return
		}
	}
}

// follow reads the changes after a revision, as a watcher does, and returns how far it got.
func (w *workload) follow(ctx context.Context, k *keyspace.Keyspace, after int64) int64 {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	if _, err := k.WaitRevision(ctx, after); err != nil {
		return after
	}
	changes, err := k.Changes(ctx, &wire.ChangesRequest{After: after, Through: math.MaxInt64, MaxBytes: 1000})
	w.history.update(func() {
		switch {
		case err == nil:
			w.history.watched = append(w.history.watched, watched{after, changes})
			after, w.history.shown = changes.Through, max(w.history.shown, changes.Through)
		case !errors.Is(err, rpctypes.ErrGRPCCompacted):
		case after+1 >= w.history.compacting:
			w.t.Errorf("R4: a watch from %d was refused, with history compacted to at most %d", after+1, w.history.compacting)
		default:
			after = w.history.compacting - 1
		}
	})
	return after
}

// administer splits, merges, compacts or replaces the lease.
func (w *workload) administer(k *keyspace.Keyspace) {
	h := w.history
	key := simKey(1 + w.intN(simKeys-1))
	switch choice := w.intN(10); {
	case choice < 3:
		_ = k.Split(w.ctx, key, false) // Faults may cut any of these short.
	case choice < 7:
		_ = k.Merge(w.ctx, key)
	case choice < 8:
		_, shown := h.bounds()
		point := max(shown-int64(w.intN(20)), 1)
		h.update(func() { h.compacting = max(h.compacting, point) })
		_, err := k.Compact(w.ctx, &pb.CompactionRequest{Revision: point})
		if errors.Is(err, rpctypes.ErrGRPCFutureRev) {
			w.t.Errorf("R4: revision %d was shown, and then was too new to compact", point)
		} else if err == nil {
			h.update(func() { h.compacted = max(h.compacted, point) })
		}
	default:
		id := w.serial.Add(1)
		if _, err := k.Submit(w.ctx, &wire.Command{Op: &wire.Command_GrantLease{GrantLease: &pb.LeaseGrantRequest{ID: id, TTL: 1000}}}); err != nil {
			return
		}
		old := w.lease.Load()
		if result, err := k.Submit(w.ctx, &wire.Command{Op: &wire.Command_RevokeLease{RevokeLease: &wire.RevokeLease{Id: old}}}); err == nil {
			h.update(func() { h.revoked[old] = result.Revision })
		}
		w.lease.Store(id)
	}
}

// disturb does one piece of harm, which passes by itself.
func (s *sim) disturb() {
	n, duration := s.nodes[s.intN(simNodes)], time.Duration(20+s.intN(400))*time.Millisecond
	switch choice := s.intN(10); {
	case choice < 1:
		if n.crash() {
			s.sleep(duration / 4)
			n.start()
		}
	case choice < 3:
		s.locked(func() { n = s.groups[wire.FirstRange].leader })
		n.stall(duration)
	case choice < 4:
		n.stall(duration)
	default:
		s.locked(func() {
			ids := slices.Sorted(maps.Keys(n.replicas))
			if len(ids) == 0 {
				return
			}
			switch r := n.replicas[ids[s.random.IntN(len(ids))]]; {
			case choice < 6:
				s.elect(r.group)
			case choice < 7 && r.group.leader != n:
				r.quarantinedUntil = time.Now().Add(duration)
			default:
				r.lagUntil = time.Now().Add(duration)
			}
			s.after(duration, s.spread)
		})
	}
}

// settle ends the faults, and checks that nothing of a round is left.
func (w *workload) settle() {
	w.t.Helper()
	w.locked(func() { w.hostile, w.step, w.locking = false, nil, nil })
	var left string
	if !w.until(w.ctx, func() bool {
		left = ""
		for _, g := range w.groups {
			decisions, err := g.tip().Decisions(w.ctx)
			if !g.absorbed && (g.tip().Locked() || len(decisions) > 0 || err != nil) {
				left = fmt.Sprintf("range %d has lock %v and decisions %v (%v)", g.id, g.tip().Lock(), decisions, err)
			}
		}
		return left == ""
	}) {
		w.t.Errorf("long after the last fault, %s", left)
	}
	for _, n := range w.nodes {
		if err := w.readAll(n.serving()); err != nil {
			w.t.Errorf("a read after the last fault: %v", err)
		}
	}
}

// R1 to R4, under lost and reordered proposals, lagging replicas, stale routes,
// deposed oracles and crashes. A seed fixes the choices, not the order of goroutines.
func TestRandomFaults(t *testing.T) {
	for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { runRandomFaults(&workload{sim: newSim(t, seed)}) })
		})
	}
}

func runRandomFaults(w *workload) {
	w.locked(func() { w.hostile, w.locking = true, w.straddle })
	ctx, stop := context.WithTimeout(w.ctx, 4*time.Second)
	defer stop()
	var all sync.WaitGroup
	every := func(millis int, act func()) {
		all.Go(func() {
			for w.sleep(time.Duration(1+w.intN(2*millis))*time.Millisecond) && ctx.Err() == nil {
				act()
			}
		})
	}
	for range 10 {
		every(10, func() { _ = w.call(w.anyNode()) })
	}
	for range 2 {
		after := int64(1)
		every(10, func() { after = w.follow(ctx, w.anyNode(), after) })
		every(10, func() {
			w.straggle(w.intN(simKeys), func() { w.sleep(time.Duration(w.intN(20_000)) * time.Microsecond) })
		})
	}
	every(50, func() { w.administer(w.anyNode()) })
	every(120, w.disturb)
	all.Wait()
	w.settle()
	w.sleep(time.Second)
	w.history.check()
	if len(w.history.replies) < 50 {
		w.t.Errorf("only %d calls succeeded", len(w.history.replies))
	}
}

// A crash of the coordinator or of a participant, at any step of a split, a
// cross-range commit or a merge, loses nothing and leaves no lock (L8, R3).
func TestCrashAtEveryStep(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := &workload{sim: newSim(t, 1)}
		gateway := w.nodes[simNodes-1].serving()
		must.Succeed(t, gateway.Split(w.ctx, simKey(2), true))
		split := func() error { return gateway.Split(w.ctx, simKey(5), true) }
		merge := func() error { return gateway.Merge(w.ctx, simKey(5)) }
		write := func() error { return w.do(gateway, w.putOp(1, 0), w.putOp(3, 0), w.putOp(6, 0)) }
		for _, op := range []struct {
			name        string
			prepare, do func() error
			// victims has a key of each range whose leader crashes.
			victims []int
		}{{"split", merge, split, []int{0, 3}}, {"commit", split, write, []int{0, 3}}, {"merge", split, merge, []int{0, 3, 6}}} {
			for _, key := range op.victims {
				steps := 0
				for crashed := true; crashed && !t.Failed(); steps++ {
					_ = op.prepare() // A merge fails where there is nothing to merge.
					must.Succeed(t, write())
					crashed = w.crashDuring(steps, simKey(key), op.do)
					w.settle()
				}
				if steps < 6 {
					t.Errorf("a %s took only %d steps", op.name, steps)
				}
			}
		}
		w.history.check()
	})
}

// crashDuring crashes the leader of key's range at one step of do or of what
// follows from it, and reports whether there were that many.
func (w *workload) crashDuring(step int, key []byte, do func() error) (crashed bool) {
	var steps atomic.Int64
	victim := make(chan *simNode, 1)
	w.locked(func() {
		// Each range gets a leader of its own, so that a crash hits one role.
		for _, g := range w.groups {
			if start := g.tip().Desc().Start; !g.absorbed {
				g.term, g.leader = g.term+1, w.nodes[slices.Index([]string{"", "c", "f"}, string(start))]
			}
		}
		w.spread()
	})
	must.Succeed(w.t, w.readAll(w.nodes[simNodes-1].serving()))
	w.locked(func() {
		w.step = func() {
			if steps.Add(1) != int64(step)+1 {
				return
			}
			var n *simNode
			w.locked(func() {
				for _, g := range w.groups {
					if !g.absorbed && g.tip().Desc().Contains(key) {
						n = g.leader
					}
				}
			})
			n.crash()
			victim <- n
		}
	})
	err := do()
	w.sleep(10 * time.Millisecond)
	w.locked(func() { w.step = nil })
	synctest.Wait()
	if len(victim) == 0 {
		must.Succeed(w.t, err)
		return false
	}
	w.sleep(100 * time.Millisecond)
	(<-victim).start()
	return true
}

// R4: reads take no revision, even those that must bring a range up to a new
// oracle, and an idle store makes no proposals.
func TestReadsAndIdlenessCostNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := &workload{sim: newSim(t, 1)}
		k := w.nodes[1].serving()
		for i := 1; i < simKeys; i++ {
			must.Succeed(t, k.Split(w.ctx, simKey(i), true))
			must.Succeed(t, w.do(k, w.putOp(i, 0)))
		}
		w.locked(func() { w.elect(w.groups[wire.FirstRange]) })
		w.sleep(time.Second)
		revision, _, err := k.Revision(w.ctx, true)
		must.Succeed(t, err)
		must.Get(k.Compact(w.ctx, &pb.CompactionRequest{Revision: revision - 1, Physical: true}))
		w.settle()

		// The ranges have had no write since their last sweep.
		must.Get(k.Compact(w.ctx, &pb.CompactionRequest{Revision: revision, Physical: true}))
		var before, after int
		w.locked(func() { before = w.proposals })
		for range 10 {
			w.follow(w.ctx, w.anyNode(), revision)
			w.settle()
		}
		w.locked(func() { after = w.proposals })
		if _, shown := w.history.bounds(); shown != revision || after != before {
			t.Errorf("the revision went from %d to %d, with %d proposals", revision, shown, after-before)
		}
	})
}

// A range without a quorum fails the requests that need it, and does not hold up the others.
func TestDeadRangeFailsOnlyItsOwnRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := &workload{sim: newSim(t, 1)}
		k := w.nodes[0].serving()
		for _, i := range []int{2, 4, 6} {
			must.Succeed(t, k.Split(w.ctx, simKey(i), true))
		}
		w.locked(func() {
			for _, g := range w.groups {
				if g.tip().Desc().Contains(simKey(4)) {
					g.term, g.leader = g.term+1, &simNode{}
				}
			}
			w.spread()
		})
		var doomed sync.WaitGroup
		for i := range 20 {
			doomed.Go(func() {
				w.sleep(time.Duration(i) * 200 * time.Millisecond)
				if err := w.do(k, w.putOp(2, 0), w.putOp(4, 0)); !errors.Is(err, rpctypes.ErrGRPCTimeout) {
					t.Errorf("a write to the dead range and another got %v", err)
				}
			})
		}
		w.sleep(time.Second)
		for began := time.Now(); time.Since(began) < 3*time.Second; w.sleep(50 * time.Millisecond) {
			sent := time.Now()
			must.Succeed(t, w.do(k, w.putOp(0, 0), w.putOp(2, 0), w.putOp(7, 0)))
			must.Succeed(t, w.do(k, rangeOp(&pb.RangeRequest{Key: simKey(0), RangeEnd: simKey(4)})))
			if took := time.Since(sent); took > 100*time.Millisecond {
				t.Fatalf("the live ranges were held up for %v of simulated time", took)
			}
		}
		if err := w.do(k, w.putOp(5, 0)); !errors.Is(err, rpctypes.ErrGRPCNoLeader) {
			t.Errorf("a write to the dead range got %v", err)
		}
		doomed.Wait()
		w.history.check()
	})
}

// Ranges that one node leads share the calls to it, but not each other's delays.
func TestSlowRangeHoldsUpNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := &workload{sim: newSim(t, 1)}
		k := w.nodes[simNodes-1].serving()
		for i := 1; i < 4; i++ {
			must.Succeed(t, k.Split(w.ctx, simKey(i), true))
		}
		must.Succeed(t, w.readAll(k))
		w.locked(func() { w.groups[2].slowness = time.Second })
		var clients sync.WaitGroup
		for key := range 4 {
			clients.Go(func() {
				for began := time.Now(); time.Since(began) < 1500*time.Millisecond; {
					sent := time.Now()
					if err := w.do(k, w.putOp(key, 0)); err != nil || key != 1 && time.Since(sent) > 100*time.Millisecond {
						t.Errorf("a put of %s took %v of simulated time, and got %v", simKey(key), time.Since(sent), err)
					}
				}
			})
		}
		clients.Wait()
		w.history.check()
	})
}
