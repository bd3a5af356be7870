package keyspace

import (
	"context"
	"errors"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// sweepDelay is the pause between a compaction and its sweep, which lets reads in progress finish before their history is removed.
	sweepDelay = 500 * time.Millisecond
	// physicalHoldWait is how long a physical compaction waits for watchers that hold its history.
	physicalHoldWait = 1500 * time.Millisecond
	// sweepRecheck is how often a finished sweep is repeated. This node may since have come to lead a range, or a write may have come late.
	sweepRecheck = 3 * time.Second
	// compactByAge runs retentionSteps times per retention period, at an interval that is kept within these limits.
	retentionSteps   = 10
	minRetentionStep = 250 * time.Millisecond
	maxRetentionStep = time.Hour
)

// compactor moves the compaction point, and sweeps away the history below it.
type compactor struct {
	node      *node
	router    *router
	revisions *revisionTracker
	records   *recordCache
	reader    *reader
	writer    *writer
	holds     *historyHolds
}

// Compact moves the compaction point of the whole store at once. Each range's
// leader then removes the history in steps; Physical waits for that, but not
// for the watchers of an absent node that still hold the history.
func (c *compactor) Compact(ctx context.Context, r *pb.CompactionRequest) (*pb.CompactionResponse, error) {
	if err := c.records.WaitOpen(ctx); err != nil {
		return nil, err
	}
	v, err := c.reader.now(ctx)
	if err != nil {
		return nil, err
	}
	if r.Revision > v.revision {
		return nil, rpctypes.ErrGRPCFutureRev
	}
	result, err := c.writer.Submit(ctx, &wire.Command{Op: &wire.Command_Compact{Compact: r}})
	if err == nil && r.Physical {
		err = c.waitSwept(ctx, r.Revision)
	}
	if err != nil {
		return nil, err
	}
	return &pb.CompactionResponse{Header: c.revisions.Header(result.Revision)}, nil
}

func (c *compactor) waitSwept(ctx context.Context, point int64) error {
	for began := time.Now(); time.Since(began) < physicalHoldWait || c.holds.heldAfter() >= point; {
		v, err := c.reader.now(ctx)
		if err != nil {
			return err
		}
		answers, err := v.gather(ctx, statemachine.Span{}, &wire.ReadRequest{Revision: v.revision, Query: &wire.ReadRequest_Swept{Swept: point}})
		if err != nil || !slices.ContainsFunc(answers, func(a *wire.ReadResponse) bool { return !a.Swept }) {
			return err
		}
		if !wait.Sleep(ctx, maxBackoff) {
			return ctx.Err()
		}
	}
	return nil
}

// sweep has the ranges that this node leads remove their compacted history once
// watchers have passed it, one step at a time, so that clients' writes go in between (A1).
func (c *compactor) sweep() {
	// waiting holds compaction points until watchers have passed them or holdLimit is up. due is the last point to have left it.
	var waiting []revisionAt
	var newest, due, swept int64 = -1, -1, -1
	for checked := time.Now(); ; {
		if point := c.revisions.knownCompaction(); point > newest {
			waiting, newest = append(waiting, revisionAt{point, time.Now()}), point
		}
		if !wait.Sleep(c.node.ctx, sweepDelay) {
			return
		}
		held := c.holds.heldAfter()
		for len(waiting) > 0 && (waiting[0].revision <= held || time.Since(waiting[0].at) >= holdLimit) {
			due, waiting = waiting[0].revision, waiting[1:]
		}
		if (due > swept || time.Since(checked) > sweepRecheck) && c.sweepTo(due) {
			swept, checked = due, time.Now()
		}
	}
}

// sweepTo proposes sweep steps as long as any succeeds, and reports whether all ranges are done.
func (c *compactor) sweepTo(point int64) (done bool) {
	step := []*wire.Command{{Op: &wire.Command_Sweep{Sweep: &wire.Sweep{Target: point}}}}
	for stepped := true; stepped; {
		stepped, done = false, true
		for l, state := range c.router.localLeaders {
			if state.NeedsSweep(point) {
				state.PrefetchSweep(point)
				_, err := l.apply(l.ctx, step, nil)
				stepped, done = stepped || err == nil, false
			}
		}
	}
	return done
}

// compactByAge compacts what is older than retention, while this node leads range 1
// (J3). Every node takes samples, so a new leader need not start from nothing.
func (c *compactor) compactByAge(retention time.Duration) {
	var samples []revisionAt
	for wait.Sleep(c.node.ctx, min(max(retention/retentionSteps, minRetentionStep), maxRetentionStep)) {
		_, _, leading := c.router.Leading()
		// A stale sample is safe: it only makes compaction keep more.
		if revision, _, err := c.reader.Revision(c.node.ctx, leading); err == nil {
			samples = append(samples, revisionAt{revision, time.Now()})
		}
		var due int64
		for len(samples) > 0 && time.Since(samples[0].at) >= retention {
			due, samples = max(due, samples[0].revision), samples[1:]
		}
		if !leading || due <= max(c.revisions.knownCompaction(), 1) {
			continue
		}
		if _, err := c.Compact(c.node.ctx, &pb.CompactionRequest{Revision: due}); err == nil {
			c.node.log.Info("compacted history by age", "revision", due)
		} else if c.node.ctx.Err() == nil && !errors.Is(err, rpctypes.ErrGRPCCompacted) {
			c.node.log.Warn("cannot compact history by age", "revision", due, "error", err)
		}
	}
}
