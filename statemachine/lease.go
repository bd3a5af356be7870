package statemachine

import (
	"context"
	"encoding/binary"
	"iter"
	"math"
	"slices"
	"strings"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// leaseSlot is an entry of a leaseTable's index, ordered by rank and then by ID. rank is the deadline in byDeadline, and zero in byID.
type leaseSlot struct {
	rank, id int64
	lease    *wire.Lease
}

var firstSlot = leaseSlot{rank: math.MinInt64, id: math.MinInt64}

func (a leaseSlot) less(b leaseSlot) bool { return a.rank < b.rank || a.rank == b.rank && a.id < b.id }

// leaseTable indexes the range's lease records.
type leaseTable struct{ byID, byDeadline sharedSet[leaseSlot] }

func (t leaseTable) fork() leaseTable { return leaseTable{t.byID.fork(), t.byDeadline.fork()} }

func (t leaseTable) get(id int64) *wire.Lease {
	slot, _ := t.byID.get(leaseSlot{id: id})
	return slot.lease
}

func (t *leaseTable) put(l *wire.Lease) {
	if old, ok := t.byID.put(leaseSlot{id: l.Id, lease: l}); ok && old.lease.Deadline != l.Deadline {
		t.byDeadline.remove(leaseSlot{rank: old.lease.Deadline, id: l.Id})
	}
	t.byDeadline.put(leaseSlot{rank: l.Deadline, id: l.Id, lease: l})
}

func (t *leaseTable) remove(id int64) {
	if old, ok := t.byID.remove(leaseSlot{id: id}); ok {
		t.byDeadline.remove(leaseSlot{rank: old.lease.Deadline, id: id})
	}
}

func leaseRecord(id int64) string {
	return string(binary.BigEndian.AppendUint64([]byte(leaseBucket+"\x00"), uint64(id)))
}

// leaseOf is the inverse of leaseRecord.
func leaseOf(treeKey string) (id int64, ok bool) {
	name, isLease := strings.CutPrefix(treeKey, leaseBucket+"\x00")
	if !isLease || len(name) != 8 {
		return 0, false
	}
	return int64(binary.BigEndian.Uint64([]byte(name))), true
}

// Lease returns the range's record of a lease, or nil. Outside range 1, a record has only an ID and spans.
func (s *State) Lease(id int64) *wire.Lease { return s.leases.get(id) }

// LeaseCount returns how many leases range 1 holds.
func (s *State) LeaseCount() int { return s.leases.byID.len() }

// Leases yields range 1's leases, the one that ends soonest first.
func (s *State) Leases() iter.Seq[*wire.Lease] { return s.leases.all() }

func (t leaseTable) all() iter.Seq[*wire.Lease] {
	return func(yield func(*wire.Lease) bool) {
		for slot := range t.byDeadline.from(firstSlot) {
			if !yield(slot.lease) {
				return
			}
		}
	}
}

// LeaseTime returns the lease clock, in which deadlines are given.
func (s *State) LeaseTime() int64 { return s.header.LeaseClock.GetNow() }

// Expired reports whether l is past its deadline, or has begun to be revoked.
func (s *State) Expired(l *wire.Lease) bool { return expired(l, s.LeaseTime()) }

func expired(l *wire.Lease, now int64) bool { return l.Revoking || l.Deadline < now }

func (s *State) loadLeases(ctx context.Context) error {
	s.leases = leaseTable{newSharedSet(leaseSlot.less), newSharedSet(leaseSlot.less)}
	return s.eachRecord(leaseBucket, func(item mst.Item) error {
		l := &wire.Lease{}
		if err := decodeRecord(ctx, s.view, storage.ForApply, &item, l); err != nil {
			return suspendFor(err, storage.ToApply)
		}
		s.leases.put(l)
		return nil
	})
}

// Registered reports whether a lease is registered for a span that holds key.
func (s *State) Registered(id int64, key []byte) bool { return registered(s.Lease(id), key) }

func registered(l *wire.Lease, key []byte) bool {
	return slices.ContainsFunc(l.GetSpans(), func(span *wire.KeySpan) bool { return Span{span.Start, span.End}.Contains(key) })
}

// LeaseKeys returns the range's keys that are attached to a lease, in order. It charges the meter in ctx for them.
func (s *State) LeaseKeys(ctx context.Context, id int64) ([][]byte, error) {
	return s.leaseKeysIn(ctx, id, Span{})
}

func (s *State) leaseKeysIn(ctx context.Context, id int64, span Span) (keys [][]byte, _ error) {
	const sliceBytes = 24
	defer s.pin()()
	var m meter
	start, end := span.inTree()
	err := s.view.LeaseKeys(id, start, func(key string) error {
		if key >= end {
			return mst.Stop
		}
		keys = append(keys, []byte(clientKey(key)))
		return m.add(ctx, 2*sliceBytes+len(key))
	})
	if err != nil {
		return nil, readError(err)
	}
	return keys, nil
}
