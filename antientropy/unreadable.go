package antientropy

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// namedLostKeys is the most lost keys that a report names.
	namedLostKeys = 100
	// The set takes at most maxUnreadableBytes, at unreadableBytes for a record besides its key (I2).
	maxUnreadableBytes, unreadableBytes = 16 << 20, 192
)

// unreadableRecord is a damaged record that no other replica has supplied.
type unreadableRecord struct {
	// replica is where the record was found damaged. A split or a merge may have moved a KV key since.
	replica *storage.Replica
	key     string
	version mst.Version
	since   time.Time
	// lost says that the other replicas lack it too.
	lost bool
}

// unreadableSet holds the known unreadable records. It is only in memory (K1). When it is
// full it forgets some, which the next read or scrub finds again.
type unreadableSet struct {
	store *raftstore.Store

	mu      sync.Mutex
	records map[uint64]unreadableRecord // by digest
	bytes   int
}

// note adds a record, and returns what was known of it before.
func (s *unreadableSet) note(u unreadableRecord) (before unreadableRecord, known bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if before, known = s.records[u.version.Digest]; known {
		u.since, u.lost = before.since, u.lost || before.lost
	}
	s.remove(u.version.Digest)
	for digest := range s.records {
		if s.bytes < maxUnreadableBytes {
			break
		}
		s.remove(digest)
	}
	s.records[u.version.Digest], s.bytes = u, s.bytes+unreadableBytes+len(u.key)
	return before, known
}

// overdue reports whether a record has been unreadable for longer than a reader waits.
func (s *unreadableSet) overdue(v mst.Version) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	u, known := s.records[v.Digest]
	return known && time.Since(u.since) > fetchTimeout
}

func (s *unreadableSet) forget(v mst.Version) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.remove(v.Digest)
}

// remove forgets a record. The caller holds s.mu.
func (s *unreadableSet) remove(digest uint64) {
	if u, known := s.records[digest]; known {
		delete(s.records, digest)
		s.bytes -= unreadableBytes + len(u.key)
	}
}

// list returns the records in random order, so that retries reach them all.
func (s *unreadableSet) list() []unreadableRecord {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.records))
}

// holder returns the newest view that has the record, or nil, and whether the record is its key's latest version. It does not wait for the
// repair of an index, since a status report must not block.
func (u unreadableRecord) holder(replicas []*storage.Replica) (_ *storage.View, latest bool, failure error) {
	holds := func(r *storage.Replica) (view *storage.View) {
		if view = r.View(); r.Phase() == storage.Deleted {
			return nil
		}
		item, getErr := view.Tree().Impatient().Get(u.key)
		held, found, err := item.Find(u.version.Rev, u.version.Op)
		if failure = cmp.Or(failure, getErr, err); !found || held.Digest != u.version.Digest {
			return nil
		}
		latest = item.Latest() == held
		return view
	}
	view := holds(u.replica)
	for i := 0; view == nil && i < len(replicas); i++ {
		view = holds(replicas[i])
	}
	return view, latest, failure
}

// holderIfCurrent is holder for a record that is, or may be, the current value of a client's key, and nil for any other.
func (u unreadableRecord) holderIfCurrent(replicas []*storage.Replica) *storage.View {
	if !isKV(u.key) {
		return nil
	}
	switch view, latest, err := u.holder(replicas); {
	case latest:
		return view
	case view == nil && err != nil:
		return u.replica.View()
	}
	return nil
}

// initialized returns the local replicas that have a state.
func initialized(store *raftstore.Store) (replicas []*storage.Replica) {
	for _, r := range store.Replicas() {
		if r.Storage().View() != nil {
			replicas = append(replicas, r.Storage())
		}
	}
	return replicas
}

// ranges returns the ranges in which some key's current value is unreadable.
func (s *unreadableSet) ranges() map[wire.RangeID]bool {
	all := s.list()
	if len(all) == 0 {
		return nil
	}
	ranges, replicas := map[wire.RangeID]bool{}, initialized(s.store)
	for _, u := range all {
		if view := u.holderIfCurrent(replicas); view != nil {
			ranges[view.Replica().RangeID()] = true
		}
	}
	return ranges
}

// lostKeys counts the keys whose current value no replica can read, and names the first of them.
func (s *unreadableSet) lostKeys() (named [][]byte, total uint64, byRange map[uint64]uint64) {
	byRange = map[uint64]uint64{}
	count := func(view *storage.View, key string) {
		total++
		byRange[view.State().Desc.RangeId]++
		if len(named) < namedLostKeys {
			named = append(named, clientKey(key))
		}
	}
	replicas := initialized(s.store)
	lost := slices.DeleteFunc(s.list(), func(u unreadableRecord) bool { return !u.lost })
	slices.SortFunc(lost, func(a, b unreadableRecord) int { return strings.Compare(a.key, b.key) })
	for _, u := range lost {
		view := u.holderIfCurrent(replicas)
		if view == nil {
			continue
		}
		// Reread a key before naming it, in case its fault was transient. The unnamed keys are too many to reread here.
		if len(named) < namedLostKeys {
			if _, err := view.Record(u.key, u.version); err == nil || errors.Is(err, storage.ErrGone) {
				s.forget(u.version)
				continue
			}
		}
		count(view, u.key)
	}
	for _, r := range replicas {
		// Disk format 1 dropped unreadable values, and marked them as lost in the index.
		view := r.View()
		unnamed := uint64(view.Tree().Totals().Lost)
		// The error is ignored: unnamed comes from the totals, so the count is right even if the keys cannot be read.
		_ = view.Tree().Impatient().Select("", "", func(t *mst.Totals) bool { return t.Lost > 0 }, func(item mst.Item) error {
			if len(named) == namedLostKeys {
				return mst.Stop
			}
			count(view, item.Key())
			unnamed--
			return nil
		})
		if total += unnamed; unnamed > 0 {
			byRange[view.State().Desc.RangeId] += unnamed
		}
	}
	return named, total, byRange
}

// lostHistory counts, by range, the versions that no replica can read and that are not their key's current value.
func (s *unreadableSet) lostHistory() map[uint64]uint64 {
	byRange, replicas := map[uint64]uint64{}, initialized(s.store)
	for _, u := range s.list() {
		if !u.lost || !isKV(u.key) {
			continue
		}
		// After an error lostKeys counts the record.
		if view, latest, _ := u.holder(replicas); view != nil && !latest {
			byRange[view.State().Desc.RangeId]++
		}
	}
	return byRange
}
