package keyspace

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	upkeepInterval = 250 * time.Millisecond
	// sweepDelay lets reads that have begun finish before their history goes.
	sweepDelay = 500 * time.Millisecond
	// physicalHoldWait is how long a physical compaction waits for watchers that hold its history.
	physicalHoldWait = 1500 * time.Millisecond
	// sweepRecheck is how soon a swept point is looked at again, for a new leader's range or a late write.
	sweepRecheck = 3 * time.Second
	// retentionSamples is how often per retention period history is compacted.
	retentionSamples = 10
	maxRetentionStep = time.Hour
)

// Compact moves the compaction point of the whole store at once. Each range's
// leader then removes the history in steps; Physical waits for that, but not
// for a node that is away, and whose watchers still need the history.
func (k *Keyspace) Compact(ctx context.Context, r *pb.CompactionRequest) (*pb.CompactionResponse, error) {
	if err := k.WaitOpen(ctx); err != nil {
		return nil, err
	}
	v, err := k.now(ctx)
	if err != nil {
		return nil, err
	}
	if r.Revision > v.revision {
		return nil, rpctypes.ErrGRPCFutureRev
	}
	result, err := k.Submit(ctx, &wire.Command{Op: &wire.Command_Compact{Compact: r}})
	if err == nil && r.Physical {
		err = k.waitSwept(ctx, r.Revision)
	}
	if err != nil {
		return nil, err
	}
	return &pb.CompactionResponse{Header: k.Header(result.Revision)}, nil
}

func (k *Keyspace) waitSwept(ctx context.Context, point int64) error {
	for began := time.Now(); time.Since(began) < physicalHoldWait || k.heldAfter() >= point; {
		v, err := k.now(ctx)
		if err != nil {
			return err
		}
		answers, err := v.gather(ctx, statemachine.Span{}, &wire.ReadRequest{Revision: v.revision, Query: &wire.ReadRequest_Swept{Swept: point}})
		if err != nil || !slices.ContainsFunc(answers, func(a *wire.ReadResponse) bool { return !a.Swept }) {
			return err
		}
		if !wait.Sleep(ctx, maxPause) {
			return ctx.Err()
		}
	}
	return nil
}

// heldAfter returns the revision after which history is held. Room on a full node comes first.
func (k *Keyspace) heldAfter() int64 {
	if slices.ContainsFunc(append(k.peers.Stores(), k.self), k.admission.full) {
		return math.MaxInt64
	}
	return k.holds.lowest(time.Now())
}

// HashKV hashes the history up to a revision, from this node's replicas where it has them.
func (k *Keyspace) HashKV(ctx context.Context, r *pb.HashKVRequest) (*pb.HashKVResponse, error) {
	for {
		v, err := k.now(ctx)
		if err != nil {
			return nil, err
		}
		revision := r.Revision
		switch {
		case revision == 0:
			revision = v.revision
		case revision > v.revision:
			return nil, rpctypes.ErrGRPCFutureRev
		case revision < v.compacted || revision < 0:
			return nil, rpctypes.ErrGRPCCompacted
		}
		answers, err := v.gather(ctx, statemachine.Span{}, &wire.ReadRequest{Revision: revision, Query: &wire.ReadRequest_Hash{Hash: v.compacted}})
		if errors.Is(err, rpctypes.ErrGRPCCompacted) {
			continue
		}
		if err != nil {
			return nil, err
		}
		var sum uint64
		for _, answer := range answers {
			sum += answer.Hash
		}
		return &pb.HashKVResponse{Header: k.Header(v.revision), Hash: uint32(sum ^ sum>>32), CompactRevision: v.compacted, HashRevision: revision}, nil
	}
}

// sweep has the ranges that this node leads remove their compacted history once
// watchers have passed it, one step at a time, so that clients' writes go in between (A1).
func (k *Keyspace) sweep() {
	swept, checked := int64(-1), time.Now()
	queue := sweepQueue{newest: -1, due: -1}
	for {
		queue.add(k.knownCompaction(), time.Now())
		if !wait.Sleep(k.ctx, sweepDelay) {
			return
		}
		point := queue.next(k.heldAfter(), time.Now())
		if (point > swept || time.Since(checked) > sweepRecheck) && k.sweepTo(point) {
			swept, checked = point, time.Now()
		}
	}
}

// sweepTo takes steps while any succeeds, and reports whether none is left.
func (k *Keyspace) sweepTo(point int64) (done bool) {
	step := []*wire.Command{{Op: &wire.Command_Sweep{Sweep: &wire.Sweep{Target: point}}}}
	for stepped := true; stepped; {
		stepped, done = false, true
		for o, state := range k.routes.led() {
			if state.NeedsSweep(point) {
				_, err := o.try(o.ctx, step, nil)
				stepped, done = stepped || err == nil, false
			}
		}
	}
	return done
}

// retain compacts what is older than retention, while this node leads range 1
// (J3). Every node takes samples, so a new leader need not start from nothing.
func (k *Keyspace) retain(retention time.Duration) {
	type sample struct {
		at       time.Time
		revision int64
	}
	var samples []sample
	for wait.Sleep(k.ctx, min(max(retention/retentionSamples, upkeepInterval), maxRetentionStep)) {
		_, _, leading := k.Leading()
		// Any revision known by now is old enough once retention has passed.
		if revision, _, err := k.Revision(k.ctx, leading); err == nil {
			samples = append(samples, sample{time.Now(), revision})
		}
		var due int64
		for len(samples) > 0 && time.Since(samples[0].at) >= retention {
			due, samples = max(due, samples[0].revision), samples[1:]
		}
		if !leading || due <= max(k.knownCompaction(), 1) {
			continue
		}
		if _, err := k.Compact(k.ctx, &pb.CompactionRequest{Revision: due}); err == nil {
			k.log.Info("compacted history by age", "revision", due)
		} else if k.ctx.Err() == nil && !errors.Is(err, rpctypes.ErrGRPCCompacted) {
			k.log.Warn("cannot compact history by age", "revision", due, "error", err)
		}
	}
}
