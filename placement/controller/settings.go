package controller

import (
	"cmp"
	"strconv"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// seedWait is how long a new cluster waits for all its seeds to register, if their number decides its replica count.
const seedWait = 3 * time.Second

// rangeSettings is ranges.replicas and ranges.split_size with their defaults worked out.
type rangeSettings struct {
	replicas int
	// splitSize is zero if nothing splits by size.
	splitSize uint64
}

// settingsOf takes range 1's state, which is nil on a node that has none.
func settingsOf(set config.Ranges, first *statemachine.State) rangeSettings {
	s := rangeSettings{replicas: set.Replicas, splitSize: uint64(set.SplitSize)}
	if first == nil {
		s.replicas = cmp.Or(s.replicas, placement.FewReplicas)
		return s
	}
	s.replicas = cmp.Or(s.replicas, first.DefaultReplicas(), placement.FewReplicas)
	// Until the first split, range 1 is the whole store.
	var whole wire.ReplicaReport
	measure(&whole, first.View(), 0)
	s.splitSize = cmp.Or(s.splitSize, placement.DefaultSplitSize(first.Sharded(), whole.Bytes, roster(first.Members()).staying(), s.replicas))
	return s
}

// describeSettings gives the settings that concern the whole cluster as an operator has set them (J3).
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

// reviewReplicas records the default replica count if that has changed (K7), and returns the count in force.
func (r *reign) reviewReplicas(cluster placement.Cluster) int {
	if r.opts.Config.Ranges.Replicas != 0 || !placement.Whole(cluster.Ranges) {
		return cluster.Replicas
	}
	next := placement.DefaultReplicas(cluster.Replicas, cluster)
	if next == cluster.Replicas || r.submit(r.ctx, &wire.Command{Op: &wire.Command_DefaultReplicas{DefaultReplicas: uint32(next)}}) != nil {
		return cluster.Replicas
	}
	r.opts.Log.Info("the number of members has changed the replica count", "replicas", next)
	return next
}

// awaitsSeeds reports whether more seeds may soon raise the replica count. Five nodes should not open with three copies.
func (r *reign) awaitsSeeds(members roster) bool {
	c := r.opts.Config
	return c.Ranges.Replicas == 0 && len(c.Cluster.Seeds) >= placement.ManyReplicas &&
		members.staying() < placement.ManyReplicas && time.Since(r.began) < seedWait
}
