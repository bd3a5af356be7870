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

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/statemachine"
)

// requireLeaderTimeout is how long a watcher that requires a leader waits for an
// unreadable range. It is longer than the transport's wait for range 1's leader,
// so that a full outage ends the whole stream with etcd's usual error.
const requireLeaderTimeout = 5 * time.Second

// bySpan groups the watchers that have not reached a revision, so that those of
// one span share their reads. Hub.mu is held.
func bySpan(watchers []*watcher, revision int64) map[span][]*watcher {
	groups := map[span][]*watcher{}
	for _, w := range watchers {
		if w.through < revision {
			groups[w.span] = append(groups[w.span], w)
		}
	}
	return groups
}

// minThrough returns the lowest revision that any of the watchers has reached. Hub.mu is held.
func minThrough(watchers []*watcher) int64 {
	lowest := int64(math.MaxInt64 - 1)
	for _, w := range watchers {
		if w.phase != ended {
			lowest = min(lowest, w.through)
		}
	}
	return lowest
}

// replay makes one read of history, no further than through, for watchers of one
// span that are not synced. Unless memory was reserved, it skips those whose stream is full.
func (h *Hub) replay(ctx context.Context, watchers []*watcher, through int64, reserved int) error {
	h.mu.Lock()
	after, pageBytes := minThrough(watchers), h.pageBytes()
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
	history := &chunk{}
	for _, c := range read.Changes {
		history.add(newChange(c))
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	history.id = h.memory.nextChunkID()
	for _, w := range watchers {
		// Skip a watcher that was rewound during the read: it needs older changes first.
		if w.phase != ended && w.through >= after && (reserved > 0 || w.stream.memory.hasRoomFor(history)) {
			w.stream.enqueue(w, history)
			w.through = max(w.through, read.Through)
		}
	}
	return nil
}

// catchUp reads history for the stream's unsynced watchers, each span in turn.
func (s *Stream) catchUp(ctx context.Context) {
	failingSince := map[span]time.Time{}
	for s.awaitWork(ctx) {
		s.hub.mu.Lock()
		groups := bySpan(slices.Collect(maps.Keys(s.unsynced)), math.MaxInt64)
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
			if s.client.RequireLeader && time.Since(began) >= requireLeaderTimeout {
				s.cancelStuck(watchers, cancelledBy(rpctypes.ErrGRPCNoLeader), func(int64) bool { return true })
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

// awaitWork waits until a watcher is unsynced and the client has taken most of
// what is pending. It returns false when the stream has ended.
func (s *Stream) awaitWork(ctx context.Context) bool {
	for ctx.Err() == nil {
		s.hub.mu.Lock()
		due := len(s.unsynced) > 0 && !s.senderFull && s.memory.pending.bytes < s.hub.pageBytes() && s.sendingFor() < stallTime
		s.hub.mu.Unlock()
		if due {
			return true
		}
		wait.For(ctx, s.mayCatchUp)
	}
	return false
}

// step moves the watchers of one span forward by one read.
func (s *Stream) step(ctx context.Context, watchers []*watcher) error {
	h := s.hub
	last, newest, err := s.read(ctx, watchers)
	if errors.Is(err, rpctypes.ErrGRPCCompacted) {
		at, failure := h.readPosition(ctx)
		if failure == nil && s.cancelCompacted(watchers, at.compacted) {
			return nil
		}
	}
	tooLarge := errors.Is(err, statemachine.ErrRevisionTooLarge)
	if tooLarge && slices.ContainsFunc(watchers, wantsPrevKV) {
		// Cancel only the watchers that want previous values. Without those the revision may fit.
		watchers = slicesx.Filter(watchers, func(w *watcher) bool { return w.prevKV })
	}
	if tooLarge || status.Code(err) == codes.DataLoss {
		// The next revision can never be sent and must not be skipped, so cancel the watchers that are waiting
		// for it. Spare any that were rewound during the read: they still have earlier events to get.
		s.cancelStuck(watchers, cancelledBy(err), func(through int64) bool { return through == last })
		return nil
	}
	if err != nil {
		return err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, w := range watchers {
		if w.phase == unsynced && w.through >= newest {
			h.move(w, joining)
		}
	}
	return nil
}

// read makes one read of history for the watchers. last is where they stood before it, and newest the revision
// to reach. It reserves memory first, and tries again with more for as long as the first revision does not fit.
func (s *Stream) read(ctx context.Context, watchers []*watcher) (last, newest int64, err error) {
	h := s.hub
	for bytes := readMemory; s.reserve(ctx, bytes); bytes = min(4*bytes, h.options.Memory) {
		h.mu.Lock()
		newest, last = h.newest, minThrough(watchers)
		h.mu.Unlock()
		err = h.replay(ctx, watchers, newest, bytes)
		h.mu.Lock()
		s.memory.charge(-bytes)
		h.mu.Unlock()
		if !errors.Is(err, statemachine.ErrRevisionTooLarge) || bytes >= h.options.Memory {
			return last, newest, err
		}
	}
	return 0, 0, ctx.Err()
}

// reserve waits until s should read history, and charges it for the read. It
// returns false when the stream has ended.
func (s *Stream) reserve(ctx context.Context, bytes int) bool {
	h, memory := s.hub, &s.memory
	mayRead := func() bool { return memory.mayRead(s.unreadable || s.sendingSince.Load() != 0) }
	for s.awaitWork(ctx) {
		h.mu.Lock()
		if !mayRead() {
			h.reclaim()
		}
		if mayRead() {
			memory.charge(bytes)
			memory.wakeReads() // There may be enough memory for another waiting stream too.
			h.mu.Unlock()
			return true
		}
		freed := memory.connection.freed
		if memory.connection.eventBytes == 0 {
			freed = h.memory.freed
		}
		h.memory.readsWaiting++
		h.mu.Unlock()
		select {
		case <-freed:
		case <-s.mayCatchUp:
		case <-time.After(stallTime):
		case <-ctx.Done():
		}
		h.mu.Lock()
		h.memory.readsWaiting--
		h.mu.Unlock()
	}
	return false
}

// reclaim frees the queued events of stalled streams. Hub.mu is held.
func (h *Hub) reclaim() {
	if time.Since(h.memory.reclaimedAt) < stallTime/2 {
		return
	}
	h.memory.reclaimedAt = time.Now()
	for s := range h.streams {
		switch stalled := s.sendingFor(); {
		case stalled < stallTime || s.memory.pending.bytes+s.memory.outbox.bytes == 0:
		case !s.outbox.inRevision:
			s.rewind()
		case stalled >= longStall:
			// A watcher cannot resume in the middle of a revision, so the stream must end.
			s.fail(errStalled)
			s.rewind()
		}
	}
}

func wantsPrevKV(w *watcher) bool { return w.prevKV }

func cancelledBy(cause error) Reply {
	return Reply{CancelReason: rpctypes.ErrorDesc(cause), Cause: cause}
}

// cancelCompacted cancels the watchers that need compacted history, and reports whether there were any. A
// watcher whose start revision is at or above the compaction point is moved past the compacted part instead.
func (s *Stream) cancelCompacted(watchers []*watcher, compacted int64) bool {
	s.hub.mu.Lock()
	for _, w := range watchers {
		if w.start >= compacted {
			w.through = max(w.through, compacted-1)
		}
	}
	s.hub.mu.Unlock()
	return s.cancelStuck(watchers, Reply{CompactRevision: compacted}, func(through int64) bool { return through < compacted-1 })
}

// cancelStuck cancels each watcher w for which stuck(w.through) is true, and reports whether there were any.
func (s *Stream) cancelStuck(watchers []*watcher, why Reply, stuck func(through int64) bool) (found bool) {
	s.hub.mu.Lock()
	defer s.hub.mu.Unlock()
	for _, w := range watchers {
		if w.phase != ended && stuck(w.through) {
			s.queueCancellation(w, why)
			found = true
		}
	}
	return found
}
