package controller

import (
	"cmp"
	"strconv"

	"github.com/dustin/go-humanize"

	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// rangeSettings returns ranges.replicas and ranges.split_size with their defaults applied. A split size
// of zero splits nothing. first is range 1's state, or nil on a node that has none.
func rangeSettings(set config.Ranges, first *statemachine.State) (replicas int, splitSize uint64) {
	if first == nil {
		return cmp.Or(set.Replicas, placement.FewReplicas), uint64(set.SplitSize)
	}
	replicas = cmp.Or(set.Replicas, first.DefaultReplicas(), placement.FewReplicas)
	// Until the first split, range 1 is the whole store.
	var whole wire.ReplicaReport
	measure(&whole, first.View(), 0)
	members := memberList(first.Members()).staying()
	return replicas, cmp.Or(uint64(set.SplitSize), placement.DefaultSplitSize(first.Sharded(), whole.Bytes, members, replicas))
}

// describeSettings returns this node's values of the settings that should be the same on all nodes (J3).
func describeSettings(c config.Config) map[string]string {
	settings := map[string]string{
		"ranges.replicas":   "unset",
		"ranges.split_size": "unset",
		"ranges.dead_after": c.Ranges.DeadAfter.String(),
		"history.retention": c.History.Retention.String(),
	}
	if c.Ranges.Replicas != 0 {
		settings["ranges.replicas"] = strconv.Itoa(c.Ranges.Replicas)
	}
	if c.Ranges.SplitSize != 0 {
		settings["ranges.split_size"] = humanize.IBytes(uint64(c.Ranges.SplitSize))
	}
	return settings
}
