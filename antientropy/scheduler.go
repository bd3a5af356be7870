package antientropy

import (
	"context"
	"maps"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// maxJobs limits the repairs, comparisons and checks that run at once.
	maxJobs = 4
	// The replicas are scanned for work every scanInterval, plus scanPerReplica for each so that many idle ones cost little.
	scanInterval   = 200 * time.Millisecond
	scanPerReplica = time.Millisecond
	// jobPause is the mean time between two jobs on one replica.
	jobPause = 500 * time.Millisecond
)

// scheduler runs at most one background job at a time on each replica, and drops state that has expired.
type scheduler struct {
	store    *raftstore.Store
	checker  *checker
	comparer *comparer
	repairer *replicaRepairer
	puller   *Puller
	pins     *pins
}

func (s *scheduler) run(ctx context.Context) {
	var jobs sync.WaitGroup
	defer jobs.Wait()
	slots := make(chan struct{}, maxJobs)
	var busy sync.Map // the ranges whose job, or the pause after it, is under way
	var replicas []*raftstore.Replica
	for wait.Sleep(ctx, jitter(scanInterval+time.Duration(len(replicas))*scanPerReplica)) {
		s.pins.expire()
		s.checker.ranges.dropDeleted(s.store)
		s.comparer.mismatches.dropDeleted(s.store)
		s.repairer.ranges.dropDeleted(s.store)
		s.puller.nextTieBreak.dropDeleted(s.store)
		replicas = s.store.Replicas()
		for _, r := range replicas {
			if _, ok := busy.Load(r.RangeID()); ok {
				continue
			}
			if job := s.nextJob(r); job != nil {
				busy.Store(r.RangeID(), true)
				slots <- struct{}{} // Every job ends with ctx, so this cannot block for ever.
				jobs.Go(func() {
					job(ctx, r)
					<-slots
					wait.Sleep(ctx, jitter(jobPause))
					busy.Delete(r.RangeID())
				})
			}
		}
	}
}

// nextJob returns the most urgent work for a replica, or nil.
func (s *scheduler) nextJob(r *raftstore.Replica) func(context.Context, *raftstore.Replica) {
	id, stored := r.RangeID(), r.Storage()
	view := stored.View()
	if view == nil {
		return nil
	}
	if stored.QuarantineCause() != "" {
		s.comparer.mismatches.take(id) // The repair makes a comparison pointless.
		return s.repairer.repair
	}
	s.repairer.ranges.take(id) // The replica is not quarantined, so forget its last repair.
	switch {
	case s.checker.due(id, view.State().AppliedIndex) && r.Leadership().Serving:
		return s.checker.logCheck
	case s.comparer.mismatches.get(id) != 0 || stored.Dispute() != nil:
		return s.comparer.investigate
	}
	return nil
}

// jitter spreads a duration by a quarter either way, so that stores do not act in step.
func jitter(d time.Duration) time.Duration { return d - d/4 + rand.N(d/2+1) }

// rangeMap holds a value for each local range, which is zero until it is updated. It is safe for concurrent use.
type rangeMap[T any] struct {
	mu     sync.Mutex
	values map[wire.RangeID]T
}

func (m *rangeMap[T]) get(id wire.RangeID) T {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.values[id]
}

// take removes a value and returns it.
func (m *rangeMap[T]) take(id wire.RangeID) T {
	m.mu.Lock()
	defer m.mu.Unlock()
	defer delete(m.values, id)
	return m.values[id]
}

// update calls change under the lock, and returns the new value.
func (m *rangeMap[T]) update(id wire.RangeID, change func(*T)) T {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.values == nil {
		m.values = map[wire.RangeID]T{}
	}
	value := m.values[id]
	change(&value)
	m.values[id] = value
	return value
}

func (m *rangeMap[T]) dropDeleted(store *raftstore.Store) {
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.values, func(id wire.RangeID, _ T) bool { return store.Replica(id) == nil })
}
