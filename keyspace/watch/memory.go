package watch

import (
	"context"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
)

// Rule K4: the hub's memory is bounded, and shared out among connections.
// Events can always be read again, so when memory is short a stream that has
// stalled gives up those that wait for it, and its watchers fall behind.
// The hub's mutex guards everything in this file.

const (
	// maxPendingMemory is how much may wait for one stream before its watchers fall behind.
	maxPendingMemory = 8 << 20
	// readMemory is set aside for one read of history.
	readMemory   = 3 * readBytes
	minPageBytes = 8 << 10
	// stallTime is how long a send lasts before its stream counts as stalled.
	stallTime = 100 * time.Millisecond
	// longStall is the same for decisions that can cost the client a watch.
	longStall = 2 * time.Second
	// watcherMemory is what a watcher takes besides its keys.
	watcherMemory = 640
)

// pool is memory that connections share. Each may take only a part of what
// is still free, so that some is left for the next.
type pool struct{ limit, used int }

func (p pool) free() int { return p.limit - p.used }

// freeForBulk leaves a part to the small events of streams that keep up.
func (p pool) freeForBulk() int { return p.free() - p.limit/8 }

// connection is what the streams of one connection hold together.
type connection struct {
	name                     string
	streams, watchers        int
	watcherBytes, eventBytes int
	// lastRun is already counted in eventBytes.
	lastRun runID
	// freed wakes a stream that waits for eventBytes to fall.
	freed wait.Bell
}

// mayTake reports whether c may hold more events, when so much is free.
func (c *connection) mayTake(free int) bool { return 4*c.eventBytes < free }

// holding is the events that wait for one stream.
type holding struct {
	runs []*run
	// bytes counts them all, connectionBytes leaves out what another stream of
	// the connection has counted, and ownBytes is what no other stream shares.
	bytes, connectionBytes, ownBytes int
}

// pageBytes is the size at which reads of history and replies end between
// revisions. A stream that stalls leaves two replies in the transport's send
// buffers, where nothing can take them back, so they shrink as streams multiply.
func (h *Hub) pageBytes() int {
	return min(max(h.options.Memory/(16*max(len(h.streams), 1)), minPageBytes), readBytes)
}

// charge counts memory that s shares with nobody, or with a negative amount frees it.
func (s *Stream) charge(bytes int) {
	s.hub.events.used += bytes
	s.connection.eventBytes += bytes
	if bytes < 0 {
		s.announceRoom()
	}
}

func (s *Stream) announceRoom() {
	if s.hub.readsWaiting > 0 {
		s.connection.freed.Ring()
		s.hub.freed.Ring()
	}
}

// hasRoomFor looks at what is held already, and not at how large r is: a
// revision is delivered whole.
func (s *Stream) hasRoomFor(r *run) bool {
	switch {
	case s.lastRun == r.id || len(r.changes) == 0:
		return true
	case s.pending.bytes >= maxPendingMemory:
		return false
	case r.holders > 0:
		return true
	case s.pending.bytes+r.memory <= batchMemory:
		// A stream that keeps up does not depend on the others of its connection.
		return s.hub.events.free() > 0
	default:
		return s.connection.mayTake(s.hub.events.freeForBulk())
	}
}

// hold counts r as pending for one more of the stream's watchers.
func (s *Stream) hold(r *run) {
	const sliceHeader = 24
	p := &s.pending
	p.bytes, p.ownBytes = p.bytes+sliceHeader, p.ownBytes+sliceHeader
	s.charge(sliceHeader)
	if s.lastRun == r.id {
		return
	}
	s.lastRun, p.runs, p.bytes = r.id, append(p.runs, r), p.bytes+r.memory
	if c := s.connection; c.lastRun != r.id {
		c.lastRun, c.eventBytes, p.connectionBytes = r.id, c.eventBytes+r.memory, p.connectionBytes+r.memory
	}
	if r.holders++; r.holders == 1 {
		s.hub.events.used += r.memory
	}
}

func (s *Stream) release(held *holding) {
	for _, r := range held.runs {
		if r.holders--; r.holders == 0 {
			s.hub.events.used -= r.memory
		}
	}
	s.connection.eventBytes -= held.connectionBytes
	s.charge(-held.ownBytes)
	*held = holding{runs: emptied(held.runs)}
}

// reclaim takes back the events of the streams that have stalled.
func (h *Hub) reclaim() {
	if time.Since(h.reclaimed) < stallTime/2 {
		return
	}
	h.reclaimed = time.Now()
	for s := range h.streams {
		switch stalled := s.sendingFor(); {
		case stalled < stallTime || s.pending.bytes+s.outbox.held.bytes == 0:
		case !s.outbox.inRevision:
			s.rewind()
		case stalled >= longStall:
			// The rest of the revision can be neither kept nor sent again.
			s.fail(errStalled)
			s.rewind()
		}
	}
}

// reserve waits until history is due to be read for s, and sets memory aside
// for that. It returns false when the stream has ended. It takes the mutex.
func (s *Stream) reserve(ctx context.Context, bytes int) bool {
	h := s.hub
	for s.awaitWork(ctx) {
		h.mu.Lock()
		if !s.mayRead() {
			h.reclaim()
		}
		if s.mayRead() {
			s.charge(bytes)
			s.announceRoom() // there may be enough for the next
			h.mu.Unlock()
			return true
		}
		freed := s.connection.freed
		if s.connection.eventBytes == 0 {
			freed = h.freed
		}
		h.readsWaiting++
		h.mu.Unlock()
		select {
		case <-freed:
		case <-s.mayCatchUp:
		case <-time.After(stallTime):
		case <-ctx.Done():
		}
		h.mu.Lock()
		h.readsWaiting--
		h.mu.Unlock()
	}
	return false
}

// mayRead keeps more memory from reads that may not be sent soon: those
// ahead of the client, and those of a range that has not been answering.
func (s *Stream) mayRead() bool {
	free := s.hub.events.freeForBulk()
	if s.unreadable || s.pending.bytes > 0 || s.sendingSince.Load() != 0 {
		free -= s.hub.events.limit / 4
	}
	return s.connection.mayTake(free)
}
