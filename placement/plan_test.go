package placement

import (
	"fmt"
	"slices"
	"testing"

	"github.com/flotilla-kv/flotilla/wire"
)

func forSeeds(t *testing.T, n uint64, run func(*testing.T, uint64)) {
	for seed := range n {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) { run(t, seed) })
	}
}

func TestAnyHistorySettles(t *testing.T) {
	forSeeds(t, 500, func(t *testing.T, seed uint64) {
		zones := [][]string{{""}, {"a", "b"}, {"a", "b", "c"}, {"a", "b", "c", "d"}}[seed%4]
		w := newWorld(t, seed, zones[0])
		w.forgetful = true
		for range 25 {
			n := w.node(wire.StoreID(1 + w.rand.IntN(len(w.Nodes))))
			switch event := w.rand.IntN(9); {
			case event < 2:
				w.join(zones[w.rand.IntN(len(zones))])
			case event == 2:
				w.write(3)
			case event == 3:
				for k := range w.sizes {
					w.sizes[k] /= 4
				}
			case event == 4:
				w.Replicas = 1 + w.rand.IntN(5)
			case event == 5:
				n.Leaving = n.Leaving || CanLose(w.Cluster, n.Store)
			case event == 6:
				n.Health = Health(w.rand.IntN(3))
			case event == 7:
				w.split(key(w.rand.Uint32()), true)
			}
			w.measure()
			for range w.rand.IntN(20) {
				w.round()
			}
		}
		w.settle()
		for i := range w.Nodes {
			w.Nodes[i].Health = Live
		}
		w.settle()
		w.wantSettled()
	})
}

func TestGrowingAndShrinkingEvensOut(t *testing.T) {
	forSeeds(t, 20, func(t *testing.T, seed uint64) {
		zones := [][]string{{"", "", ""}, {"a", "b", "c"}}[seed%2]
		w := newWorld(t, seed, zones...)
		w.write(8 + int(seed))
		w.settle()
		w.wantEven()

		w.join(zones...)
		if moves, half := count[Move](w.settle()), 3*len(w.Ranges)/2; moves > half*13/10 {
			t.Errorf("%d moves to candidate %d replicas", moves, half)
		}
		w.wantSettled()
		w.wantEven()

		for i := range 3 {
			w.Nodes[i].Leaving = true
		}
		w.settle()
		w.wantSettled()
		w.wantEven()
	})
}

func TestJitterInSizesMovesLittle(t *testing.T) {
	forSeeds(t, 10, func(t *testing.T, seed uint64) {
		w := newWorld(t, seed, "", "", "", "", "")
		w.write(12)
		w.settle()
		var actions []Action
		for range 100 {
			for k, size := range w.sizes {
				w.sizes[k] = size - size%5000 + w.rand.Uint64N(5000)
			}
			actions = append(actions, w.settle()...)
		}
		if len(actions) > 12 {
			t.Errorf("%d actions: %+v", len(actions), actions)
		}
	})
}

func TestEmptyRangesSpread(t *testing.T) {
	w := newWorld(t, 1, "", "", "", "", "", "")
	for i := range uint32(15) {
		w.split(key(i), true)
	}
	if w.settle(); len(w.Ranges) != 16 {
		t.Errorf("%d ranges are left of 16 made by hand", len(w.Ranges))
	}
	w.wantEven()
}

func TestSmallNeighborsMerge(t *testing.T) {
	forSeeds(t, 10, func(t *testing.T, seed uint64) {
		w := newWorld(t, seed, "a", "a", "b", "b", "c", "c", "d")
		w.write(20)
		w.split(key(1<<31), true)
		w.settle()
		for _, r := range w.Ranges {
			if r.Bytes > testSplitSize {
				t.Errorf("%v holds %d bytes", r.Desc, r.Bytes)
			}
		}
		clear(w.sizes)
		w.settle()
		w.wantSettled()
		if len(w.Ranges) != 2 || !w.Ranges[1].Desc.ManualStart {
			t.Errorf("%d ranges are left, want only the boundary made by hand", len(w.Ranges))
		}
	})
}

func TestHugeKeyIsNotSplitOffAgainAndAgain(t *testing.T) {
	w := newWorld(t, 1, "", "", "")
	w.sizes[1000] = 10 * testSplitSize
	w.settle()
	for i := range uint32(100) {
		w.sizes[900+i], w.sizes[1100-i] = 100, 100
		if actions := w.settle(); len(actions) > 0 {
			t.Fatalf("small keys beside a huge one caused %+v", actions)
		}
	}
	w.sizes[2000] = testSplitSize
	if splits := count[Split](w.settle()); splits != 1 {
		t.Errorf("%d splits between two large keys, want 1", splits)
	}
}

func TestOnlyDeadNodesAreReplaced(t *testing.T) {
	w := newWorld(t, 1, "", "", "", "")
	w.write(8)
	w.settle()
	w.node(2).Health = Silent
	if moves := count[Move](w.settle()); moves > 0 {
		t.Errorf("%d moves for a node that is only silent", moves)
	}
	w.node(2).Health = Dead
	w.settle()
	w.wantSettled()

	w.node(3).Health = Dead
	if moves := count[Move](w.settle()); moves > 0 {
		t.Errorf("%d moves, though no node can take the dead one's place", moves)
	}
}

func TestFullAndShunnedNodesArePassedOver(t *testing.T) {
	w := newWorld(t, 1, "", "", "", "", "")
	w.node(2).Full, w.Ranges[0].FailedTarget = true, 3
	w.settle()
	if got := w.Ranges[0].voters(); !slices.Equal(got, []wire.StoreID{1, 4, 5}) {
		t.Errorf("voters are %v", got)
	}
}

func TestCanLose(t *testing.T) {
	live, down, leaving := Node{}, Node{Health: Silent}, Node{Leaving: true}
	for name, c := range map[string]struct {
		voters int
		nodes  []Node // the first is to go
		want   bool
	}{
		"one of three":             {3, []Node{live, live, live}, true},
		"the one that is down":     {3, []Node{down, live, live}, true},
		"another is down":          {3, []Node{live, down, live}, false},
		"another is down, a spare": {3, []Node{live, down, live, live}, true},
		"no quorum now":            {3, []Node{down, down, live, live, live}, false},
		"one of two":               {2, []Node{live, live}, true},
		"the other is leaving":     {2, []Node{live, leaving}, false},
		"the only one":             {1, []Node{live}, false},
	} {
		w := newWorld(t, 1, make([]string, c.voters)...)
		w.settle()
		w.Nodes = c.nodes
		for i := range w.Nodes {
			w.Nodes[i].Store = wire.StoreID(i + 1)
		}
		if got := CanLose(w.Cluster, 1); got != c.want {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestMoveWaitsForAReadyMajority(t *testing.T) {
	w := newWorld(t, 1, "", "", "")
	w.settle()
	r := w.Ranges[0]
	r.Ready = []wire.StoreID{1, 2}
	if step, done := (Move{From: 2}).Next(r); step != (Step{}) || done {
		t.Errorf("removing one of two ready voters of three: got %+v, %v", step, done)
	}
	w.join("")
	w.change(r, &wire.ReplicaChange{AddLearnerStore: 4})
	if step, done := (Move{From: 3, To: 4}).Next(r); step != (Step{}) || done {
		t.Errorf("learner not ready: got %+v, %v", step, done)
	}
	r.Ready = append(r.Ready, 4)
	if step, _ := (Move{From: 3, To: 4}).Next(r); step.Change.GetPromoteStore() != 4 || step.Change.GetRemoveStore() != 3 {
		t.Errorf("learner ready: got %+v, want one joint change", step)
	}
}

func BenchmarkPlanOfSettledRanges(b *testing.B) {
	w := newWorld(&testing.T{}, 1, "", "", "", "", "")
	for i := range uint32(1000) {
		w.split(key(i), true)
	}
	w.settle()
	for b.Loop() {
		Plan(w.Cluster)
	}
}

// A plan takes time for each range, so a fixed number of moves from each would make healing quadratic.
func TestPlansToReplaceANodeDoNotGrowWithTheRanges(t *testing.T) {
	for _, ranges := range []int{1000, 10_000} {
		c := Cluster{Nodes: []Node{{Store: 1}, {Store: 2}, {Store: 3, Health: Dead}, {Store: 4}}, Replicas: 3, SplitSize: 1 << 30}
		for id := range uint64(ranges) {
			c.Ranges = append(c.Ranges, &Range{Desc: desc(1+id, 1, "", "", 1, 2, 3), Leader: 1, Ready: []wire.StoreID{1, 2}})
		}
		if moves := count[Move](Plan(c)); moves != ranges/rangesPerAction {
			t.Errorf("one plan moves %d of %d ranges", moves, ranges)
		}
	}
}

func TestLeadershipGoesOnlyWhereAnElectionCanBeWon(t *testing.T) {
	for want, unreachable := range map[bool][]uint64{true: {3}, false: {3, 4}} {
		c := Cluster{Nodes: []Node{{Store: 1}, {Store: 2, Unreachable: unreachable}, {Store: 3, RecentlyUp: true}, {Store: 4, RecentlyUp: true}}, Replicas: 4}
		for id := range uint64(8) {
			c.Ranges = append(c.Ranges, &Range{Desc: desc(1+id, 1, "", "", 1, 2, 3, 4), Leader: 1, Ready: []wire.StoreID{1, 2, 3, 4}})
		}
		if transfers := count[TransferLeader](Plan(c)); transfers > 0 != want {
			t.Errorf("%d transfers to a node that cannot reach %v", transfers, unreachable)
		}
	}
}
