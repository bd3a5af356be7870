package placement

import (
	"testing"

	"github.com/flotilla-kv/flotilla/wire"
)

func TestDefaultReplicas(t *testing.T) {
	const size = 1000
	for name, test := range map[string]struct {
		nodes, current, want int
		change               func(last *Node)
	}{
		"four members":             {4, 3, 3, func(*Node) {}},
		"five members":             {5, 3, 5, func(*Node) {}},
		"the fifth is silent":      {5, 3, 3, func(n *Node) { n.Health = Silent }},
		"the fifth is full":        {5, 3, 3, func(n *Node) { n.Full = true }},
		"the fifth lacks disk":     {5, 3, 3, func(n *Node) { n.Capacity.DiskRoom = size - 1 }},
		"only the sixth lacks any": {6, 3, 5, func(n *Node) { n.Capacity.DiskRoom = 0 }},
		"one of five dies":         {5, 5, 5, func(n *Node) { n.Health = Dead }},
		"one of five fills up":     {5, 5, 5, func(n *Node) { n.Full = true }},
		"one of five is removed":   {5, 5, 3, func(n *Node) { n.Leaving = true }},
		"one of six is removed":    {6, 5, 5, func(n *Node) { n.Leaving = true }},
	} {
		c := Cluster{Ranges: []*Range{{Desc: desc(1, 1, "", "", 1, 2, 3), Bytes: size}}}
		for i := range test.nodes {
			capacity := &wire.Capacity{DiskRoom: size + 1}
			if i < 3 {
				capacity = &wire.Capacity{DiskUsed: size, DiskRoom: 1}
			}
			c.Nodes = append(c.Nodes, Node{Store: wire.StoreID(i + 1), Capacity: capacity})
		}
		test.change(&c.Nodes[test.nodes-1])
		if got := DefaultReplicas(test.current, c); got != test.want {
			t.Errorf("%s: got %d, want %d", name, got, test.want)
		}
	}
}

func TestDefaultSplitSize(t *testing.T) {
	for _, test := range []struct {
		everSplit         bool
		bytes             uint64
		members, replicas int
		want              uint64
	}{
		{false, 100 << 30, 3, 3, 0},
		{false, 100 << 30, 5, 5, 0},
		{false, 8 << 30, 9, 5, 0},
		{false, 8<<30 + 1, 4, 3, 512 << 20},
		{true, 0, 1, 3, 512 << 20},
	} {
		if got := DefaultSplitSize(test.everSplit, test.bytes, test.members, test.replicas); got != test.want {
			t.Errorf("%+v: got %d", test, got)
		}
	}
}

func TestNothingSplitsWithoutASplitSize(t *testing.T) {
	huge := &Range{Desc: desc(1, 1, "", "", 1), Leader: 1, Ready: []wire.StoreID{1}, Bytes: 1 << 40, BytesBelow: 1 << 39, SplitKey: []byte("m")}
	for size, want := range map[uint64]int{0: 0, 1 << 20: 1} {
		if plan := Plan(Cluster{Nodes: []Node{{Store: 1}}, Ranges: []*Range{huge}, Replicas: 1, SplitSize: size}); len(plan) != want {
			t.Errorf("with a split size of %d, the plan is %v", size, plan)
		}
	}
}
