package antientropy

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// lagTimeout is how long a comparison waits for a replica to reach its index.
const lagTimeout = 3 * time.Second

// standing is how a replica's root relates to the others'.
type standing int

const (
	// unopposed: too few have answered to make a majority, and none of them differs.
	unopposed standing = iota
	upheld
	outvoted
	disputed
)

// judge compares the roots that a range's replicas have at one index (A4). It
// also returns the stores of the majority, if there is one.
func judge(desc *wire.Descriptor, self wire.StoreID, roots map[wire.StoreID]mst.Hash) (standing, []wire.StoreID) {
	result := unopposed
	for store, root := range roots {
		if desc.Quorum(func(r *wire.Replica) bool { other, ok := roots[r.Store()]; return ok && other == root }) {
			majority := slices.DeleteFunc(slices.Sorted(maps.Keys(roots)), func(s wire.StoreID) bool { return roots[s] != root })
			if root == roots[self] {
				return upheld, majority
			}
			return outvoted, majority
		}
		if root != roots[self] && desc.On(store).GetRole() != wire.Replica_LEARNER {
			result = disputed
		}
	}
	return result, nil
}

// compare asks the other replicas for their roots at the index of view, and acts on the answers.
func (s *Service) compare(ctx context.Context, view *storage.View) error {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	state, self := view.State(), s.store.ID()
	id, req := state.Desc.ID(), &wire.RootRequest{RangeId: state.Desc.RangeId, Index: state.AppliedIndex}
	roots := map[wire.StoreID]mst.Hash{self: view.Root()}
	conceded := map[wire.StoreID]bool{}
	for a := range askAll(ctx, s.others(state.Desc), func(ctx context.Context, store wire.StoreID) (*wire.RootResponse, error) {
		return s.peer(store).Root(ctx, req)
	}) {
		if a.err == nil && len(a.reply.Root) == len(mst.Hash{}) {
			roots[a.member.Store()] = mst.Hash(a.reply.Root)
		} else if a.err == nil {
			conceded[a.member.Store()] = a.reply.Quarantined
		}
	}
	result, majority := judge(state.Desc, self, roots)
	stored := view.Replica()
	switch open := stored.Dispute(); {
	case result == outvoted:
		s.care(id, func(c *rangeCare) { c.majority = majority })
		return s.markWrong(stored, "a majority has another root: "+listRoots(roots, req.Index))
	case result == disputed && open == nil:
		dispute := s.describeDispute(ctx, view, roots)
		s.log.Error("the range cannot be repaired, and nothing is overwritten", "range", id, "reason", dispute.Cause)
		return stored.SetDispute(ctx, dispute)
	case result == disputed || open == nil || req.Index < open.Index:
		return nil
	case result == unopposed && slices.ContainsFunc(state.Desc.Voters(), func(r *wire.Replica) bool {
		// An opponent that is away may be the one that is right.
		_, agrees := roots[r.Store()]
		return slices.Contains(open.Opponents, r.StoreId) && !agrees && !conceded[r.Store()]
	}):
		return nil
	}
	s.log.Info("the replica's root is no longer in dispute", "range", id)
	return stored.SetDispute(ctx, nil)
}

func listRoots(roots map[wire.StoreID]mst.Hash, index uint64) string {
	var each []string
	for _, store := range slices.Sorted(maps.Keys(roots)) {
		each = append(each, fmt.Sprintf("store %v has %.8s", store, roots[store]))
	}
	return fmt.Sprintf("at index %d %s", index, strings.Join(each, ", "))
}

func (s *Service) disputed(id wire.RangeID) bool {
	r := s.store.Replica(id)
	return r != nil && r.Storage().Dispute() != nil
}

// review follows up what gossip has heard, or an open dispute.
func (s *Service) review(ctx context.Context, r *raftstore.Replica) {
	var suspect uint64
	s.care(r.RangeID(), func(c *rangeCare) { suspect, c.suspect = c.suspect, 0 })
	indexes := []uint64{suspect}
	if suspect == 0 {
		// A peer that has restarted holds no checks, and one that is busy has no other index in common.
		indexes[0] = r.Storage().View().State().AppliedIndex
		if check := r.LastCheck(); check != nil && check.State().AppliedIndex != indexes[0] {
			indexes = append(indexes, check.State().AppliedIndex)
		}
	}
	for _, index := range indexes {
		view, err := viewAt(ctx, r, index)
		if err == nil {
			err = s.compare(ctx, view)
		}
		if err != nil && ctx.Err() == nil {
			s.log.Debug("cannot compare", "range", r.RangeID(), "index", index, "error", err)
		}
	}
}

// viewAt returns a sound replica's view at index, if that is a recent check
// entry or its applied index, and otherwise raftstore.ErrNoCheck.
func viewAt(ctx context.Context, r *raftstore.Replica, index uint64) (*storage.View, error) {
	if r == nil || r.Storage().View() == nil {
		return nil, raftstore.ErrUnavailable
	}
	ctx, cancel := context.WithTimeout(ctx, lagTimeout)
	defer cancel()
	check, err := r.CheckedAt(ctx, index)
	switch view := soundView(r.Storage()); {
	case view == nil:
		return nil, fmt.Errorf("the replica awaits repair: %s", r.Storage().QuarantineCause())
	case view.State().AppliedIndex == index:
		return view, nil
	case view.State().AppliedIndex < index:
		return nil, fmt.Errorf("the replica has applied entry %d of %d", view.State().AppliedIndex, index)
	}
	return check, err
}

// Root returns a replica's root at an index.
func (s *Service) Root(ctx context.Context, req *wire.RootRequest) (*wire.RootResponse, error) {
	r := s.store.Replica(wire.RangeID(req.RangeId))
	if r != nil && r.Storage().QuarantineCause() != "" && r.Storage().Suspended() == nil {
		return &wire.RootResponse{Quarantined: true}, nil
	}
	view, err := viewAt(ctx, r, req.Index)
	if errors.Is(err, raftstore.ErrNoCheck) {
		return &wire.RootResponse{}, nil
	} else if err != nil {
		return nil, err
	}
	root := view.Root()
	return &wire.RootResponse{Root: root[:]}, nil
}

// Check has the replica, which must lead, log a check entry.
func (s *Service) Check(ctx context.Context, req *wire.CheckRequest) (*wire.CheckResponse, error) {
	r := s.store.Replica(wire.RangeID(req.RangeId))
	if r == nil {
		return nil, raftstore.ErrUnavailable
	}
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	r.Wake() // A sleeping follower may not know that its leader has gone.
	index, err := r.Check(ctx)
	if err != nil {
		return nil, err
	}
	s.care(r.RangeID(), func(c *rangeCare) { c.checked = index })
	return &wire.CheckResponse{Index: index, Desc: r.Storage().View().State().Desc}, nil
}

// logCheck gives the replicas of a range that has changed an index at which to compare (A3).
func (s *Service) logCheck(ctx context.Context, r *raftstore.Replica) {
	if _, err := s.Check(ctx, &wire.CheckRequest{RangeId: uint64(r.RangeID())}); err != nil {
		s.log.Debug("cannot log a check", "range", r.RangeID(), "error", err)
	}
	// Counted from the end, or checks that time out would leave a dispute no turn.
	s.care(r.RangeID(), func(c *rangeCare) { c.checkDue = time.Now().Add(jitter(s.opts.Config.CheckInterval)) })
}
