package watch

import (
	"context"
	"fmt"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/internal/wait"
)

// noID stands for no watcher in a refusal, and for all of them in a progress reply.
const noID = -1

const (
	// maxPendingMemory is how much may wait for one client before its watchers fall behind.
	maxPendingMemory = 8 << 20
	// maxAnswers is how many requests may wait for their reply to be sent.
	maxAnswers = 256
)

// etcd's words, which some clients match.
const (
	reasonEmptyRange  = "mvcc: watcher range is empty"
	reasonDuplicateID = "mvcc: duplicate watch ID provided on the WatchStream"
)

// Reply is one message to the client.
type Reply struct {
	ID int64
	// Revision is for the header. It is zero when the server cancels a watcher.
	Revision int64
	// Events is valid only until the send function returns.
	Events          []*Event
	Fragment        bool
	Created         bool
	Canceled        bool
	CompactRevision int64
	CancelReason    string
}

// Stream is the watchers that share one ordered channel to a client. One
// goroutine makes requests while another is in Run.
type Stream struct {
	hub           *Hub
	connection    string
	requireLeader bool
	answerSlots   chan struct{}
	maySend       wait.Bell
	mayCatchUp    wait.Bell

	// The hub's mutex guards the rest.
	closed   bool
	watchers map[int64]*watcher
	nextID   int64
	behind   map[*watcher]struct{}
	// answers are the replies to requests. They are sent before what is pending.
	answers []Reply
	// ready lists the watchers that have something to send.
	ready         []*watcher
	pendingMemory int
	// lastRun is already counted in pendingMemory.
	lastRun *run
	// progressFloor is the least revision that a progress reply to all
	// watchers may name. Clients resume from it, so it must not take any back.
	progressFloor int64
	// progressWanted is the store's revision at the newest progress request.
	progressWanted int64
}

// Open makes a stream, which lasts until its Run returns. With requireLeader,
// watchers of a range that stays unreadable are cancelled, not left silent.
func (h *Hub) Open(connection string, requireLeader bool) *Stream {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.stats.Streams++
	return &Stream{
		hub:           h,
		connection:    connection,
		requireLeader: requireLeader,
		answerSlots:   make(chan struct{}, maxAnswers),
		maySend:       wait.NewBell(),
		mayCatchUp:    wait.NewBell(),
		watchers:      map[int64]*watcher{},
		behind:        map[*watcher]struct{}{},
	}
}

// Create starts a watcher, or answers why not. authorize is called after the
// store's position is read, so it sees every change of permissions that was
// acknowledged before the request. An error is the stream's, not the watcher's.
func (s *Stream) Create(ctx context.Context, r *pb.WatchCreateRequest, authorize func() (Permit, error)) error {
	at, err := s.beginAnswer(ctx)
	if err != nil {
		return err
	}
	keys, nonEmpty := spanOf(r.Key, r.RangeEnd)
	permit, denial := authorize()

	h := s.hub
	h.mu.Lock()
	defer h.mu.Unlock()
	refusal := Reply{ID: noID, Revision: at.Revision, Created: true, Canceled: true}
	switch {
	case s.closed:
		return context.Canceled
	case r.StartRevision < 0:
		refusal.CancelReason = rpctypes.ErrCompacted.Error()
	case denial != nil:
		refusal.CancelReason = denial.Error()
	case !nonEmpty:
		refusal.CancelReason = reasonEmptyRange
	case r.WatchId != 0 && s.watchers[r.WatchId] != nil:
		refusal.CancelReason = reasonDuplicateID
	case r.WatchId == noID:
		refusal.CancelReason = "flotilla: watch ID -1 is reserved"
	case h.perConnection[s.connection] >= h.options.MaxPerConnection:
		refusal.CancelReason = fmt.Sprintf("flotilla: this connection already has %d watches", h.options.MaxPerConnection)
	default:
		s.start(r, keys, permit, at)
		return nil
	}
	s.answer(refusal)
	return nil
}

func (s *Stream) start(r *pb.WatchCreateRequest, keys span, permit Permit, at Position) {
	w := &watcher{
		id: r.WatchId, stream: s, span: keys, permit: permit,
		start: r.StartRevision, compacted: at.Compacted, through: at.Revision,
		prevKV: r.PrevKv, fragment: r.Fragment, notify: r.ProgressNotify,
		noPut:    slices.Contains(r.Filters, pb.WatchCreateRequest_NOPUT),
		noDelete: slices.Contains(r.Filters, pb.WatchCreateRequest_NODELETE),
	}
	if w.id == 0 {
		for s.watchers[s.nextID] != nil {
			s.nextID++
		}
		w.id = s.nextID
		s.nextID++
	}
	s.watchers[w.id] = w
	s.hub.perConnection[s.connection]++
	s.hub.stats.Watchers++
	s.progressFloor = max(s.progressFloor, at.Revision)
	s.answer(Reply{ID: w.id, Revision: at.Revision, Created: true})
	switch {
	case w.start == 0 || w.start > at.Revision:
		s.hub.move(w, joining)
	case w.start < at.Compacted:
		s.bidFarewell(w, Reply{CompactRevision: at.Compacted})
	default:
		w.through = w.start - 1
		s.hub.move(w, behind)
	}
}

// Cancel ends a watcher. An unknown ID gets no reply.
func (s *Stream) Cancel(ctx context.Context, id int64) error {
	at, err := s.beginAnswer(ctx)
	if err != nil {
		return err
	}
	s.hub.mu.Lock()
	defer s.hub.mu.Unlock()
	w := s.watchers[id]
	if w == nil {
		<-s.answerSlots
		return nil
	}
	s.remove(w)
	s.answer(Reply{ID: id, Revision: at.Revision, Canceled: true})
	return nil
}

// RequestProgress asks for one reply to all watchers, which is sent once they
// have everything up to the current revision. As in etcd there is none while
// the stream has no watcher, or one that starts in the future.
func (s *Stream) RequestProgress(ctx context.Context) error {
	at, err := s.hub.locate(ctx)
	if err != nil {
		return err
	}
	s.hub.mu.Lock()
	defer s.hub.mu.Unlock()
	if _, waiting := s.hub.awaiting[s]; !s.closed {
		// A client that asks again and again must not push the answer away.
		if !waiting {
			s.progressFloor = max(s.progressFloor, at.Revision)
		}
		s.progressWanted = at.Revision
		s.hub.awaiting[s] = struct{}{}
		s.maySend.Ring()
	}
	return nil
}

// beginAnswer waits until the client has read enough of its earlier answers.
func (s *Stream) beginAnswer(ctx context.Context) (Position, error) {
	select {
	case s.answerSlots <- struct{}{}:
		return s.hub.locate(ctx)
	case <-ctx.Done():
		return Position{}, ctx.Err()
	}
}

// locate reads the store's position, and has the hub follow at least that far.
func (h *Hub) locate(ctx context.Context) (Position, error) {
	at, err := h.source.Position(ctx)
	if err != nil {
		return at, err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if at.Revision > h.newest {
		h.newest = at.Revision
		h.interrupt()
	}
	return at, nil
}

// The methods below need the hub's mutex.

func (s *Stream) answer(r Reply) {
	s.answers = append(s.answers, r)
	s.maySend.Ring()
}

// hasRoomFor is true for any run while the stream is under its limit: a
// revision is delivered whole, however large.
func (s *Stream) hasRoomFor(r *run) bool {
	return s.pendingMemory < maxPendingMemory || s.lastRun == r
}

// enqueue makes pending the part of r that w has not had.
func (s *Stream) enqueue(w *watcher, r *run) {
	changes := r.after(s.hub.position(w))
	if len(changes) == 0 {
		return
	}
	if s.lastRun != r {
		s.lastRun = r
		s.pendingMemory += r.memory
	}
	const sliceHeader = 24
	s.pendingMemory += sliceHeader
	s.progressFloor = max(s.progressFloor, changes[len(changes)-1].revision())
	w.pending = append(w.pending, changes)
	s.markReady(w)
}

func (s *Stream) markReady(w *watcher) {
	if w.ready {
		return
	}
	w.ready = true
	if s.ready = append(s.ready, w); len(s.ready) == 1 {
		s.maySend.Ring()
	}
}

// bidFarewell cancels w once what is pending for it has been sent.
func (s *Stream) bidFarewell(w *watcher, why Reply) {
	why.ID, why.Canceled = w.id, true
	w.farewell = &why
	s.hub.move(w, ended)
	s.markReady(w)
}

// remove forgets w and whatever is pending for it.
func (s *Stream) remove(w *watcher) {
	h := s.hub
	h.move(w, ended)
	w.pending, w.farewell = nil, nil
	delete(s.watchers, w.id)
	h.stats.Watchers--
	if h.perConnection[s.connection]--; h.perConnection[s.connection] == 0 {
		delete(h.perConnection, s.connection)
	}
}
