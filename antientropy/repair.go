package antientropy

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// repair makes one attempt to get a wrong replica what it lacks (A5).
func (s *Service) repair(ctx context.Context, r *raftstore.Replica) {
	var err error
	if wanted := r.Storage().Suspended(); wanted != nil {
		err = s.resume(ctx, r, wanted)
	} else {
		err = s.replace(ctx, r)
	}
	if err == nil {
		s.scrubSoon.Ring() // What hit the index may have hit values too.
		return
	}
	if ctx.Err() != nil {
		return
	}
	failure := fmt.Sprintf("the replica is wrong (%s) and cannot be repaired yet: %v", r.Storage().QuarantineCause(), err)
	s.care(r.RangeID(), func(c *rangeCare) {
		if c.failure == "" {
			c.failingSince = time.Now()
		}
		if c.failure != failure {
			s.log.Warn("cannot repair yet", "range", r.RangeID(), "reason", r.Storage().QuarantineCause(), "error", err)
		}
		c.failure = failure
	})
}

// resume ends a suspension if the record can be read again, here or on another replica (K1).
func (s *Service) resume(ctx context.Context, r *raftstore.Replica, wanted *storage.Suspension) error {
	r.Wake() // If it leads, it must hand over.
	stored, view := r.Storage(), r.Storage().View()
	if _, err := view.Record(wanted.Key, wanted.Version); errors.Is(err, storage.ErrDamaged) {
		record, err := s.fetch(ctx, view, wanted.Key, wanted.Version, wanted.Need != storage.ToServe)
		switch {
		case errors.Is(err, errOvertaken), errors.Is(err, storage.ErrGone):
			// Going on without the record could give another outcome than the peer's.
			if err := s.markWrong(stored, "it cannot apply without "+storage.Describe(wanted.Key, wanted.Version)); err != nil {
				return err
			}
			return s.replace(ctx, r)
		case err == nil:
			err = stored.Rewrite(record)
		case wanted.Need == storage.ToApplyUnlessLost && errors.Is(err, storage.ErrLost):
			err = nil
		}
		if err != nil {
			return err
		}
	}
	s.log.Info("the replica goes on", "range", r.RangeID(), "after", stored.QuarantineCause())
	r.Resume()
	return nil
}

func (s *Service) replace(ctx context.Context, r *raftstore.Replica) error {
	var failures []string
	for _, from := range s.sources(r) {
		err := r.Replace(ctx, func(ctx context.Context) (*storage.Stage, error) {
			return s.Pull(ctx, r.Storage(), from)
		})
		if err == nil {
			return nil
		}
		failures = append(failures, fmt.Sprintf("store %v: %v", from, err))
	}
	if len(failures) == 0 {
		return errors.New("the range has no other replica")
	}
	if view := r.Storage().View(); deficit(view).Versions > 0 {
		err := r.Replace(ctx, func(ctx context.Context) (*storage.Stage, error) {
			return s.salvage(ctx, r.Storage())
		})
		if err == nil {
			return nil
		}
		failures = append(failures, err.Error())
	}
	return errors.New(strings.Join(failures, "; "))
}

// sources returns the stores to repair from, the best first.
func (s *Service) sources(r *raftstore.Replica) (stores []wire.StoreID) {
	s.care(r.RangeID(), func(c *rangeCare) { stores = slices.Clone(c.majority) })
	// The leader may have joined since the replica stopped applying.
	if leader := r.Leadership().Leader; leader != 0 && leader != s.store.ID() && !slices.Contains(stores, leader) {
		stores = append(stores, leader)
	}
	for _, member := range s.others(r.Storage().View().State().Desc) {
		if !slices.Contains(stores, member.Store()) {
			stores = append(stores, member.Store())
		}
	}
	return stores
}
