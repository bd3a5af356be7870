package watch

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// clientv3 drops the reason when a running watcher is cancelled, and logs in only when it opens a stream. So instead
// of cancelling such a watcher with an error, the node ends its stream with Unavailable. The client logs in and
// creates each watcher again, and the one that cannot go on is refused. The reason of a refusal does reach the caller.

const (
	// refusalTTL is how long a node remembers a refusal. The client may try all its other endpoints first.
	refusalTTL  = 2 * time.Minute
	maxRefusals = 1 << 14
)

// reconnect is the error that makes a client open its stream again.
type reconnect struct{ cause error }

func (r reconnect) Error() string { return r.GRPCStatus().Message() }

// GRPCStatus adds a prefix, because clients recognise errors by their exact text.
func (r reconnect) GRPCStatus() *status.Status {
	return status.New(codes.Unavailable, "flotilla: open the watch stream again: "+rpctypes.ErrorDesc(r.cause))
}

// needsLogin reports whether new credentials might overcome a denial.
func needsLogin(denial error) bool {
	return errors.Is(denial, rpctypes.ErrGRPCInvalidAuthToken) || errors.Is(denial, rpctypes.ErrGRPCUserEmpty)
}

// resumption identifies the request with which a client will ask for a watcher again.
type resumption struct {
	span   span
	start  int64
	prevKV bool
	client Client
}

// refusal remembers why watchers could not read history. Without it Create, which reads no history, would accept them again.
type refusal struct {
	reason   string
	watchers int
	expires  time.Time
}

type refusals map[resumption]refusal

func (r refusals) add(key resumption, reason string) {
	now := time.Now()
	if len(r) >= maxRefusals {
		maps.DeleteFunc(r, func(_ resumption, entry refusal) bool { return now.After(entry.expires) })
	}
	if len(r) < maxRefusals {
		r[key] = refusal{reason, r[key].watchers + 1, now.Add(refusalTTL)}
	}
}

// take returns the remembered reason to refuse a watcher, or "" if there is none. Each add is good for one refusal.
func (r refusals) take(key resumption) string {
	entry := r[key]
	delete(r, key)
	if time.Now().After(entry.expires) {
		return ""
	}
	if entry.watchers--; entry.watchers > 0 {
		r[key] = entry
	}
	return entry.reason
}

// noteSent tracks the revision from which clientv3 would resume each watcher.
func (l *sendLoop) noteSent(r *Reply) {
	switch s := l.stream; {
	case !s.client.ClientV3 || r.Canceled:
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

// endFor ends a clientv3 stream instead of sending a cancellation, and remembers to refuse that watcher when the client reconnects.
func (l *sendLoop) endFor(ctx context.Context, cancellation *Reply, unsent []Reply) error {
	s, h, w := l.stream, l.stream.hub, cancellation.watcher
	h.mu.Lock()
	if len(s.watchers) == 0 && errors.Is(cancellation.Cause, rpctypes.ErrGRPCNoLeader) {
		// No other watcher is affected, so the stream can end with the cause itself, as in etcd.
		h.mu.Unlock()
		return cancellation.Cause
	}
	refuse := func(w *watcher, reason string) {
		h.refusals.add(resumption{w.span, w.resume, w.prevKV, s.client}, reason)
	}
	// The watchers of a range fail together. Remember them all, so that the client reconnects only once.
	s.rewind()
	for _, other := range s.watchers {
		if other.cancellation != nil && other.cancellation.Cause != nil && !hasEvents(unsent, other) {
			refuse(other, other.cancellation.CancelReason)
		}
	}
	for _, reply := range unsent {
		if reply.Cause != nil && !hasEvents(unsent, reply.watcher) {
			refuse(reply.watcher, reply.CancelReason)
		}
	}
	refuse(w, cancellation.CancelReason)
	h.mu.Unlock()
	return l.end(ctx, reconnect{cancellation.Cause}, unsent)
}

func hasEvents(replies []Reply, w *watcher) bool {
	return slices.ContainsFunc(replies, func(r Reply) bool { return r.watcher == w && len(r.Events) > 0 })
}

// end returns why, the error that ends the stream. If the client is to reconnect, end first sends a
// progress reply to each watcher that would otherwise resume in compacted history, or repeat an event.
func (l *sendLoop) end(ctx context.Context, why error, unsent []Reply) error {
	if !errors.As(why, new(reconnect)) {
		return why
	}
	s, h := l.stream, l.stream.hub
	reached := map[*watcher]int64{}
	h.mu.Lock()
	s.rewind()
	for _, w := range s.watchers {
		if w.phase != ended && w.announced {
			reached[w] = h.queuedThrough(w)
		}
	}
	h.mu.Unlock()
	for _, reply := range unsent {
		if _, open := reached[reply.watcher]; open && len(reply.Events) > 0 {
			reached[reply.watcher] = min(reached[reply.watcher], reply.Events[0].Kv.ModRevision-1)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	at, err := h.readPosition(ctx)
	for w, revision := range reached {
		if revision >= w.resume && (err != nil || w.resume <= at.compacted || h.wouldRepeat(ctx, w)) {
			if err := l.sender.Send(&Reply{ID: w.id, Revision: revision}); err != nil {
				return err
			}
		}
	}
	return why
}

// wouldRepeat reports whether w, if resumed now, might get an event from before it was created. Until
// a watcher has had a reply, clientv3 resumes it at the revision of its creation, not after that.
func (h *Hub) wouldRepeat(ctx context.Context, w *watcher) bool {
	if w.start != 0 || w.resume != w.created {
		return false
	}
	read, err := h.source.Changes(ctx, changesRequest(w.span, w.created-1, w.created, false, readBytes))
	return err != nil || len(read.Changes) > 0
}
