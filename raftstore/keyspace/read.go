package keyspace

import (
	"context"
	"errors"
	"iter"
	"math"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/transport/wire"
)

const (
	// A serializable read takes a clock answer of up to staleness, and waits
	// up to serializablePatience for anything before it makes do with local state.
	staleness            = 100 * time.Millisecond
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
		if err := k.readRecent(ctx, touched, do); !errors.Is(err, rpctypes.ErrGRPCFutureRev) && !errors.Is(err, errOvertaken) {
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
		if replica, state := k.local(wire.FirstRange); state != nil && !state.Clocked() && replica.Leadership().Leader != 0 {
			state, err := replica.ReadIndex(ctx)
			if err != nil {
				return errAgain
			}
			if !state.Clocked() {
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
// acknowledged unless that takes long, and needs no leader.
func (k *Keyspace) readRecent(ctx context.Context, touched keys, do func(*view) error) error {
	if err := k.waitFor(ctx, k.settled); err != nil {
		return err
	}
	shown := k.shown.Load()
	replica, state := k.local(wire.FirstRange)
	if state != nil && !state.Clocked() {
		if state.Revision() < shown && k.hasLeader() {
			await(ctx, replica, serializablePatience, func(s *statemachine.State) bool { return s.Revision() >= shown })
			_, state = k.local(wire.FirstRange)
		}
		if state != nil && !state.Clocked() {
			return do(k.denseView(state))
		}
	}
	if k.hasLeader() {
		v, err := k.recent(ctx, shown)
		if err == nil {
			v.patience = serializablePatience
			err = do(v)
		}
		if !gaveUp(err) {
			return err
		}
	}
	if v := k.localView(touched); v != nil {
		if err := do(v); !errors.Is(err, errOvertaken) {
			return err
		}
	}
	return errOvertaken
}

func (k *Keyspace) recent(ctx context.Context, atLeast int64) (*view, error) {
	m, asked := k.clock.last()
	if m.revision >= atLeast && time.Since(asked) < staleness {
		v := k.clockView(m)
		v.compacted = max(v.compacted, k.settings.compacted.Load())
		return v, nil
	}
	ctx, cancel := context.WithTimeout(ctx, serializablePatience)
	defer cancel()
	return k.now(ctx)
}

// localView returns the newest view that this node's replicas can serve by
// themselves, or nil if they do not hold all the keys.
func (k *Keyspace) localView(touched keys) *view {
	last, _ := k.clock.last()
	v := &view{k: k, moment: moment{revision: math.MaxInt64, compacted: last.compacted}}
	for key, rangeEnd := range touched {
		routes, _, covered := k.routes.over(statemachine.SpanOf(key, rangeEnd))
		if !covered {
			return nil
		}
		for _, r := range routes {
			_, state := k.local(r.id)
			if state == nil {
				return nil
			}
			final := state.Revision()
			if mark, _ := k.clock.mark(r.id); final >= mark && !state.Locked() {
				final = max(final, last.revision)
			}
			v.revision, v.compacted = min(v.revision, final), max(v.compacted, state.Compacted())
			v.pinned = append(v.pinned, state)
		}
	}
	if len(v.pinned) == 0 {
		v.revision = k.knownRevision()
	}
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

func (k *Keyspace) knownCompaction() int64 {
	last, _ := k.clock.last()
	if _, state := k.local(wire.FirstRange); state != nil {
		return max(last.compacted, state.Compacted())
	}
	return max(last.compacted, k.settings.compacted.Load())
}
