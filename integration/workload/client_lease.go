package workload

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/wire/lockpb"
)

const leaseSeconds = 2

// useLease takes a lease through its life, which ends by revocation or by neglect.
func (c *client) useLease(ctx context.Context) {
	l, n := &lease{id: 1 + c.random.Int64N(1<<40), ttl: leaseSeconds * time.Second}, c.node()
	grant := c.ask(n, func(ctx context.Context) error {
		_, err := pb.NewLeaseClient(n.Conn).LeaseGrant(ctx, &pb.LeaseGrantRequest{ID: l.id, TTL: leaseSeconds})
		return err
	})
	l.renewals = []call{grant}
	c.note(func() { c.leases = append(c.leases, l) })
	if grant.err != nil {
		return
	}
	for steps := 1 + c.random.IntN(6); steps > 0 && c.rest(ctx, 5); steps-- {
		switch {
		case c.oneIn(3):
			c.renew(l)
		case l.lock == nil && c.oneIn(3):
			c.lock(ctx, l)
		default:
			attach := c.put(c.key())
			attach.lease = l.id
			c.send(c.node(), single(attach))
		}
	}
	if n := c.node(); c.oneIn(2) {
		l.revocations = append(l.revocations, c.ask(n, func(ctx context.Context) error {
			_, err := pb.NewLeaseClient(n.Conn).LeaseRevoke(ctx, &pb.LeaseRevokeRequest{ID: l.id})
			return err
		}))
	}
}

func (c *client) renew(l *lease) {
	n := c.node()
	l.renewals = append(l.renewals, c.ask(n, func(ctx context.Context) error {
		stream, err := pb.NewLeaseClient(n.Conn).LeaseKeepAlive(ctx)
		if err != nil {
			return err
		}
		_ = stream.Send(&pb.LeaseKeepAliveRequest{ID: l.id}) // Recv reports what went wrong.
		resp, err := stream.Recv()
		if err == nil && resp.TTL <= 0 {
			err = rpctypes.ErrGRPCLeaseNotFound
		}
		return err
	}))
}

func (c *client) lock(ctx context.Context, l *lease) {
	n := c.node()
	l.lock = new(c.ask(n, func(ctx context.Context) error {
		_, err := lockpb.NewLockClient(n.Conn).Lock(ctx, &lockpb.LockRequest{Name: []byte(lockName), Lease: l.id})
		return err
	}))
	if l.lock.err != nil || !c.rest(ctx, 5) || c.oneIn(8) {
		return
	}
	n = c.node()
	l.unlock = new(c.ask(n, func(ctx context.Context) error {
		_, err := lockpb.NewLockClient(n.Conn).Unlock(ctx, &lockpb.UnlockRequest{Key: []byte(l.lockKey())})
		return err
	}))
}
