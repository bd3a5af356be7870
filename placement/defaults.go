package placement

import "github.com/flotilla-kv/flotilla/wire"

// The values of ranges.replicas and ranges.split_size while they are unset.
const (
	FewReplicas, ManyReplicas = 3, 5

	defaultSplitSize = 512 << 20
	// firstSplitSize is the most that etcd is advised to hold.
	firstSplitSize = 8 << 30
)

// DefaultReplicas returns the replica count that should hold from now on, given the one that does (K7).
func DefaultReplicas(current int, c Cluster) int {
	var staying, live []Node
	for _, n := range c.Nodes {
		if !n.Leaving {
			staying = append(staying, n)
		}
		if n.sound() {
			live = append(live, n)
		}
	}
	switch {
	case len(staying) < ManyReplicas:
		return FewReplicas
	case current == ManyReplicas:
		return ManyReplicas
	case len(live) >= ManyReplicas && withRoomForShare(live, c.Ranges) >= ManyReplicas:
		return ManyReplicas
	}
	return FewReplicas
}

// withRoomForShare counts the nodes that could take an equal share of ManyReplicas copies of the data.
func withRoomForShare(nodes []Node, ranges []*Range) (count int) {
	var disk, index, held, total float64
	for _, n := range nodes {
		disk, index = disk+float64(n.Capacity.GetDiskUsed()), index+float64(n.Capacity.GetIndexUsed())
	}
	for _, r := range ranges {
		total += float64(r.weight())
		for _, n := range nodes {
			if r.Desc.On(n.Store) != nil {
				held += float64(r.weight())
			}
		}
	}
	// What the nodes use now, for the copies that they hold, gives the cost of more.
	scale := ManyReplicas * total / held / float64(len(nodes))
	for _, n := range nodes {
		if !n.Full && fits(n.Capacity, scale*disk, scale*index) {
			count++
		}
	}
	return count
}

func fits(c *wire.Capacity, disk, index float64) bool {
	return disk <= float64(c.GetDiskUsed()+c.GetDiskRoom()) && index <= float64(c.GetIndexUsed()+c.GetIndexRoom())
}

// DefaultSplitSize returns the size above which a range splits, or zero if none does (K8). While
// every member holds everything a split spreads nothing, and it ends consecutive revisions for good.
func DefaultSplitSize(everSplit bool, storeBytes uint64, members, replicas int) uint64 {
	if everSplit || storeBytes > firstSplitSize && members > replicas {
		return defaultSplitSize
	}
	return 0
}
