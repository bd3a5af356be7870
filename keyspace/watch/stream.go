package watch

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/flotilla-kv/flotilla/internal/wait"
)

// noID stands for no watcher in a refusal, and for all of them in a progress reply.
const noID = -1

// maxAnswers is how many requests may wait for their reply to be sent.
const maxAnswers = 256

// etcd's words, which some clients match.
const (
	reasonEmptyRange  = "mvcc: watcher range is empty"
	reasonDuplicateID = "mvcc: duplicate watch ID provided on the WatchStream"
)

const reasonNoMemory = "flotilla: this connection's watches have used their share of the node's memory; cancel some, or use another node"

// Client is what a stream's client asks for, and what it understands.
type Client struct {
	// RequireLeader cancels the watchers of a range that stays unreadable, rather than leave them silent.
	RequireLeader bool
	// ReadsOnlyRefusals marks etcd's Go client, which ignores why a running watcher is cancelled.
	ReadsOnlyRefusals bool
}

// Reply is one message to the client.
type Reply struct {
	ID int64
	// Revision is for the header. It is zero when the server cancels a watcher.
	Revision int64
	// Events is valid only until the send function returns, or calls Release.
	Events          []*Event
	Fragment        bool
	Created         bool
	Canceled        bool
	CompactRevision int64
	CancelReason    string
	// Cause is the error behind the reason, if there is one.
	Cause error

	watcher *watcher
	// continues says that the reply before was a fragment.
	continues bool
	// stream is set while the reply counts as that stream's replyMemory.
	stream *Stream
}

// Stream is the watchers that share one ordered channel to a client. One
// goroutine makes requests while another is in Run.
type Stream struct {
	hub         *Hub
	connection  *connection
	client      Client
	answerSlots chan struct{}
	maySend     wait.Bell
	mayCatchUp  wait.Bell
	// sendingSince is the hub's age when the batch that is being sent began, or zero.
	sendingSince atomic.Int64

	// The hub's mutex guards the rest.
	closed bool
	// failure is what the stream is to end with.
	failure error
	// permitted says that the stream's credentials have been good.
	permitted bool
	// unreadable says that the last read of history for some watcher failed.
	unreadable bool
	// lacksRoom says that the next reply waits for the transport, so that reading ahead is of no use.
	lacksRoom bool
	watchers  map[int64]*watcher
	nextID    int64
	behind    map[*watcher]struct{}
	// answers are the replies to requests. They are sent before what is pending.
	answers []Reply
	// ready lists the watchers that have something to send.
	ready   []*watcher
	pending holding
	// lastRun is already counted in pending.
	lastRun runID
	outbox  outbox
	// replyMemory is that of a large reply that is being sent.
	replyMemory int
	// progressFloor is the least revision that a progress reply to all
	// watchers may name. Clients resume from it, so it must not take any back.
	progressFloor int64
	// progressWanted is the store's revision at the newest progress request.
	progressWanted int64
}

// Open makes a stream on the named connection. It lasts until its Run returns.
func (h *Hub) Open(name string, client Client) *Stream {
	h.mu.Lock()
	defer h.mu.Unlock()
	c := h.connections[name]
	if c == nil {
		c = &connection{name: name, freed: wait.NewBell()}
		h.connections[name] = c
	}
	c.streams++
	h.stats.Streams++
	s := &Stream{
		hub:         h,
		connection:  c,
		client:      client,
		answerSlots: make(chan struct{}, maxAnswers),
		maySend:     wait.NewBell(),
		mayCatchUp:  wait.NewBell(),
		watchers:    map[int64]*watcher{},
		behind:      map[*watcher]struct{}{},
	}
	h.streams[s] = struct{}{}
	return s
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
	case needsLogin(denial) && s.permitted && s.client.ReadsOnlyRefusals:
		s.fail(reconnect{denial})
		return nil
	case denial != nil:
		refusal.CancelReason, refusal.Cause = denial.Error(), denial
	case !nonEmpty:
		refusal.CancelReason = reasonEmptyRange
	case r.WatchId != 0 && s.watchers[r.WatchId] != nil:
		refusal.CancelReason = reasonDuplicateID
	case r.WatchId == noID:
		refusal.CancelReason = "flotilla: watch ID -1 is reserved"
	case s.connection.watchers >= h.options.MaxPerConnection:
		refusal.CancelReason = fmt.Sprintf("flotilla: this connection already has %d watches", h.options.MaxPerConnection)
	case s.connection.watcherBytes+memoryOf(r) > h.watchers.free():
		refusal.CancelReason = reasonNoMemory
	default:
		s.permitted = true
		if refusal.CancelReason = h.refusals.take(resumption{keys, r.StartRevision, r.PrevKv, s.client}); refusal.CancelReason == "" {
			s.start(r, keys, permit, at)
			return nil
		}
	}
	s.answer(refusal)
	return nil
}

// memoryOf counts the keys twice, since the permit keeps them too.
func memoryOf(r *pb.WatchCreateRequest) int { return watcherMemory + 2*(len(r.Key)+len(r.RangeEnd)) }

func (s *Stream) start(r *pb.WatchCreateRequest, keys span, permit Permit, at Position) {
	w := &watcher{
		id: r.WatchId, stream: s, span: keys, permit: permit,
		start: r.StartRevision, compacted: at.Compacted, through: at.Revision,
		created: at.Revision, resume: cmp.Or(r.StartRevision, at.Revision), memory: memoryOf(r),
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
	s.count(w, +1)
	s.hub.watched.Ring()
	s.progressFloor = max(s.progressFloor, at.Revision)
	s.answer(Reply{ID: w.id, Revision: at.Revision, Created: true, watcher: w})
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
	w.cancelled = true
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

// enqueue makes pending the part of r that w has not had.
func (s *Stream) enqueue(w *watcher, r *run) {
	changes := r.after(s.hub.position(w))
	if len(changes) == 0 {
		return
	}
	s.hold(r)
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
	why.ID, why.Canceled, why.watcher = w.id, true, w
	w.farewell = &why
	s.hub.move(w, ended)
	s.markReady(w)
}

// remove forgets w and whatever is pending for it.
func (s *Stream) remove(w *watcher) {
	s.hub.move(w, ended)
	w.pending, w.farewell = nil, nil
	delete(s.watchers, w.id)
	s.count(w, -1)
}

func (s *Stream) count(w *watcher, delta int) {
	s.hub.stats.Watchers += delta
	s.hub.watchers.used += delta * w.memory
	s.connection.watchers += delta
	s.connection.watcherBytes += delta * w.memory
}
