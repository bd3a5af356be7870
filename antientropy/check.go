package antientropy

import (
	"context"
	"log/slog"
	"time"

	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/wire"
)

// checker has leaders log check entries. Every replica keeps its view at such an
// entry, so the replicas of a busy range have an index at which to compare roots (A3).
type checker struct {
	store    *raftstore.Store
	interval time.Duration
	log      *slog.Logger
	ranges   rangeMap[checkState]
}

type checkState struct {
	// index is that of the last check entry. A range that has applied nothing since needs no other.
	index uint64
	next  time.Time
}

// due reports whether a range needs a check entry. The first call starts the interval.
func (c *checker) due(id wire.RangeID, applied uint64) bool {
	state := c.ranges.update(id, func(s *checkState) {
		if s.next.IsZero() {
			s.index, s.next = applied, time.Now().Add(jitter(c.interval))
		}
	})
	return applied != state.index && time.Now().After(state.next)
}

// Check has the replica, which must lead, log a check entry.
func (c *checker) Check(ctx context.Context, req *wire.CheckRequest) (*wire.CheckResponse, error) {
	r := c.store.Replica(wire.RangeID(req.RangeId))
	if r == nil {
		return nil, raftstore.ErrUnavailable
	}
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	r.Wake() // A quiescent follower may not know that its leader has gone.
	index, err := r.Check(ctx)
	if err != nil {
		return nil, err
	}
	c.ranges.update(r.RangeID(), func(s *checkState) { s.index = index })
	return &wire.CheckResponse{Index: index, Desc: r.Storage().View().State().Desc}, nil
}

func (c *checker) logCheck(ctx context.Context, r *raftstore.Replica) {
	if _, err := c.Check(ctx, &wire.CheckRequest{RangeId: uint64(r.RangeID())}); err != nil {
		c.log.Debug("cannot log a check", "range", r.RangeID(), "error", err)
	}
	// The interval starts now. Otherwise checks that time out would run back to back, and a dispute would never be investigated.
	c.ranges.update(r.RangeID(), func(s *checkState) { s.next = time.Now().Add(jitter(c.interval)) })
}
