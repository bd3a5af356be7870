package peer

import (
	"context"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	maxQueuedMessages = 16384
	maxQueuedBytes    = 128 << 20
	maxEnvelopeBytes  = 4 << 20
)

// link is what this store knows about one other member, and the state of the two streams between them.
type link struct {
	store wire.StoreID
	// ctx ends when the member is retired or the network closes.
	ctx    context.Context
	cancel context.CancelFunc

	queue sendQueue
	// session is nil unless the outgoing stream is open.
	session atomic.Pointer[session]
	// redial cuts short the pause between attempts to connect.
	redial wait.Bell
	// refusal is why the node at the member's address refused the last attempt to connect. It is nil if that succeeded or got no answer.
	refusal atomic.Pointer[wire.Refusal]

	// up is true while the outgoing stream is open and the incoming one is not silent.
	up atomic.Bool
	// silence counts the ping intervals since the member's last envelope. full and window are what that envelope said of its room.
	silence atomic.Int32
	full    atomic.Bool
	window  atomic.Int64

	mu sync.Mutex
	// known has the member's name, address and latest start. It is replaced, never modified.
	known *wire.Peer
	// sequence is the furthest journal position seen since the member's latest start. It overrides known.Seen.Sequence.
	sequence uint64
	// incoming numbers the incoming streams. Only the newest is used.
	incoming uint64
}

func newLink(ctx context.Context, p *wire.Peer) *link {
	l := &link{
		store: wire.StoreID(p.StoreId), known: p, sequence: p.GetSeen().GetSequence(),
		redial: wait.NewBell(), queue: sendQueue{ready: wait.NewBell()},
	}
	l.ctx, l.cancel = context.WithCancel(ctx)
	l.silence.Store(silentPings)
	return l
}

// peer returns the link's entry in the registry.
func (l *link) peer() *wire.Peer {
	l.mu.Lock()
	defer l.mu.Unlock()
	p := proto.CloneOf(l.known)
	if p.Seen != nil {
		p.Seen.Sequence = l.sequence
	}
	return p
}

// updateFromOthers adopts what a third node knows about the member, but only if that is of a later start and the member is down.
func (l *link) updateFromOthers(p *wire.Peer) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.up.Load() && p.GetSeen().GetStartCount() > l.known.GetSeen().GetStartCount() {
		l.known, l.sequence = p, p.Seen.Sequence
	}
}

func (l *link) setAddress(address string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.known = proto.CloneOf(l.known)
	l.known.Address = address
}

// beginIncoming records the member's own description from its handshake, and returns the number of its new stream.
func (l *link) beginIncoming(self *wire.Peer) uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	if self.GetSeen().GetStartId() != l.known.GetSeen().GetStartId() {
		l.sequence = self.GetSeen().GetSequence()
	}
	l.known = self
	l.incoming++
	l.redial.Ring()
	return l.incoming
}

// noteSequence records the member's journal position from an incoming stream. It returns false if a newer stream has replaced that one.
func (l *link) noteSequence(stream, sequence uint64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.incoming == stream {
		l.sequence = max(l.sequence, sequence)
	}
	return l.incoming == stream
}

// session is a connection whose handshake has succeeded. It adds the caller header to each call.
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

// sendQueue holds the Raft messages for one member. When it is full it drops them, and Raft resends.
type sendQueue struct {
	// ready wakes the link's sending goroutine, which sends an envelope. With no messages queued, that envelope is a ping.
	ready wait.Bell

	mu       sync.Mutex
	messages []*wire.RaftMessage
	bytes    int
}

func (q *sendQueue) push(messages []*wire.RaftMessage) {
	size := 0
	for _, m := range messages {
		size += payloadBytes(m)
	}
	q.mu.Lock()
	if len(q.messages) < maxQueuedMessages && q.bytes < maxQueuedBytes {
		q.messages = append(q.messages, messages...)
		q.bytes += size
	}
	q.mu.Unlock()
	q.ready.Ring()
}

// pop takes the messages for one envelope.
func (q *sendQueue) pop() []*wire.RaftMessage {
	q.mu.Lock()
	defer q.mu.Unlock()
	count, size := 0, 0
	for ; count < len(q.messages) && size < maxEnvelopeBytes; count++ {
		size += payloadBytes(q.messages[count])
	}
	taken := q.messages[:count:count]
	q.bytes -= size
	if q.messages = q.messages[count:]; len(q.messages) == 0 {
		q.messages = nil
	} else {
		q.ready.Ring()
	}
	return taken
}

func payloadBytes(m *wire.RaftMessage) (size int) {
	for _, e := range m.Message.GetEntries() {
		size += len(e.Data)
	}
	return size
}
