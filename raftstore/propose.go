package raftstore

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

const maxProposals = 4096

type outcome struct {
	index   uint64
	results *wire.Results
	err     error
}

// proposal is a log entry whose proposer waits for the outcome. A term has one leader, so term and id identify the entry.
type proposal struct {
	term, id uint64
	// ours is set once the scheduler has checked that this replica leads in term. Until then a log entry
	// with the same term and id comes from another leader, and must not finish this proposal.
	ours atomic.Bool
	// commands saves the proposer from decoding its own entry.
	commands *wire.Entry
	// chunk exists if the logged entry leaves out an ingest's puts.
	chunk storage.Chunk
	// change is set if the entry is a replica change.
	change   *wire.ReplicaChange
	deadline time.Time
	done     func(outcome)
}

// proposals holds a replica's pending proposals. Only the goroutine that removes a proposal calls its done, so done runs once.
type proposals struct {
	mu      sync.Mutex
	lastID  uint64
	pending []*proposal
	// merged means that a merge has absorbed the replica. It had applied the entry that froze the range,
	// so the pending proposals come later in the log, and change nothing even if they are committed (R6).
	merged atomic.Bool
}

func (ps *proposals) add(p *proposal) bool {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if len(ps.pending) >= maxProposals {
		return false
	}
	ps.lastID++
	p.id = ps.lastID
	ps.pending = append(ps.pending, p)
	return true
}

func (ps *proposals) find(term, id uint64) *proposal {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	for _, p := range ps.pending {
		if p.term == term && p.id == id && p.ours.Load() {
			return p
		}
	}
	return nil
}

func (ps *proposals) empty() bool {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	return len(ps.pending) == 0
}

func (ps *proposals) finishIf(result outcome, matches func(*proposal) bool) {
	var finished []*proposal
	ps.mu.Lock()
	ps.pending = slices.DeleteFunc(ps.pending, func(p *proposal) bool {
		if matches(p) {
			finished = append(finished, p)
			return true
		}
		return false
	})
	ps.mu.Unlock()
	for _, p := range finished {
		p.done(result)
	}
}

func (ps *proposals) finish(p *proposal, result outcome) {
	ps.finishIf(result, func(other *proposal) bool { return other == p })
}

// rejectBefore fails the proposals of terms before appliedTerm. Terms only rise along the log, so those can no longer commit.
func (ps *proposals) rejectBefore(appliedTerm uint64) {
	ps.finishIf(outcome{err: ErrNotLeader}, func(p *proposal) bool { return p.term < appliedTerm })
}

func (ps *proposals) expire() {
	now := time.Now()
	ps.finishIf(outcome{err: ErrUnknownOutcome}, func(p *proposal) bool { return now.After(p.deadline) })
}

func (ps *proposals) abandon() {
	err := ErrUnknownOutcome
	if ps.merged.Load() {
		err = ErrNotLeader
	}
	ps.finishIf(outcome{err: err}, func(*proposal) bool { return true })
}

// Propose appends entry if the replica serves as leader in term, in the order
// of the calls. It calls done once, possibly before it returns; done must not
// block. After ErrNotLeader or ErrBusy the entry will never be applied. After
// ErrUnknownOutcome it still might.
func (r *Replica) Propose(term uint64, entry *wire.Entry, done func(*wire.Results, error)) {
	logged, chunk := withoutChunk(entry)
	r.propose(&proposal{term: term, commands: entry, chunk: chunk, done: func(o outcome) { done(o.results, o.err) }}, kindCommands, logged)
}

func (r *Replica) propose(p *proposal, kind entryKind, body proto.Message) {
	p.deadline = time.Now().Add(requestTimeout)
	if !r.proposals.add(p) {
		p.done(outcome{err: ErrBusy})
		return
	}
	data, err := encodeEntry(kind, p.id, p.chunk, body)
	if err != nil {
		r.proposals.finish(p, outcome{err: fmt.Errorf("encode proposal: %w", err)})
		return
	}
	posted := r.store.scheduler.post(func() {
		err := ErrNotLeader
		if g := r.group(); g != nil && p.chunk.Exists() {
			err = g.proposeWithChunk(p, data)
		} else if g != nil {
			err = g.propose(p, data)
		}
		if err != nil {
			r.proposals.finish(p, outcome{err: err})
		}
	})
	if !posted {
		r.proposals.finish(p, outcome{err: ErrNotLeader})
	}
}

// proposeAndWait proposes a check or a replica change in the current term, and returns its index once it is applied.
func (r *Replica) proposeAndWait(ctx context.Context, kind entryKind, change *wire.ReplicaChange) (uint64, error) {
	answer := make(chan outcome, 1)
	r.propose(&proposal{term: r.Leadership().Term, change: change, done: func(o outcome) { answer <- o }}, kind, change)
	result, err := await(ctx, r.store, answer)
	if err != nil {
		return 0, err
	}
	return result.index, result.err
}
