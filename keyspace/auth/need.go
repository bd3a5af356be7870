package auth

import (
	"cmp"
	"context"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/errgroup"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// leaseLookups is how many leases' keys one check reads at a time. Reads that
// run together share a round of consensus.
const leaseLookups = 64

// Need checks that a caller may make some request, and returns etcd's error if not.
type Need func(context.Context, caller) error

// caller is who sent a request, under one policy.
type caller struct {
	*policy
	backend Backend
	// name is empty for a caller without credentials.
	name string
	// user is nil if no user has that name.
	user *wire.User
}

// AnyUser needs only credentials.
func AnyUser(_ context.Context, c caller) error {
	if c.AuthEnabled && c.name == "" {
		return rpctypes.ErrGRPCUserEmpty
	}
	return nil
}

func anybody(context.Context, caller) error { return nil }

func rootRole(_ context.Context, c caller) error {
	switch {
	case c.unrestricted():
		return nil
	case c.name == "":
		return rpctypes.ErrGRPCUserEmpty
	case c.user == nil:
		return rpctypes.ErrGRPCUserNotFound
	}
	return rpctypes.ErrGRPCPermissionDenied
}

// ToRange needs read permission.
func ToRange(r *pb.RangeRequest) Need {
	return func(_ context.Context, c caller) error { return c.read(r.Key, r.RangeEnd) }
}

// ToPut needs write permission, also for the other keys of its lease, and read permission for prev_kv.
func ToPut(r *pb.PutRequest) Need {
	return func(ctx context.Context, c caller) error {
		if err := c.alarmed(true); err != nil {
			return err
		}
		if err := c.put(r); err != nil || r.Lease == 0 {
			return err
		}
		return c.useLeases(ctx, []int64{r.Lease}, c.write)
	}
}

// ToDelete needs write permission, and read permission for prev_kv.
func ToDelete(r *pb.DeleteRangeRequest) Need {
	return func(_ context.Context, c caller) error { return cmp.Or(c.alarmed(false), c.deleteRange(r)) }
}

// ToTxn needs all that its compares and both branches need.
func ToTxn(r *pb.TxnRequest) Need {
	return func(ctx context.Context, c caller) error {
		var uses txnUses
		denial := c.txn(r, &uses)
		if uses.writes {
			denial = cmp.Or(c.alarmed(uses.puts), denial)
		}
		if denial != nil {
			return denial
		}
		slices.Sort(uses.leases)
		return c.useLeases(ctx, slices.Compact(uses.leases), c.write)
	}
}

// ToGrantLease needs only credentials.
func ToGrantLease(ctx context.Context, c caller) error {
	return cmp.Or(AnyUser(ctx, c), c.alarmed(true))
}

// toRevokeLease needs write permission for the lease's keys. It also records in r what
// the caller may write, since keys may join the lease before r is applied.
func toRevokeLease(r *wire.RevokeLease) Need {
	return func(ctx context.Context, c caller) error {
		r.Writable = c.writable()
		if err := cmp.Or(AnyUser(ctx, c), c.alarmed(false)); err != nil {
			return err
		}
		return c.useLeases(ctx, []int64{r.Id}, c.write)
	}
}

// ToRenewLeases needs write permission for the leases' keys.
func ToRenewLeases(ids []int64) Need { return toUseLeases(ids, caller.write) }

// ToListLeases needs read permission for the leases' keys.
func ToListLeases(ids []int64) Need { return toUseLeases(ids, caller.read) }

func toUseLeases(ids []int64, may func(c caller, key, rangeEnd []byte) error) Need {
	return func(ctx context.Context, c caller) error {
		if err := AnyUser(ctx, c); err != nil {
			return err
		}
		return c.useLeases(ctx, ids, func(key, rangeEnd []byte) error { return may(c, key, rangeEnd) })
	}
}

// ToReadKeys needs credentials, and read permission for each key.
func ToReadKeys(keys [][]byte) Need {
	return func(ctx context.Context, c caller) error { return cmp.Or(AnyUser(ctx, c), eachKey(keys, c.read)) }
}

func (c caller) unrestricted() bool { return !c.AuthEnabled || c.hasRole(statemachine.Root) }

func (c caller) hasRole(role string) bool { return slices.Contains(c.user.GetRoles(), role) }

// alarmed refuses a write while an operator's alarm forbids it.
func (c caller) alarmed(addsData bool) (err error) {
	for _, a := range c.Alarms {
		switch {
		case a.Alarm == pb.AlarmType_CORRUPT:
			return rpctypes.ErrGRPCCorrupt
		case a.Alarm == pb.AlarmType_NOSPACE && addsData:
			err = rpctypes.ErrGRPCNoSpace
		}
	}
	return err
}

func (c caller) read(key, rangeEnd []byte) error {
	return c.granted(func(g *grants) bool { return g.read.Covers(key, rangeEnd) })
}

func (c caller) write(key, rangeEnd []byte) error {
	return c.granted(func(g *grants) bool { return g.write.Covers(key, rangeEnd) })
}

// writable returns the spans that the caller may write, or nil if there is no restriction.
func (c caller) writable() *wire.Writable {
	if c.unrestricted() {
		return nil
	}
	writable := &wire.Writable{}
	if c.user != nil {
		for _, s := range c.grantsOf(c.user).write {
			writable.Spans = append(writable.Spans, &wire.KeySpan{Start: s.Start, End: s.End})
		}
	}
	return writable
}

func (c caller) granted(suffice func(*grants) bool) error {
	switch {
	case c.unrestricted():
		return nil
	case c.name == "":
		return rpctypes.ErrGRPCUserEmpty
	case c.user == nil || !suffice(c.grantsOf(c.user)):
		return rpctypes.ErrGRPCPermissionDenied
	}
	return nil
}

// change needs write permission, and read permission too if the reply holds the previous values.
func (c caller) change(key, rangeEnd []byte, prevKV bool) error {
	if err := c.write(key, rangeEnd); err != nil || !prevKV {
		return err
	}
	return c.read(key, rangeEnd)
}

func (c caller) put(r *pb.PutRequest) error { return c.change(r.Key, nil, r.PrevKv) }

func (c caller) deleteRange(r *pb.DeleteRangeRequest) error {
	return c.change(r.Key, r.RangeEnd, r.PrevKv)
}

// txnUses is what either branch of a Txn may do.
type txnUses struct {
	writes, puts bool
	leases       []int64
}

// txn visits the whole request even after a denial, because an alarm's error takes precedence.
func (c caller) txn(r *pb.TxnRequest, uses *txnUses) (denial error) {
	for _, compare := range r.Compare {
		denial = cmp.Or(denial, c.read(compare.Key, compare.RangeEnd))
	}
	for _, branch := range [][]*pb.RequestOp{r.Success, r.Failure} {
		for _, op := range branch {
			denial = cmp.Or(denial, c.operation(op, uses))
		}
	}
	return denial
}

func (c caller) operation(op *pb.RequestOp, uses *txnUses) error {
	switch op := op.Request.(type) {
	case *pb.RequestOp_RequestRange:
		return c.read(op.RequestRange.Key, op.RequestRange.RangeEnd)
	case *pb.RequestOp_RequestPut:
		uses.writes, uses.puts = true, true
		if lease := op.RequestPut.Lease; lease != 0 {
			uses.leases = append(uses.leases, lease)
		}
		return c.put(op.RequestPut)
	case *pb.RequestOp_RequestDeleteRange:
		uses.writes = true
		return c.deleteRange(op.RequestDeleteRange)
	case *pb.RequestOp_RequestTxn:
		uses.writes = true
		return c.txn(op.RequestTxn, uses)
	}
	return nil
}

// useLeases checks with may every key attached to the leases, because whoever controls a lease can delete all its keys.
func (c caller) useLeases(ctx context.Context, ids []int64, may func(key, rangeEnd []byte) error) error {
	if everything := []byte{0}; len(ids) == 0 || may(everything, everything) == nil {
		return nil
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(leaseLookups)
	for _, id := range ids {
		if ctx.Err() != nil {
			group.Go(ctx.Err)
			break
		}
		group.Go(func() error {
			keys, err := c.backend.LeaseKeys(ctx, id)
			return cmp.Or(err, eachKey(keys, may))
		})
	}
	return group.Wait()
}

func eachKey(keys [][]byte, may func(key, rangeEnd []byte) error) error {
	for _, key := range keys {
		if err := may(key, nil); err != nil {
			return err
		}
	}
	return nil
}
