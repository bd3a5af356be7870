// Package watch delivers the store's changes to watchers.
//
// It only reads history, and has no hook in applying, so writes never wait for
// it and splits, merges and snapshots are nothing special. One hub per node
// follows the store's revision, reads each change once, and hands it to the
// live watchers of its key. A watcher that starts in the past, or whose client
// reads slowly, is behind: it holds only a revision, and reads history for
// itself until it can join again.
//
// Rule R5: a watcher gets each event once, in revision order, a revision
// whole, and no event or progress reply names a revision up to which something
// is still to come. One mutex, the hub's, guards all state; nobody reads or
// sends while holding it.
package watch

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// readBytes is about how much history one read returns.
	readBytes = 1 << 20
	// hubPatience is how long one range may hold up the watchers of the others.
	hubPatience = time.Second
	retryDelay  = 100 * time.Millisecond

	// A message costs far more than one more event in it. So after waking a
	// crowd of watchers, the hub lets changes gather before it does so again.
	crowd          = 64
	restPerWatcher = 10 * time.Microsecond
	maxRest        = 3 * time.Millisecond
)

// Position is where the store's history ends and begins.
type Position struct {
	Revision  int64
	Compacted int64
}

// Source is the store, seen as one history.
type Source interface {
	// Position is linearizable while the store has a leader.
	Position(ctx context.Context) (Position, error)
	// WaitRevision returns the store's revision once it is above revision.
	WaitRevision(ctx context.Context, revision int64) (int64, error)
	// Changes covers at least one revision, or fails; with
	// rpctypes.ErrGRPCCompacted if that part of history is gone. If the first
	// revision asked for has lost a value the code is DataLoss, and if it is
	// past the request's limit the error is statemachine.ErrRevisionTooLarge.
	Changes(ctx context.Context, request *wire.ChangesRequest) (*wire.Changes, error)
	// HoldHistory asks that the changes after a revision outlast a compaction,
	// for a while. It replaces the last such request.
	HoldHistory(ctx context.Context, after int64)
	// RangeStarts lists, in order, the keys at which ranges are thought to start.
	RangeStarts() []string
}

// Options are a hub's settings.
type Options struct {
	// ProgressInterval is how often quiet watchers that asked for it are told the revision.
	ProgressInterval time.Duration
	// MaxPerConnection limits the watchers of the streams of one connection.
	MaxPerConnection int
	// Memory is the bytes for watchers and their events, half for each. No
	// revision whose events take more than all of it can be watched.
	Memory int
}

// Hub serves all the watchers of one node.
type Hub struct {
	source  Source
	options Options
	stop    context.CancelFunc
	tasks   sync.WaitGroup
	started time.Time

	// watched rings for a new watcher. held is raised when holding becomes true:
	// the other nodes know that this one has watchers.
	watched wait.Bell
	held    wait.Signal
	holding atomic.Bool

	mu sync.Mutex
	// revision: live watchers have been given every change up to it.
	revision int64
	// newest is the highest revision that the store is known to have reached.
	newest  int64
	live    index
	joining []*watcher
	// interrupt ends the hub's wait for the next revision.
	interrupt context.CancelFunc
	// cover is what the hub reads: at least the spans in live, once added is folded in.
	cover      []span
	added      []span
	staleSpans int // left live since cover was last built afresh
	wantPrevKV int // live watchers that do
	// awaiting holds the streams with an unanswered progress request.
	awaiting    map[*Stream]struct{}
	streams     map[*Stream]struct{}
	connections map[string]*connection
	refusals    refusals
	stats       Stats

	watchers, events pool
	lastRun          runID
	// freed wakes one of the readsWaiting for memory.
	freed        wait.Bell
	readsWaiting int
	reclaimed    time.Time
}

// Stats counts what a hub serves.
type Stats struct {
	Streams  int
	Watchers int
	// Live watchers are up to date. The others are reading history.
	Live int
}

// NewHub starts a hub. It reads nothing while nobody watches.
func NewHub(source Source, options Options) *Hub {
	ctx, stop := context.WithCancel(context.Background())
	h := &Hub{
		source:      source,
		options:     options,
		stop:        stop,
		started:     time.Now(),
		watched:     wait.NewBell(),
		live:        index{groups: map[span]*group{}},
		interrupt:   func() {},
		awaiting:    map[*Stream]struct{}{},
		streams:     map[*Stream]struct{}{},
		connections: map[string]*connection{},
		refusals:    refusals{},
		watchers:    pool{limit: options.Memory / 2},
		events:      pool{limit: options.Memory / 2},
		freed:       wait.NewBell(),
	}
	h.tasks.Go(func() { h.run(ctx) })
	h.tasks.Go(func() { h.holdHistory(ctx) })
	return h
}

// Close stops the hub. Streams end with their own contexts.
func (h *Hub) Close() {
	h.stop()
	h.tasks.Wait()
}

// age is a clock that is never zero, and fits an atomic.
func (h *Hub) age() time.Duration { return time.Since(h.started) + 1 }

// Stats returns the current counts.
func (h *Hub) Stats() Stats {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.stats
}

func (h *Hub) run(ctx context.Context) {
	for ctx.Err() == nil {
		h.awaitWork(ctx)
		h.admit(ctx)
		if woken := h.advance(ctx); woken >= crowd {
			wait.Sleep(ctx, min(time.Duration(woken)*restPerWatcher, maxRest))
		}
	}
}

// awaitWork returns when there may be something to do.
func (h *Hub) awaitWork(ctx context.Context) {
	ctx, interrupt := context.WithCancel(ctx)
	defer interrupt()
	h.mu.Lock()
	revision, idle := h.revision, h.stats.Live == 0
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

// admit brings the joining watchers up to the hub's revision, which cannot
// move meanwhile, and makes them live.
func (h *Hub) admit(ctx context.Context) {
	h.mu.Lock()
	joiners := h.joining
	h.joining = nil
	if h.stats.Live == 0 && len(joiners) > 0 {
		h.revision = h.newest
	}
	revision := h.revision
	short := bySpan(joiners, revision)
	h.mu.Unlock()
	if len(joiners) == 0 {
		return
	}

	ctx, cancel := context.WithTimeout(ctx, hubPatience)
	defer cancel()
	for _, watchers := range short {
		_ = h.replay(ctx, watchers, revision, 0) // they fall behind, and meet the error again by themselves
	}

	h.mu.Lock()
	defer h.mu.Unlock()
	for _, w := range joiners {
		switch {
		case w.phase != joining:
		case w.through >= revision:
			h.move(w, live)
		default:
			h.move(w, behind)
		}
	}
	h.wakeAwaiting()
}

// advance reads the next changes and hands them to the live watchers. It
// returns how many got some, or zero if it had to leave changes unread.
func (h *Hub) advance(ctx context.Context) (woken int) {
	h.mu.Lock()
	after, newest, prevKV := h.revision, h.newest, h.wantPrevKV > 0
	cover := h.currentCover()
	h.mu.Unlock()
	if len(cover) == 0 || after >= newest {
		return 0
	}

	through := newest
	var parts [][]*wire.Change
	var unreadable []span
	for _, s := range cover {
		ctx, cancel := context.WithTimeout(ctx, hubPatience)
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
		h.dropOverlapping(s)
	}
	for _, part := range parts {
		woken += h.fanOut(part, through)
	}
	h.revision = through
	h.wakeAwaiting()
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

// currentCover grows the cover at once but shrinks it only now and then, so
// that watchers coming and going cost constant time each.
func (h *Hub) currentCover() []span {
	switch {
	case 2*h.staleSpans >= len(h.live.groups):
		h.cover, h.staleSpans = coverOf(slices.Collect(maps.Keys(h.live.groups)), h.source.RangeStarts()), 0
	case len(h.added) > 0:
		h.cover = coverOf(append(h.added, h.cover...), h.source.RangeStarts())
	}
	h.added = nil
	return h.cover
}

// dropOverlapping leaves the watchers of a span that the hub cannot read to
// their own streams, so that the others go on.
func (h *Hub) dropOverlapping(s span) {
	for _, g := range h.live.groups {
		if g.span.overlaps(s) {
			for w := range g.watchers {
				w.stream.unreadable = true
				h.move(w, behind)
			}
		}
	}
	h.staleSpans = len(h.live.groups)
}

// fanOut delivers the changes of one span of the cover, up to a revision.
func (h *Hub) fanOut(changes []*wire.Change, through int64) (woken int) {
	var touched []*group
	for _, c := range changes {
		if c.Kv.ModRevision > through {
			break
		}
		var shared *change
		h.live.stab(c.Kv.Key, func(g *group) {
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
		h.lastRun++
		matched.id, g.matched = h.lastRun, run{}
		woken += len(g.watchers)
		for w := range g.watchers {
			if w.stream.hasRoomFor(matched) {
				w.stream.enqueue(w, matched)
			} else {
				h.move(w, behind)
			}
		}
	}
	return woken
}

// position returns the revision up to which w's changes are sent or pending.
func (h *Hub) position(w *watcher) int64 {
	if w.phase == live {
		return max(w.through, h.revision)
	}
	return w.through
}

// move changes w's phase, and tells whoever serves the new one.
func (h *Hub) move(w *watcher, to phase) {
	w.through = h.position(w)
	if w.phase == live {
		h.countLive(w, -1)
		if h.live.remove(w) {
			h.staleSpans++
		}
	}
	delete(w.stream.behind, w)
	w.phase = to
	switch to {
	case behind:
		w.stream.behind[w] = struct{}{}
		w.stream.mayCatchUp.Ring()
	case joining:
		h.joining = append(h.joining, w)
		h.interrupt()
	case live:
		h.countLive(w, +1)
		if h.live.add(w) {
			h.added = append(h.added, w.span)
		}
	}
}

func (h *Hub) countLive(w *watcher, delta int) {
	h.stats.Live += delta
	if w.prevKV {
		h.wantPrevKV += delta
	}
}

func (h *Hub) wakeAwaiting() {
	for s := range h.awaiting {
		s.maySend.Ring()
	}
}
