package peer

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	pingInterval = 200 * time.Millisecond
	// A store is down after silentPings intervals without a word from it, and its
	// connection is dialled anew after deadPings.
	silentPings = 8
	deadPings   = 20

	greetingTimeout = 3 * time.Second
	minRedial       = 20 * time.Millisecond

	maxQueuedMessages = 16384
	maxQueuedBytes    = 128 << 20
	maxEnvelopeBytes  = 4 << 20
)

// link is this store's relation to one other: an outgoing stream that it keeps
// open, and what it has heard on the incoming one.
type link struct {
	network *Network
	store   wire.StoreID
	ctx     context.Context
	cancel  context.CancelFunc
	// redial cuts short the pause between attempts to connect.
	redial wait.Bell
	// wakeUp makes the sender send, if only a ping.
	wakeUp wait.Bell

	session atomic.Pointer[session]
	// refusal is from the last attempt to connect, and nil if that succeeded or got no answer.
	refusal atomic.Pointer[wire.Refusal]
	up      atomic.Bool
	full    atomic.Bool
	window  atomic.Int64
	// silence counts the ping intervals since the store was last heard.
	silence atomic.Int32

	mu sync.Mutex
	// known is replaced, never changed. Its Seen is the witness, but for sequence.
	known    *wire.Peer
	sequence uint64
	// incoming numbers the incoming streams, of which only the newest counts.
	incoming    uint64
	queue       []*wire.RaftMessage
	queuedBytes int
}

// session is one greeted connection.
type session struct {
	*grpc.ClientConn
	caller string
	end    context.CancelFunc
}

func (s *session) Invoke(ctx context.Context, method string, args, reply any, opts ...grpc.CallOption) error {
	return s.ClientConn.Invoke(withCaller(ctx, s.caller), method, args, reply, opts...)
}

func (s *session) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	return s.ClientConn.NewStream(withCaller(ctx, s.caller), desc, method, opts...)
}

// entry returns the link's line in the address book.
func (l *link) entry() *wire.Peer {
	l.mu.Lock()
	defer l.mu.Unlock()
	p := proto.CloneOf(l.known)
	if p.Seen != nil {
		p.Seen.Sequence = l.sequence
	}
	return p
}

func (l *link) enqueue(messages []*wire.RaftMessage) {
	if l.session.Load() == nil {
		return
	}
	size := 0
	for _, m := range messages {
		size += payloadBytes(m)
	}
	l.mu.Lock()
	if len(l.queue) < maxQueuedMessages && l.queuedBytes < maxQueuedBytes {
		l.queue = append(l.queue, messages...)
		l.queuedBytes += size
	}
	l.mu.Unlock()
	l.wakeUp.Ring()
}

// dequeue takes one envelope's worth of messages.
func (l *link) dequeue() []*wire.RaftMessage {
	l.mu.Lock()
	defer l.mu.Unlock()
	count, size := 0, 0
	for ; count < len(l.queue) && size < maxEnvelopeBytes; count++ {
		size += payloadBytes(l.queue[count])
	}
	taken := l.queue[:count:count]
	l.queuedBytes -= size
	if l.queue = l.queue[count:]; len(l.queue) == 0 {
		l.queue = nil
	} else {
		l.wakeUp.Ring()
	}
	return taken
}

func payloadBytes(m *wire.RaftMessage) (size int) {
	for _, e := range m.Message.GetEntries() {
		size += len(e.Data)
	}
	return size
}

// keep reconnects until the link is cancelled.
func (l *link) keep() {
	pause, reported := minRedial, ""
	for l.ctx.Err() == nil {
		address := l.entry().Address
		greeted, err := l.connect(address)
		if greeted {
			pause, reported = minRedial, ""
			l.refusal.Store(nil)
		} else if l.refusal.Store(refusalOf(l.store, err)); l.ctx.Err() == nil && err.Error() != reported {
			reported = err.Error()
			l.network.opts.Log.Warn("cannot reach peer", "name", l.entry().Name, "address", address, "error", err)
		}
		select {
		case <-time.After(pause):
		case <-l.redial:
		case <-l.ctx.Done():
		}
		pause = min(2*pause, maxRedial)
	}
}

// connect runs one session to its end.
func (l *link) connect(address string) (greeted bool, err error) {
	n := l.network
	conn, err := dial(n.opts, address)
	if err != nil {
		return false, err
	}
	ctx, cancel := context.WithCancel(l.ctx)
	var reader sync.WaitGroup
	defer func() {
		cancel()
		l.session.Store(nil)
		l.review()
		_ = conn.Close() // It fails only if closed twice.
		reader.Wait()
	}()

	timeout := time.AfterFunc(greetingTimeout, cancel)
	stream, err := l.greet(ctx, conn)
	if timeout.Stop(); err != nil {
		return false, err
	}
	reader.Go(func() {
		_, _ = stream.Recv() // The callee says nothing more, so this returns when the stream ends.
		cancel()
	})
	l.silence.Store(min(l.silence.Load(), silentPings))
	l.session.Store(&session{ClientConn: conn, caller: n.caller(l.store), end: cancel})
	l.review()
	for {
		messages := l.dequeue()
		// Read after the messages, the sequence covers every write that they acknowledge.
		envelope := &wire.Envelope{Sequence: n.disk.Sequence(), Messages: messages}
		envelope.Full, envelope.WriteWindow = n.opts.Room()
		n.spreadWindow(envelope.WriteWindow)
		if err := stream.Send(envelope); err != nil {
			return true, err
		}
		select {
		case <-l.wakeUp:
		case <-ctx.Done():
			return true, ctx.Err()
		}
	}
}

// spreadWindow has every link send at once when the write window has shrunk by a quarter. A
// follower's messages go only to its leader, and other nodes could fill it before the next ping (K2).
func (n *Network) spreadWindow(window int64) {
	if told := n.toldWindow.Load(); window > told {
		n.toldWindow.Store(window)
	} else if window < told-told/4 && n.toldWindow.CompareAndSwap(told, window) {
		for _, l := range n.allLinks() {
			l.wakeUp.Ring()
		}
	}
}

func (l *link) greet(ctx context.Context, conn *grpc.ClientConn) (wire.Meeting_LinkClient, error) {
	stream, err := wire.NewMeetingClient(conn).Link(ctx)
	if err != nil {
		return nil, err
	}
	// A refusal shows in the reply, whether or not the greeting could be sent.
	_ = stream.Send(&wire.Envelope{Handshake: l.network.greeting(l.store)})
	reply, err := stream.Recv()
	if err != nil {
		return nil, err
	}
	if from := wire.StoreID(reply.GetHandshake().GetSelf().GetStoreId()); from != l.store {
		return nil, fmt.Errorf("store %v answered in place of %v", from, l.store)
	}
	return stream, l.network.heedHandshake(reply.Handshake)
}

// listen takes the envelopes of an incoming stream that began with greeting.
func (l *link) listen(stream wire.Meeting_LinkServer, greeting *wire.Handshake) error {
	envelope, err := stream.Recv()
	if err != nil {
		return err
	}
	// Only now is it known that the peer has passed its own check, so its position may be believed.
	number := l.introduce(greeting.Self)
	for {
		l.mu.Lock()
		newest := l.incoming == number
		if newest && err == nil {
			l.sequence = max(l.sequence, envelope.Sequence)
		}
		l.mu.Unlock()
		switch {
		case !newest || l.ctx.Err() != nil:
			return errors.New("link is no longer in use")
		case err != nil:
			l.silence.Store(silentPings)
			l.review()
			l.network.raft.PeerClosed(l.store)
			return err
		}
		l.full.Store(envelope.Full)
		l.window.Store(envelope.WriteWindow)
		if l.silence.Swap(0) >= silentPings {
			l.review()
		}
		if len(envelope.Messages) > 0 {
			l.network.raft.Receive(l.store, envelope.Messages)
		}
		envelope, err = stream.Recv()
	}
}

// introduce takes what a store says of itself, and numbers its new stream.
func (l *link) introduce(self *wire.Peer) uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	if self.GetSeen().GetStartId() != l.known.GetSeen().GetStartId() {
		l.sequence = self.GetSeen().GetSequence()
	}
	l.known = self
	l.incoming++
	l.redial.Ring()
	l.network.unsaved.Ring()
	return l.incoming
}

// review brings Up in line with the link's two directions, and announces a change.
func (l *link) review() {
	l.mu.Lock()
	up := l.session.Load() != nil && l.silence.Load() < silentPings
	changed, name := l.up.Swap(up) != up, l.known.Name
	l.mu.Unlock()
	if !changed {
		return
	}
	n := l.network
	n.changed.Raise()
	n.raft.PeerChanged(l.store)
	n.unsaved.Ring()
	if up {
		n.opts.Log.Info("peer is up", "name", name, "store", l.store)
	} else if n.ctx.Err() == nil {
		n.opts.Log.Warn("peer is down", "name", name, "store", l.store)
	}
}

// watchLinks pings every peer and counts its silence. Counting ticks, not time,
// keeps a pause of this process from being blamed on the others.
func (n *Network) watchLinks() {
	ticker := time.NewTicker(pingInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-n.ctx.Done():
			return
		}
		for _, l := range n.allLinks() {
			l.wakeUp.Ring()
			silence := l.silence.Add(1)
			if silence == silentPings {
				l.review()
			}
			if s := l.session.Load(); s != nil && silence >= deadPings {
				s.end()
			}
		}
	}
}

// relocate notes the address that a store has just given for itself.
func (l *link) relocate(address string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.known = proto.CloneOf(l.known)
	l.known.Address = address
}
