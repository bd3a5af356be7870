package storage

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"

	"go.etcd.io/raft/v3"
	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/wire"
)

// Phase is how far a replica is in its life. It only moves forward.
type Phase int

const (
	// Uninitialized replicas may vote, and hold no entries and no keys.
	Uninitialized Phase = iota
	// Initialized replicas have a state.
	Initialized
	// Deleted replicas have been discarded or merged away.
	Deleted
)

// Replica is the only handle of a replica, for its whole life. It is safe for concurrent use. Its
// log is in memory, so reading the log never waits for the disk.
type Replica struct {
	engine  *Engine
	rangeID wire.RangeID
	log     *raftLog

	view       atomic.Pointer[View]
	quarantine atomic.Pointer[string] // the cause, or nil
	deleted    atomic.Bool

	dispute             atomic.Pointer[wire.StoredDispute]
	suspended           atomic.Pointer[Suspension]
	acceptLossesThrough atomic.Uint64 // see AcceptLosses

	// latest, under Engine.mu, is the state that the next flush stores. It is
	// ahead of view while a step of the life cycle waits for the disk.
	latest *View
	// liftedQuarantine is the quarantine that Install is lifting. Readers see it until the new view
	// is published, but it must not be stored with latest.
	liftedQuarantine *string
	// partial, under Engine.mu, is what an interrupted pull has left, or nil.
	partial *detachedTree

	appendMu sync.Mutex
	queued   hardState // the latest HardState passed to Append, which may not be durable yet
}

func (e *Engine) newReplica(id wire.RangeID, log *raftLog) *Replica {
	log.mu.RLock()
	defer log.mu.RUnlock()
	return &Replica{engine: e, rangeID: id, log: log, queued: log.hard}
}

// RangeID returns the ID of the replica's range.
func (r *Replica) RangeID() wire.RangeID { return r.rangeID }

// ID returns the replica's ID.
func (r *Replica) ID() wire.ReplicaID { return r.log.replica }

// Phase returns the replica's phase.
func (r *Replica) Phase() Phase {
	switch view := r.View(); {
	case r.deleted.Load():
		return Deleted
	case view == nil:
		return Uninitialized
	}
	return Initialized
}

// View returns the newest applied state, or nil if the replica is uninitialized.
// A deleted replica keeps its last view, whose records are soon gone.
func (r *Replica) View() *View { return r.view.Load() }

// HardState returns the durable term and vote, and the commit index.
func (r *Replica) HardState() *pb.HardState {
	r.log.mu.RLock()
	hard := r.log.hard
	r.log.mu.RUnlock()
	return &pb.HardState{Term: &hard.term, Vote: &hard.vote, Commit: &hard.commit}
}

// FirstIndex returns the index that follows the truncated one.
func (r *Replica) FirstIndex() uint64 {
	r.log.mu.RLock()
	defer r.log.mu.RUnlock()
	return r.log.truncated.index + 1
}

// LastIndex returns the index of the last durable entry.
func (r *Replica) LastIndex() uint64 {
	r.log.mu.RLock()
	defer r.log.mu.RUnlock()
	return r.log.last()
}

// Term behaves like raft.Storage.Term.
func (r *Replica) Term(index uint64) (uint64, error) {
	r.log.mu.RLock()
	defer r.log.mu.RUnlock()
	return r.log.term(index)
}

// Entries behaves like raft.Storage.Entries.
func (r *Replica) Entries(lo, hi, maxSize uint64) ([]*pb.Entry, error) {
	l := r.log
	l.mu.RLock()
	defer l.mu.RUnlock()
	if lo <= l.truncated.index {
		return nil, raft.ErrCompacted
	}
	if hi > l.last()+1 {
		return nil, raft.ErrUnavailable
	}
	var entries []*pb.Entry
	for i := lo; i < hi && (i == lo || l.slot(i).end()-l.slot(lo).start <= maxSize); i++ {
		entries = append(entries, l.slot(i).entry)
	}
	return entries, nil
}

// LogBytes returns the size of the entries after an index and of their chunks, in constant time.
func (r *Replica) LogBytes(after uint64) uint64 {
	l := r.log
	l.mu.RLock()
	defer l.mu.RUnlock()
	if after = max(after, l.truncated.index); after >= l.last() {
		return 0
	}
	return l.slot(l.last()).end() - l.slot(after+1).start
}

// Append stores a HardState and entries, either of which may be absent, and
// never blocks. Once this and every earlier write is durable and visible, done
// runs, unless it is nil or the store has stopped. It runs on the journal's
// goroutine, in call order, and must not block. A change of the commit index
// alone is not synced until the replica's next write.
func (r *Replica) Append(hard *pb.HardState, entries []*pb.Entry, done func()) {
	r.appendMu.Lock()
	defer r.appendMu.Unlock()
	q := request{entries: entries, sync: len(entries) > 0, done: r.engine.chunks.pinUntil(entries, done)}
	if hard != nil {
		q.sync = q.sync || hard.GetTerm() != r.queued.term || hard.GetVote() != r.queued.vote
		r.queued = hardState{hard.GetTerm(), hard.GetVote(), hard.GetCommit()}
	}
	if hard != nil || len(entries) > 0 {
		q.op = logOp(wire.JournalOp_APPEND, r.rangeID, r.ID())
		q.op.Term, q.op.Vote, q.op.Commit = r.queued.term, r.queued.vote, r.queued.commit
	}
	if len(entries) > 0 {
		q.op.Index = entries[0].GetIndex()
	}
	r.engine.journal.submit(q)
}

// SyncCommit waits until a crash can no longer take the commit index below index.
func (r *Replica) SyncCommit(ctx context.Context, index uint64) error {
	op := logOp(wire.JournalOp_APPEND, r.rangeID, r.ID())
	op.Commit = index
	return r.engine.journal.doWithin(ctx, op)
}

// Truncate allows the log to be cut through index. That happens only as the
// state that covers the entries becomes safely durable (S4).
func (r *Replica) Truncate(index uint64) {
	l := r.log
	l.mu.Lock()
	defer l.mu.Unlock()
	l.allowed = max(l.allowed, index)
	l.trim()
}

// Flush waits until the replica's state is durable, even if bbolt falls back one commit.
func (r *Replica) Flush(ctx context.Context) error { return r.engine.Flush(ctx) }

// QuarantineCause says why the replica needs repair, and is empty if it does not.
func (r *Replica) QuarantineCause() string {
	if reason := r.quarantine.Load(); reason != nil {
		return *reason
	}
	if s := r.suspended.Load(); s != nil {
		return s.reason
	}
	return ""
}

// Quarantine takes an initialized replica out of service until a stage is installed. It takes
// effect at once, and is durable when it returns. The first reason is kept.
func (r *Replica) Quarantine(reason string) error {
	r.markQuarantined(reason)
	return r.engine.Flush(context.Background())
}

func (r *Replica) markQuarantined(reason string) {
	e := r.engine
	reason = strings.ToValidUTF8(reason, "?")
	e.mu.Lock()
	if r.latest != nil && r.quarantine.CompareAndSwap(nil, &reason) {
		r.dispute.Store(nil)
		e.enqueue(nil, r)
	}
	e.mu.Unlock()
}

// Dispute returns the open dispute over the replica's root, or nil. The caller must not change it.
func (r *Replica) Dispute() *wire.StoredDispute { return r.dispute.Load() }

// SetDispute opens a dispute, or ends it if d is nil. Quarantine also ends it. The dispute is
// stored: otherwise, after a restart, a copy of this replica could outvote the correct one (A4).
func (r *Replica) SetDispute(ctx context.Context, d *wire.StoredDispute) error {
	e := r.engine
	e.mu.Lock()
	if r.latest != nil && r.quarantine.Load() == nil {
		r.dispute.Store(d)
		e.enqueue(nil, r)
	}
	e.mu.Unlock()
	return e.Flush(ctx)
}

// stored returns r's row of the state bucket without the Index field, or nil if r has no state. The caller holds Engine.mu.
func (r *Replica) stored() *wire.StoredRange {
	v := r.latest
	if v == nil {
		return nil
	}
	stored := &wire.StoredRange{
		State: v.state, ReplicaId: uint64(r.ID()), TreeSeed: v.keys.Seed(), Versions: v.tally.Versions, Sum: v.tally.Sum,
		Buckets: v.buckets, Dispute: r.dispute.Load(), ScrubDue: r.engine.scrubDue.atStart || r.engine.ScrubDue(),
	}
	if reason := r.quarantine.Load(); reason != nil && reason != r.liftedQuarantine {
		stored.QuarantineCause = *reason
	}
	return stored
}

// unchangedSince returns an error unless v is the replica's state. The caller holds Engine.mu.
func (r *Replica) unchangedSince(v *View) error {
	if r.deleted.Load() {
		return r.rangeError(ErrDeleted)
	}
	if r.latest != v {
		return r.rangeError(ErrStale)
	}
	return nil
}

func (r *Replica) rangeError(err error) error { return fmt.Errorf("range %d: %w", r.rangeID, err) }
