package watch

import (
	"context"
	"errors"
	"maps"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// etcd's Go client drops the reason of a cancellation, and logs in only when it
// opens a stream. So its watchers are never cancelled. Their stream ends with
// Unavailable, the client logs in and asks for each again, and the one that
// cannot go on is refused. A refusal's reason does reach the caller.

const (
	// refusalTTL is how long a node waits for such a watcher. The client may try all the others first.
	refusalTTL  = 2 * time.Minute
	maxRefusals = 1 << 14
)

// reconnect is the error that makes a client open its stream again.
type reconnect struct{ cause error }

func (r reconnect) Error() string { return r.GRPCStatus().Message() }

// GRPCStatus does not use the cause's own text, which clients would take for that error.
func (r reconnect) GRPCStatus() *status.Status {
	return status.New(codes.Unavailable, "flotilla: open the watch stream again: "+rpctypes.ErrorDesc(r.cause))
}

// needsLogin reports whether new credentials might overcome a denial.
func needsLogin(denial error) bool {
	return errors.Is(denial, rpctypes.ErrGRPCInvalidAuthToken) || errors.Is(denial, rpctypes.ErrGRPCUserEmpty)
}

// resumption is how a client asks for a watcher again.
type resumption struct {
	span   span
	start  int64
	prevKV bool
	client Client
}

// refusal is owed to the watchers that could not read history, which would not show when they are created.
type refusal struct {
	reason   string
	watchers int
	expires  time.Time
}

type refusals map[resumption]refusal

func (r refusals) add(key resumption, reason string) {
	now := time.Now()
	if len(r) >= maxRefusals {
		maps.DeleteFunc(r, func(_ resumption, owed refusal) bool { return now.After(owed.expires) })
	}
	if len(r) < maxRefusals {
		r[key] = refusal{reason, r[key].watchers + 1, now.Add(refusalTTL)}
	}
}

// take returns the reason to refuse a watcher, or nothing.
func (r refusals) take(key resumption) string {
	owed, found := r[key]
	if !found {
		return ""
	}
	expired := time.Now().After(owed.expires)
	if owed.watchers--; owed.watchers == 0 || expired {
		delete(r, key)
	} else {
		r[key] = owed
	}
	if expired {
		return ""
	}
	return owed.reason
}

// fail has Run end the stream. The hub's mutex is held.
func (s *Stream) fail(why error) {
	s.failure = why
	s.maySend.Ring()
}

// noteSent follows where the client would resume.
func (s *Stream) noteSent(r *Reply) {
	switch {
	case !s.client.ReadsOnlyRefusals || r.Canceled:
	case r.watcher != nil:
		r.watcher.resume = r.Revision + 1
	default:
		s.hub.mu.Lock()
		defer s.hub.mu.Unlock()
		for _, w := range s.watchers {
			if w.announced {
				w.resume = r.Revision + 1
			}
		}
	}
}

// endFor ends the stream in place of a farewell.
func (s *Stream) endFor(ctx context.Context, farewell *Reply, unsent []Reply, send func(*Reply) error) error {
	h, w := s.hub, farewell.watcher
	h.mu.Lock()
	if len(s.watchers) == 0 && errors.Is(farewell.Cause, rpctypes.ErrGRPCNoLeader) {
		// With no other watcher to spare, this is quicker, and what etcd does.
		h.mu.Unlock()
		return farewell.Cause
	}
	owe := func(w *watcher, reason string) {
		h.refusals.add(resumption{w.span, w.resume, w.prevKV, s.client}, reason)
	}
	// The watchers of a range fail together, and one new stream does for all.
	s.rewind()
	for _, other := range s.watchers {
		if other.farewell != nil && other.farewell.Cause != nil && !hasEvents(unsent, other) {
			owe(other, other.farewell.CancelReason)
		}
	}
	for _, reply := range unsent {
		if reply.Cause != nil && !hasEvents(unsent, reply.watcher) {
			owe(reply.watcher, reply.CancelReason)
		}
	}
	owe(w, farewell.CancelReason)
	h.mu.Unlock()
	return s.end(ctx, reconnect{farewell.Cause}, unsent, send)
}

func hasEvents(replies []Reply, w *watcher) bool {
	for i := range replies {
		if replies[i].watcher == w && len(replies[i].Events) > 0 {
			return true
		}
	}
	return false
}

// end returns why. If the client is to reconnect, it first tells the watchers
// that would resume wrongly how far they have got.
func (s *Stream) end(ctx context.Context, why error, unsent []Reply, send func(*Reply) error) error {
	if !errors.As(why, new(reconnect)) {
		return why
	}
	h := s.hub
	reached := map[*watcher]int64{}
	h.mu.Lock()
	s.rewind()
	for _, w := range s.watchers {
		if w.phase != ended && w.announced {
			reached[w] = h.position(w)
		}
	}
	h.mu.Unlock()
	for _, reply := range unsent {
		if _, open := reached[reply.watcher]; open && len(reply.Events) > 0 {
			reached[reply.watcher] = min(reached[reply.watcher], reply.Events[0].Kv.ModRevision-1)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, hubPatience)
	defer cancel()
	at, err := h.source.Position(ctx)
	for w, revision := range reached {
		if revision >= w.resume && (err != nil || w.resume <= at.Compacted || h.wouldRepeat(ctx, w)) {
			if err := send(&Reply{ID: w.id, Revision: revision}); err != nil {
				return err
			}
		}
	}
	return why
}

// wouldRepeat reports whether w might get an event from before its start: with
// nothing else to go by, the client resumes at the revision of its creation.
func (h *Hub) wouldRepeat(ctx context.Context, w *watcher) bool {
	if w.start != 0 || w.resume != w.created {
		return false
	}
	read, err := h.source.Changes(ctx, changesRequest(w.span, w.created-1, w.created, false, readBytes))
	return err != nil || len(read.Changes) > 0
}
