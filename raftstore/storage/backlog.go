package storage

import (
	"context"
	"maps"
	"math"
	"time"

	"github.com/flotilla-kv/flotilla/antientropy/mst"
	"github.com/flotilla-kv/flotilla/transport/wire"
)

// change says whether a record is live from now on, and carries it unless it is on disk.
type change struct {
	at     location
	record Record
	live   bool
}

// removals appends a change that removes each version in a span of a range's tree.
func removals(changes []change, owner wire.RangeID, tree mst.View, start, end string) []change {
	for item := range tree.Ascend(start, end) {
		for i := range item.Len() {
			changes = append(changes, change{at: locate(owner, item.Key(), item.Index(i))})
		}
	}
	return changes
}

// removalsOutside removes every record of a range's tree but the KV keys in [start, end).
func removalsOutside(changes []change, owner wire.RangeID, tree mst.View, start, end string) []change {
	return removals(removals(changes, owner, tree, "", start), owner, tree, end, "")
}

// backlog is what has been applied and not yet handed to the flusher.
type backlog struct {
	changes [][]change
	records map[location]Record
	ranges  map[wire.RangeID]*Replica // those whose view or soundness changed
	bytes   int
}

// pin keeps on disk the records of views from its serial number on.
type pin struct {
	serial  uint64
	expires time.Time // zero for never
}

// enqueue hands changes, and the present state of replicas, to the next flush.
// The caller holds s.mu, and gives up the slice.
func (s *Store) enqueue(changes []change, replicas ...*Replica) {
	s.serial++
	b := &s.backlog
	idle := b.records == nil
	if idle {
		b.records, b.ranges = make(map[location]Record, len(s.flushing)), map[wire.RangeID]*Replica{}
	}
	for _, r := range replicas {
		b.ranges[r.rangeID] = r
	}
	if len(changes) > 0 {
		b.changes = append(b.changes, changes)
	}
	const changeOverhead = 128
	size := 0
	for _, c := range changes {
		if size += changeOverhead + len(c.record); c.record != nil {
			b.records[c.at] = c.record
		}
	}
	b.bytes += size
	s.unflushed += size
	if b.bytes >= s.limits.flushBytes {
		s.flusher.urgent.Ring()
	} else if idle {
		s.flusher.wake.Ring()
	}
}

// takeBacklog moves the backlog to the flusher, and its records to s.flushing.
// The caller holds s.mu.
func (s *Store) takeBacklog() backlog {
	b := s.backlog
	s.backlog = backlog{}
	if s.flushing == nil {
		s.flushing = b.records
	} else {
		maps.Copy(s.flushing, b.records)
	}
	return b
}

// oldestPin returns the lowest serial number that is pinned. The caller holds s.mu.
func (s *Store) oldestPin(now time.Time) uint64 {
	oldest := uint64(math.MaxUint64)
	for p := range s.pins {
		if !p.expires.IsZero() && now.After(p.expires) {
			delete(s.pins, p)
		} else {
			oldest = min(oldest, p.serial)
		}
	}
	return oldest
}

func (s *Store) unpin(p *pin) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.pins, p)
}

// unflushedRecord returns a record that may not be on disk yet, or nil.
func (s *Store) unflushedRecord(at location) Record {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if r := s.backlog.records[at]; r != nil {
		return r
	}
	return s.flushing[at]
}

// await waits until ready, which runs under s.mu, holds after a commit.
func (s *Store) await(ctx context.Context, ready func() bool) error {
	for {
		s.mu.RLock()
		ok, committed := ready(), s.committed
		s.mu.RUnlock()
		if err := s.err(); ok || err != nil {
			return err
		}
		select {
		case <-committed:
		case <-s.alive.Done():
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// awaitRoom holds a writer back while too much is unflushed.
func (s *Store) awaitRoom(ctx context.Context) error {
	return s.await(ctx, func() bool { return s.unflushed < s.limits.unflushedBytes })
}

// Flush waits until all that has been applied is durable, even if bbolt falls back one commit.
func (s *Store) Flush(ctx context.Context) error {
	s.mu.Lock()
	serial := s.serial
	s.awaited = serial
	s.mu.Unlock()
	s.flusher.urgent.Ring()
	return s.await(ctx, func() bool { return s.settled >= serial })
}
