package watch

import (
	"slices"
)

const (
	// replyBytes is the size at which a reply ends even within a revision, for
	// a watcher that accepts fragments. Many clients refuse 4 MiB.
	replyBytes = 1 << 20
	// batchMemory limits the memory of a batch of several replies. A single reply may be larger.
	batchMemory = 32 << 10
)

// delivery is what one watcher had pending.
type delivery struct {
	watcher *watcher
	parts   [][]*change
	// last says that the watcher's cancellation follows these changes.
	last bool
}

// outbox is what a stream sends next, in this order. Hub.mu guards it, so
// that the hub can free it while the stream is blocked in a send.
type outbox struct {
	deliveries []delivery
	// next indexes the first delivery that is not yet wholly in a batch.
	next     int
	progress []Reply
	// inRevision says that the last reply was a fragment, so the client has only part of a revision.
	inRevision bool
	// parts is the reused backing array of the deliveries' parts.
	parts [][]*change
}

// batch is the replies that a stream has taken from its outbox, and now owns.
type batch struct {
	replies []Reply
	// events is the reused backing array of the replies' Events.
	events []*Event
	memory int
	// blockedBytes is the size of a reply that stayed in the outbox because the sender had no room.
	blockedBytes int
}

// The functions in this file need Hub.mu.

// pageBytes is the target size of one reply, or one read of history; each ends at a revision boundary.
// A stalled stream leaves two replies in the transport's buffers, where they cannot be freed. So pages
// shrink as streams are added, down to minPageBytes, to keep those replies within an eighth of Memory.
func (h *Hub) pageBytes() int {
	return min(max(h.options.Memory/(16*max(len(h.streams), 1)), minPageBytes), readBytes)
}

// collect moves everything that is pending to the empty outbox. Progress is
// computed under the same lock and sent afterwards, so it cannot overtake an event.
func (s *Stream) collect(periodic bool) {
	out := &s.outbox
	for _, w := range s.ready {
		if len(w.pending) > 0 || w.cancellation != nil {
			first := len(out.parts)
			out.parts = append(out.parts, w.pending...)
			out.deliveries = append(out.deliveries, delivery{w, out.parts[first:], w.cancellation != nil})
		}
		w.pending, w.ready = emptied(w.pending), false
	}
	s.ready = emptied(s.ready)
	s.memory.outbox, s.memory.pending = s.memory.pending, s.memory.outbox
	out.progress = s.requestedProgress()
	if periodic {
		out.progress = append(out.progress, s.periodicProgress()...)
	}
}

// fill moves replies from the outbox to b, and reports whether any are left.
func (s *Stream) fill(b *batch, sender Sender) (more bool) {
	out := &s.outbox
	for ; out.next < len(out.deliveries); out.next++ {
		d := &out.deliveries[out.next]
		for len(d.parts) > 0 {
			if !out.cut(d, b, sender, s.hub.pageBytes()) {
				return true
			}
		}
		if w := d.watcher; d.last && w.cancellation != nil {
			b.replies = append(b.replies, *w.cancellation)
			s.remove(w)
		}
	}
	b.replies = append(b.replies, out.progress...)
	s.emptyOutbox()
	return false
}

// cut moves d's next reply to b, and reports whether it fitted. The reply's revision is that of its last event.
func (out *outbox) cut(d *delivery, b *batch, sender Sender, pageBytes int) (fits bool) {
	w, first, size, memory := d.watcher, len(b.events), 0, b.memory
	reply := Reply{ID: w.id, watcher: w, continues: out.inRevision}
	part, at := 0, 0
scan:
	for ; part < len(d.parts); part, at = part+1, 0 {
		for ; at < len(d.parts[part]); at++ {
			c := d.parts[part][at]
			event := w.eventOf(c)
			if event == nil {
				continue
			}
			sameRevision := c.revision() == reply.Revision
			// Clients give reassembled fragments the header of the first, so the last fragment must not go on to a later revision.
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
	if size > 0 && memory > batchMemory && !sender.ReserveMessage(int64(size)) {
		b.events, b.blockedBytes = slices.Delete(b.events, first, len(b.events)), size
		return false
	}
	if d.parts = d.parts[part:]; at > 0 {
		d.parts[0] = d.parts[0][at:]
	}
	if size > 0 { // the client would take an empty reply for a progress reply
		reply.Events = b.events[first:]
		b.replies, b.memory = append(b.replies, reply), memory
		w.active, out.inRevision = true, reply.Fragment
	}
	return true
}

func (s *Stream) emptyOutbox() {
	out := &s.outbox
	s.memory.release(&s.memory.outbox)
	*out = outbox{deliveries: emptied(out.deliveries), parts: emptied(out.parts)}
}

// rewind drops the queued events that are not yet in a batch. Their watchers become unsynced, and read them again.
func (s *Stream) rewind() {
	out := &s.outbox
	for _, w := range s.ready {
		s.rewindTo(w, w.pending)
		w.pending = nil
	}
	for _, d := range out.deliveries[out.next:] {
		if s.rewindTo(d.watcher, d.parts); d.watcher.cancellation != nil {
			s.markReady(d.watcher)
		}
	}
	if slices.ContainsFunc(out.progress, func(r Reply) bool { return r.ID == noID }) {
		s.hub.wantProgress[s] = struct{}{}
	}
	s.memory.release(&s.memory.pending)
	s.emptyOutbox()
}

// rewindTo makes w unsynced, to read again from the first change in parts. It drops any queued
// cancellation, since w will meet its cause again.
func (s *Stream) rewindTo(w *watcher, parts [][]*change) {
	if len(parts) > 0 && s.watchers[w.id] == w {
		s.hub.move(w, unsynced)
		w.through, w.cancellation = parts[0][0].revision()-1, nil
	}
}

// emptied returns s with length zero, for reuse. It returns nil if the array is large, so that its memory is freed.
func emptied[T any](s []T) []T {
	const maxReused = 512
	if cap(s) > maxReused {
		return nil
	}
	clear(s)
	return s[:0]
}
