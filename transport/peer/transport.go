package peer

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	pingInterval = 200 * time.Millisecond
	// A store is down after silentPings intervals without an envelope from it, and its
	// connection is dialled again after deadPings.
	silentPings = 8
	deadPings   = 20

	minRedial = 20 * time.Millisecond
	maxRedial = 500 * time.Millisecond
)

// transport runs the streams that carry Raft messages, one each way for each link, and decides which links are up.
type transport struct {
	opts       Options
	disk       Disk
	raft       Raft
	registry   *registry
	handshaker *handshaker
	// changed is raised when a link comes up or goes down.
	changed wait.Signal
	// announcedWindow is the largest write window that any peer may still be using.
	announcedWindow atomic.Int64
}

// keepConnected reopens a link's outgoing stream until the link is cancelled.
func (t *transport) keepConnected(l *link) {
	pause, reported := minRedial, ""
	for l.ctx.Err() == nil {
		address := l.peer().Address
		err := t.connect(l, address)
		l.refusal.Store(refusalOf(l.store, err))
		if err == nil {
			pause, reported = minRedial, ""
		} else if l.ctx.Err() == nil && err.Error() != reported {
			reported = err.Error()
			t.opts.Log.Warn("cannot reach peer", "name", l.peer().Name, "address", address, "error", err)
		}
		wait.AtMost(l.ctx, pause, l.redial)
		pause = min(2*pause, maxRedial)
	}
}

// refusalOf turns an error from connect into a Refusal, if it shows that a node answers at the store's address. Otherwise it returns nil.
func refusalOf(store wire.StoreID, err error) *wire.Refusal {
	failure := status.Convert(err)
	if !isIncompatible(err) && failure.Code() != codes.FailedPrecondition && failure.Code() != codes.PermissionDenied {
		return nil
	}
	return &wire.Refusal{StoreId: uint64(store), Reason: failure.Message(), MayServe: isIncompatible(err)}
}

// connect opens a session and sends until it ends. It returns an error only if no session was opened.
func (t *transport) connect(l *link, address string) error {
	c, err := dial(t.opts, address)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(l.ctx)
	var reader sync.WaitGroup
	defer func() {
		cancel()
		l.session.Store(nil)
		t.updateUp(l)
		_ = c.Close() // It fails only if closed twice.
		reader.Wait()
	}()

	timeout := time.AfterFunc(handshakeTimeout, cancel)
	defer timeout.Stop()
	stream, err := t.handshaker.initiate(ctx, c, l.store)
	if err != nil {
		return c.explain(ctx, err)
	}
	timeout.Stop()
	reader.Go(func() {
		_, _ = stream.Recv() // The callee sends nothing more, so this returns when the stream ends.
		cancel()
	})
	l.silence.Store(min(l.silence.Load(), silentPings))
	caller := encodeCaller(wire.ClusterID(t.disk.Identity().ClusterId), t.registry.self, l.store)
	l.session.Store(&session{ClientConn: c.ClientConn, caller: caller, end: cancel})
	t.updateUp(l)
	for {
		messages := l.queue.pop()
		// The sequence is read after the messages, so that it covers every write that they acknowledge.
		envelope := &wire.Envelope{Sequence: t.disk.Sequence(), Messages: messages}
		envelope.Full, envelope.WriteWindow = t.opts.Room()
		t.announceWindow(envelope.WriteWindow)
		if stream.Send(envelope) != nil || !wait.For(ctx, l.queue.ready) {
			return nil
		}
	}
}

// announceWindow makes every link send at once when this node's write window has shrunk by a quarter. A follower
// otherwise sends only to its leader, so other nodes could fill its disk before the next ping told them (K2).
func (t *transport) announceWindow(window int64) {
	if old := t.announcedWindow.Load(); window > old {
		t.announcedWindow.Store(window)
	} else if window < old-old/4 && t.announcedWindow.CompareAndSwap(old, window) {
		for _, l := range t.registry.all() {
			l.queue.ready.Ring()
		}
	}
}

// Link serves an incoming stream.
func (t *transport) Link(stream wire.Meeting_LinkServer) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	l, err := t.handshaker.respond(stream, first.Handshake)
	if l == nil || err != nil {
		return err
	}
	envelope, err := stream.Recv()
	if err != nil {
		return err
	}
	// The second envelope shows that the peer has passed its own rollback check. Only now can its position be trusted.
	number := l.beginIncoming(first.Handshake.Self)
	t.registry.unsaved.Ring()
	for ; l.noteSequence(number, envelope.GetSequence()) && l.ctx.Err() == nil; envelope, err = stream.Recv() {
		if err != nil {
			l.silence.Store(silentPings)
			t.updateUp(l)
			t.raft.PeerClosed(l.store)
			return err
		}
		l.full.Store(envelope.Full)
		l.window.Store(envelope.WriteWindow)
		if l.silence.Swap(0) >= silentPings {
			t.updateUp(l)
		}
		if len(envelope.Messages) > 0 {
			t.raft.Receive(l.store, envelope.Messages)
		}
	}
	return errors.New("link is no longer in use")
}

// updateUp recomputes whether a link is up, and announces a change.
func (t *transport) updateUp(l *link) {
	l.mu.Lock()
	up := l.session.Load() != nil && l.silence.Load() < silentPings
	changed, name := l.up.Swap(up) != up, l.known.Name
	l.mu.Unlock()
	if !changed {
		return
	}
	t.changed.Raise()
	t.raft.PeerChanged(l.store)
	t.registry.unsaved.Ring()
	if up {
		t.opts.Log.Info("peer is up", "name", name, "store", l.store)
	} else if t.registry.ctx.Err() == nil {
		t.opts.Log.Warn("peer is down", "name", name, "store", l.store)
	}
}

// ping pings every peer and counts its silence, until ctx ends. It counts ticks
// instead of time, so that a pause of this process does not mark the others down.
func (t *transport) ping(ctx context.Context) {
	for wait.Sleep(ctx, pingInterval) {
		for _, l := range t.registry.all() {
			l.queue.ready.Ring()
			silence := l.silence.Add(1)
			if silence == silentPings {
				t.updateUp(l)
			}
			if s := l.session.Load(); s != nil && silence >= deadPings {
				s.end()
			}
		}
	}
}
