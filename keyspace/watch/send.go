package watch

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/wait"
)

var errStalled = status.Error(codes.Unavailable, "flotilla: the client stopped reading in the middle of a revision, and the node needed the memory; watch again")

// Room is the memory in which the transport keeps replies until the client has read them.
type Room interface {
	// Reserve sets about so many bytes aside for the next reply, if it can at once.
	Reserve(bytes int) bool
	// Await waits until it has done so.
	Await(ctx context.Context, bytes int) error
}

// Run sends the stream's replies until ctx ends or send fails, and then closes
// the stream. send may block for as long as it likes, and must not keep the reply.
// room is nil if send keeps no copy.
func (s *Stream) Run(ctx context.Context, room Room, send func(*Reply) error) error {
	defer s.close()
	var reader sync.WaitGroup
	defer reader.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	reader.Go(func() { s.catchUp(ctx) })

	ticker := time.NewTicker(s.hub.options.ProgressInterval)
	defer ticker.Stop()
	b := batch{room: room}
	for {
		periodic := false
		select {
		case <-s.maySend:
		case <-ticker.C:
			periodic = true
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		if err := s.sendPending(ctx, &b, periodic, send); err != nil {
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
	s.rewind()
	s.charge(-s.replyMemory)
	delete(h.awaiting, s)
	delete(h.streams, s)
	if s.connection.streams--; s.connection.streams == 0 {
		delete(h.connections, s.connection.name)
	}
	h.stats.Streams--
	if h.stats.Live == 0 {
		h.interrupt()
	}
}

// sendPending sends what is pending now, a batch at a time.
func (s *Stream) sendPending(ctx context.Context, b *batch, periodic bool, send func(*Reply) error) error {
	h := s.hub
	for first, more := true, true; more; first = false {
		var answers []Reply
		h.mu.Lock()
		if first && s.failure != nil {
			failure := s.failure
			h.mu.Unlock()
			return s.end(ctx, failure, nil, send)
		}
		if first {
			answers, s.answers = s.answers, nil
			s.collect(periodic)
		}
		// Events stay in the outbox while answers are sent, which may block.
		more = len(answers) > 0 || s.fill(b)
		if b.memory > batchMemory {
			s.replyMemory, b.replies[0].stream = b.memory, s
			s.charge(b.memory)
		}
		if s.lacksRoom = b.lacks > 0; s.lacksRoom && h.readsWaiting > 0 && !s.outbox.inRevision {
			// Other streams can use the memory while this one waits.
			s.rewind()
		}
		behind := len(s.behind) > 0
		s.sendingSince.Store(int64(h.age()))
		h.mu.Unlock()
		if behind {
			s.mayCatchUp.Ring()
		}
		if err := s.sendAnswers(ctx, answers, send); err != nil {
			return err
		}
		if err := s.sendBatch(ctx, b.replies, send); err != nil {
			return err
		}
		if b.lacks > 0 {
			if err := b.room.Await(ctx, b.lacks); err != nil {
				return err
			}
		}
		*b = batch{room: b.room, replies: emptied(b.replies), events: emptied(b.events)}
		// catchUp waits for a stall to end.
		if since := time.Duration(s.sendingSince.Swap(0)); behind || h.age()-since >= stallTime {
			s.mayCatchUp.Ring()
		}
	}
	return nil
}

// sendingFor returns how long the current batch has taken.
func (s *Stream) sendingFor() time.Duration {
	// In this order, a stall that is seen here is also seen at its end.
	if now, since := s.hub.age(), s.sendingSince.Load(); since != 0 {
		return now - time.Duration(since)
	}
	return 0
}

func (s *Stream) sendAnswers(ctx context.Context, answers []Reply, send func(*Reply) error) error {
	for i := range answers {
		if w := answers[i].watcher; w != nil {
			s.hub.awaitHold(ctx)
			w.announced = true
		}
		if err := send(&answers[i]); err != nil {
			return err
		}
		<-s.answerSlots
	}
	return nil
}

func (s *Stream) sendBatch(ctx context.Context, replies []Reply, send func(*Reply) error) error {
	for i := range replies {
		reply := &replies[i]
		w := reply.watcher
		// The check for a revision's first fragment came after all of it was read.
		if len(reply.Events) > 0 && !reply.continues && !w.denied {
			switch denial := w.check(ctx); {
			case denial == nil:
			case ctx.Err() != nil:
				return context.Cause(ctx)
			case s.client.ReadsOnlyRefusals:
				return s.end(ctx, reconnect{denial}, replies[i:], send)
			default:
				if err := s.expel(w, denial, send); err != nil {
					return err
				}
			}
		}
		if w != nil && w.denied {
			reply.Release()
			continue
		}
		if reply.Cause != nil && s.client.ReadsOnlyRefusals {
			return s.endFor(ctx, reply, replies[i+1:], send)
		}
		s.noteSent(reply)
		if err := send(reply); err != nil {
			return err
		}
		reply.Release()
	}
	return nil
}

// check asks w's permit until it has an answer: a failover cancels no watcher.
func (w *watcher) check(ctx context.Context) error {
	for {
		if err := w.permit(ctx); status.Code(err) != codes.Unavailable || !wait.Sleep(ctx, retryDelay) {
			return err
		}
	}
}

// expel cancels w in place of its next events.
func (s *Stream) expel(w *watcher, denial error, send func(*Reply) error) error {
	w.denied = true
	s.hub.mu.Lock()
	if s.watchers[w.id] == w {
		s.remove(w)
	}
	cancelled := w.cancelled
	s.hub.mu.Unlock()
	if cancelled {
		return nil
	}
	return send(&Reply{ID: w.id, Canceled: true, CancelReason: denial.Error(), Cause: denial})
}

// Release says that Events is no longer needed. A send function that may block
// calls it once it has copied them, so that a stalled client holds only the copy.
func (r *Reply) Release() {
	clear(r.Events)
	r.Events = nil
	if s := r.stream; s != nil {
		s.hub.mu.Lock()
		defer s.hub.mu.Unlock()
		s.charge(-s.replyMemory)
		r.stream, s.replyMemory = nil, 0
	}
}
