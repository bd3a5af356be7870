package keyspace

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/transport/wire"
)

const (
	// deposedGrace is how long a write sent to a former leader may still be
	// answered. After a transfer it is, at once; after a hang it never is.
	deposedGrace = time.Second
	// lockPatience is how long a batch waits for its range to be unlocked. Then
	// the range asks why, and the senders check whether it still exists.
	lockPatience = 100 * time.Millisecond
)

// outlet is the way to one range's leader in one term. On the leader's own
// node it stamps and proposes; on any other it forwards.
type outlet struct {
	k      *Keyspace
	id     wire.RangeID
	leader wire.StoreID
	term   uint64
	// replica is nil unless this node is the leader.
	replica Replica
	// ordered takes the entries that the clock orders. The others must not wait
	// behind them, since one of those may be the outcome that they wait for.
	ordered, unordered lane
	resolving          atomic.Bool

	// ctx ends when another leader, or none, is known.
	ctx    context.Context
	cancel context.CancelFunc
}

func (k *Keyspace) newOutlet(id wire.RangeID, leader wire.StoreID, term uint64) *outlet {
	o := &outlet{k: k, id: id, leader: leader, term: term}
	o.ordered.send, o.unordered.send = o.forward, o.forward
	if leader == k.self {
		if o.replica = k.store.Replica(id); o.replica == nil {
			return nil
		}
		o.ordered.send, o.unordered.send = o.stamp, o.propose
	}
	o.ordered.budget, o.unordered.budget = &k.keyBudget, &k.recordBudget
	o.ctx, o.cancel = context.WithCancel(k.ctx)
	return o
}

func (o *outlet) close() {
	o.cancel()
	o.ordered.close()
	o.unordered.close()
}

// submit has the leader log commands or a control. After an error the outcome is unknown.
func (o *outlet) submit(ctx context.Context, commands []*wire.Command, control *wire.Control) (*wire.Results, error) {
	switch {
	case o == nil:
		return &wire.Results{Refusal: wire.Failure_NOT_LEADER}, nil
	case statemachine.Ordered(&wire.Entry{Commands: commands, Control: control}):
		return o.ordered.submit(ctx, commands, control)
	}
	return o.unordered.submit(ctx, commands, control)
}

// try is submit with a refusal as an error.
func (o *outlet) try(ctx context.Context, commands []*wire.Command, control *wire.Control) (*wire.Results, error) {
	reply, err := o.submit(ctx, commands, control)
	if err != nil {
		return nil, err
	}
	return reply, refusalError(reply.Refusal)
}

func (o *outlet) forward(b *batch) {
	started := o.k.spawn(func() {
		b.finish(send(o.k.ctx, o, Peer.Propose, &wire.ProposeRequest{RangeId: uint64(o.id), Entry: b.entry}))
	})
	if !started {
		b.refuse(wire.Failure_NOT_LEADER)
	}
}

// send makes a call that must not be repeated unless it is refused.
func send[Request any](ctx context.Context, o *outlet, method func(Peer, context.Context, Request) (*wire.Results, error), request Request) (*wire.Results, error) {
	peer, err := o.k.peer(o.leader)
	if err != nil {
		return &wire.Results{Refusal: wire.Failure_NOT_LEADER}, nil
	}
	limited, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	defer context.AfterFunc(o.ctx, func() {
		sleep(limited, deposedGrace)
		cancel()
	})()
	reply, err := method(peer, limited, request)
	switch {
	case err == nil:
		return reply, nil
	case ctx.Err() != nil && o.k.ctx.Err() == nil:
		return nil, ctx.Err()
	case errors.Is(limited.Err(), context.DeadlineExceeded) || errors.Is(err, rpctypes.ErrGRPCTimeout):
		return nil, rpctypes.ErrGRPCTimeout
	}
	return nil, rpctypes.ErrGRPCLeaderChanged
}

// stamp asks for a closed batch's block. Blocks are never fetched ahead: a
// write's revision must be granted after the write arrived (R1).
func (o *outlet) stamp(b *batch) {
	state, err := o.replica.State()
	switch {
	case err != nil:
		b.refuse(wire.Failure_NOT_LEADER)
	case !state.Clocked():
		o.propose(b)
	case state.Locked():
		if !o.k.spawn(func() { o.stampUnlocked(b) }) {
			b.refuse(wire.Failure_LOCKED)
		}
	default:
		o.k.clock.askBlock(o.id, statemachine.BlockSize(b.entry), func(stamp *wire.Stamp) {
			if b.entry.Stamp = stamp; stamp == nil {
				b.refuse(wire.Failure_STALE_BLOCK)
			} else {
				o.propose(b)
			}
		})
	}
}

func (o *outlet) stampUnlocked(b *batch) {
	if await(o.ctx, o.replica, lockPatience, func(s *statemachine.State) bool { return !s.Locked() }) == nil {
		o.resolve()
		b.refuse(wire.Failure_LOCKED)
		return
	}
	o.stamp(b)
}

func (o *outlet) propose(b *batch) {
	if o.id == wire.FirstRange {
		b.entry.LeaderTime = time.Since(o.k.started).Milliseconds() + 1
	}
	o.replica.Propose(o.term, b.entry, func(reply *wire.Results, err error) {
		switch {
		case err == nil:
			b.finish(reply, nil)
		case errors.Is(err, raftstore.ErrNotLeader) || errors.Is(err, raftstore.ErrBusy):
			// Raft also drops proposals during a transfer, so being busy is no reason to give up.
			b.refuse(wire.Failure_NOT_LEADER)
		case o.ctx.Err() != nil:
			b.finish(nil, rpctypes.ErrGRPCLeaderChanged)
		default:
			b.finish(nil, rpctypes.ErrGRPCTimeout)
		}
	})
}
