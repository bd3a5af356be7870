package controller

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/sync/semaphore"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// A round costs time for each range, so rounds are spaced by the number of
	// ranges: an idle cluster spends the same small share of a core at any size.
	idlePause         = time.Second
	idlePausePerRange = 5 * time.Millisecond
	// busyPauses is how many times closer together rounds may be after an event.
	busyPauses = 50
	// freshFor keeps leadership from a node that may yet go again.
	freshFor = 3 * time.Second
)

// reign is one term as range 1's leader.
type reign struct {
	*Controller
	term   uint64
	began  time.Time
	ctx    context.Context
	cancel context.CancelFunc
	tasks  sync.WaitGroup
	// roundSoon brings the next round forward.
	roundSoon wait.Bell
	// membership is held from judging a change of the member list until it is made.
	membership *semaphore.Weighted

	// Only run uses this.
	removedAt map[wire.StoreID]time.Time

	mu       sync.Mutex
	presence map[wire.StoreID]presence
	doing    map[wire.RangeID]placement.Action
	setbacks map[wire.RangeID]setback
	pinned   map[wire.RangeID]time.Time
	chores   map[wire.StoreID]*chores
}

// presence is whether a store answers, and since when it has or has not.
type presence struct {
	answers bool
	since   time.Time
}

func newReign(ctx context.Context, s *Controller, term uint64) *reign {
	r := &reign{
		Controller: s,
		term:       term,
		began:      time.Now(),
		roundSoon:  wait.NewBell(),
		membership: semaphore.NewWeighted(1),
		removedAt:  map[wire.StoreID]time.Time{},
		presence:   map[wire.StoreID]presence{},
		doing:      map[wire.RangeID]placement.Action{},
		setbacks:   map[wire.RangeID]setback{},
		pinned:     map[wire.RangeID]time.Time{},
		chores:     map[wire.StoreID]*chores{},
	}
	r.ctx, r.cancel = context.WithCancel(ctx)
	return r
}

// spawn runs task in a goroutine that end waits for, and reports whether it did.
func (r *reign) spawn(task func()) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ctx.Err() != nil {
		return false
	}
	r.tasks.Go(task)
	return true
}

func (r *reign) end() {
	r.mu.Lock()
	r.cancel()
	r.mu.Unlock()
	r.tasks.Wait()
}

// run holds a round after each event, and then at growing intervals: the
// effects of an event, such as an election, take a while to show.
func (r *reign) run() {
	defer r.cancel()
	for pause := time.Duration(0); ; {
		links := r.opts.Peers.Changed()
		state := r.state()
		if state == nil {
			return
		}
		longest := idlePause + time.Duration(r.round(state.Members(), state.IsOpen()))*idlePausePerRange
		shortest := longest / busyPauses
		if !wait.Sleep(r.ctx, shortest) {
			return
		}
		pause = min(2*pause+shortest, longest)
		select {
		case <-r.roundSoon:
			pause = 0
		case <-links:
			pause = 0
		case <-time.After(pause):
		case <-r.ctx.Done():
			return
		}
	}
}

// state returns range 1's state, or nil if the reign is over.
func (r *reign) state() *statemachine.State {
	if state, term, ok := r.opts.Keyspace.Leading(); ok && term == r.term {
		return state
	}
	return nil
}

// members returns the member list, or false if the reign is over.
func (r *reign) members() (roster, bool) {
	if state := r.state(); state != nil {
		return state.Members(), true
	}
	return nil, false
}

// round looks at the cluster, starts what it needs, and returns the number of ranges.
func (r *reign) round(members roster, open bool) int {
	if members.find(r.id) == nil {
		return 0
	}
	cluster, reports := r.look(r.ctx, members)
	cluster.Replicas = r.reviewReplicas(cluster)
	if !open && !r.awaitsSeeds(members) {
		r.open(cluster)
	}
	byID := map[wire.RangeID]*placement.Range{}
	for _, rng := range cluster.Ranges {
		byID[rng.Desc.ID()] = rng
	}
	for _, action := range placement.Plan(cluster) {
		r.start(action, byID[action.Ranges()[0]])
	}
	r.finishRemovals(members, cluster)
	r.tidy(members, reports, cluster.Ranges)
	r.publish(cluster.Ranges)
	return len(cluster.Ranges)
}

// look surveys the members and returns the cluster as a plan needs it.
func (r *reign) look(ctx context.Context, members roster) (placement.Cluster, []*wire.NodeReport) {
	first := r.state()
	if first == nil {
		// Without range 1's record, the default replica count would seem to have fallen.
		return placement.Cluster{}, nil
	}
	settings := settingsOf(r.opts.Config.Ranges, first)
	cluster := placement.Cluster{Replicas: settings.replicas, SplitSize: settings.splitSize}
	// An action that ends during the survey may not show in it, and must not be planned again.
	r.mu.Lock()
	doing := maps.Clone(r.doing)
	r.mu.Unlock()
	reports := r.survey(ctx, r.everyone(), &wire.ReportRequest{AllRanges: true, SplitSize: cluster.SplitSize})
	cluster.Ranges = placement.Ranges(reports, nil)

	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	maps.DeleteFunc(r.setbacks, func(_ wire.RangeID, s setback) bool { return now.Sub(s.at) > setbackMemory })
	maps.DeleteFunc(r.pinned, func(_ wire.RangeID, at time.Time) bool { return now.Sub(at) > pinnedFor })
	stores := map[wire.StoreID]bool{}
	for _, m := range members {
		if m.State != wire.Member_REMOVED {
			stores[wire.StoreID(m.StoreId)] = true
		}
	}
	for _, rng := range cluster.Ranges {
		id := rng.Desc.ID()
		_, rng.Pinned = r.pinned[id]
		rng.Doing, rng.Resting, rng.Shunned = doing[id], r.setbacks[id].resting(now), r.setbacks[id].shunned
		for _, replica := range rng.Desc.Replicas {
			stores[replica.Store()] = true
		}
	}
	for _, store := range slices.Sorted(maps.Keys(stores)) {
		cluster.Nodes = append(cluster.Nodes, r.judge(store, members, reportFrom(reports, store), now))
	}
	return cluster, reports
}

func reportFrom(reports []*wire.NodeReport, store wire.StoreID) *wire.NodeReport {
	if i := slices.IndexFunc(reports, func(r *wire.NodeReport) bool { return r.StoreId == uint64(store) }); i >= 0 {
		return reports[i]
	}
	return nil
}

// judge describes a node from its report, which is nil if it gave none. The caller holds mu.
func (r *reign) judge(store wire.StoreID, members roster, report *wire.NodeReport, now time.Time) placement.Node {
	answers := report != nil && !report.Stopping
	p, known := r.presence[store]
	if !known && answers {
		p = presence{answers: true}
	} else if !known || p.answers != answers {
		p = presence{answers: answers, since: now}
	}
	r.presence[store] = p

	node := placement.Node{
		Store:       store,
		Zone:        members.find(store).GetZone(),
		Leaving:     members.leaving(store),
		Full:        slices.Contains(report.GetAlarms(), pb.AlarmType_NOSPACE),
		Capacity:    report.GetCapacity(),
		Unreachable: report.GetUnreachableStores(),
	}
	switch lasted := now.Sub(p.since); {
	case answers:
		node.Fresh = lasted < freshFor
	case lasted < r.opts.Config.Ranges.DeadAfter:
		node.Health = placement.Silent
	default:
		node.Health = placement.Dead
	}
	return node
}

// open lets clients in once range 1 has enough voters (J2).
func (r *reign) open(cluster placement.Cluster) {
	first := placement.Owner(cluster.Ranges, nil)
	if first == nil || len(first.Desc.Voters()) < min(cluster.Replicas, r.founders(cluster)) {
		return
	}
	if r.submit(r.ctx, &wire.Command{Op: &wire.Command_OpenCluster{OpenCluster: &wire.OpenCluster{}}}) == nil {
		r.opts.Log.Info("the cluster is open to clients", "voters", len(first.Desc.Voters()))
	}
}

// founders is how many nodes a new cluster waits for: all its seeds or, after
// a restore, those that are there, if they are most of the seeds (K6).
func (r *reign) founders(cluster placement.Cluster) int {
	seeds := len(r.opts.Config.Cluster.Seeds)
	if r.opts.Restored == nil || !r.opts.Restored() {
		return seeds
	}
	present := 0
	for _, n := range cluster.Nodes {
		if n.Health == placement.Live && !n.Leaving && !n.Full {
			present++
		}
	}
	return min(seeds, max(present, seeds/2+1))
}

func (r *reign) submit(ctx context.Context, command *wire.Command) error {
	_, err := r.opts.Keyspace.Submit(ctx, command)
	return err
}

// publish brings the directory up to date with replica changes, and fills its gaps.
func (r *reign) publish(ranges []*placement.Range) {
	state := r.state()
	if state == nil {
		return
	}
	ctx, cancel := context.WithTimeout(r.ctx, reportTimeout)
	defer cancel()
	directory, err := state.Directory(ctx)
	if err != nil {
		return
	}
	if newer := placement.Unpublished(ranges, directory); len(newer) > 0 {
		_ = r.opts.Keyspace.Publish(ctx, newer) // The next round tries again.
	}
}
