package peer

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/wire"
)

// modelSeed is a node that acts on decideJoin, and hears its seeds one at a time.
type modelSeed struct {
	hello *wire.HelloResponse
	down  bool
	// side is its part of a partitioned network.
	side  int
	heard []answer
}

type model struct {
	*rand.Rand
	seeds   []string
	nodes   []*modelSeed
	founded []uint64
}

// step has a node hear one more seed, or act on what it has heard, however old that is.
func (m *model) step(n *modelSeed) {
	if i := len(n.heard); i < len(m.nodes) {
		a := answer{HelloResponse: m.nodes[i].hello, seed: m.seeds[i]}
		if m.nodes[i].down || m.nodes[i].side != n.side {
			a = answer{seed: m.seeds[i], err: errors.New("down")}
		}
		n.heard = append(n.heard, a)
		return
	}
	d, next := decideJoin(n.hello, n.heard, wire.ClusterID(m.Uint64())), proto.CloneOf(n.hello)
	switch {
	case d.found:
		panic("an empty cluster is founded beside a snapshot")
	case d.founders > 0:
		next.ClusterId, next.Pledge, next.Joinable = next.Pledge.ClusterId, nil, true
		m.founded = append(m.founded, next.ClusterId)
	case d.pledge != nil:
		next.Pledge = d.pledge
	case d.join != nil && next.Restore != nil:
		next = &wire.HelloResponse{Self: &wire.Peer{StoreId: m.Uint64()}, Seeds: m.seeds, HadData: true}
	case d.join != nil:
		next.ClusterId, next.Restore, next.Pledge, next.Joinable = d.join.ClusterId, d.join.Restore, nil, true
	}
	n.hello, n.heard = next, nil
}

// TestRestoreFoundsOneCluster guards K6: whatever the crashes, partitions and delays,
// at most one cluster is founded, and once they end every seed belongs to it.
func TestRestoreFoundsOneCluster(t *testing.T) {
	for seed := range uint64(1500) {
		m := &model{Rand: rand.New(rand.NewPCG(seed, 0))}
		for i := range 1 + m.IntN(5) {
			m.seeds = append(m.seeds, fmt.Sprint("s", i))
		}
		for i := range m.seeds {
			hello := &wire.HelloResponse{Self: &wire.Peer{StoreId: m.Uint64()}, Seeds: m.seeds}
			if i == 0 || m.IntN(3) > 0 {
				hello.Restore = &wire.Restore{Digest: []byte("snapshot")}
			}
			m.nodes = append(m.nodes, &modelSeed{hello: hello})
		}
		for range 100 {
			n := m.nodes[m.IntN(len(m.nodes))]
			switch m.IntN(8) {
			case 0:
				n.down, n.heard = !n.down, nil
			case 1, 2:
				n.side = m.IntN(2)
			}
			for burst := m.IntN(12); burst > 0 && !n.down && n.hello.ClusterId == 0; burst-- {
				m.step(n)
			}
		}
		for range 60 {
			for _, n := range m.nodes {
				if n.down, n.side = false, 0; n.hello.ClusterId == 0 {
					m.step(n)
				}
			}
		}
		for i, n := range m.nodes {
			if len(m.founded) != 1 || n.hello.ClusterId != m.founded[0] {
				t.Fatalf("seed %d: founded %x, and node %d ends as %v", seed, m.founded, i, n.hello)
			}
		}
	}
}

// TestPledgeHoldsAgainstTheOldCluster guards K6: the old cluster's last node still believes in its leader.
func TestPledgeHoldsAgainstTheOldCluster(t *testing.T) {
	seeds := []string{"a", "b", "c"}
	self := &wire.HelloResponse{Self: &wire.Peer{StoreId: 2}, Seeds: seeds, Pledge: &wire.Pledge{Founder: 1, Seed: "a", ClusterId: 7}}
	old := &wire.HelloResponse{Self: &wire.Peer{StoreId: 3}, ClusterId: 9, Joinable: true}
	for name, tc := range map[string]struct {
		founder answer
		joins   bool
	}{
		"has just founded": {answer{HelloResponse: &wire.HelloResponse{Self: &wire.Peer{StoreId: 1}, ClusterId: 7}}, false},
		"is silent":        {answer{err: errors.New("down")}, false},
		"was emptied":      {answer{HelloResponse: &wire.HelloResponse{Self: &wire.Peer{StoreId: 4}}}, true},
	} {
		tc.founder.seed = "a"
		d := decideJoin(self, []answer{tc.founder, {HelloResponse: self, seed: "b"}, {HelloResponse: old, seed: "c"}}, 1)
		if (d.join != nil) != tc.joins {
			t.Errorf("when the founder %s: got %+v", name, d)
		}
	}
}
