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

// Sender is the transport's end of a stream.
type Sender interface {
	// Send may block indefinitely, and must not keep the reply.
	Send(*Reply) error
	// ReserveMessage sets aside about that much memory for the next reply, if it can without waiting.
	ReserveMessage(bytes int64) bool
	// AwaitMessage is ReserveMessage, but waits for the memory.
	AwaitMessage(ctx context.Context, bytes int64) error
}

// sendLoop is the state of the goroutine that writes a stream's replies to its client.
type sendLoop struct {
	stream *Stream
	sender Sender
	batch  batch
}

// Run sends the stream's replies until ctx ends or a send fails, and then closes the stream.
func (s *Stream) Run(ctx context.Context, sender Sender) error {
	defer s.close()
	var reader sync.WaitGroup
	defer reader.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	reader.Go(func() { s.catchUp(ctx) })

	ticker := time.NewTicker(s.hub.options.ProgressInterval)
	defer ticker.Stop()
	loop := sendLoop{stream: s, sender: sender}
	for {
		periodic := false
		select {
		case <-s.maySend:
		case <-ticker.C:
			periodic = true
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		if err := loop.sendPending(ctx, periodic); err != nil {
			return err
		}
	}
}

// sendPending sends what is pending now, a batch at a time.
func (l *sendLoop) sendPending(ctx context.Context, periodic bool) error {
	s, h, b := l.stream, l.stream.hub, &l.batch
	for first, more := true, true; more; first = false {
		var acks []Reply
		h.mu.Lock()
		if failure := s.failure; first && failure != nil {
			h.mu.Unlock()
			return l.end(ctx, failure, nil)
		}
		if first {
			acks, s.acks = s.acks, nil
			s.collect(periodic)
		}
		// Take no events while there are acks to send. That send may block, and the hub can free events only in the outbox.
		more = len(acks) > 0 || s.fill(b, l.sender)
		if b.memory > batchMemory {
			s.memory.replyBytes, b.replies[0].stream = b.memory, s
			s.memory.charge(b.memory)
		}
		if s.senderFull = b.blockedBytes > 0; s.senderFull && h.memory.readsWaiting > 0 && !s.outbox.inRevision {
			// This stream must wait for its sender, so give up its queued events to the streams that wait for memory.
			s.rewind()
		}
		anyUnsynced := len(s.unsynced) > 0
		s.sendingSince.Store(int64(h.age()))
		h.mu.Unlock()
		if anyUnsynced {
			s.mayCatchUp.Ring()
		}
		if err := l.sendAcks(ctx, acks); err != nil {
			return err
		}
		if err := l.sendBatch(ctx, b.replies); err != nil {
			return err
		}
		if b.blockedBytes > 0 {
			if err := l.sender.AwaitMessage(ctx, int64(b.blockedBytes)); err != nil {
				return err
			}
		}
		*b = batch{replies: emptied(b.replies), events: emptied(b.events)}
		// Wake catchUp, which pauses while a send is stalled.
		if since := time.Duration(s.sendingSince.Swap(0)); anyUnsynced || h.age()-since >= stallTime {
			s.mayCatchUp.Ring()
		}
	}
	return nil
}

// sendingFor returns how long the stream has been sending its current batch, or zero if it is not sending.
func (s *Stream) sendingFor() time.Duration {
	// Read the clock before sendingSince. Any stall reported here is then also seen by sendPending, which wakes catchUp after it.
	if now, since := s.hub.age(), s.sendingSince.Load(); since != 0 {
		return now - time.Duration(since)
	}
	return 0
}

func (l *sendLoop) sendAcks(ctx context.Context, acks []Reply) error {
	for i := range acks {
		if w := acks[i].watcher; w != nil {
			// Wait until other nodes hold history for this node, so that a compaction after the ack cannot overtake the watcher.
			l.stream.hub.hold.await(ctx)
			w.announced = true
		}
		if err := l.sender.Send(&acks[i]); err != nil {
			return err
		}
		<-l.stream.ackSlots
	}
	return nil
}

func (l *sendLoop) sendBatch(ctx context.Context, replies []Reply) error {
	for i := range replies {
		reply := &replies[i]
		w := reply.watcher
		// Check permission before sending events. Later fragments are exempt: their whole revision was read before the first was checked.
		if len(reply.Events) > 0 && !reply.continues && !w.denied {
			switch denial := w.check(ctx); {
			case denial == nil:
			case ctx.Err() != nil:
				return context.Cause(ctx)
			case l.stream.client.ClientV3:
				return l.end(ctx, reconnect{denial}, replies[i:])
			default:
				if err := l.cancelDenied(w, denial); err != nil {
					return err
				}
			}
		}
		if w != nil && w.denied {
			reply.Release()
			continue
		}
		if reply.Cause != nil && l.stream.client.ClientV3 {
			return l.endFor(ctx, reply, replies[i+1:])
		}
		l.noteSent(reply)
		if err := l.sender.Send(reply); err != nil {
			return err
		}
		reply.Release()
	}
	return nil
}

// check calls w's permit, and retries while that is unavailable, so that a failover cancels no watcher.
func (w *watcher) check(ctx context.Context) error {
	for {
		if err := w.permit(ctx); status.Code(err) != codes.Unavailable || !wait.Sleep(ctx, retryDelay) {
			return err
		}
	}
}

// cancelDenied cancels w, which has lost its permission. It tells the client, unless the client has already cancelled w.
func (l *sendLoop) cancelDenied(w *watcher, denial error) error {
	s := l.stream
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
	return l.sender.Send(&Reply{ID: w.id, Canceled: true, CancelReason: denial.Error(), Cause: denial})
}

// Release says that Events is no longer needed. A Sender that may block calls it as soon as it has
// copied the events, so that a stalled client keeps only the copy in memory.
func (r *Reply) Release() {
	clear(r.Events)
	r.Events = nil
	if s := r.stream; s != nil {
		s.hub.mu.Lock()
		defer s.hub.mu.Unlock()
		s.memory.releaseReply()
		r.stream = nil
	}
}
