package statemachine

import (
	"bytes"
	"context"
	"encoding/binary"
	"iter"
	"math"
	"slices"
	"sort"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/wire"
)

// The bounds of a TTL in seconds, as in etcd at its default election timeout.
const (
	minTTL = 2
	maxTTL = 9_000_000_000
)

// RevokingTTL is what a renewal gets for a lease that can no longer be renewed, but whose keys are still there.
const RevokingTTL = -1

// maxClockStep is the most milliseconds that one entry adds to the lease clock.
// The leader logs its time more often than this, so a longer gap means that it
// could not serve.
const maxClockStep = 1000

// leaseSlot is a lease in an index that orders by rank, then by ID.
type leaseSlot struct {
	rank, id int64
	lease    *wire.Lease
}

var firstSlot = leaseSlot{rank: math.MinInt64, id: math.MinInt64}

func (a leaseSlot) Less(b leaseSlot) bool { return a.rank < b.rank || a.rank == b.rank && a.id < b.id }

// leaseTable indexes the range's lease records.
type leaseTable struct{ byID, byDeadline sharedSet[leaseSlot] }

func (t *leaseTable) freeze() {
	t.byID.freeze()
	t.byDeadline.freeze()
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

// Lease returns the range's record of a lease, or nil. Outside range 1 it has only spans.
func (s *State) Lease(id int64) *wire.Lease {
	slot, _ := s.leases.byID.get(leaseSlot{id: id})
	return slot.lease
}

// LeaseCount returns how many leases range 1 holds.
func (s *State) LeaseCount() int { return s.leases.byID.len() }

// Leases yields range 1's leases, the one that ends soonest first.
func (s *State) Leases() iter.Seq[*wire.Lease] {
	return func(yield func(*wire.Lease) bool) {
		for slot := range s.leases.byDeadline.from(firstSlot) {
			if !yield(slot.lease) {
				return
			}
		}
	}
}

// LeaseTime returns the lease clock, in which deadlines are given.
func (s *State) LeaseTime() int64 { return s.header.LeaseClock.GetNow() }

// Expired reports whether l is past its deadline, or has begun to be revoked.
func (s *State) Expired(l *wire.Lease) bool { return l.Revoking || l.Deadline < s.LeaseTime() }

func (s *State) loadLeases(ctx context.Context) error {
	for item := range s.view.Tree().Ascend(bucketSpan(leaseBucket)) {
		l := &wire.Lease{}
		if err := s.loadRecord(ctx, item.Key(), l); err != nil {
			return err
		}
		s.leases.put(l)
	}
	return nil
}

// advanceLeaseClock adds the time between two entries of one leader. Nothing
// is added between leaders, so the clock never runs ahead of real time, and a
// new leader goes on where the last one stopped.
func (a *Applier) advanceLeaseClock(term uint64, leaderTime int64) {
	if leaderTime == 0 || a.desc.ID() != wire.FirstRange {
		return
	}
	if a.state.header.LeaseClock == nil {
		a.state.header.LeaseClock = &wire.LeaseClock{}
	}
	clock := a.state.header.LeaseClock
	switch {
	case term != clock.Term:
		clock.Term, clock.LeaderTime = term, leaderTime
	case leaderTime > clock.LeaderTime:
		clock.Now += min(leaderTime-clock.LeaderTime, maxClockStep)
		clock.LeaderTime = leaderTime
	}
}

func (a *Applier) setLease(l *wire.Lease) {
	a.state.leases.put(l)
	a.saveRecord(leaseRecord(l.Id), l)
}

func (a *Applier) dropLease(id int64) {
	a.state.leases.remove(id)
	a.batch.DeleteRecord(leaseRecord(id))
}

func (a *Applier) deadline(ttl int64) int64 { return a.state.LeaseTime() + ttl*1000 }

func (a *Applier) grantLease(r *pb.LeaseGrantRequest, res *wire.Result) {
	switch {
	case r.ID == 0:
		res.Failure = wire.Failure_LEASE_NOT_FOUND
	case r.TTL > maxTTL:
		res.Failure = wire.Failure_LEASE_TTL_TOO_LARGE
	case a.state.Lease(r.ID) != nil:
		res.Failure = wire.Failure_LEASE_EXISTS
	default:
		ttl := max(r.TTL, minTTL)
		a.setLease(&wire.Lease{Id: r.ID, Ttl: ttl, Deadline: a.deadline(ttl)})
		res.Ttls = []int64{ttl}
	}
}

// renewalGrace is the extra milliseconds given to a lease that is renewed more
// often than this, so that its next renewals need not rewrite its record.
func renewalGrace(ttl int64) int64 { return min(ttl*1000/16, 1000) }

// renewLeases also saves a lease that is past its deadline, if its expiry has
// not been logged: the log alone decides which came first.
func (a *Applier) renewLeases(ids []int64, res *wire.Result) {
	res.Ttls = make([]int64, len(ids))
	for i, id := range ids {
		l := a.state.Lease(id)
		if l == nil {
			continue
		}
		if l.Revoking {
			res.Ttls[i] = RevokingTTL
			continue
		}
		res.Ttls[i] = l.Ttl
		deadline := a.deadline(l.Ttl)
		if deadline <= l.Deadline {
			continue
		}
		if grace := renewalGrace(l.Ttl); deadline-l.Deadline < grace {
			deadline += grace
		}
		a.setLease(&wire.Lease{Id: id, Ttl: l.Ttl, Deadline: deadline, Spans: l.Spans})
	}
}

// MayDelete reports whether the caller of a revocation may write all the keys.
func MayDelete(r *wire.RevokeLease, keys [][]byte) bool {
	spans := r.Writable.GetSpans()
	return r.Writable == nil || !slices.ContainsFunc(keys, func(key []byte) bool {
		i := sort.Search(len(spans), func(i int) bool { return bytes.Compare(spans[i].Start, key) > 0 }) - 1
		return i < 0 || !Span{spans[i].Start, spans[i].End}.Contains(key)
	})
}

func (a *Applier) revokeLease(term uint64, r *wire.RevokeLease, res *wire.Result) {
	l := a.state.Lease(r.Id)
	switch {
	case l == nil:
		res.Failure = wire.Failure_LEASE_NOT_FOUND
	case r.ExpiredInTerm != 0 && (r.ExpiredInTerm != term || !a.state.Expired(l)):
		res.Failure = wire.Failure_NOT_EXPIRED
	case l.Revoking && r.ExpiredInTerm == 0:
		// Only the revocation that began it may succeed. This one asks again, until the lease is gone.
		res.Failure = wire.Failure_LOCKED
	case r.Writable != nil && !MayDelete(r, a.state.LeaseKeys(l.Id)):
		res.Failure = wire.Failure_STALE_ACCESS
	case len(l.Spans) > 0 && r.Writable != nil:
		// Only the round sees all the keys. If it refuses, the lease must live on.
		res.Failure = wire.Failure_LEASE_SPANS_RANGES
	case len(l.Spans) > 0:
		// A deadline in the past has expiry finish the job if this caller does not.
		a.setLease(&wire.Lease{Id: l.Id, Ttl: l.Ttl, Deadline: min(l.Deadline, a.state.LeaseTime()), Spans: l.Spans, Revoking: true})
		res.Failure = wire.Failure_LEASE_SPANS_RANGES
	default:
		for op, key := range a.state.attachedTo(l.Id) {
			a.delete(key, a.next, uint32(op))
			res.Revision = a.next
		}
		a.dropLease(l.Id)
	}
}
