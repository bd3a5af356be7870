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

// noID is the watch ID of a refusal, and of a progress reply to all watchers.
const noID = -1

// maxAcks is how many requests may wait for their reply to be sent.
const maxAcks = 256

// These texts are etcd's, and some clients match them.
const (
	reasonEmptyRange  = "mvcc: watcher range is empty"
	reasonDuplicateID = "mvcc: duplicate watch ID provided on the WatchStream"
)

const reasonNoMemory = "flotilla: this connection's watches have used their share of the node's memory; cancel some, or use another node"

// Client describes the client of a stream.
type Client struct {
	// RequireLeader cancels the watchers of a range that stays unreadable, rather than leave them silent.
	RequireLeader bool
	// ClientV3 marks etcd's Go client, which ignores why a running watcher is cancelled. See reconnect.go.
	ClientV3 bool
}

// Authorizer checks the caller's permission for a new watcher.
type Authorizer interface {
	PermitWatch(ctx context.Context, key, rangeEnd []byte) (Permit, error)
}

// Reply is one message to the client.
type Reply struct {
	ID int64
	// Revision is for the header. It is zero when the server cancels a watcher.
	Revision int64
	// Events is valid only until Sender.Send returns, or calls Release.
	Events          []*Event
	Fragment        bool
	Created         bool
	Canceled        bool
	CompactRevision int64
	CancelReason    string
	// Cause is the error behind the reason, if there is one.
	Cause error

	watcher *watcher
	// continues says that the previous reply was a fragment, whose revision this one goes on with.
	continues bool
	// stream is set if the reply is so large that it was charged to that stream's memory. Release frees the charge.
	stream *Stream
}

// Stream is the watchers that share one ordered channel to a client. One
// goroutine makes requests while another is in Run.
type Stream struct {
	hub    *Hub
	client Client
	// ackSlots has an element for each request whose ack has not been sent.
	ackSlots   chan struct{}
	maySend    wait.Bell
	mayCatchUp wait.Bell
	// sendingSince is the hub's age when the batch that is being sent began, or zero.
	sendingSince atomic.Int64

	// Hub.mu guards the rest.
	closed bool
	// failure is the error that Run is to return.
	failure error
	// authorized is set once a Create has passed the permission check.
	authorized bool
	// unreadable says that the last read of history for some watcher failed.
	unreadable bool
	// senderFull says that the next reply waits for the Sender's memory, so reading ahead is of no use.
	senderFull bool
	watchers   map[int64]*watcher
	nextID     int64
	unsynced   map[*watcher]struct{}
	// acks are the replies to Create and Cancel. They are sent before pending events.
	acks []Reply
	// ready lists the watchers that have something to send.
	ready    []*watcher
	outbox   outbox
	progress progress
	memory   account
}

// Open makes a stream on the named connection. It lasts until its Run returns.
func (h *Hub) Open(connection string, client Client) *Stream {
	h.mu.Lock()
	defer h.mu.Unlock()
	s := &Stream{
		hub:        h,
		client:     client,
		ackSlots:   make(chan struct{}, maxAcks),
		maySend:    wait.NewBell(),
		mayCatchUp: wait.NewBell(),
		watchers:   map[int64]*watcher{},
		unsynced:   map[*watcher]struct{}{},
		memory:     h.memory.open(connection),
	}
	h.streams[s] = struct{}{}
	return s
}

func (s *Stream) close() {
	h := s.hub
	h.mu.Lock()
	defer h.mu.Unlock()
	s.closed = true
	for _, w := range s.watchers {
		s.remove(w)
	}
	s.rewind()
	s.memory.close()
	delete(h.wantProgress, s)
	delete(h.streams, s)
	if h.synced.count == 0 {
		h.interrupt()
	}
}

// Create starts a watcher, or queues a refusal. An error means that the whole stream must end.
func (s *Stream) Create(ctx context.Context, r *pb.WatchCreateRequest, auth Authorizer) error {
	at, err := s.beginRequest(ctx)
	if err != nil {
		return err
	}
	if len(r.Key) == 0 {
		r.Key = []byte{0} // The lowest key, as in etcd.
	}
	keys, nonEmpty := spanOf(r.Key, r.RangeEnd)
	// Check after reading the position, so that the check sees every change of permissions acknowledged before the request.
	permit, denial := auth.PermitWatch(ctx, r.Key, r.RangeEnd)

	h := s.hub
	h.mu.Lock()
	defer h.mu.Unlock()
	refusal := Reply{ID: noID, Revision: at.revision, Created: true, Canceled: true}
	switch {
	case s.closed:
		return context.Canceled
	case r.StartRevision < 0:
		refusal.CancelReason = rpctypes.ErrCompacted.Error()
	case needsLogin(denial) && s.authorized && s.client.ClientV3:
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
	case s.memory.connection.watchers >= h.options.MaxPerConnection:
		refusal.CancelReason = fmt.Sprintf("flotilla: this connection already has %d watches", h.options.MaxPerConnection)
	case s.memory.connection.watcherBytes+memoryOf(r) > h.memory.watchers.free():
		refusal.CancelReason = reasonNoMemory
	default:
		s.authorized = true
		if refusal.CancelReason = h.refusals.take(resumption{keys, r.StartRevision, r.PrevKv, s.client}); refusal.CancelReason == "" {
			s.start(r, keys, permit, at)
			return nil
		}
	}
	s.ack(refusal)
	return nil
}

// memoryOf estimates the memory of the watcher that r creates. The keys count twice, since its permit keeps them too.
func memoryOf(r *pb.WatchCreateRequest) int { return watcherMemory + 2*(len(r.Key)+len(r.RangeEnd)) }

func (s *Stream) start(r *pb.WatchCreateRequest, keys span, permit Permit, at position) {
	w := &watcher{
		id: r.WatchId, stream: s, span: keys, permit: permit,
		start: r.StartRevision, compacted: at.compacted, through: at.revision,
		created: at.revision, resume: cmp.Or(r.StartRevision, at.revision), memory: memoryOf(r),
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
	s.memory.countWatcher(w, +1)
	s.hub.hold.watcherAdded.Ring()
	s.progress.raiseFloor(at.revision)
	s.ack(Reply{ID: w.id, Revision: at.revision, Created: true, watcher: w})
	switch {
	case w.start == 0 || w.start > at.revision:
		s.hub.move(w, joining)
	case w.start < at.compacted:
		s.queueCancellation(w, Reply{CompactRevision: at.compacted})
	default:
		w.through = w.start - 1
		s.hub.move(w, unsynced)
	}
}

// Cancel ends a watcher. An unknown ID gets no reply.
func (s *Stream) Cancel(ctx context.Context, id int64) error {
	at, err := s.beginRequest(ctx)
	if err != nil {
		return err
	}
	s.hub.mu.Lock()
	defer s.hub.mu.Unlock()
	w := s.watchers[id]
	if w == nil {
		<-s.ackSlots
		return nil
	}
	w.cancelled = true
	s.remove(w)
	s.ack(Reply{ID: id, Revision: at.revision, Canceled: true})
	return nil
}

// beginRequest waits until fewer than maxAcks acks are unsent, takes a slot for one more, and returns the store's position.
func (s *Stream) beginRequest(ctx context.Context) (position, error) {
	select {
	case s.ackSlots <- struct{}{}:
		return s.hub.syncPosition(ctx)
	case <-ctx.Done():
		return position{}, ctx.Err()
	}
}

// The methods below need Hub.mu.

// fail makes Run end the stream.
func (s *Stream) fail(why error) {
	s.failure = why
	s.maySend.Ring()
}

func (s *Stream) ack(r Reply) {
	s.acks = append(s.acks, r)
	s.maySend.Ring()
}

// enqueue adds to w's pending changes the part of k that is new to it.
func (s *Stream) enqueue(w *watcher, k *chunk) {
	changes := k.after(s.hub.queuedThrough(w))
	if len(changes) == 0 {
		return
	}
	s.memory.hold(k)
	s.progress.raiseFloor(changes[len(changes)-1].revision())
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

// queueCancellation cancels w once what is pending for it has been sent.
func (s *Stream) queueCancellation(w *watcher, why Reply) {
	why.ID, why.Canceled, why.watcher = w.id, true, w
	w.cancellation = &why
	s.hub.move(w, ended)
	s.markReady(w)
}

// remove forgets w and whatever is pending for it.
func (s *Stream) remove(w *watcher) {
	s.hub.move(w, ended)
	w.pending, w.cancellation = nil, nil
	delete(s.watchers, w.id)
	s.memory.countWatcher(w, -1)
}
