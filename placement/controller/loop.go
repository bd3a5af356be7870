package controller

import (
	"context"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// The pause between rounds grows with the number of ranges, as the cost of a round does.
	// An idle cluster then spends the same small share of a core at any size.
	idlePause         = time.Second
	idlePausePerRange = 5 * time.Millisecond
	// busySpeedup is how many times shorter the pause is just after an event.
	busySpeedup = 50
	// seedWait is how long a new cluster waits for all its seeds to register, if their number decides its replica count.
	seedWait = 3 * time.Second
)

// controlLoop repeatedly compares the cluster with what it should be, and starts the changes that it needs.
type controlLoop struct {
	leader   *leaderState
	observer *observer
	executor *executor
	cleaner  *cleaner
	opts     Options
	began    time.Time
}

// run starts a round after each event, and then at growing intervals, because
// the effects of an event, such as an election, take a while to show.
func (l *controlLoop) run() {
	defer l.leader.tasks.Cancel()
	for pause := time.Duration(0); ; {
		links := l.opts.Peers.Changed()
		state := l.leader.state()
		if state == nil {
			return
		}
		longest := idlePause + time.Duration(l.round(l.leader.ctx, state))*idlePausePerRange
		shortest := longest / busySpeedup
		if !wait.Sleep(l.leader.ctx, shortest) {
			return
		}
		pause = min(2*pause+shortest, longest)
		select {
		case <-l.leader.wake:
			pause = 0
		case <-links:
			pause = 0
		case <-time.After(pause):
		case <-l.leader.ctx.Done():
			return
		}
	}
}

func (l *controlLoop) round(ctx context.Context, first *statemachine.State) (ranges int) {
	members := memberList(first.Members())
	if members.find(l.opts.Store.ID()) == nil {
		return 0
	}
	cluster, reports := l.observer.observe(ctx, first)
	cluster.Replicas = l.updateReplicaCount(ctx, cluster)
	if !first.IsOpen() && !l.awaitsSeeds(members) {
		l.openToClients(ctx, cluster)
	}
	l.executor.start(placement.Plan(cluster), cluster.Ranges)
	l.cleaner.finishRemovals(members, cluster)
	l.cleaner.sendOrders(members, reports, cluster.Ranges)
	l.updateDirectory(ctx, cluster.Ranges)
	return len(cluster.Ranges)
}

// updateReplicaCount records the default replica count if that has changed (K7), and returns the count in force.
func (l *controlLoop) updateReplicaCount(ctx context.Context, cluster placement.Cluster) int {
	if l.opts.Config.Ranges.Replicas != 0 || !placement.Whole(cluster.Ranges) {
		return cluster.Replicas
	}
	next := placement.DefaultReplicas(cluster.Replicas, cluster)
	if next == cluster.Replicas || l.leader.submit(ctx, &wire.Command{Op: &wire.Command_DefaultReplicas{DefaultReplicas: uint32(next)}}) != nil {
		return cluster.Replicas
	}
	l.opts.Log.Info("the number of members has changed the replica count", "replicas", next)
	return next
}

// awaitsSeeds reports whether a new cluster should wait for more seeds to register, since they would raise the replica count.
func (l *controlLoop) awaitsSeeds(members memberList) bool {
	c := l.opts.Config
	return c.Ranges.Replicas == 0 && len(c.Cluster.Seeds) >= placement.ManyReplicas &&
		members.staying() < placement.ManyReplicas && time.Since(l.began) < seedWait
}

// openToClients opens a new cluster once range 1 has enough voters (J2).
func (l *controlLoop) openToClients(ctx context.Context, cluster placement.Cluster) {
	first := placement.Owner(cluster.Ranges, nil)
	if first == nil || len(first.Desc.Voters()) < placement.VotersToOpen(cluster, len(l.opts.Config.Cluster.Seeds), l.opts.Restored()) {
		return
	}
	if l.leader.submit(ctx, &wire.Command{Op: &wire.Command_OpenCluster{OpenCluster: &wire.OpenCluster{}}}) == nil {
		l.opts.Log.Info("the cluster is open to clients", "voters", len(first.Desc.Voters()))
	}
}

// updateDirectory publishes the descriptors that range 1's directory lacks, or has an older generation of.
func (l *controlLoop) updateDirectory(ctx context.Context, ranges []*placement.Range) {
	state := l.leader.state()
	if state == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, reportTimeout)
	defer cancel()
	directory, err := state.Directory(ctx)
	if newer := placement.Unpublished(ranges, directory); err == nil && len(newer) > 0 {
		_ = l.opts.Keyspace.Publish(ctx, newer) // The next round tries again.
	}
}
