package peer

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/wire"
)

const (
	handshakeTimeout = 3 * time.Second
	// maxStarts is how many of its own starts a store remembers.
	maxStarts = 64
)

// handshaker performs both sides of the exchange that opens a link. Each side learns the
// other's peers, and finds out whether it has itself been retired or rolled back (A8).
type handshaker struct {
	admission
	address string
	// fail reports that this store must no longer take part.
	fail func(error)
}

func (h *handshaker) message(to wire.StoreID) *wire.Handshake {
	id := h.registry.disk.Identity()
	return &wire.Handshake{
		Protocol:  Protocol,
		ClusterId: id.ClusterId,
		Self:      &wire.Peer{StoreId: id.StoreId, Name: h.name, Address: h.address, Seen: currentStart(id)},
		Peers:     h.registry.peers(),
		ToStore:   uint64(to),
		Refusal:   h.registry.refusal(to),
	}
}

// initiate opens a stream to a store, and performs the caller's side.
func (h *handshaker) initiate(ctx context.Context, c *conn, to wire.StoreID) (wire.Meeting_LinkClient, error) {
	stream, err := wire.NewMeetingClient(c).Link(ctx)
	if err != nil {
		return nil, err
	}
	_ = stream.Send(&wire.Envelope{Handshake: h.message(to)}) // Recv reports why a stream has ended.
	reply, err := stream.Recv()
	if err != nil {
		return nil, err
	}
	if from := wire.StoreID(reply.GetHandshake().GetSelf().GetStoreId()); from != to {
		return nil, fmt.Errorf("store %v answered in place of %v", from, to)
	}
	return stream, h.check(reply.Handshake)
}

// respond performs the callee's side. It returns the caller's link, or nil if the stream must end.
func (h *handshaker) respond(stream wire.Meeting_LinkServer, theirs *wire.Handshake) (*link, error) {
	if theirs.GetProtocol() != Protocol {
		// Older versions recognize this refusal by the words "speaks protocol".
		return nil, status.Errorf(codes.FailedPrecondition, "node %q speaks protocol %d, not %d", h.name, Protocol, theirs.GetProtocol())
	}
	if err := h.checkCallee(wire.ClusterID(theirs.ClusterId), wire.StoreID(theirs.ToStore)); err != nil {
		return nil, err
	}
	from := wire.StoreID(theirs.Self.GetStoreId())
	reply := &wire.Envelope{Handshake: h.message(from)}
	if reply.Handshake.Refusal != wire.Handshake_NONE {
		return nil, stream.Send(reply)
	}
	if err := h.check(theirs); err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	l := h.registry.learn(&wire.Peer{StoreId: uint64(from), Name: theirs.Self.GetName(), Address: theirs.Self.GetAddress()})
	if l == nil {
		return nil, status.Errorf(codes.Unavailable, "node %q takes no link from store %v", h.name, from)
	}
	return l, stream.Send(reply)
}

// check fails if the other member's handshake shows that this store was retired or rolled back. Otherwise it learns that member's peers.
func (h *handshaker) check(theirs *wire.Handshake) error {
	var err error
	id := h.registry.disk.Identity()
	mine := slices.IndexFunc(theirs.Peers, func(p *wire.Peer) bool { return p.GetStoreId() == id.StoreId })
	switch {
	case theirs.Refusal == wire.Handshake_REMOVED:
		err = ErrRemoved
	case theirs.Refusal == wire.Handshake_REPLACED:
		err = ErrReplaced
	case mine >= 0 && !passedThrough(id.Starts, theirs.Peers[mine].Seen):
		err = ErrRolledBack
	}
	if err != nil {
		h.fail(fmt.Errorf("%w, says %q", err, theirs.Self.GetName()))
		return err
	}
	for _, p := range theirs.Peers {
		h.registry.learn(p)
	}
	return nil
}

func recordStart(id *wire.Identity, sequence uint64) {
	start := &wire.Position{StartCount: currentStart(id).GetStartCount() + 1, StartId: rand.Uint64(), Sequence: sequence}
	id.Starts = append(id.Starts[max(0, len(id.Starts)+1-maxStarts):], start)
}

func currentStart(id *wire.Identity) *wire.Position {
	if len(id.Starts) == 0 {
		return nil
	}
	return id.Starts[len(id.Starts)-1]
}

// passedThrough reports whether a store with these starts has been at the position where a peer saw it. If not, it was rolled back (A8).
func passedThrough(starts []*wire.Position, seen *wire.Position) bool {
	if seen == nil || seen.StartCount < starts[0].StartCount {
		return true
	}
	i := slices.IndexFunc(starts, func(p *wire.Position) bool { return p.StartId == seen.StartId })
	// The next start records where that run left the journal, which must not be before what the peer saw.
	return i >= 0 && (i == len(starts)-1 || starts[i+1].Sequence >= seen.Sequence)
}
