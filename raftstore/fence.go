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

const fenceTimeout = 2 * time.Second

// fenceState is where a promotion stands with one replica.
type fenceState int

const (
	absent fenceState = iota
	asked
	fenced
)

// Fence measures a replica whose own durable term is the request's term, once
// no write of an older term is in flight (F1). A replica at a newer term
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
		// The term and all earlier writes go to the journal ahead of the barrier.
		g.advance()
		r.stored.Append(nil, nil, func() { answer <- measure(r.stored, req.Term) })
		return nil
	})
	if err != nil {
		return nil, err
	}
	return await(ctx, s, answer)
}

// measure runs on the journal's goroutine, so the log stands still meanwhile.
func measure(stored *storage.Replica, term uint64) *wire.FenceResponse {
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

// fenceReplica asks an absent replica, again if need be (F2). The leader reads itself locally.
func (g *group) fenceReplica(id wire.ReplicaID) {
	f, reign := g.follower(id), g.reign
	if f == nil || f.fence != absent {
		return
	}
	f.fence = asked
	store := g.storeOf(id)
	req := &wire.FenceRequest{RangeId: uint64(g.rangeID), ReplicaId: uint64(id), Term: reign.term}
	g.store.spawn(func() {
		ctx, cancel := context.WithTimeout(reign.ctx, fenceTimeout)
		defer cancel()
		var resp *wire.FenceResponse
		var err error
		if id == g.id {
			resp, err = g.store.Fence(ctx, req)
		} else {
			resp, err = g.store.peers.Fence(ctx, store, req)
		}
		g.post(func() {
			if g.observe(); g.reign == reign {
				g.takeFence(id, f, resp, err)
			}
		})
	})
}

func (g *group) takeFence(id wire.ReplicaID, f *follower, resp *wire.FenceResponse, err error) {
	var history wire.History
	if err == nil {
		history, err = wire.DecodeHistory(resp.History)
	}
	switch {
	case err != nil || resp.Term < g.reign.term:
		f.fence = absent
		g.replica.log.Debug("replica is absent from the fence", "replica", id, "error", err)
	case resp.Term > g.reign.term:
		// Superseded (F3). Any message of a newer term makes the RawNode a follower.
		g.step(&pb.Message{Type: pb.MsgAppResp.Enum(), From: new(uint64(id)), To: new(uint64(g.id)), Term: &resp.Term})
	default:
		f.fence = fenced
		if theirs := history.TermAt(resp.CommitIndex); g.lacksCommitted(resp.CommitIndex, theirs) {
			g.alarm = fmt.Sprintf("committed data was lost: store %v committed index %d in term %d, and the leader's log does not hold it",
				g.storeOf(id), resp.CommitIndex, theirs)
			g.replica.log.Error("range stops serving", "alarm", g.alarm)
		}
	}
}

// lacksCommitted reports whether the leader's log contradicts an entry that a replica knows to be committed.
func (g *group) lacksCommitted(index, term uint64) bool {
	// The leader's own entries may be committed before they reach its storage.
	if term == 0 || term == g.reign.term {
		return false
	}
	if index > g.stored.LastIndex() {
		return true
	}
	ours, err := g.stored.Term(index)
	return err == nil && ours != term
}

// promote lets a leader serve once F4 allows it.
func (g *group) promote() {
	reign := g.reign
	if reign.promoted || g.alarm != "" || g.appliedTerm != reign.term ||
		!g.desc.Quorum(func(r *wire.Replica) bool { return g.follower(r.ID()).fence == fenced }) {
		return
	}
	reign.promoted = true
	g.replica.log.Info("leading", "term", reign.term)
	g.reads.resend = true
	for _, m := range reign.heldReads {
		g.step(m)
	}
	reign.heldReads = nil
}
