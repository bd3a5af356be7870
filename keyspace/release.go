package keyspace

import (
	"context"
	"sync"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/keyspace/commit"
	"github.com/flotilla-kv/flotilla/wire"
)

const lockScanInterval = time.Second

// redeliver takes over the decisions of earlier terms.
func (f *office) redeliver() {
	for ; f.log.ctx.Err() == nil; wait.Sleep(f.log.ctx, upkeepInterval) {
		state, err := f.log.replica.State()
		if err != nil {
			continue
		}
		decisions, err := state.Decisions(f.log.ctx)
		if err != nil {
			f.k.log.Warn("cannot read the decisions of cross-range commits", "error", err)
			continue
		}
		for _, d := range decisions {
			f.deliver(d)
		}
		return
	}
}

// deliver sees a decision applied in every participant, however long that takes.
func (f *office) deliver(d *wire.Decision) {
	f.k.spawn(func() {
		ctx := f.log.ctx
		var all sync.WaitGroup
		for _, desc := range d.Participants {
			if outcome := commit.Outcome(d.Round, d, desc.ID()); outcome != nil {
				all.Go(func() {
					for f.k.release(ctx, desc, outcome) != nil && wait.Sleep(ctx, maxPause) {
					}
				})
			}
		}
		all.Wait()
		if ctx.Err() == nil {
			f.noteDelivered(d.Round)
		}
	})
}

// release logs an outcome in the range that now starts where desc did. If that
// is another range, desc's was unlocked long ago, and the outcome does nothing.
func (k *Keyspace) release(ctx context.Context, desc *wire.Descriptor, outcome *wire.Outcome) error {
	return k.persist(ctx, desc.Start, requestTimeout, func(ctx context.Context) error {
		k.routes.learn(desc)
		r := k.routes.find(desc.Start)
		if r != nil && r.id != desc.ID() && r.desc.Generation > desc.Generation {
			return nil
		}
		_, err := k.routes.outletOf(desc.ID()).try(ctx, nil, &wire.Control{Kind: &wire.Control_Outcome{Outcome: outcome}})
		return err
	})
}

// resolveLocks has each range that this node leads, and that stays locked, ask
// the coordinator why. One that holds up a request asks sooner, by itself.
func (k *Keyspace) resolveLocks() {
	var before map[wire.RangeID]*wire.Round
	for wait.Sleep(k.ctx, lockScanInterval) {
		// A new leader of range 1 must take over the decisions even if nobody calls it.
		k.officeOf(k.routes.first.outlet.Load())
		locks := map[wire.RangeID]*wire.Round{}
		for o, state := range k.routes.led() {
			if state.Locked() {
				locks[o.id] = state.Lock()
			}
			if state.LockedBy(before[o.id]) {
				o.resolve()
			}
		}
		before = locks
	}
}

// resolve asks, in the background, for the outcome of the range's lock. If
// that fails the range stays locked, and so asks again.
func (o *outlet) resolve() {
	state, err := o.replica.State()
	if err != nil || !state.Locked() || o.resolving.Swap(true) {
		return
	}
	o.k.spawn(func() {
		defer o.resolving.Store(false)
		answer, err := ask(o.ctx, o.k.routes.first.outlet.Load(), Peer.Resolve, &wire.ResolveRequest{Round: state.Lock(), Desc: state.Desc()})
		if err == nil && answer.Outcome != nil {
			_, _ = o.submit(o.ctx, nil, &wire.Control{Kind: &wire.Control_Outcome{Outcome: answer.Outcome}})
		}
	})
}
