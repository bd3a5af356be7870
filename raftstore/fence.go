package raftstore

import (
	"context"
	"fmt"
	"slices"
	"sort"
	"time"

	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	fenceTimeout = 2 * time.Second
	maxHeldReads = 64
)

// fencing is a new leader's progress towards serving. First a quorum must confirm that no older leader can
// change their logs, and that they have committed no entry which the new leader lacks (F4).
type fencing struct {
	term   uint64
	states map[wire.ReplicaID]fenceState
	// complete is set once a quorum is fenced and an entry of the term is applied.
	complete bool
	// heldReads are followers' ReadIndex requests that wait until fencing is complete.
	heldReads []*pb.Message
}

type fenceState int

const (
	fenceAbsent fenceState = iota // not asked yet, or the request failed
	fenceRequested
	fenceDone
)

// begin reports whether a Fence request should be sent to a replica. If so, it records the request as in flight.
func (f *fencing) begin(id wire.ReplicaID) bool {
	if f.states[id] != fenceAbsent {
		return false
	}
	f.states[id] = fenceRequested
	return true
}

// tryComplete returns true once, when fencing becomes complete.
func (f *fencing) tryComplete(log *raftLog) bool {
	if f.complete || log.appliedTerm != f.term {
		return false
	}
	f.complete = log.desc.Quorum(func(r *wire.Replica) bool { return f.states[r.ID()] == fenceDone })
	return f.complete
}

// lacksEntry reports whether the leader's log contradicts an entry that a replica knows to be committed.
func (f *fencing) lacksEntry(log *storage.Replica, index, term uint64) bool {
	// Term zero means unknown. An entry of the leader's own term may be committed before it reaches the leader's storage.
	if term == 0 || term == f.term {
		return false
	}
	if index > log.LastIndex() {
		return true
	}
	ours, err := log.Term(index)
	return err == nil && ours != term
}

// FenceOn calls Fence on any store, this one included.
func (s *Store) FenceOn(ctx context.Context, store wire.StoreID, req *wire.FenceRequest) (*wire.FenceResponse, error) {
	if store == s.id {
		return s.Fence(ctx, req)
	}
	return s.peers.Fence(ctx, store, req)
}

// Fence answers a new leader. It describes a replica's log once the replica's durable term is the
// request's, and no write of an older term is in flight (F1). A replica at a newer term
// answers with that term alone (F3). Any error means that nothing was fenced.
func (s *Store) Fence(ctx context.Context, req *wire.FenceRequest) (*wire.FenceResponse, error) {
	r := s.Replica(wire.RangeID(req.RangeId))
	if r == nil || r.stored.ID() != wire.ReplicaID(req.ReplicaId) {
		return nil, ErrUnavailable
	}
	answer := make(chan *wire.FenceResponse, 1)
	err := r.inGroup(ctx, func(g *group) error {
		if term := g.term(); term < req.Term {
			return fmt.Errorf("%w: range %d is at term %d, not %d", ErrTermAhead, g.rangeID, term, req.Term)
		}
		// The empty append is a barrier: its callback runs after the journal has synced the term and all earlier writes.
		g.handleReady()
		r.stored.Append(nil, nil, func() { answer <- describeLog(r.stored, req.Term) })
		return nil
	})
	if err != nil {
		return nil, err
	}
	return await(ctx, s, answer)
}

// describeLog runs on the journal's goroutine, so the log cannot change meanwhile.
func describeLog(stored *storage.Replica, term uint64) *wire.FenceResponse {
	view, hard := stored.View(), stored.HardState()
	if hard.GetTerm() != term {
		return &wire.FenceResponse{Term: hard.GetTerm()}
	}
	m := &wire.FenceResponse{Term: term, LastIndex: stored.LastIndex(), CommitIndex: hard.GetCommit()}
	if view == nil {
		return m
	}
	state := view.State()
	m.AppliedIndex, m.History = state.AppliedIndex, slices.Clone(state.Terms)
	termAt := func(index uint64) uint64 {
		term, _ := stored.Term(index) // Nothing above the applied index is truncated.
		return term
	}
	// Add the first index of each term in the unapplied part of the log.
	for index, term := state.AppliedIndex, state.AppliedTerm; ; {
		index += 1 + uint64(sort.Search(int(m.LastIndex-index), func(i int) bool { return termAt(index+1+uint64(i)) > term }))
		if index > m.LastIndex {
			break
		}
		term = termAt(index)
		m.History = append(m.History, &wire.TermStart{Term: term, Index: index})
	}
	m.History = m.History[max(0, len(m.History)-wire.MaxTerms):]
	return m
}
