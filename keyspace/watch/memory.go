package watch

import (
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
)

// Rule K4: the hub's memory is bounded, and shared out among connections.
// Events can always be read again, so when memory is short a stalled stream
// drops its queued events, and its watchers become unsynced (see Hub.reclaim).
// Hub.mu guards everything in this file.

const (
	// maxPendingMemory is how much may be queued for one stream before its watchers become unsynced.
	maxPendingMemory = 8 << 20
	// readMemory is reserved for one read of history.
	readMemory   = 3 * readBytes
	minPageBytes = 8 << 10
	// A stream that has been in one send for stallTime is stalled, and may have to read
	// its events again. After longStall it may also lose its watchers.
	stallTime = 100 * time.Millisecond
	longStall = 2 * time.Second
	// watcherMemory is what a watcher takes besides its keys.
	watcherMemory = 640
)

type pool struct{ limit, used int }

func (p pool) free() int { return p.limit - p.used }

// freeForBulk returns the free memory less an eighth of the pool, which is kept for the small events of streams that keep up.
func (p pool) freeForBulk() int { return p.free() - p.limit/8 }

// budget is the memory of all the streams of a hub.
type budget struct {
	watchers, events pool
	watcherCount     int
	connections      map[string]*connection
	lastChunk        chunkID
	// readsWaiting counts the streams that wait for memory to read history. freed wakes one.
	readsWaiting int
	freed        wait.Bell
	reclaimedAt  time.Time
}

func newBudget(bytes int) budget {
	return budget{watchers: pool{limit: bytes / 2}, events: pool{limit: bytes / 2}, connections: map[string]*connection{}, freed: wait.NewBell()}
}

func (b *budget) nextChunkID() chunkID {
	b.lastChunk++
	return b.lastChunk
}

// connection is what the streams of one connection hold together.
type connection struct {
	name                     string
	streams, watchers        int
	watcherBytes, eventBytes int
	// lastChunk is the chunk of events last counted in eventBytes. Streams share a chunk's memory,
	// so the connection pays once when several of its streams queue the same chunk in a row.
	lastChunk chunkID
	// freed wakes a stream that waits for eventBytes to fall.
	freed wait.Bell
}

// mayTake reports whether the connection holds under a quarter of the free memory. The limit leaves some for other connections.
func (c *connection) mayTake(free int) bool { return 4*c.eventBytes < free }

// charges is the memory of some queued events.
type charges struct {
	chunks []*chunk
	// bytes is the total. connectionBytes leaves out the chunks that another stream of
	// the connection was charged for. ownBytes is the part that no other stream shares.
	bytes, connectionBytes, ownBytes int
}

// account is one stream's part of a budget.
type account struct {
	budget     *budget
	connection *connection
	// pending is for the watchers' pending changes, and outbox for those in the stream's outbox.
	pending, outbox charges
	// lastChunk is the chunk last added to pending. Other watchers of the stream that queue it do not count it again.
	lastChunk chunkID
	// replyBytes is the charge for a large reply that is being sent.
	replyBytes int
}

func (b *budget) open(name string) account {
	c := b.connections[name]
	if c == nil {
		c = &connection{name: name, freed: wait.NewBell()}
		b.connections[name] = c
	}
	c.streams++
	return account{budget: b, connection: c}
}

func (a *account) close() {
	a.releaseReply()
	if a.connection.streams--; a.connection.streams == 0 {
		delete(a.budget.connections, a.connection.name)
	}
}

func (a *account) countWatcher(w *watcher, delta int) {
	a.budget.watcherCount += delta
	a.budget.watchers.used += delta * w.memory
	a.connection.watchers += delta
	a.connection.watcherBytes += delta * w.memory
}

// charge counts memory that no other stream shares. A negative amount frees it.
func (a *account) charge(bytes int) {
	a.budget.events.used += bytes
	a.connection.eventBytes += bytes
	if bytes < 0 {
		a.wakeReads()
	}
}

func (a *account) wakeReads() {
	if a.budget.readsWaiting > 0 {
		a.connection.freed.Ring()
		a.budget.freed.Ring()
	}
}

// hasRoomFor reports whether k may be queued. It may overshoot a limit by k's
// size, since a revision must be delivered whole however large it is.
func (a *account) hasRoomFor(k *chunk) bool {
	switch {
	case a.lastChunk == k.id || len(k.changes) == 0:
		return true
	case a.pending.bytes >= maxPendingMemory:
		return false
	case k.holders > 0:
		return true
	case a.pending.bytes+k.memory <= batchMemory:
		// The stream keeps up, so skip the connection's limit: slow streams on the same connection must not hold it back.
		return a.budget.events.free() > 0
	default:
		return a.connection.mayTake(a.budget.events.freeForBulk())
	}
}

// hold counts k as pending for one more of the stream's watchers.
func (a *account) hold(k *chunk) {
	const sliceHeader = 24
	p := &a.pending
	p.bytes, p.ownBytes = p.bytes+sliceHeader, p.ownBytes+sliceHeader
	a.charge(sliceHeader)
	if a.lastChunk == k.id {
		return
	}
	a.lastChunk, p.chunks, p.bytes = k.id, append(p.chunks, k), p.bytes+k.memory
	if c := a.connection; c.lastChunk != k.id {
		c.lastChunk, c.eventBytes, p.connectionBytes = k.id, c.eventBytes+k.memory, p.connectionBytes+k.memory
	}
	if k.holders++; k.holders == 1 {
		a.budget.events.used += k.memory
	}
}

func (a *account) release(held *charges) {
	for _, k := range held.chunks {
		if k.holders--; k.holders == 0 {
			a.budget.events.used -= k.memory
		}
	}
	a.connection.eventBytes -= held.connectionBytes
	a.charge(-held.ownBytes)
	*held = charges{chunks: emptied(held.chunks)}
}

func (a *account) releaseReply() {
	a.charge(-a.replyBytes)
	a.replyBytes = 0
}

// mayRead reports whether there is memory for a read of history. If mayWait is set or events are
// pending, the result may not be sent soon, so the read must leave a further quarter of the pool free.
func (a *account) mayRead(mayWait bool) bool {
	free := a.budget.events.freeForBulk()
	if mayWait || a.pending.bytes > 0 {
		free -= a.budget.events.limit / 4
	}
	return a.connection.mayTake(free)
}
