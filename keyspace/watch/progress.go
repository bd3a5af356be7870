package watch

import (
	"context"
	"math"
)

// progress decides which revision a progress reply to all of a stream's watchers may name.
type progress struct {
	// floor is the lowest revision that a progress reply may name. Clients resume from such a reply, so
	// one below a revision that they have seen would make them repeat events.
	floor int64
	// wanted is the store's revision at the newest progress request.
	wanted int64
}

func (p *progress) raiseFloor(revision int64) { p.floor = max(p.floor, revision) }

// RequestProgress asks for one progress reply to all the stream's watchers, which is sent once they have every event up to
// the current revision. As in etcd, no reply is sent if the stream has no watcher, or has one that starts in the future.
func (s *Stream) RequestProgress(ctx context.Context) error {
	at, err := s.hub.syncPosition(ctx)
	if err != nil {
		return err
	}
	s.hub.mu.Lock()
	defer s.hub.mu.Unlock()
	if _, waiting := s.hub.wantProgress[s]; !s.closed {
		// Only the first request raises the floor, or repeated requests could delay the reply for ever.
		if !waiting {
			s.progress.raiseFloor(at.revision)
		}
		s.progress.wanted = at.revision
		s.hub.wantProgress[s] = struct{}{}
		s.maySend.Ring()
	}
	return nil
}

// requestedProgress returns the reply to a progress request, if one is due. Hub.mu is held.
func (s *Stream) requestedProgress() []Reply {
	h := s.hub
	if _, asked := h.wantProgress[s]; !asked {
		return nil
	}
	reached, lastStart := int64(math.MaxInt64), int64(0)
	for _, w := range s.watchers {
		if w.phase != ended {
			reached, lastStart = min(reached, h.queuedThrough(w)), max(lastStart, w.start)
		}
	}
	if reached < s.progress.floor {
		return nil
	}
	if reached >= s.progress.wanted {
		delete(h.wantProgress, s)
	}
	if reached == math.MaxInt64 {
		return nil
	}
	s.progress.floor = max(reached, s.progress.wanted)
	if lastStart > reached {
		return nil
	}
	return []Reply{{ID: noID, Revision: reached}}
}

// periodicProgress returns a reply for each quiet watcher that set progress_notify. Hub.mu is held.
func (s *Stream) periodicProgress() (replies []Reply) {
	for _, w := range s.watchers {
		if reached := s.hub.queuedThrough(w); w.notify && !w.active && w.phase == synced && w.start <= reached {
			s.progress.raiseFloor(reached)
			replies = append(replies, Reply{ID: w.id, Revision: reached, watcher: w})
		}
		w.active = false
	}
	return replies
}
