// Package auth decides which clients' requests are let in, by permissions and
// by operators' alarms, and serves etcd's Auth calls.
//
// A request is checked on the node that receives it, against that node's copy
// of range 1's Access record, and then carries the record's epoch.
//
// Invariants:
//   - A request let in under an old epoch is refused by the store, and checked
//     again here. So a change holds on every node once acknowledged (R1).
//   - While there is a leader, only the newest record refuses a request.
//   - Passwords are hashed here and never enter the log.
package auth

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// freshWait is how long a call that this node can answer alone waits for the newest record.
const freshWait = time.Second

// Store is the cluster, with no checks.
type Store interface {
	// Access returns the newest record that the node knows. If fresh, it is linearizable.
	Access(ctx context.Context, fresh bool) (*wire.Access, error)
	LeaseKeys(ctx context.Context, id int64) ([][]byte, error)
	Submit(context.Context, *wire.Command) (*wire.Result, error)
	// Header is for the newest revision known, if given zero.
	Header(revision int64) *pb.ResponseHeader
	// Leader is that of range 1, or zero.
	Leader() (_ wire.StoreID, term uint64)
}

// Gate is one node's check on its clients. It takes a caller's token and
// certificate from gRPC's values in the context.
type Gate struct {
	pb.UnsafeAuthServer
	store     Store
	newest    atomic.Pointer[policy]
	sessions  *sessions
	passwords *hasher
}

// NewGate returns a gate in front of store.
func NewGate(store Store) *Gate {
	return &Gate{store: store, sessions: newSessions(), passwords: newHasher()}
}

// Do calls run if the caller has what is needed. run must refuse to act under
// an epoch that is not the newest, with statemachine.ErrStaleAccess; Do then
// checks again, and calls it again.
func (g *Gate) Do(ctx context.Context, need Need, run func(epoch uint64) error) error {
	for fresh := false; ; fresh = true {
		p, err := g.policy(ctx, fresh)
		if err != nil {
			return err
		}
		if err := g.check(ctx, p, need); err != nil && !g.exempt(ctx, p, need) {
			if fresh || !g.hasLeader() {
				return err
			}
			continue
		}
		if err := run(p.Epoch); !errors.Is(err, statemachine.ErrStaleAccess) {
			return err
		}
	}
}

type asNodeKey struct{}

// AsNode returns a context whose requests need no permission, for a node that
// undoes what it did for a caller. Alarms still refuse them.
func AsNode(ctx context.Context) context.Context { return context.WithValue(ctx, asNodeKey{}, true) }

func (g *Gate) exempt(ctx context.Context, p *policy, need Need) bool {
	return ctx.Value(asNodeKey{}) != nil && g.check(ctx, &policy{Access: &wire.Access{Alarms: p.Alarms}}, need) == nil
}

// Submit runs c, tagged with the epoch under which the caller had what is needed.
func (g *Gate) Submit(ctx context.Context, need Need, c *wire.Command) (res *wire.Result, err error) {
	err = g.Do(ctx, need, func(epoch uint64) (err error) {
		res, err = g.store.Submit(ctx, &wire.Command{AccessEpoch: epoch, Op: c.Op})
		return err
	})
	return res, err
}

// RevokeLease submits a revocation that can delete only keys which the caller may write.
func (g *Gate) RevokeLease(ctx context.Context, id int64) (res *wire.Result, err error) {
	var writable *wire.Writable
	need := func(ctx context.Context, c caller) error {
		writable = c.writable()
		return toRevokeLease(id)(ctx, c)
	}
	err = g.Do(ctx, need, func(epoch uint64) (err error) {
		revoke := &wire.RevokeLease{Id: id, Writable: writable}
		writable = nil // a check with auth off does not call need
		res, err = g.store.Submit(ctx, &wire.Command{AccessEpoch: epoch, Op: &wire.Command_RevokeLease{RevokeLease: revoke}})
		return err
	})
	return res, err
}

// Check is for a caller that has just made a linearizable read, after which
// the node's record is as new as that read.
func (g *Gate) Check(ctx context.Context, need Need) error {
	return g.Do(ctx, need, func(uint64) error { return nil })
}

// RequireUser returns an error if auth is on and the caller is unknown.
func (g *Gate) RequireUser(ctx context.Context) error { return g.require(ctx, AnyUser) }

// RequireRoot returns an error if auth is on and the caller lacks the root role.
func (g *Gate) RequireRoot(ctx context.Context) error { return g.require(ctx, rootRole) }

// ConfirmRoot is RequireRoot for a call that needs a quorum anyway, and so goes
// only by the newest record: the quorum may be back by the time that it acts.
func (g *Gate) ConfirmRoot(ctx context.Context) error {
	_, err := g.inspect(ctx, rootRole)
	return err
}

// require goes by the node's own record when there is no quorum, which is just
// when operators need Status and its like.
func (g *Gate) require(ctx context.Context, need Need) error {
	if g.hasLeader() {
		soon, cancel := context.WithTimeout(ctx, freshWait)
		defer cancel()
		if p, err := g.policy(soon, true); err == nil {
			return g.check(ctx, p, need)
		}
	}
	p, err := g.policy(ctx, false)
	if err != nil {
		return err
	}
	return g.check(ctx, p, need)
}

// PermitWatch checks a new watch. The function that it returns says whether
// the watch may go on, and costs next to nothing until auth changes.
func (g *Gate) PermitWatch(ctx context.Context, key, rangeEnd []byte) (func(context.Context) error, error) {
	need := ToRange(&pb.RangeRequest{Key: key, RangeEnd: rangeEnd})
	var permitted atomic.Uint64
	if err := g.Do(ctx, need, func(epoch uint64) error { permitted.Store(epoch); return nil }); err != nil {
		return nil, err
	}
	shown := credentialsOf(ctx)
	return func(ctx context.Context) error {
		p, err := g.policy(ctx, false)
		if err != nil || p.Epoch == permitted.Load() {
			return err
		}
		name, _, err := p.identify(shown)
		if err != nil {
			return err
		}
		if err := need(ctx, g.caller(p, name)); err != nil {
			return err
		}
		permitted.Store(p.Epoch)
		return nil
	}, nil
}

func (g *Gate) hasLeader() bool {
	leader, _ := g.store.Leader()
	return leader != 0
}

// policy goes back to an older record than it has returned only on the word of a
// linearizable read, which means that `flotilla recover` has lost the newer one.
func (g *Gate) policy(ctx context.Context, fresh bool) (*policy, error) {
	known := g.newest.Load()
	access, err := g.store.Access(ctx, fresh)
	if err != nil {
		return nil, err
	}
	if known != nil && access.Epoch < known.Epoch {
		if fresh {
			g.newest.CompareAndSwap(known, &policy{Access: access})
		} else if g.hasLeader() {
			return g.policy(ctx, true)
		}
	}
	for {
		p := g.newest.Load()
		if p != nil && p.Epoch >= access.Epoch {
			return p, nil
		}
		g.newest.CompareAndSwap(p, &policy{Access: access})
	}
}

func (g *Gate) check(ctx context.Context, p *policy, need Need) error {
	if !p.AuthEnabled {
		if len(p.Alarms) == 0 {
			return nil
		}
		return need(ctx, g.caller(p, ""))
	}
	shown := credentialsOf(ctx)
	name, expires, err := p.identify(shown)
	if err == nil && shown.hasToken {
		err = g.sessions.use(shown.token, expires, time.Now())
	}
	if err != nil {
		return err
	}
	return need(ctx, g.caller(p, name))
}

func (g *Gate) caller(p *policy, name string) caller {
	return caller{policy: p, store: g.store, name: name, user: statemachine.FindUser(p.Access, name)}
}
