package watch

import (
	"math"
	"slices"
)

const (
	// replyBytes is the size at which a reply ends even within a revision, for
	// a watcher that accepts fragments. Many clients refuse 4 MiB.
	replyBytes = 1 << 20
	// batchMemory is how much the replies of one batch keep alive, unless it has only one.
	batchMemory = 32 << 10
)

// delivery is what one watcher had pending.
type delivery struct {
	watcher *watcher
	runs    [][]*change
	// last says that the watcher's farewell follows.
	last bool
}

// outbox is what a stream sends next, in this order. It stays under the hub's
// mutex, so that the hub can take it back while the stream is stuck in a send.
type outbox struct {
	deliveries []delivery
	// next indexes the first delivery that is not yet wholly in a batch.
	next     int
	progress []Reply
	held     holding
	// inRevision says that the last reply was a fragment.
	inRevision bool
	// runs backs those of the deliveries, and is reused.
	runs [][]*change
}

// batch is the replies that a stream has taken from its outbox, and now owns.
type batch struct {
	replies []Reply
	// events backs those of the replies, and is reused.
	events []*Event
	memory int
	room   Room
	// lacks is the size of a reply that stayed in the outbox for want of room.
	lacks int
}

// The functions in this file need the hub's mutex.

// collect moves everything that is pending to the empty outbox. Progress is
// judged at the same moment and sent after it, so it cannot overtake an event.
func (s *Stream) collect(periodic bool) {
	out := &s.outbox
	for _, w := range s.ready {
		if len(w.pending) > 0 || w.farewell != nil {
			first := len(out.runs)
			out.runs = append(out.runs, w.pending...)
			out.deliveries = append(out.deliveries, delivery{w, out.runs[first:], w.farewell != nil})
		}
		w.pending, w.ready = emptied(w.pending), false
	}
	s.ready = emptied(s.ready)
	out.held, s.pending = s.pending, out.held
	out.progress = s.requestedProgress()
	if periodic {
		out.progress = append(out.progress, s.periodicProgress()...)
	}
}

// fill moves replies from the outbox to b, and reports whether any are left.
func (s *Stream) fill(b *batch) (more bool) {
	out := &s.outbox
	for ; out.next < len(out.deliveries); out.next++ {
		d := &out.deliveries[out.next]
		for len(d.runs) > 0 {
			if !out.cut(d, b, s.hub.pageBytes()) {
				return true
			}
		}
		if w := d.watcher; d.last && w.farewell != nil {
			b.replies = append(b.replies, *w.farewell)
			s.remove(w)
		}
	}
	b.replies = append(b.replies, out.progress...)
	s.emptyOutbox()
	return false
}

// cut moves the next reply of d to b, if it fits. A reply is headed by its last event's revision.
func (out *outbox) cut(d *delivery, b *batch, pageBytes int) (fits bool) {
	w, first, size, memory := d.watcher, len(b.events), 0, b.memory
	reply := Reply{ID: w.id, watcher: w, continues: out.inRevision}
	run, at := 0, 0
scan:
	for ; run < len(d.runs); run, at = run+1, 0 {
		for ; at < len(d.runs[run]); at++ {
			c := d.runs[run][at]
			event := w.eventOf(c)
			if event == nil {
				continue
			}
			sameRevision := c.revision() == reply.Revision
			// Clients keep the first fragment's header, so the last fragment ends with its revision.
			endsBetween := !sameRevision && (size+event.size() > pageBytes || reply.continues)
			endsWithin := sameRevision && w.fragment && size+event.size() > replyBytes
			if size > 0 && (endsBetween || endsWithin) {
				reply.Fragment = sameRevision
				break scan
			}
			if memory += c.memory; memory > batchMemory && len(b.replies) > 0 {
				b.events = slices.Delete(b.events, first, len(b.events))
				return false
			}
			b.events, reply.Revision, size = append(b.events, event), c.revision(), size+event.size()
		}
	}
	if size > 0 && memory > batchMemory && b.room != nil && !b.room.Reserve(size) {
		b.events, b.lacks = slices.Delete(b.events, first, len(b.events)), size
		return false
	}
	if d.runs = d.runs[run:]; at > 0 {
		d.runs[0] = d.runs[0][at:]
	}
	if size > 0 { // an empty reply would be read as progress
		reply.Events = b.events[first:]
		b.replies, b.memory = append(b.replies, reply), memory
		w.active, out.inRevision = true, reply.Fragment
	}
	return true
}

func (s *Stream) emptyOutbox() {
	out := &s.outbox
	s.release(&out.held)
	*out = outbox{deliveries: emptied(out.deliveries), runs: emptied(out.runs), held: out.held}
}

// rewind drops the events that are in no batch yet. Their watchers read them again.
func (s *Stream) rewind() {
	out := &s.outbox
	for _, w := range s.ready {
		s.rewindTo(w, w.pending)
		w.pending = nil
	}
	for _, d := range out.deliveries[out.next:] {
		if s.rewindTo(d.watcher, d.runs); d.watcher.farewell != nil {
			s.markReady(d.watcher)
		}
	}
	if slices.ContainsFunc(out.progress, func(r Reply) bool { return r.ID == noID }) {
		s.hub.awaiting[s] = struct{}{}
	}
	s.release(&s.pending)
	s.emptyOutbox()
}

// rewindTo puts w back before the first of runs. If it was to be cancelled, it will meet the cause again.
func (s *Stream) rewindTo(w *watcher, runs [][]*change) {
	if len(runs) > 0 && s.watchers[w.id] == w {
		s.hub.move(w, behind)
		w.through, w.farewell = runs[0][0].revision()-1, nil
	}
}

// emptied keeps a slice's array for reuse, unless that is large.
func emptied[T any](s []T) []T {
	const maxReused = 512
	if cap(s) > maxReused {
		return nil
	}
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
		if w.phase != ended {
			reached, lastStart = min(reached, h.position(w)), max(lastStart, w.start)
		}
	}
	if reached < s.progressFloor {
		return nil
	}
	if reached >= s.progressWanted {
		delete(h.awaiting, s)
	}
	if reached == math.MaxInt64 {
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
			replies = append(replies, Reply{ID: w.id, Revision: reached, watcher: w})
		}
		w.active = false
	}
	return replies
}
