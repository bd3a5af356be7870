package statemachine

import (
	"cmp"
	"context"
	"errors"
	"math"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// Applier applies log entries to one storage batch. It passes each command to the type that owns the state which the command changes. It is
// not safe for concurrent use.
type Applier struct {
	base  *State
	batch *storage.Batch
	// header starts as a copy of base's header, and becomes that of the next State.
	header *wire.Header

	kv        kvWriter
	leases    leaseWriter
	lessor    lessor
	access    accessWriter
	cluster   clusterWriter
	compactor compactor
	reshaper  reshaper
	commits   commitApplier

	// droppedWrite is set when a command that may have been acknowledged fails on
	// replay, because an operator has accepted the loss of a value that it needs.
	droppedWrite bool
}

// Begin returns an Applier for the entries that follow s, given a batch begun at s's view. neighbour returns this node's state of the range
// that a merge absorbs. Calls on one State must not be concurrent.
func (s *State) Begin(b *storage.Batch, neighbour func(context.Context, wire.RangeID) (*State, error)) *Applier {
	h := proto.CloneOf(s.header)
	a := &Applier{base: s, batch: b, header: h}
	a.kv = kvWriter{batch: b, header: h}
	a.leases = leaseWriter{batch: b, table: s.leases.fork()}
	a.lessor = lessor{header: h, leases: &a.leases, kv: &a.kv}
	a.access = accessWriter{batch: b, record: s.access}
	a.cluster = clusterWriter{batch: b, record: s.cluster}
	a.compactor = compactor{batch: b, header: h}
	a.reshaper = reshaper{batch: b, header: h, leases: &a.leases, neighbour: neighbour}
	a.commits = commitApplier{batch: b, header: h, kv: &a.kv, leases: &a.leases, reshaper: &a.reshaper}
	return a
}

// Apply applies one entry that was logged in term. It builds results only if they are wanted. An error means that this replica could not
// read its own data: the batch must be dropped, and the entry applied again.
//
// After a failed read of the index no later command runs, and the batch cannot be committed. So kvWriter and the other writers may ignore
// the error of such a read.
func (a *Applier) Apply(ctx context.Context, term uint64, e *wire.Entry, wantResults bool) (*wire.Results, error) {
	if err := a.batch.Err(); err != nil {
		return nil, err
	}
	if refusal := admitEntry(a.header, e); refusal != wire.Failure_NO_FAILURE {
		return &wire.Results{Refusal: refusal}, nil
	}
	if e.LeaderTime != 0 && isFirstRange(a.batch) {
		a.lessor.advanceClock(term, e.LeaderTime)
	}
	lock := e.Control.GetLock()
	if e.Control != nil && lock == nil {
		return a.applyControl(ctx, term, e.Control)
	}

	var reply *wire.Results
	results := make([]wire.Result, 1) // Unless results are wanted, all commands share one.
	if wantResults {
		reply = &wire.Results{Results: make([]*wire.Result, len(e.Commands))}
		results = make([]wire.Result, len(e.Commands))
	}
	prefetched := 0
	for i, c := range e.Commands {
		if i == prefetched {
			prefetched += a.kv.prefetch(e.Commands[i:])
		}
		res := &results[i%len(results)]
		if wantResults {
			reply.Results[i] = res
		}
		res.Failure, res.Revision = wire.Failure_NO_FAILURE, readRevision(a.header, e, i)
		if a.access.isStale(term, e.Stamp, c) {
			res.Failure = wire.Failure_STALE_ACCESS
		} else if !Owns(a.batch.State().Desc, c) {
			res.Failure = wire.Failure_WRONG_RANGE
		} else if err := cmp.Or(a.applyCommand(ctx, term, c, wantResults, res), a.batch.Err()); err != nil {
			return nil, err
		}
	}
	if lock != nil {
		editSharding(a.header).Lock = lock
		if wantResults {
			reply.Control = &wire.ControlResult{Desc: a.batch.State().Desc}
		}
	}
	return reply, nil
}

// applyCommand applies c and fills in res. On entry, res.Revision is the revision at which c reads.
func (a *Applier) applyCommand(ctx context.Context, term uint64, c *wire.Command, wantReply bool, res *wire.Result) error {
	switch op := c.Op.(type) {
	case *wire.Command_Put:
		if p := op.Put; p.IgnoreValue || p.IgnoreLease || p.PrevKv && (wantReply || c.MaxReplyBytes > 0) {
			return a.evaluate(ctx, c, wantReply, res)
		}
		a.blindPut(op.Put, res)
	case *wire.Command_DeleteRange:
		if d := op.DeleteRange; d.PrevKv || len(d.RangeEnd) == 0 || res.Revision < a.header.Compaction.GetPoint() {
			return a.evaluate(ctx, c, wantReply, res)
		}
		a.blindDelete(op.DeleteRange, res)
	case *wire.Command_Txn:
		return a.evaluate(ctx, c, wantReply, res)
	case *wire.Command_Ingest:
		a.ingest(op.Ingest.Puts, res)
	case *wire.Command_MarkLost:
		a.kv.markLost(op.MarkLost)
	case *wire.Command_Compact:
		res.Failure = a.compactor.compact(op.Compact.Revision, res.Revision)
	case *wire.Command_Sweep:
		a.compactor.sweep(op.Sweep.Target)
	case *wire.Command_GrantLease:
		a.lessor.grant(op.GrantLease, res)
	case *wire.Command_RenewLeases:
		res.Ttls = a.lessor.renew(op.RenewLeases.Ids)
	case *wire.Command_RevokeLease:
		a.lessor.revoke(term, op.RevokeLease, res)
	case *wire.Command_Auth:
		res.Failure = a.access.changeAuth(term, op.Auth)
	case *wire.Command_Alarm:
		res.Alarm, res.Failure = a.access.changeAlarm(term, op.Alarm)
	case *wire.Command_RegisterMember:
		a.cluster.register(op.RegisterMember)
	case *wire.Command_SetMemberState:
		res.Failure = a.cluster.setMemberState(op.SetMemberState)
	case *wire.Command_OpenCluster:
		a.cluster.edit(func(c *wire.Cluster) { c.Open = true })
	case *wire.Command_DefaultReplicas:
		a.cluster.edit(func(c *wire.Cluster) { c.DefaultReplicas = op.DefaultReplicas })
	default:
		res.Failure = wire.Failure_UNKNOWN_COMMAND
	}
	return nil
}

// blindPut is the fast path for a put that need not read the old key. It descends the index once.
func (a *Applier) blindPut(p *pb.PutRequest, res *wire.Result) {
	if res.Failure = a.leases.checkAttach(p.Lease, p.Key); res.Failure == wire.Failure_NO_FAILURE {
		res.Revision++
		a.kv.put(treeKey(p.Key), p.Value, p.Lease, res.Revision, 0)
	}
}

// blindDelete is the fast path for deleting a span without prev_kv. It never holds a list of all the keys.
func (a *Applier) blindDelete(d *pb.DeleteRangeRequest, res *wire.Result) {
	deleted := 0
	if span := SpanOf(d.Key, d.RangeEnd); !span.Empty() {
		start, end := span.inTree()
		deleted = a.kv.deleteListed(a.kv.liveKeysBelow(end), start, math.MaxInt, res.Revision+1, 0)
	}
	if deleted > 0 {
		res.Revision++
	}
	res.DeleteRange = &pb.DeleteRangeResponse{Header: &pb.ResponseHeader{Revision: res.Revision}, Deleted: int64(deleted)}
}

// evaluate applies a Put, DeleteRange or Txn that reads before it writes.
func (a *Applier) evaluate(ctx context.Context, c *wire.Command, wantReply bool, res *wire.Result) error {
	values := &commandValues{batch: a.batch, command: c}
	changes, err := Evaluation{
		Source:     &Reader{index: a.batch.Index(), values: values, revision: res.Revision, compacted: a.header.Compaction.GetPoint()},
		Next:       res.Revision + 1,
		CheckLease: a.leases.checkAttach,
		skipReply:  !wantReply,
	}.Run(ctx, c, res)
	if unlisted, ok := errors.AsType[*unlistedError](err); ok {
		return unlisted.record.Suspend(unlisted.need)
	} else if err != nil {
		return err
	}
	a.droppedWrite = a.droppedWrite || values.lossAccepted && res.Failure == wire.Failure_VALUE_LOST
	a.kv.write(changes)
	return nil
}

// applyControl applies an entry about the range itself, other than a lock.
func (a *Applier) applyControl(ctx context.Context, term uint64, c *wire.Control) (_ *wire.Results, err error) {
	reply := &wire.Results{Control: &wire.ControlResult{}}
	switch kind := c.Kind.(type) {
	case *wire.Control_Split:
		reply.Refusal = a.reshaper.split(kind.Split)
	case *wire.Control_Outcome:
		err = a.commits.applyOutcome(ctx, kind.Outcome)
	default:
		err = a.applyFirstRangeControl(ctx, term, c, reply)
	}
	reply.Control.Desc, reply.Control.Right = a.batch.State().Desc, a.SplitOff()
	return reply, err
}

func (a *Applier) applyFirstRangeControl(ctx context.Context, term uint64, c *wire.Control, reply *wire.Results) error {
	if !isFirstRange(a.batch) {
		reply.Refusal = wire.Failure_WRONG_RANGE
		return nil
	}
	switch kind := c.Kind.(type) {
	case *wire.Control_RaiseCeiling:
		sharding := editSharding(a.header)
		sharding.Ceiling = max(sharding.Ceiling, kind.RaiseCeiling)
	case *wire.Control_AllocateRangeId:
		sharding := editSharding(a.header)
		sharding.LastRangeId = max(sharding.LastRangeId, uint64(wire.FirstRange)) + 1
		reply.Control.RangeId = sharding.LastRangeId
	case *wire.Control_Decision:
		reply.Refusal = a.commits.saveDecision(term, kind.Decision)
	case *wire.Control_Forget:
		a.commits.forgetDecisions(kind.Forget.Rounds)
	case *wire.Control_Publish:
		return publishRanges(ctx, a.batch, kind.Publish)
	default:
		reply.Refusal = wire.Failure_UNKNOWN_COMMAND
	}
	return nil
}

// SkipRevisions takes range 1 past every revision that a lost write may have had.
func (a *Applier) SkipRevisions() { skipRevisions(a.header) }

// SkipRevisionsIfDue must be called before each entry, even an empty one. See SkipRevisionsAfter.
func (a *Applier) SkipRevisionsIfDue() {
	if after := a.header.SkipAfter; after != 0 && a.batch.State().AppliedIndex > after {
		a.header.SkipAfter = 0
		a.SkipRevisions()
	}
}

// SplitOff returns the range that the applied entry split off, or nil.
func (a *Applier) SplitOff() *wire.Descriptor { return a.reshaper.splitOff }

// Absorbed returns the range that the applied entry merged into this one, or zero.
func (a *Applier) Absorbed() wire.RangeID { return a.reshaper.absorbed }

// Close writes the header into the batch, which the caller then commits.
func (a *Applier) Close() {
	if a.droppedWrite && !a.header.Sharding.GetSharded() {
		// Without the dropped write, later ones have lower revisions than clients saw. The jump makes watchers list again.
		a.SkipRevisions()
	}
	a.batch.SetMachine(wire.Canonical(a.header))
}

// State returns the state after the applied entries, given the committed batch's view.
func (a *Applier) State(view *storage.View) *State {
	s := *a.base
	s.view, s.header, s.leases = view, a.header, a.leases.table
	s.access, s.cluster = a.access.record, a.cluster.record
	if a.compactor.sweepStarted || a.kv.markedLost || a.SplitOff() != nil || a.Absorbed() != 0 {
		s.backlog = new(mst.Backlog)
	}
	return &s
}

func isFirstRange(b *storage.Batch) bool { return b.State().Desc.ID() == wire.FirstRange }
