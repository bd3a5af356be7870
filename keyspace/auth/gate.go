// Package auth decides which clients' requests are let in, by permissions and
// by operators' alarms, and serves etcd's Auth calls.
//
// A request is checked on the node that receives it, against that node's copy
// of range 1's Access record, and then carries the record's epoch.
//
// Invariants:
//   - A request let in under an old epoch is refused by the state machine, and checked
//     again here. So a change holds on every node once acknowledged (R1).
//   - While there is a leader, a request is refused only after a check against the newest record.
//   - Passwords are hashed here and never enter the log.
package auth

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// freshWait is how long a call that needs no quorum waits for a linearizable read of the access record.
const freshWait = time.Second

// Backend is the store behind the gate. It checks no permissions.
type Backend interface {
	// Access returns the newest access record that the node knows. If fresh is set, the read is linearizable.
	Access(ctx context.Context, fresh bool) (*wire.Access, error)
	LeaseKeys(ctx context.Context, id int64) ([][]byte, error)
	Submit(context.Context, *wire.Command) (*wire.Result, error)
	// Header returns a reply header for revision, or for the newest one known if that is zero.
	Header(revision int64) *pb.ResponseHeader
	// HasLeader reports whether this node knows a leader of range 1.
	HasLeader() bool
}

// Gate is one node's check on its clients. It takes a caller's token and
// certificate from gRPC's values in the context.
type Gate struct {
	pb.UnsafeAuthServer
	backend   Backend
	newest    atomic.Pointer[policy]
	sessions  *sessions
	passwords *hasher
}

// NewGate returns a gate in front of backend.
func NewGate(backend Backend) *Gate {
	return &Gate{backend: backend, sessions: newSessions(), passwords: newHasher()}
}

// Do checks the caller against need, and calls request with the epoch of the access record that it used. If
// request fails with statemachine.ErrStaleAccess, Do checks again against the newest record and repeats it.
func (g *Gate) Do(ctx context.Context, need Need, request func(epoch uint64) error) error {
	for fresh := false; ; fresh = true {
		epoch, err := g.authorize(ctx, need, fresh)
		if err != nil {
			return err
		}
		if err := request(epoch); !errors.Is(err, statemachine.ErrStaleAccess) {
			return err
		}
	}
}

func (g *Gate) authorize(ctx context.Context, need Need, fresh bool) (epoch uint64, _ error) {
	p, err := g.policy(ctx, fresh)
	if err != nil {
		return 0, err
	}
	switch err := g.check(ctx, p, need); {
	case err == nil || g.exempt(ctx, p, need):
		return p.Epoch, nil
	case fresh || !g.backend.HasLeader():
		return 0, err
	}
	return g.authorize(ctx, need, true)
}

type asNodeKey struct{}

// AsNode returns a context whose requests skip the permission check, so that a node can undo what it
// did for a caller. Alarms still refuse those requests.
func AsNode(ctx context.Context) context.Context { return context.WithValue(ctx, asNodeKey{}, true) }

func (g *Gate) exempt(ctx context.Context, p *policy, need Need) bool {
	return ctx.Value(asNodeKey{}) != nil && g.check(ctx, &policy{Access: &wire.Access{Alarms: p.Alarms}}, need) == nil
}

// Submit authorizes the caller and submits c, again if the permissions have changed meanwhile.
func (g *Gate) Submit(ctx context.Context, need Need, c *wire.Command) (res *wire.Result, err error) {
	err = g.Do(ctx, need, func(epoch uint64) (err error) {
		res, err = g.backend.Submit(ctx, &wire.Command{AccessEpoch: epoch, MaxReplyBytes: c.MaxReplyBytes, Op: c.Op})
		return err
	})
	return res, err
}

// RevokeLease submits a revocation that can delete only keys which the caller may write.
func (g *Gate) RevokeLease(ctx context.Context, id int64) (res *wire.Result, err error) {
	revoke := &wire.RevokeLease{Id: id}
	err = g.Do(ctx, toRevokeLease(revoke), func(epoch uint64) (err error) {
		res, err = g.backend.Submit(ctx, &wire.Command{AccessEpoch: epoch, Op: &wire.Command_RevokeLease{RevokeLease: proto.CloneOf(revoke)}})
		return err
	})
	return res, err
}

// Check authorizes the caller against this node's copy of the access record. After a linearizable read, that copy is as new as the read.
func (g *Gate) Check(ctx context.Context, need Need) error {
	_, err := g.authorize(ctx, need, false)
	return err
}

// RequireUser returns an error if auth is on and the caller is unknown.
func (g *Gate) RequireUser(ctx context.Context) error { return g.require(ctx, AnyUser) }

// RequireRoot returns an error if auth is on and the caller lacks the root role.
func (g *Gate) RequireRoot(ctx context.Context) error { return g.require(ctx, rootRole) }

// ConfirmRoot is RequireRoot for a call that needs a quorum anyway. It never falls back on this node's copy
// of the access record: if the quorum returned before the call acted, a revoked permission could be used.
func (g *Gate) ConfirmRoot(ctx context.Context) error {
	_, err := g.inspect(ctx, rootRole)
	return err
}

// require checks the caller against the current access record. Without a quorum it falls back on this
// node's copy, since that is when operators most need calls such as Status.
func (g *Gate) require(ctx context.Context, need Need) error {
	if g.backend.HasLeader() {
		if p := g.confirmedPolicy(ctx, freshWait); p != nil {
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
	epoch, err := g.authorize(ctx, need, false)
	if err != nil {
		return nil, err
	}
	var permitted atomic.Uint64
	permitted.Store(epoch)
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

// policy returns the newest policy known. It goes back to an older record only if a
// linearizable read returns that, which means that `flotilla recover` has lost the newer one.
func (g *Gate) policy(ctx context.Context, fresh bool) (*policy, error) {
	known := g.newest.Load()
	access, err := g.backend.Access(ctx, fresh)
	if err != nil {
		return nil, err
	}
	if known != nil && access.Epoch < known.Epoch {
		if fresh {
			g.newest.CompareAndSwap(known, &policy{Access: access})
		} else if g.backend.HasLeader() {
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

// confirmedPolicy reads the current policy linearizably. It returns nil if that fails or takes longer than limit.
func (g *Gate) confirmedPolicy(ctx context.Context, limit time.Duration) *policy {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	p, _ := g.policy(ctx, true)
	return p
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
	return caller{policy: p, backend: g.backend, name: name, user: statemachine.FindUser(p.Access, name)}
}
