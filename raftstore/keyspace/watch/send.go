package watch

import (
	"context"
	"math"
	"sync"
	"time"
)

// replyBytes is the size at which a reply ends: between revisions, or between
// events for a watcher that accepts fragments. Many clients refuse 4 MiB.
const replyBytes = 1 << 20

// delivery is what one watcher had pending.
type delivery struct {
	watcher  *watcher
	runs     [][]*change
	farewell *Reply
}

// outbox is what a stream sends in one go, in this order.
type outbox struct {
	answers    []Reply
	deliveries []delivery
	progress   []Reply

	// Reused from one go to the next.
	runs  [][]*change
	reply Reply
}

// Run sends the stream's replies until ctx ends or send fails, and then closes
// the stream. send may block for as long as it likes, and must not keep the reply.
func (s *Stream) Run(ctx context.Context, send func(*Reply) error) error {
	defer s.close()
	var reader sync.WaitGroup
	defer reader.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	reader.Go(func() { s.catchUp(ctx) })

	periodic := time.NewTicker(s.hub.options.ProgressInterval)
	defer periodic.Stop()
	var out outbox
	for {
		select {
		case <-s.maySend:
			s.collect(&out, false)
		case <-periodic.C:
			s.collect(&out, true)
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		if err := s.flush(ctx, &out, send); err != nil {
			return err
		}
	}
}

func (s *Stream) close() {
	h := s.hub
	h.mu.Lock()
	defer h.mu.Unlock()
	s.closed = true
	for _, w := range s.watchers {
		s.remove(w)
	}
	delete(h.awaiting, s)
	h.stats.Streams--
	if h.stats.Live == 0 {
		h.interrupt()
	}
}

// collect takes everything that is pending. Progress is judged at the same
// moment and sent after it, so it cannot overtake an event.
func (s *Stream) collect(out *outbox, periodic bool) {
	s.hub.mu.Lock()
	defer s.hub.mu.Unlock()
	out.answers, s.answers = s.answers, nil
	for _, w := range s.ready {
		if len(w.pending) > 0 || w.farewell != nil {
			first := len(out.runs)
			out.runs = append(out.runs, w.pending...)
			out.deliveries = append(out.deliveries, delivery{w, out.runs[first:], w.farewell})
		}
		w.pending, w.ready = emptied(w.pending), false
		if w.farewell != nil {
			s.remove(w)
		}
	}
	s.ready, s.pendingMemory, s.lastRun = emptied(s.ready), 0, nil
	if len(s.behind) > 0 {
		s.mayCatchUp.Ring()
	}
	out.progress = s.requestedProgress()
	if periodic {
		out.progress = append(out.progress, s.periodicProgress()...)
	}
}

func emptied[T any](s []T) []T {
	clear(s)
	return s[:0]
}

func (s *Stream) requestedProgress() []Reply {
	h := s.hub
	if _, asked := h.awaiting[s]; !asked {
		return nil
	}
	reached, lastStart := int64(math.MaxInt64), int64(0)
	for _, w := range s.watchers {
		reached, lastStart = min(reached, h.position(w)), max(lastStart, w.start)
	}
	if reached < s.progressFloor {
		return nil
	}
	if reached >= s.progressWanted {
		delete(h.awaiting, s)
	}
	if len(s.watchers) == 0 {
		return nil
	}
	s.progressFloor = max(reached, s.progressWanted)
	if lastStart > reached {
		return nil
	}
	return []Reply{{ID: noID, Revision: reached}}
}

func (s *Stream) periodicProgress() []Reply {
	var replies []Reply
	for _, w := range s.watchers {
		if reached := s.hub.position(w); w.notify && !w.active && w.phase == live && w.start <= reached {
			s.progressFloor = max(s.progressFloor, reached)
			replies = append(replies, Reply{ID: w.id, Revision: reached})
		}
		w.active = false
	}
	return replies
}

func (s *Stream) flush(ctx context.Context, out *outbox, send func(*Reply) error) error {
	for i := range out.answers {
		if err := send(&out.answers[i]); err != nil {
			return err
		}
		<-s.answerSlots
	}
	for _, d := range out.deliveries {
		if err := s.deliver(ctx, d, out, send); err != nil {
			return err
		}
	}
	out.deliveries, out.runs = emptied(out.deliveries), emptied(out.runs)
	for i := range out.progress {
		if err := send(&out.progress[i]); err != nil {
			return err
		}
	}
	return nil
}

func (s *Stream) deliver(ctx context.Context, d delivery, out *outbox, send func(*Reply) error) error {
	w := d.watcher
	if denial := w.permit(ctx); denial != nil {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if !s.expel(w) && d.farewell == nil {
			return nil
		}
		return send(&Reply{ID: w.id, Canceled: true, CancelReason: denial.Error()})
	}
	if err := w.sendEvents(d.runs, &out.reply, send); err != nil || d.farewell == nil {
		return err
	}
	return send(d.farewell)
}

// expel removes w, and reports whether it was still there.
func (s *Stream) expel(w *watcher) bool {
	s.hub.mu.Lock()
	defer s.hub.mu.Unlock()
	if s.watchers[w.id] != w {
		return false
	}
	s.remove(w)
	return true
}

// sendEvents cuts runs into replies. Each is headed by its last event's revision.
func (w *watcher) sendEvents(runs [][]*change, reply *Reply, send func(*Reply) error) error {
	*reply = Reply{ID: w.id, Events: reply.Events}
	size := 0
	end := func(fragment bool) error {
		reply.Fragment = fragment
		err := send(reply)
		reply.Events, size = emptied(reply.Events), 0
		return err
	}
	for _, changes := range runs {
		for _, c := range changes {
			event := w.eventOf(c)
			if event == nil {
				continue
			}
			full, sameRevision := size > 0 && size+event.size() > replyBytes, c.revision() == reply.Revision
			// Clients keep the first fragment's header, so the last fragment ends with its revision.
			if full && (!sameRevision || w.fragment) || reply.Fragment && !sameRevision {
				if err := end(sameRevision); err != nil {
					return err
				}
			}
			reply.Events, reply.Revision = append(reply.Events, event), c.revision()
			size += event.size()
		}
	}
	if size == 0 {
		return nil // an empty reply would be read as progress
	}
	w.active = true
	return end(false)
}
