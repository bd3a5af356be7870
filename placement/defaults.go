package placement

import "github.com/flotilla-kv/flotilla/internal/slicesx"

// The values of ranges.replicas and ranges.split_size while they are unset.
const (
	FewReplicas, ManyReplicas = 3, 5

	defaultSplitSize = 512 << 20
	// firstSplitSize is the most that etcd is advised to hold.
	firstSplitSize = 8 << 30
)

// DefaultReplicas returns the replica count while ranges.replicas is unset (K7). It rises to ManyReplicas once that many
// live nodes have room for their share. Only removing members lowers it, so an outage never reduces the number of copies.
func DefaultReplicas(current int, c Cluster) int {
	staying := slicesx.Count(c.Nodes, func(n Node) bool { return !n.Leaving })
	live := slicesx.Filter(c.Nodes, Node.eligible)
	if staying >= ManyReplicas && (current == ManyReplicas || withRoomForShare(live, c.Ranges) >= ManyReplicas) {
		return ManyReplicas
	}
	return FewReplicas
}

// withRoomForShare counts the nodes that would have room if ManyReplicas copies of the data were spread evenly over nodes.
func withRoomForShare(nodes []Node, ranges []*Range) int {
	var disk, held, total float64
	for _, n := range nodes {
		disk += float64(n.Capacity.GetDiskUsed())
	}
	for _, r := range ranges {
		total += float64(r.weight())
		for _, n := range nodes {
			if r.Desc.On(n.Store) != nil {
				held += float64(r.weight())
			}
		}
	}
	// The cost of more copies is extrapolated from what the present ones use.
	scale := ManyReplicas * total / held / float64(len(nodes))
	return slicesx.Count(nodes, func(n Node) bool {
		return !n.Full && scale*disk <= float64(n.Capacity.GetDiskUsed()+n.Capacity.GetDiskRoom())
	})
}

// DefaultSplitSize returns the size above which a range splits, or zero if none does (K8). The first split is put off:
// it spreads no data while every member holds a full copy, and after it revisions are never consecutive again.
func DefaultSplitSize(everSplit bool, storeBytes uint64, members, replicas int) uint64 {
	if everSplit || storeBytes > firstSplitSize && members > replicas {
		return defaultSplitSize
	}
	return 0
}

// VotersToOpen returns how many voters range 1 needs before a new cluster serves clients (J2). The
// cluster waits for all its seeds. After a restore it waits only for those that are up, but for a majority at least (K6).
func VotersToOpen(c Cluster, seeds int, restored bool) int {
	if !restored {
		return min(c.Replicas, seeds)
	}
	up := slicesx.Count(c.Nodes, func(n Node) bool { return n.eligible() && !n.Full })
	return min(c.Replicas, seeds, max(up, seeds/2+1))
}
