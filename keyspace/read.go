package keyspace

import (
	"context"
	"errors"
	"iter"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// staleness is how old a clock answer a serializable read may use. It bounds
	// what a node misses of the writes that its replicas have not applied.
	staleness = 100 * time.Millisecond
	// serializablePatience is how long such a read waits for anything before it makes do with local state.
	serializablePatience = 500 * time.Millisecond
	// leaderlessStart is how long a node that has just started looks for a
	// leader before it trusts its own state.
	leaderlessStart = 2 * time.Second
)

// errOvertaken means that a range has compacted past the moment being read.
var errOvertaken = errors.New("overtaken by compaction")

// keys yields the key and range_end of everything that a request reads.
type keys = iter.Seq2[[]byte, []byte]

// read calls use with a view of the store. The caller was let in under accessEpoch.
func (k *Keyspace) read(ctx context.Context, accessEpoch uint64, serializable bool, touched keys, use func(*view) error) error {
	// Even a serializable read must not see what was written after its caller lost the permission.
	do := func(v *view) error {
		if accessEpoch != 0 && accessEpoch < v.accessEpoch {
			return statemachine.ErrStaleAccess
		}
		return use(v)
	}
	if serializable {
		// Only a fresh answer may call a revision future.
		if err := k.readRecent(ctx, accessEpoch, touched, do); !errors.Is(err, rpctypes.ErrGRPCFutureRev) && !errors.Is(err, errOvertaken) {
			return err
		}
	}
	for {
		v, err := k.now(ctx)
		if err != nil {
			return err
		}
		if err := do(v); !errors.Is(err, errOvertaken) {
			return err
		}
	}
}

// now returns a view that holds every write acknowledged before the call.
func (k *Keyspace) now(ctx context.Context) (v *view, err error) {
	err = k.persist(ctx, nil, requestTimeout, func(ctx context.Context) error {
		if replica, state := k.local(wire.FirstRange); state != nil && !state.Sharded() && replica.Leadership().Leader != 0 {
			state, err := replica.ReadIndex(ctx)
			if err != nil {
				return errAgain
			}
			if !state.Sharded() {
				v = k.denseView(state)
				return nil
			}
		}
		m, err := k.clock.now(ctx)
		v = k.clockView(m)
		return err
	})
	return v, err
}

// readRecent serves a serializable read. It sees the writes that this node has
// acknowledged, shown or applied unless that takes long, and needs no leader.
func (k *Keyspace) readRecent(ctx context.Context, accessEpoch uint64, touched keys, do func(*view) error) error {
	if err := k.waitFor(ctx, k.settled); err != nil {
		return err
	}
	shown := k.shown.Load()
	replica, state := k.local(wire.FirstRange)
	if state != nil && !state.Sharded() {
		if state.Revision() < shown && k.hasLeader() {
			await(ctx, replica, serializablePatience, func(s *statemachine.State) bool { return s.Revision() >= shown })
			_, state = k.local(wire.FirstRange)
		}
		if state != nil && !state.Sharded() {
			return do(k.denseView(state))
		}
	}
	if k.hasLeader() {
		v, err := k.recent(ctx, touched)
		if err == nil {
			v.patience = serializablePatience
			err = do(v)
		}
		if !gaveUp(err) {
			return err
		}
	}
	if v := k.localView(accessEpoch, touched); v != nil {
		if err := do(v); !errors.Is(err, errOvertaken) {
			return err
		}
	}
	return errOvertaken
}

// recent returns a view at the newest revision that this node knows. It calls
// the clock only for marks that it lacks, or for keys of which it has no replica.
func (k *Keyspace) recent(ctx context.Context, touched keys) (_ *view, err error) {
	compacted := k.knownCompaction()
	known := k.knownRevision()
	m, asked := k.clock.last()
	_, held := k.localStates(touched)
	informed := held && time.Since(asked) < staleness
	if !informed || m.revision < known {
		ctx, cancel := context.WithTimeout(ctx, serializablePatience)
		defer cancel()
		if m, err = k.askClock(ctx); err != nil {
			return nil, err
		}
	}
	m.compacted = max(m.compacted, compacted)
	if informed {
		// The clock is ahead by the writes in flight, which the read need not wait for.
		m.revision = min(m.revision, max(known, m.compacted))
	}
	return k.clockView(m), nil
}

// localStates returns the states of the ranges that hold the keys, if this node has them all.
func (k *Keyspace) localStates(touched keys) (states []*statemachine.State, held bool) {
	for key, rangeEnd := range touched {
		routes, _, covered := k.routes.over(statemachine.SpanOf(key, rangeEnd))
		if !covered {
			return nil, false
		}
		for _, r := range routes {
			_, state := k.local(r.id)
			if state == nil {
				return nil, false
			}
			states = append(states, state)
		}
	}
	return states, true
}

// localView returns the newest view that this node's replicas can serve by themselves
// to a caller who was let in under accessEpoch, or nil if there is none.
func (k *Keyspace) localView(accessEpoch uint64, touched keys) *view {
	last, _ := k.clock.last()
	states, held := k.localStates(touched)
	if !held {
		return nil
	}
	v := &view{k: k, moment: moment{revision: max(k.knownRevision(), last.revision), compacted: last.compacted}, pinned: states}
	for _, state := range states {
		v.revision, v.compacted = min(v.revision, k.clock.finalThrough(state)), max(v.compacted, state.Compacted())
	}
	if accessEpoch != 0 && accessEpoch < k.store.Watermark().AccessEpoch() {
		// Some writes here follow a change of permissions that this node has missed.
		if last.revision == 0 {
			return nil
		}
		v.revision, v.accessEpoch = min(v.revision, last.revision), last.accessEpoch
	}
	k.show(v.revision)
	return v
}

// settle lets serializable reads begin once one linearizable read has gone
// through: a directory that was rolled back must not show its old data.
func (k *Keyspace) settle() {
	defer close(k.settled)
	select {
	case <-k.opened:
	case <-k.ctx.Done():
	}
	for k.ctx.Err() == nil {
		ctx, cancel := context.WithTimeout(k.ctx, leaderlessStart)
		_, err := k.now(ctx)
		cancel()
		if err == nil || !k.hasLeader() {
			return
		}
	}
}

// waitFor returns nil once ready is closed.
func (k *Keyspace) waitFor(ctx context.Context, ready <-chan struct{}) error {
	select {
	case <-ready:
		return nil
	default:
	}
	select {
	case <-ready:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-k.ctx.Done():
		return rpctypes.ErrGRPCStopped
	case <-time.After(requestTimeout):
		return rpctypes.ErrGRPCNoLeader
	}
}

// Revision returns the store's revision and its compaction point. Unless it is
// linearizable, it answers at once with what this node knows.
func (k *Keyspace) Revision(ctx context.Context, linearizable bool) (revision, compacted int64, _ error) {
	if linearizable {
		v, err := k.now(ctx)
		if err != nil {
			return 0, 0, err
		}
		return v.revision, v.compacted, nil
	}
	return k.knownRevision(), k.knownCompaction(), nil
}

// knownRevision returns the newest revision that this node has shown, applied or
// seen compacted. The clock has granted it, so no later write is at or below it (R2).
func (k *Keyspace) knownRevision() int64 {
	revision := max(k.shown.Load(), k.store.Watermark().Revision(), k.knownCompaction(), 1)
	if _, state := k.local(wire.FirstRange); state != nil {
		return max(revision, state.Revision())
	}
	return revision
}

func (k *Keyspace) knownCompaction() int64 {
	last, _ := k.clock.last()
	point := max(last.compacted, k.settings.compacted.Load())
	if _, state := k.local(wire.FirstRange); state != nil {
		return max(point, state.Compacted())
	}
	return point
}

// learnRevision brings the headers of this node's replies up to date, before a request
// to range 1. Until the first split, that range's replica does so by itself.
func (k *Keyspace) learnRevision(ctx context.Context) error {
	if _, state := k.local(wire.FirstRange); state != nil && !state.Sharded() {
		return nil
	}
	m, err := k.askClock(ctx)
	k.show(m.revision)
	return err
}
