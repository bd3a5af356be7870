package statemachine

import (
	"context"
	"encoding/binary"
	"iter"
	"math"
	"slices"
	"strings"

	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// leaseSlot is a lease in an index that orders by rank, then by ID.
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
	for item := range s.view.Tree().Ascend(bucketSpan(leaseBucket)) {
		l := &wire.Lease{}
		if err := s.loadRecord(ctx, item.Key(), l); err != nil {
			return err
		}
		s.leases.put(l)
	}
	return nil
}

// Registered reports whether a lease is registered for a span that holds key.
func (s *State) Registered(id int64, key []byte) bool { return registered(s.Lease(id), key) }

func registered(l *wire.Lease, key []byte) bool {
	return slices.ContainsFunc(l.GetSpans(), func(span *wire.KeySpan) bool { return Span{span.Start, span.End}.Contains(key) })
}

// attachment says that a live key has a lease.
type attachment struct {
	lease   int64
	treeKey string
}

var firstAttachment = attachment{lease: math.MinInt64}

func (a attachment) less(b attachment) bool {
	return a.lease < b.lease || a.lease == b.lease && a.treeKey < b.treeKey
}

// attachments indexes a range's live keys by their lease.
type attachments struct{ sharedSet[attachment] }

func indexAttachments(tree mst.View) attachments {
	s := attachments{newSharedSet(attachment.less)}
	for item := range tree.Ascend(Span{}.inTree()) {
		if lease := item.Latest().Lease; lease != 0 {
			s.put(attachment{lease, item.Key()})
		}
	}
	return s
}

// LeaseKeys returns the range's keys that are attached to a lease, in order.
func (s *State) LeaseKeys(id int64) [][]byte { return s.attached.clientKeys(id) }

func (s attachments) clientKeys(id int64) (keys [][]byte) {
	for _, key := range s.treeKeys(id) {
		keys = append(keys, []byte(clientKey(key)))
	}
	return keys
}

func (s attachments) treeKeys(id int64) (treeKeys []string) {
	for at := range s.from(attachment{lease: id}) {
		if at.lease != id {
			break
		}
		treeKeys = append(treeKeys, at.treeKey)
	}
	return treeKeys
}

// removeFrom removes and returns the attachments of the keys at or above start, ordered by lease.
func (s *attachments) removeFrom(start []byte) (removed []attachment) {
	boundary := treeKey(start)
	for at := range s.from(firstAttachment) {
		if at.treeKey >= boundary {
			removed = append(removed, at)
		}
	}
	for _, at := range removed {
		s.remove(at)
	}
	return removed
}
