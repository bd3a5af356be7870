package keyspace

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// lockPatience is how long a batch waits for its range to be unlocked. Then
// the range asks why, and the senders check whether it still exists.
const lockPatience = 100 * time.Millisecond

// outlet is the way to one range's leader in one term. On the leader's own
// node it stamps and proposes; on any other it forwards.
type outlet struct {
	k      *Keyspace
	id     wire.RangeID
	leader wire.StoreID
	term   uint64
	// replica is nil unless this node is the leader.
	replica Replica
	courier *courier
	// ordered takes the entries that the clock orders. The others must not wait
	// behind them, since one of those may be the outcome that they wait for.
	ordered, unordered lane
	// locks forwards a round's lock at once, so that it joins the writes that wait at the leader.
	locks     lane
	resolving atomic.Bool

	// ctx ends when another leader, or none, is known.
	ctx    context.Context
	cancel context.CancelFunc
}

func (k *Keyspace) newOutlet(id wire.RangeID, leader wire.StoreID, term uint64) *outlet {
	o := &outlet{k: k, id: id, leader: leader, term: term, courier: k.courierTo(leader)}
	if leader != k.self {
		o.ordered.ready, o.unordered.ready, o.locks.ready = o.forward, o.forward, o.forward
	} else {
		if o.replica = k.store.Replica(id); o.replica == nil {
			return nil
		}
		o.ordered.ready, o.unordered.ready = o.stamp, func(l *lane, _ bool) { o.propose(l.take()) }
	}
	o.ordered.budget, o.unordered.budget, o.locks.budget = &k.keyBudget, &k.recordBudget, &k.recordBudget
	o.ctx, o.cancel = context.WithCancel(k.ctx)
	return o
}

func (o *outlet) close() {
	o.cancel()
	o.ordered.close()
	o.unordered.close()
	o.locks.close()
}

// submit has the leader log commands or a control. After an error the outcome is unknown.
func (o *outlet) submit(ctx context.Context, commands []*wire.Command, control *wire.Control) (*wire.Results, error) {
	switch {
	case o == nil:
		return &wire.Results{Refusal: wire.Failure_NOT_LEADER}, nil
	case o.replica != nil && checkValues(ctx, o.replica, commands, control) != nil:
		return &wire.Results{Refusal: wire.Failure_NOT_LEADER}, ctx.Err()
	case o.replica == nil && control.GetLock() != nil:
		return o.locks.submit(ctx, commands, control)
	case statemachine.Ordered(&wire.Entry{Commands: commands, Control: control}):
		return o.ordered.submit(ctx, commands, control)
	}
	return o.unordered.submit(ctx, commands, control)
}

// checkValues gives an entry one outcome, whichever replica can read the values that it needs, and when (K1).
func checkValues(ctx context.Context, leader Replica, commands []*wire.Command, control *wire.Control) error {
	if publication := control.GetPublish(); publication != nil {
		state, err := leader.State()
		if err != nil {
			return err
		}
		return state.CheckDirectory(ctx, publication)
	}
	for _, c := range commands {
		if !statemachine.NeedsValues(c) {
			continue
		}
		state, err := leader.State()
		if err == nil {
			err = state.CheckValues(ctx, c)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// try is submit with a refusal as an error.
func (o *outlet) try(ctx context.Context, commands []*wire.Command, control *wire.Control) (*wire.Results, error) {
	reply, err := o.submit(ctx, commands, control)
	if err != nil {
		return nil, err
	}
	return reply, refusalError(reply.Refusal)
}

// stamp has the lane's next batch logged, with a block from the clock if the store has one.
func (o *outlet) stamp(l *lane, large bool) {
	state, err := o.replica.State()
	switch {
	case err != nil:
		l.take().refuse(wire.Failure_NOT_LEADER)
	case !state.Sharded():
		o.propose(l.take())
	case !state.Locked() && large:
		o.k.clock.askBlocks(o)
	case !state.Locked():
		o.courier.add(o)
	case !o.k.spawn(o.stampUnlocked):
		l.take().refuse(wire.Failure_LOCKED)
	}
}

func (o *outlet) stampUnlocked() {
	if await(o.ctx, o.replica, lockPatience, func(s *statemachine.State) bool { return !s.Locked() }) == nil {
		o.resolve()
		o.ordered.take().refuse(wire.Failure_LOCKED)
		return
	}
	o.k.clock.askBlocks(o)
}

func (o *outlet) propose(b *batch) {
	if b == nil {
		return
	}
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
		default:
			b.finish(nil, unknownOutcome(o.ctx.Err() == nil))
		}
	})
}

// parcel is a batch with its destination.
type parcel struct {
	*batch
	to *outlet
}

// takeAll closes the batches that the outlets' ordered lanes have announced.
func takeAll(outlets []*outlet) []parcel {
	parcels := make([]parcel, 0, len(outlets))
	for _, o := range outlets {
		if b := o.ordered.take(); b != nil {
			parcels = append(parcels, parcel{b, o})
		}
	}
	return parcels
}
