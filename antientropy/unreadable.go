package antientropy

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// A report names so many lost keys, and each retry takes so many records.
	namedLostKeys = 100
	// unreadableRetry is the mean time between attempts at records that nobody reads.
	unreadableRetry = time.Second
)

// unreadable is a damaged record that no other replica has supplied.
type unreadable struct {
	// replica held it then. A split or a merge may have moved a KV key since.
	replica *storage.Replica
	key     string
	version mst.Version
	since   time.Time
	// lost says that the other replicas lack it too.
	lost bool
}

// unreadables holds those that are known, by digest. It is only in memory, and no larger than the index (K1).
type unreadables struct {
	mu  sync.Mutex
	all map[uint64]unreadable
}

// note adds a record, and returns what was known of it before.
func (us *unreadables) note(u unreadable) (before unreadable, known bool) {
	us.mu.Lock()
	defer us.mu.Unlock()
	if before, known = us.all[u.version.Digest]; known {
		u.since, u.lost = before.since, u.lost || before.lost
	} else if us.all == nil {
		us.all = map[uint64]unreadable{}
	}
	us.all[u.version.Digest] = u
	return before, known
}

// overdue reports whether a record has been unreadable for longer than a reader waits.
func (us *unreadables) overdue(v mst.Version) bool {
	us.mu.Lock()
	defer us.mu.Unlock()
	u, known := us.all[v.Digest]
	return known && time.Since(u.since) > mendTimeout
}

func (us *unreadables) forget(v mst.Version) {
	us.mu.Lock()
	defer us.mu.Unlock()
	delete(us.all, v.Digest)
}

// list returns them in no certain order.
func (us *unreadables) list() []unreadable {
	us.mu.Lock()
	defer us.mu.Unlock()
	return slices.Collect(maps.Values(us.all))
}

// holder returns the newest view that has the record, or nil.
func (u unreadable) holder(replicas []*storage.Replica) (view *storage.View) {
	holds := func(r *storage.Replica) bool {
		view = r.View()
		item := view.Tree().Get(u.key)
		i, found := item.Search(u.version.Rev, u.version.Op)
		return found && item.Index(i).Digest == u.version.Digest && r.Phase() != storage.Deleted
	}
	if holds(u.replica) || slices.ContainsFunc(replicas, holds) {
		return view
	}
	return nil
}

// holderIfCurrent is holder for a record that is the current value of a client's key, and nil for any other.
func (u unreadable) holderIfCurrent(replicas []*storage.Replica) *storage.View {
	if view := u.holder(replicas); view != nil && isKV(u.key) && view.Tree().Get(u.key).Latest() == u.version {
		return view
	}
	return nil
}

// initialized returns the local replicas that have a state.
func (s *Service) initialized() (replicas []*storage.Replica) {
	for _, r := range s.store.Replicas() {
		if r.Storage().View() != nil {
			replicas = append(replicas, r.Storage())
		}
	}
	return replicas
}

// retryUnreadable mends or forgets unreadable records when their fault has passed, here or on another replica.
func (s *Service) retryUnreadable(ctx context.Context) {
	for wait.Sleep(ctx, jitter(unreadableRetry)) {
		all := s.unreadable.list()
		if len(all) == 0 {
			continue
		}
		replicas := s.initialized()
		for _, u := range all[:min(len(all), namedLostKeys)] {
			if view := u.holder(replicas); view == nil {
				s.unreadable.forget(u.version)
			} else {
				_, _ = s.reread(ctx, view, u.key, u.version) // It stays listed.
			}
		}
	}
}

// RangesWithUnreadableKeys returns the ranges in which some key's current value is damaged here, and no other replica has supplied it.
func (s *Service) RangesWithUnreadableKeys() map[wire.RangeID]bool {
	all := s.unreadable.list()
	if len(all) == 0 {
		return nil
	}
	ranges, replicas := map[wire.RangeID]bool{}, s.initialized()
	for _, u := range all {
		if view := u.holderIfCurrent(replicas); view != nil {
			ranges[view.Replica().RangeID()] = true
		}
	}
	return ranges
}

// reportLostKeys adds the keys whose current value no replica can read.
func (s *Service) reportLostKeys(report *wire.RepairReport) {
	report.LostKeysByRange = map[uint64]uint64{}
	count := func(view *storage.View, key string) {
		report.LostKeyCount++
		report.LostKeysByRange[view.State().Desc.RangeId]++
		if len(report.LostKeys) < namedLostKeys {
			report.LostKeys = append(report.LostKeys, clientKey(key))
		}
	}
	replicas := s.initialized()
	lost := slices.DeleteFunc(s.unreadable.list(), func(u unreadable) bool { return !u.lost })
	slices.SortFunc(lost, func(a, b unreadable) int { return strings.Compare(a.key, b.key) })
	for _, u := range lost {
		view := u.holderIfCurrent(replicas)
		if view == nil {
			continue
		}
		// A key is not named once it reads again. The rest are left to retries and scrubs.
		if len(report.LostKeys) < namedLostKeys {
			if _, err := view.Record(u.key, u.version); !errors.Is(err, storage.ErrDamaged) {
				s.unreadable.forget(u.version)
				continue
			}
		}
		count(view, u.key)
	}
	for _, r := range replicas {
		// Format 1 gave values up for good, and marked them in the index.
		view := r.View()
		for item := range view.Tree().LostItems() {
			count(view, item.Key())
		}
	}
}
