package watch

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"math"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/wait"
)

// leaderPatience is how long a watcher that requires a leader waits for an
// unreadable range. It is longer than the wait for range 1, which ends the
// whole stream with an error that clients know better.
const leaderPatience = 5 * time.Second

// bySpan groups the watchers that are short of a revision, so that those of
// one span share their reads. The hub's mutex is held.
func bySpan(watchers []*watcher, revision int64) map[span][]*watcher {
	var groups map[span][]*watcher
	for _, w := range watchers {
		if w.through < revision {
			if groups == nil {
				groups = map[span][]*watcher{}
			}
			groups[w.span] = append(groups[w.span], w)
		}
	}
	return groups
}

// rearmost returns the lowest revision that any of the watchers has got to.
// The hub's mutex is held.
func rearmost(watchers []*watcher) int64 {
	lowest := int64(math.MaxInt64 - 1)
	for _, w := range watchers {
		if w.phase != ended {
			lowest = min(lowest, w.through)
		}
	}
	return lowest
}

// replay makes one read of history, no further than through, for watchers of
// one span that are not live. Those whose stream is full get nothing.
func (h *Hub) replay(ctx context.Context, watchers []*watcher, through int64) error {
	h.mu.Lock()
	after := rearmost(watchers)
	h.mu.Unlock()
	if after >= through {
		return nil
	}
	prevKV := slices.ContainsFunc(watchers, func(w *watcher) bool { return w.prevKV })
	read, err := h.source.Changes(ctx, changesRequest(watchers[0].span, after, through, prevKV))
	if err != nil {
		return err
	}
	history := &run{}
	for _, c := range read.Changes {
		history.add(newChange(c))
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, w := range watchers {
		if w.phase != ended && w.stream.hasRoomFor(history) {
			w.stream.enqueue(w, history)
			w.through = max(w.through, read.Through)
		}
	}
	return nil
}

// catchUp reads history for the stream's watchers that are behind, each span in turn.
func (s *Stream) catchUp(ctx context.Context) {
	failingSince := map[span]time.Time{}
	for s.awaitWork(ctx) {
		s.hub.mu.Lock()
		groups := bySpan(slices.Collect(maps.Keys(s.behind)), math.MaxInt64)
		s.hub.mu.Unlock()
		failing := map[span]time.Time{}
		for keys, watchers := range groups {
			if !s.awaitWork(ctx) {
				return
			}
			began := cmp.Or(failingSince[keys], time.Now())
			if err := s.step(ctx, watchers); err == nil {
				continue
			}
			failing[keys] = began
			if s.requireLeader && time.Since(began) >= leaderPatience {
				s.dismiss(watchers, math.MaxInt64, Reply{CancelReason: rpctypes.ErrNoLeader.Error()})
			}
		}
		if failingSince = failing; len(failing) == len(groups) {
			wait.Sleep(ctx, retryDelay)
		}
	}
}

// awaitWork waits until a watcher is behind and the client has taken most of
// what is pending. It returns false when the stream has ended.
func (s *Stream) awaitWork(ctx context.Context) bool {
	for ctx.Err() == nil {
		s.hub.mu.Lock()
		due := len(s.behind) > 0 && s.pendingMemory < readBytes
		s.hub.mu.Unlock()
		if due {
			return true
		}
		select {
		case <-s.mayCatchUp:
		case <-ctx.Done():
		}
	}
	return false
}

// step moves the watchers of one span forward by one read.
func (s *Stream) step(ctx context.Context, watchers []*watcher) error {
	h := s.hub
	h.mu.Lock()
	newest, last := h.newest, rearmost(watchers)
	h.mu.Unlock()
	err := h.replay(ctx, watchers, newest)
	if errors.Is(err, rpctypes.ErrGRPCCompacted) {
		at, failure := h.source.Position(ctx)
		if failure == nil && s.passCompaction(watchers, at.Compacted) {
			return nil
		}
	}
	if status.Code(err) == codes.DataLoss {
		// The very next change has lost its value, and must not be skipped.
		s.dismiss(watchers, last+1, Reply{CancelReason: status.Convert(err).Message()})
		return nil
	}
	if err != nil {
		return err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, w := range watchers {
		if w.phase == behind && w.through >= newest {
			h.move(w, joining)
		}
	}
	return nil
}

// passCompaction cancels the watchers that need compacted history, and reports
// whether there were any. One that starts later needs none, and skips it.
func (s *Stream) passCompaction(watchers []*watcher, compacted int64) bool {
	s.hub.mu.Lock()
	for _, w := range watchers {
		if w.start >= compacted {
			w.through = max(w.through, compacted-1)
		}
	}
	s.hub.mu.Unlock()
	return s.dismiss(watchers, compacted-1, Reply{CompactRevision: compacted})
}

// dismiss cancels the watchers that are short of a revision, and reports whether there were any.
func (s *Stream) dismiss(watchers []*watcher, revision int64, why Reply) (found bool) {
	s.hub.mu.Lock()
	defer s.hub.mu.Unlock()
	for _, w := range watchers {
		if w.phase != ended && w.through < revision {
			s.bidFarewell(w, why)
			found = true
		}
	}
	return found
}
