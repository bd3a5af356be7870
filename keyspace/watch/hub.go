// Package watch delivers the store's changes to watchers.
//
// It only reads history and has no hook in the apply loop, so writes never wait
// for it, and splits, merges and snapshots need no special handling.
//
// A node has one Hub, and each gRPC stream has a Stream. An event travels one way:
//
//	read    Hub.advance, for all synced watchers; Stream.catchUp, for unsynced ones
//	queue   Stream.enqueue adds it to the watcher's pending changes
//	batch   Stream.collect moves those to the outbox, and Stream.fill makes replies
//	send    sendLoop.sendBatch checks permissions and calls the transport's Sender
//
// A watcher that starts in the past, or whose client reads slowly, is unsynced.
// It holds only a revision, and reads history until it has caught up with the hub.
//
// Rule R5: a watcher gets each event once, in revision order, with revisions
// whole, and no reply names a revision while an event at or below it is unsent.
//
// Hub.mu guards all shared state. It is never held during a read or a send.
package watch

import (
	"context"
	"sync"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// readBytes is about how much history one read returns.
	readBytes = 1 << 20
	// readTimeout bounds the hub's reads, so that one range cannot hold up the watchers of the others.
	readTimeout = time.Second
	retryDelay  = 100 * time.Millisecond

	// A message costs far more than one more event in it. So after waking at least
	// manyWatchers, the hub pauses to let changes accumulate.
	manyWatchers    = 64
	pausePerWatcher = 10 * time.Microsecond
	maxPause        = 3 * time.Millisecond
)

// position is the store's current revision and its compaction point.
type position struct{ revision, compacted int64 }

// Source is the keyspace, seen as one history.
type Source interface {
	// WaitOpen returns once the store is open to clients.
	WaitOpen(context.Context) error
	// Leader returns the leader of range 1, or zero.
	Leader() (_ wire.StoreID, term uint64)
	Revision(ctx context.Context, linearizable bool) (revision, compacted int64, _ error)
	// WaitRevision returns the store's revision once it is above after.
	WaitRevision(ctx context.Context, after int64) (int64, error)
	// Changes returns the changes of at least one revision, or fails. The error is rpctypes.ErrGRPCCompacted
	// if that history is gone, has the code DataLoss if the first revision has lost a value, and is
	// statemachine.ErrRevisionTooLarge if the first revision exceeds the request's limit.
	Changes(context.Context, *wire.ChangesRequest) (*wire.Changes, error)
	// HoldHistory asks compaction to keep the changes after a revision for a
	// while. It replaces this node's previous request.
	HoldHistory(ctx context.Context, after int64)
	// RangeStarts lists, in order, the first keys of the ranges that this node knows.
	RangeStarts() []string
}

// Options are a hub's settings.
type Options struct {
	// ProgressInterval is how often quiet watchers that asked for it are told the revision.
	ProgressInterval time.Duration
	// MaxPerConnection limits the watchers of the streams of one connection.
	MaxPerConnection int
	// Memory is the bytes for watchers and their events, half for each. A
	// revision whose events exceed it cannot be watched.
	Memory int
}

// Hub serves all the watchers of one node.
type Hub struct {
	source  Source
	options Options
	tasks   *wait.Tasks
	started time.Time
	hold    historyHold

	mu sync.Mutex
	// revision is the one up to which every change has been queued for the synced watchers.
	revision int64
	// newest is the highest revision that the store is known to have reached.
	newest  int64
	synced  syncedSet
	joining []*watcher
	// interrupt ends the hub's wait for the next revision.
	interrupt context.CancelFunc
	streams   map[*Stream]struct{}
	// wantProgress holds the streams with an unanswered progress request.
	wantProgress map[*Stream]struct{}
	refusals     refusals
	memory       budget
}

// Stats counts what a hub serves.
type Stats struct {
	Streams  int
	Watchers int
	// Synced watchers are up to date. The others are reading history.
	Synced int
}

// NewHub starts a hub. It reads nothing while nobody watches.
func NewHub(source Source, options Options) *Hub {
	tasks, ctx := wait.NewTasks(context.Background())
	h := &Hub{
		source:       source,
		options:      options,
		tasks:        tasks,
		started:      time.Now(),
		hold:         historyHold{source: source, watcherAdded: wait.NewBell()},
		synced:       syncedSet{index: index{groups: map[span]*group{}}},
		interrupt:    func() {},
		streams:      map[*Stream]struct{}{},
		wantProgress: map[*Stream]struct{}{},
		refusals:     refusals{},
		memory:       newBudget(options.Memory),
	}
	h.tasks.Go(func() { h.run(ctx) })
	h.tasks.Go(func() { h.hold.run(ctx, h.oldestNeeded) })
	return h
}

// Close stops the hub. Streams end with their own contexts.
func (h *Hub) Close() { h.tasks.Stop() }

// age returns the time since the hub started. It serves as a monotonic timestamp that fits in an atomic and is never zero.
func (h *Hub) age() time.Duration { return time.Since(h.started) + 1 }

// Stats returns the current counts.
func (h *Hub) Stats() Stats {
	h.mu.Lock()
	defer h.mu.Unlock()
	return Stats{Streams: len(h.streams), Watchers: h.memory.watcherCount, Synced: h.synced.count}
}

// readPosition reads the store's position: linearizably while there is a leader, and locally otherwise. So watches can be
// created and cancelled without a leader, as in etcd. Returning an error instead would end every watcher of the stream.
func (h *Hub) readPosition(ctx context.Context) (at position, err error) {
	if err := h.source.WaitOpen(ctx); err != nil {
		return at, err
	}
	leader, _ := h.source.Leader()
	if at.revision, at.compacted, err = h.source.Revision(ctx, leader != 0); err != nil && ctx.Err() == nil {
		at.revision, at.compacted, err = h.source.Revision(ctx, false)
	}
	return at, err
}

// syncPosition reads the store's position, and makes the hub advance at least that far.
func (h *Hub) syncPosition(ctx context.Context) (position, error) {
	at, err := h.readPosition(ctx)
	if err != nil {
		return at, err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if at.revision > h.newest {
		h.newest = at.revision
		h.interrupt()
	}
	return at, nil
}

func (h *Hub) run(ctx context.Context) {
	for ctx.Err() == nil {
		h.awaitWork(ctx)
		h.admit(ctx)
		if woken := h.advance(ctx); woken >= manyWatchers {
			wait.Sleep(ctx, min(time.Duration(woken)*pausePerWatcher, maxPause))
		}
	}
}

// awaitWork returns when there may be something to do.
func (h *Hub) awaitWork(ctx context.Context) {
	ctx, interrupt := context.WithCancel(ctx)
	defer interrupt()
	h.mu.Lock()
	revision, idle := h.revision, h.synced.count == 0
	busy := len(h.joining) > 0 || !idle && h.revision < h.newest
	h.interrupt = interrupt
	h.mu.Unlock()
	switch {
	case busy:
	case idle:
		<-ctx.Done()
	default:
		newest, err := h.source.WaitRevision(ctx, revision)
		if err != nil {
			wait.Sleep(ctx, retryDelay)
			return
		}
		h.mu.Lock()
		h.newest = max(h.newest, newest)
		h.mu.Unlock()
	}
}

// admit replays the joining watchers up to the hub's revision and makes them
// synced. That revision cannot change meanwhile, since advance runs on this goroutine.
func (h *Hub) admit(ctx context.Context) {
	h.mu.Lock()
	joiners := h.joining
	if len(joiners) == 0 {
		h.mu.Unlock()
		return
	}
	h.joining = nil
	if h.synced.count == 0 {
		h.revision = h.newest
	}
	revision := h.revision
	lagging := bySpan(joiners, revision)
	h.mu.Unlock()

	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	for _, watchers := range lagging {
		_ = h.replay(ctx, watchers, revision, 0) // After an error they become unsynced below, and catchUp tries again.
	}

	h.mu.Lock()
	defer h.mu.Unlock()
	for _, w := range joiners {
		switch {
		case w.phase != joining:
		case w.through >= revision:
			h.move(w, synced)
		default:
			h.move(w, unsynced)
		}
	}
	h.wakeProgressRequests()
}

// advance reads the next changes and queues them for the synced watchers. It returns
// how many watchers got any, or zero if more changes are waiting to be read.
func (h *Hub) advance(ctx context.Context) (woken int) {
	h.mu.Lock()
	after, newest, prevKV := h.revision, h.newest, h.synced.wantPrevKV > 0
	cover := h.synced.currentCover(h.source)
	h.mu.Unlock()
	if len(cover) == 0 || after >= newest {
		return 0
	}

	through := newest
	var parts [][]*wire.Change
	var unreadable []span
	for _, s := range cover {
		ctx, cancel := context.WithTimeout(ctx, readTimeout)
		part, err := h.source.Changes(ctx, changesRequest(s, after, through, prevKV, h.options.Memory))
		cancel()
		if err != nil {
			unreadable = append(unreadable, s)
			continue
		}
		parts, through = append(parts, part.Changes), part.Through
	}

	h.mu.Lock()
	defer h.mu.Unlock()
	for _, s := range unreadable {
		h.unsyncOverlapping(s)
	}
	for _, part := range parts {
		woken += h.fanOut(part, through)
	}
	h.revision = through
	h.wakeProgressRequests()
	if through < newest {
		return 0
	}
	return woken
}

func changesRequest(s span, after, through int64, prevKV bool, maxRevision int) *wire.ChangesRequest {
	return &wire.ChangesRequest{
		Start: []byte(s.start), End: []byte(s.end),
		After: after, Through: through, MaxBytes: readBytes, MaxRevisionBytes: int64(maxRevision), PrevKv: prevKV,
	}
}

// unsyncOverlapping makes the watchers of an unreadable span unsynced, so that
// their streams retry the read and the hub can go on with the others.
func (h *Hub) unsyncOverlapping(s span) {
	for _, g := range h.synced.index.groups {
		if g.span.overlaps(s) {
			for w := range g.watchers {
				w.stream.unreadable = true
				h.move(w, unsynced)
			}
		}
	}
	h.synced.invalidateCover()
}

// fanOut queues the changes up to a revision for the synced watchers of their keys.
func (h *Hub) fanOut(changes []*wire.Change, through int64) (woken int) {
	var touched []*group
	for _, c := range changes {
		if c.Kv.ModRevision > through {
			break
		}
		var shared *change
		h.synced.index.stab(c.Kv.Key, func(g *group) {
			if shared == nil {
				shared = newChange(c)
			}
			if len(g.matched.changes) == 0 {
				touched = append(touched, g)
			}
			g.matched.add(shared)
		})
	}
	for _, g := range touched {
		matched := new(g.matched)
		matched.id, g.matched = h.memory.nextChunkID(), chunk{}
		woken += len(g.watchers)
		for w := range g.watchers {
			if w.stream.memory.hasRoomFor(matched) {
				w.stream.enqueue(w, matched)
			} else {
				h.move(w, unsynced)
			}
		}
	}
	return woken
}

// queuedThrough returns the revision up to which w's changes are sent or pending.
func (h *Hub) queuedThrough(w *watcher) int64 {
	if w.phase == synced {
		return max(w.through, h.revision)
	}
	return w.through
}

// move changes w's phase, and wakes the goroutine that serves the new one.
func (h *Hub) move(w *watcher, to phase) {
	w.through = h.queuedThrough(w)
	if w.phase == synced {
		h.synced.remove(w)
	}
	delete(w.stream.unsynced, w)
	w.phase = to
	switch to {
	case unsynced:
		w.stream.unsynced[w] = struct{}{}
		w.stream.mayCatchUp.Ring()
	case joining:
		h.joining = append(h.joining, w)
		h.interrupt()
	case synced:
		h.synced.add(w)
	}
}

func (h *Hub) wakeProgressRequests() {
	for s := range h.wantProgress {
		s.maySend.Ring()
	}
}
