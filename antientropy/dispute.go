package antientropy

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// arbitrationPause separates arbitrations that decide nothing, since each walks two trees.
	arbitrationPause = 30 * time.Second
	// describeTimeout bounds the search for keys in dispute, during which the replica can still be copied.
	describeTimeout = time.Second
	// namedDifferences is how many of the keys in dispute an alarm names.
	namedDifferences = 3
)

var errEnough = errors.New("the rest of the difference is of no interest")

// arbitrate lets a replica that is behind the log take a side in a dispute. A
// mere copy would be no second opinion, but its own older records are: it
// returns the store that agrees with them, if all the others contradict them (A4).
func (s *Service) arbitrate(ctx context.Context, own *storage.View) (winner wire.StoreID, ok bool) {
	id := own.Replica().RangeID()
	var due bool
	s.care(id, func(c *rangeCare) { due = time.Now().After(c.arbitrationDue) })
	if !due {
		return 0, false
	}
	sides := map[wire.StoreID]*remote{}
	for _, member := range s.others(own.State().Desc) {
		if side, err := s.open(ctx, member.Store(), &wire.PullOpen{RangeId: uint64(id), Salvage: true}, &progress{}); err == nil {
			defer side.close(ctx)
			if side.offer.Disputed {
				sides[member.Store()] = side
			}
		}
	}
	if len(sides) < 2 {
		return 0, false
	}
	var agreeing []wire.StoreID
	for store, side := range sides {
		switch err := side.descendsFrom(ctx, own); {
		case err == nil:
			agreeing = append(agreeing, store)
		case !errors.Is(err, errEnough):
			return 0, false
		}
	}
	if len(agreeing) != 1 {
		s.care(id, func(c *rangeCare) { c.arbitrationDue = time.Now().Add(arbitrationPause) })
		return 0, false
	}
	s.log.Warn("taking the only side of a dispute that agrees with this replica's records", "range", id, "source", agreeing[0])
	return agreeing[0], true
}

// descendsFrom returns errEnough if no log could have led from the earlier view to the remote's state.
func (r *remote) descendsFrom(ctx context.Context, earlier *storage.View) error {
	lineage, err := statemachine.NewLineage(earlier.State(), r.offer.State)
	if err != nil {
		return err
	}
	return r.diff(ctx, earlier.Tree(), func(keys []mst.Difference) error {
		// Other records have no history, and a split or a merge moves keys.
		keys = slices.DeleteFunc(keys, func(d mst.Difference) bool {
			return !isKV(d.Key) || !earlier.State().Desc.Contains(clientKey(d.Key)) || !r.offer.State.Desc.Contains(clientKey(d.Key))
		})
		later := make([][]mst.Version, len(keys))
		err := r.list(ctx, wholeHistories(keys), func(i int, v mst.Version) {
			if v.Rev <= lineage.Revision {
				later[i] = append(later[i], v)
			}
		})
		for i, d := range keys {
			if err == nil && !lineage.Allows(d.Local, later[i]) {
				return errEnough
			}
		}
		return err
	})
}

func wholeHistories(keys []mst.Difference) []*wire.PullWant {
	wants := make([]*wire.PullWant, len(keys))
	for i, d := range keys {
		wants[i] = &wire.PullWant{Key: []byte(d.Key)}
	}
	return wants
}

// describeDispute names the first keys on which view and the replicas with
// other roots differ, so that an operator can read them on each side.
func (s *Service) describeDispute(ctx context.Context, view *storage.View, roots map[wire.StoreID]mst.Hash) *wire.StoredDispute {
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
		other, err := s.open(ctx, store, &wire.PullOpen{RangeId: state.Desc.RangeId, Index: state.AppliedIndex}, &progress{})
		if err != nil {
			continue
		}
		// The alarm stands without the names.
		_, _ = view.Tree().Diff(ctx, other.treeRoot, other, func(d mst.Difference) error {
			if len(keys) == namedDifferences {
				return errEnough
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
