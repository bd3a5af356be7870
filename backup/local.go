package backup

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

var errMissingRanges = errors.New("it has no replica of some ranges")

// openLocal opens all that this node's replicas have applied. It is for when there is no quorum to give a revision (K3).
func (s *Service) openLocal(ctx context.Context) (streams rangeStreams, _ error) {
	if other := s.NodeAhead(ctx); other != "" {
		return nil, status.Errorf(codes.FailedPrecondition, "flotilla: no snapshot: the cluster has no quorum, and node %s has writes that this one lacks; save there", other)
	}
	states, err := s.localStates(ctx)
	if err == nil {
		err = checkComplete(ctx, states)
	}
	if err != nil {
		// The code is not Unavailable, because etcd's client would retry that for minutes.
		return nil, status.Errorf(codes.FailedPrecondition,
			"flotilla: no snapshot: the cluster has no quorum, and this node cannot stand in for it: %v; %s", err, remedyIfDown)
	}
	revision, compacted := int64(0), int64(-1)
	for _, state := range states {
		revision, compacted = max(revision, state.Revision(), state.Compacted()), max(compacted, state.Compacted())
	}
	for _, state := range states {
		r := &wire.ExportRequest{Desc: state.Desc(), Revision: revision, Compacted: compacted, PageBytes: pageBytes(len(states))}
		rs, err := openStream(ctx, s.Store.ID(), r, func(ctx context.Context) Pages { return s.exportState(ctx, state, r, remedyIfDown) })
		if err != nil {
			streams.release()
			return nil, err
		}
		streams = append(streams, rs)
	}
	s.Log.Warn("the snapshot is of this node's own replicas, and may lack the last writes", "revision", revision)
	return streams, nil
}

// localStates returns the states of this node's replicas in key order, those of quarantined ones included.
func (s *Service) localStates(ctx context.Context) (states []*statemachine.State, _ error) {
	for _, replica := range s.Store.Replicas() {
		state, err := replica.State()
		if view, damage := replica.Storage().View(), replica.Storage().QuarantineCause(); view != nil && damage != "" {
			s.Log.Warn("the snapshot takes a damaged replica as it is", "range", replica.RangeID(), "damage", damage)
			state, err = openQuarantined(ctx, view)
		}
		if err == nil {
			states = append(states, state)
		} else if !errors.Is(err, raftstore.ErrUnavailable) {
			return nil, fmt.Errorf("range %d: %w", replica.RangeID(), err)
		}
	}
	slices.SortFunc(states, func(a, b *statemachine.State) int { return bytes.Compare(a.Desc().Start, b.Desc().Start) })
	return states, nil
}

func openQuarantined(ctx context.Context, view *storage.View) (*statemachine.State, error) {
	// Open would mistake a missing access record for auth being off.
	if _, err := statemachine.StoredAccess(ctx, view); err != nil {
		return nil, err
	}
	return statemachine.Open(ctx, view)
}

// checkComplete returns an error unless the states, which are in key order, cover every key.
// It also fails if they have applied only part of a known cross-range write.
func checkComplete(ctx context.Context, states []*statemachine.State) error {
	ranges := slicesx.Map(states, func(s *statemachine.State) *placement.Range { return &placement.Range{Desc: s.Desc()} })
	if !placement.Whole(ranges) {
		return errMissingRanges
	}
	decisions, err := states[0].Decisions(ctx)
	if err != nil {
		return err
	}
	for _, d := range decisions {
		applied := 0
		for _, participant := range d.Participants {
			if slices.ContainsFunc(states, func(s *statemachine.State) bool {
				return s.Desc().Contains(participant.Start) && s.Revision() >= d.Revision
			}) {
				applied++
			}
		}
		if len(d.Changes) > 0 && applied > 0 && applied < len(d.Participants) {
			return fmt.Errorf("it has applied only part of revision %d", d.Revision)
		}
	}
	return nil
}
