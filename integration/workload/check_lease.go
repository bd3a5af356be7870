package workload

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// earliestEnd is when the lease was first asked to go, or its last acknowledged renewal could run out.
func (l *lease) earliestEnd() (end time.Duration) {
	for _, renewal := range l.renewals {
		if renewal.err == nil {
			end = max(end, renewal.began+l.ttl)
		}
	}
	for _, revocation := range l.revocations {
		end = min(end, revocation.began)
	}
	return end
}

// checkLease checks that a lease took all its keys at one revision, not too early and for good.
func (c *checker) checkLease(l *lease) {
	what := fmt.Sprint("lease ", l.id)
	end := single(step{verb: endLease, lease: l.id})
	c.allow(call{client: l.renewals[0].client, began: l.earliestEnd()}, end)
	gone, ok := c.timeline.goneAt(func(r record) bool { return r.lease == l.id })
	if !ok {
		c.fail("keys have outlived %s", what)
	}
	for _, made := range slices.Concat(l.renewals, l.revocations) {
		if !errors.Is(made.err, rpctypes.ErrGRPCLeaseNotFound) {
			c.checkError(made, what)
		} else if made.returned < l.earliestEnd() {
			c.fail("%s was not found before its end at %v: %v", what, l.earliestEnd(), made)
		} else {
			c.claim(made, awaited, gone, "miss "+what)
		}
	}
	for _, revocation := range l.revocations {
		if revocation.err == nil {
			c.claim(revocation, awaited, gone, "revoke "+what)
		}
	}
}

// checkLock checks that a lock was granted only once all earlier takers had gone.
func (c *checker) checkLock(l *lease) {
	if l.lock == nil {
		return
	}
	key := l.lockKey()
	gone, _ := c.timeline.goneAt(func(r record) bool { return r.key == key })
	leave := single(step{verb: remove, keys: span{start: key}})
	c.allow(*l.lock, single(step{verb: put, keys: span{start: key}, lease: l.id}))
	if l.lock.err != nil {
		// As in etcd, the end of the lease or the deletion of the key gives Unknown.
		switch refused := status.Code(l.lock.err) == codes.Unknown; {
		case refused && l.lock.returned >= l.earliestEnd():
		case refused && gone > c.start.revision:
			c.claim(*l.lock, awaited, gone, "lose "+key)
		default:
			c.checkError(*l.lock, "lock "+key)
		}
		c.allow(*l.lock, leave)
		return
	}
	held := slices.IndexFunc(c.timeline, func(m moment) bool {
		queue := m.state.within(span{lockName + "/", lockName + "0"})
		return len(queue) > 0 && slices.MinFunc(queue, func(a, b record) int { return cmp.Compare(a.create, b.create) }).key == key
	})
	if held < 0 {
		c.fail("%s was never first in line, but got the lock: %v", key, l.lock)
		return
	}
	c.claim(*l.lock, awaited, c.timeline[held].revision, "lock "+key)
	if l.unlock == nil {
		return
	}
	c.checkError(*l.unlock, "unlock "+key)
	c.allow(*l.unlock, leave)
	if l.unlock.err == nil {
		c.claim(*l.unlock, awaited, gone, "unlock "+key)
	}
}
