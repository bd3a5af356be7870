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
	"github.com/flotilla-kv/flotilla/statemachine"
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
// one span that are not live. Unless memory has been reserved for it, those
// whose stream is full get nothing.
func (h *Hub) replay(ctx context.Context, watchers []*watcher, through int64, reserved int) error {
	h.mu.Lock()
	after, pageBytes := rearmost(watchers), h.pageBytes()
	h.mu.Unlock()
	if after >= through {
		return nil
	}
	prevKV := slices.ContainsFunc(watchers, wantsPrevKV)
	request := changesRequest(watchers[0].span, after, through, prevKV, max(reserved, readMemory))
	request.MaxBytes = int64(pageBytes)
	read, err := h.source.Changes(ctx, request)
	if err != nil {
		return err
	}
	history := &run{}
	for _, c := range read.Changes {
		history.add(newChange(c))
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.lastRun++
	history.id = h.lastRun
	for _, w := range watchers {
		// One that was rewound meanwhile needs more than was read.
		if w.phase != ended && w.through >= after && (reserved > 0 || w.stream.hasRoomFor(history)) {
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
			began := cmp.Or(failingSince[keys], time.Now())
			if err := s.step(ctx, watchers); err == nil {
				continue
			} else if ctx.Err() != nil {
				return
			}
			failing[keys] = began
			if s.client.RequireLeader && time.Since(began) >= leaderPatience {
				s.dismiss(watchers, because(rpctypes.ErrGRPCNoLeader), func(int64) bool { return true })
			}
		}
		s.hub.mu.Lock()
		s.unreadable = len(failing) > 0
		s.hub.mu.Unlock()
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
		due := len(s.behind) > 0 && !s.lacksRoom && s.pending.bytes < s.hub.pageBytes() && s.sendingFor() < stallTime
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
	last, newest, err := s.read(ctx, watchers)
	if errors.Is(err, rpctypes.ErrGRPCCompacted) {
		at, failure := h.source.Position(ctx)
		if failure == nil && s.passCompaction(watchers, at.Compacted) {
			return nil
		}
	}
	tooLarge := errors.Is(err, statemachine.ErrRevisionTooLarge)
	if tooLarge && slices.ContainsFunc(watchers, wantsPrevKV) {
		// Without previous values it may fit.
		watchers = slices.DeleteFunc(slices.Clone(watchers), func(w *watcher) bool { return !w.prevKV })
	}
	if tooLarge || status.Code(err) == codes.DataLoss {
		// The very next revision cannot be sent, and must not be skipped.
		// A watcher that was rewound meanwhile has yet to get there.
		s.dismiss(watchers, because(err), func(through int64) bool { return through == last })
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

// read replays from last towards newest, within memory that it reserves: more
// each time, for as long as the first revision does not fit.
func (s *Stream) read(ctx context.Context, watchers []*watcher) (last, newest int64, err error) {
	h := s.hub
	for bytes := readMemory; s.reserve(ctx, bytes); bytes = min(4*bytes, h.options.Memory) {
		h.mu.Lock()
		newest, last = h.newest, rearmost(watchers)
		h.mu.Unlock()
		err = h.replay(ctx, watchers, newest, bytes)
		h.mu.Lock()
		s.charge(-bytes)
		h.mu.Unlock()
		if !errors.Is(err, statemachine.ErrRevisionTooLarge) || bytes >= h.options.Memory {
			return last, newest, err
		}
	}
	return 0, 0, ctx.Err()
}

func wantsPrevKV(w *watcher) bool { return w.prevKV }

func because(cause error) Reply { return Reply{CancelReason: rpctypes.ErrorDesc(cause), Cause: cause} }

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
	return s.dismiss(watchers, Reply{CompactRevision: compacted}, func(through int64) bool { return through < compacted-1 })
}

// dismiss cancels the watchers that are stuck where they have got to, and reports whether there were any.
func (s *Stream) dismiss(watchers []*watcher, why Reply, stuck func(through int64) bool) (found bool) {
	s.hub.mu.Lock()
	defer s.hub.mu.Unlock()
	for _, w := range watchers {
		if w.phase != ended && stuck(w.through) {
			s.bidFarewell(w, why)
			found = true
		}
	}
	return found
}
