package statemachine

import (
	"bytes"
	"math"
	"slices"
	"sort"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// The bounds of a TTL in seconds, as in etcd at its default election timeout.
const (
	minTTL = 2
	maxTTL = 9_000_000_000
)

// RevokingTTL is the result of renewing a lease whose revocation has begun, but whose keys still exist.
const RevokingTTL = -1

// maxClockStep is the most milliseconds that one entry adds to the lease clock. A working leader logs its time
// more often, so a longer gap is an outage, which must not expire leases.
const maxClockStep = 1000

// lessor applies range 1's lease commands, and runs the lease clock.
type lessor struct {
	header *wire.Header
	leases *leaseWriter
	kv     *kvWriter
}

// advanceClock adds the time between two entries of one leader. Nothing is added between leaders, so the lease
// clock never runs ahead of real time.
func (le *lessor) advanceClock(term uint64, leaderTime int64) {
	if le.header.LeaseClock == nil {
		le.header.LeaseClock = &wire.LeaseClock{}
	}
	clock := le.header.LeaseClock
	switch {
	case term != clock.Term:
		clock.Term, clock.LeaderTime = term, leaderTime
	case leaderTime > clock.LeaderTime:
		clock.Now += min(leaderTime-clock.LeaderTime, maxClockStep)
		clock.LeaderTime = leaderTime
	}
}

func (le *lessor) now() int64 { return le.header.LeaseClock.GetNow() }

func (le *lessor) deadline(ttl int64) int64 { return le.now() + ttl*1000 }

func (le *lessor) grant(r *pb.LeaseGrantRequest, res *wire.Result) {
	switch {
	case r.ID == 0:
		res.Failure = wire.Failure_LEASE_NOT_FOUND
	case r.TTL > maxTTL:
		res.Failure = wire.Failure_LEASE_TTL_TOO_LARGE
	case le.leases.table.get(r.ID) != nil:
		res.Failure = wire.Failure_LEASE_EXISTS
	default:
		ttl := max(r.TTL, minTTL)
		le.leases.save(&wire.Lease{Id: r.ID, Ttl: ttl, Deadline: le.deadline(ttl)})
		res.Ttls = []int64{ttl}
	}
}

// renewalGrace is how many extra milliseconds a lease gets if its last renewal was less than that long ago. Its next renewals then need not
// rewrite its record.
func renewalGrace(ttl int64) int64 { return min(ttl*1000/16, 1000) }

// renew restarts the leases' TTLs and returns them. It also renews a lease that is past its deadline, if the
// expiry has not been logged: the order of the log decides.
func (le *lessor) renew(ids []int64) []int64 {
	ttls := make([]int64, len(ids))
	for i, id := range ids {
		l := le.leases.table.get(id)
		if l == nil {
			continue
		}
		if l.Revoking {
			ttls[i] = RevokingTTL
			continue
		}
		ttls[i] = l.Ttl
		deadline := le.deadline(l.Ttl)
		if deadline <= l.Deadline {
			continue
		}
		if grace := renewalGrace(l.Ttl); deadline-l.Deadline < grace {
			deadline += grace
		}
		le.leases.save(&wire.Lease{Id: id, Ttl: l.Ttl, Deadline: deadline, Spans: l.Spans})
	}
	return ttls
}

// MayDelete reports whether the caller of a revocation may write all the keys.
func MayDelete(r *wire.RevokeLease, keys [][]byte) bool {
	spans := r.Writable.GetSpans()
	return r.Writable == nil || !slices.ContainsFunc(keys, func(key []byte) bool {
		i := sort.Search(len(spans), func(i int) bool { return bytes.Compare(spans[i].Start, key) > 0 }) - 1
		return i < 0 || !Span{spans[i].Start, spans[i].End}.Contains(key)
	})
}

func (le *lessor) mayDeleteAll(r *wire.RevokeLease) bool {
	may := true
	_ = le.kv.batch.LeaseKeys(r.Id, "", func(key string) error { // Apply reports a failed read.
		if may = MayDelete(r, [][]byte{[]byte(clientKey(key))}); !may {
			return mst.Stop
		}
		return nil
	})
	return may
}

func (le *lessor) revoke(term uint64, r *wire.RevokeLease, res *wire.Result) {
	l := le.leases.table.get(r.Id)
	switch {
	case l == nil:
		res.Failure = wire.Failure_LEASE_NOT_FOUND
	case r.ExpiredInTerm != 0 && (r.ExpiredInTerm != term || !expired(l, le.now())):
		res.Failure = wire.Failure_NOT_EXPIRED
	case l.Revoking && r.ExpiredInTerm == 0:
		// Another revocation is in progress, and only that one may succeed. This caller retries until the lease is gone.
		res.Failure = wire.Failure_LOCKED
	case r.Writable != nil && !le.mayDeleteAll(r):
		res.Failure = wire.Failure_STALE_ACCESS
	case len(l.Spans) > 0 && r.Writable != nil:
		// Only the cross-range commit can check the caller against all the keys. It may refuse, so the lease stays as it is.
		res.Failure = wire.Failure_LEASE_SPANS_RANGES
	case len(l.Spans) > 0:
		// The deadline is brought forward to now, so that expiry finishes the revocation if this caller does not.
		le.leases.save(&wire.Lease{Id: l.Id, Ttl: l.Ttl, Deadline: min(l.Deadline, le.now()), Spans: l.Spans, Revoking: true})
		res.Failure = wire.Failure_LEASE_SPANS_RANGES
	default:
		if le.kv.deleteListed(le.kv.attachedTo(l.Id), "", math.MaxInt, res.Revision+1, 0) > 0 {
			res.Revision++
		}
		le.leases.drop(l.Id)
	}
}
