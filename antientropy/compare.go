package antientropy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// lagTimeout is how long a comparison waits for a replica to reach its index.
	lagTimeout = 3 * time.Second
	// describeTimeout bounds the search for keys in dispute. It is short, since until the dispute is stored a peer may still copy this
	// root.
	describeTimeout = time.Second
	// namedDifferences is how many of the keys in dispute an alarm names.
	namedDifferences = 3
)

// comparer compares a local replica's root with those of the range's other replicas.
// It quarantines the replica if a majority differs, and stores a dispute if there is no majority.
type comparer struct {
	store    *raftstore.Store
	peers    peers
	repairer *replicaRepairer
	log      *slog.Logger
	// mismatches holds an index at which another store has announced a different root.
	mismatches rangeMap[uint64]
}

// outcome is how a replica's root relates to the others'.
type outcome int

const (
	inconclusive outcome = iota // too few have answered to make a majority, and no voter differs
	inMajority
	outvoted
	disputed // some voter differs, and no root has a majority
)

// judge compares the roots that a range's replicas have at one index (A4). It
// also returns the stores of the majority, if there is one.
func judge(desc *wire.Descriptor, self wire.StoreID, roots map[wire.StoreID]mst.Hash) (outcome, []wire.StoreID) {
	result := inconclusive
	for store, root := range roots {
		if desc.Quorum(func(r *wire.Replica) bool { other, ok := roots[r.Store()]; return ok && other == root }) {
			majority := slices.DeleteFunc(slices.Sorted(maps.Keys(roots)), func(s wire.StoreID) bool { return roots[s] != root })
			if root == roots[self] {
				return inMajority, majority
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
func (c *comparer) compare(ctx context.Context, view *storage.View) error {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	view.PinIndex(askTimeout) // for describeDispute
	state, self := view.State(), c.store.ID()
	id, req := state.Desc.ID(), &wire.RootRequest{RangeId: state.Desc.RangeId, Index: state.AppliedIndex}
	roots := map[wire.StoreID]mst.Hash{self: view.Root()}
	quarantined := map[wire.StoreID]bool{}
	for a := range askAll(ctx, c.peers.others(state.Desc), func(ctx context.Context, store wire.StoreID) (*wire.RootResponse, error) {
		return c.peers.client(store).Root(ctx, req)
	}) {
		if a.err == nil && len(a.reply.Root) == len(mst.Hash{}) {
			roots[a.member.Store()] = mst.Hash(a.reply.Root)
		} else if a.err == nil {
			quarantined[a.member.Store()] = a.reply.Quarantined
		}
	}
	result, majority := judge(state.Desc, self, roots)
	stored := view.Replica()
	switch open := stored.Dispute(); {
	case result == outvoted:
		return c.repairer.quarantine(stored, "a majority has another root: "+listRoots(roots, req.Index), majority)
	case result == disputed && open == nil:
		dispute := c.describeDispute(ctx, view, roots)
		c.log.Error("the range cannot be repaired, and nothing is overwritten", "range", id, "reason", dispute.Cause)
		return stored.SetDispute(ctx, dispute)
	case result == disputed || open == nil || req.Index < open.Index:
		return nil
	case result == inconclusive && slices.ContainsFunc(state.Desc.Voters(), func(r *wire.Replica) bool {
		// The dispute lasts while a voter that differed does not answer, since it may be the correct one.
		_, agrees := roots[r.Store()]
		return slices.Contains(open.Opponents, r.StoreId) && !agrees && !quarantined[r.Store()]
	}):
		return nil
	}
	c.log.Info("the replica's root is no longer in dispute", "range", id)
	return stored.SetDispute(ctx, nil)
}

// describeDispute names the first keys on which view and the replicas with
// other roots differ, so that an operator can read them on each side.
func (c *comparer) describeDispute(ctx context.Context, view *storage.View, roots map[wire.StoreID]mst.Hash) *wire.StoredDispute {
	ctx, cancel := context.WithTimeout(ctx, describeTimeout)
	defer cancel()
	state := view.State()
	dispute := &wire.StoredDispute{Index: state.AppliedIndex}
	var keys []string
	for store, root := range roots {
		if root == view.Root() {
			continue
		}
		dispute.Opponents = append(dispute.Opponents, uint64(store))
		other, err := c.peers.open(ctx, store, &wire.PullOpen{RangeId: state.Desc.RangeId, Index: state.AppliedIndex}, &progress{})
		if err != nil {
			continue
		}
		// The dispute is stored even if no key can be named.
		_, _ = view.Tree().Diff(ctx, other.treeRoot, other, func(d mst.Difference) error {
			if len(keys) == namedDifferences {
				return errStopDiff
			}
			if isKV(d.Key) {
				keys = append(keys, fmt.Sprintf("%.200q", clientKey(d.Key)))
			}
			return nil
		})
		other.close(ctx)
	}
	dispute.Cause = "the replicas disagree, and none has a majority: " + listRoots(roots, state.AppliedIndex)
	if slices.Sort(keys); len(keys) > 0 {
		dispute.Cause += "; keys that differ include " + strings.Join(slices.Compact(keys), ", ")
	}
	return dispute
}

func listRoots(roots map[wire.StoreID]mst.Hash, index uint64) string {
	var each []string
	for _, store := range slices.Sorted(maps.Keys(roots)) {
		each = append(each, fmt.Sprintf("store %v has %.8s", store, roots[store]))
	}
	return fmt.Sprintf("at index %d %s", index, strings.Join(each, ", "))
}

// investigate compares at the index of a mismatch that gossip has heard, or else tries to settle a dispute.
func (c *comparer) investigate(ctx context.Context, r *raftstore.Replica) {
	indexes := []uint64{c.mismatches.take(r.RangeID())}
	if indexes[0] == 0 {
		// Try both the applied index and the last check entry. A restarted peer has no view at the check entry, and a busy one has only
		// that.
		indexes[0] = r.Storage().View().State().AppliedIndex
		if check := r.LastCheck(); check != nil && check.State().AppliedIndex != indexes[0] {
			indexes = append(indexes, check.State().AppliedIndex)
		}
	}
	for _, index := range indexes {
		view, err := viewAt(ctx, r, index)
		if err == nil {
			err = c.compare(ctx, view)
		}
		if err != nil && ctx.Err() == nil {
			c.log.Debug("cannot compare", "range", r.RangeID(), "index", index, "error", err)
		}
	}
}

// soundView returns a replica's newest view, or nil if it has none or is quarantined.
func soundView(r *storage.Replica) *storage.View {
	// Check the quarantine first. A repair replaces the view before it ends the quarantine, so this never returns the bad view.
	if r.QuarantineCause() != "" {
		return nil
	}
	return r.View()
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
func (c *comparer) Root(ctx context.Context, req *wire.RootRequest) (*wire.RootResponse, error) {
	r := c.store.Replica(wire.RangeID(req.RangeId))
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
