package peer

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/raft/v3/raftpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

// memoryDisk is an identity and a journal position, which a test can copy and roll back.
type memoryDisk struct {
	mu        sync.Mutex
	identity  atomic.Pointer[wire.Identity]
	sequence  atomic.Uint64
	recovered uint64
}

func newDisk(id *wire.Identity, sequence uint64) *memoryDisk {
	d := &memoryDisk{recovered: sequence}
	d.identity.Store(id)
	d.sequence.Store(sequence)
	return d
}

func (d *memoryDisk) reopened() *memoryDisk     { return newDisk(d.Identity(), d.Sequence()) }
func (d *memoryDisk) Identity() *wire.Identity  { return d.identity.Load() }
func (d *memoryDisk) Sequence() uint64          { return d.sequence.Load() }
func (d *memoryDisk) RecoveredSequence() uint64 { return d.recovered }

func (d *memoryDisk) UpdateIdentity(update func(*wire.Identity)) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	id := proto.CloneOf(d.Identity())
	update(id)
	d.identity.Store(id)
	return nil
}

type testNode struct {
	*Network
	disk     *memoryDisk
	received chan wire.StoreID
	closed   chan wire.StoreID
	stop     func()
}

func (n *testNode) Receive(from wire.StoreID, _ []*wire.RaftMessage) { n.received <- from }
func (n *testNode) PeerClosed(store wire.StoreID)                    { n.closed <- store }
func (n *testNode) PeerChanged(wire.StoreID)                         {}

type testRaft struct{ *testNode }

func (testRaft) Fence(_ context.Context, req *wire.FenceRequest) (*wire.FenceResponse, error) {
	return &wire.FenceResponse{Term: req.Term}, nil
}

func (testRaft) ServeChunk(*wire.ChunkRequest) (*wire.ChunkResponse, error) {
	return &wire.ChunkResponse{}, nil
}

// startNode starts a node on a new port, and joins it to its seeds' cluster or founds one.
func startNode(t *testing.T, disk *memoryDisk, seeds ...*testNode) *testNode {
	t.Helper()
	listener := must.Get(net.Listen("tcp", "127.0.0.1:0"))
	id := wire.StoreID(disk.Identity().StoreId)
	// A seed that never answers keeps the node from being standalone.
	opts := Options{Name: "n" + id.String(), Address: listener.Addr().String(), Seeds: []string{"nobody"}, Log: slog.New(slog.DiscardHandler)}
	opts.Dial = func(ctx context.Context, address string) (net.Conn, error) {
		if address == "nobody" {
			return nil, errors.New("nobody is there")
		}
		return new(net.Dialer).DialContext(ctx, "tcp", address)
	}
	opts.Room, opts.Waiting = func() (bool, int64) { return false, math.MaxInt64 }, func(Wait) {}
	for _, seed := range seeds {
		opts.Seeds = append(opts.Seeds, seed.opts.Address)
	}
	network := must.Get(New(disk, opts))
	n := &testNode{Network: network, disk: disk, received: make(chan wire.StoreID, 100), closed: make(chan wire.StoreID, 100)}
	n.stop = sync.OnceFunc(network.Close)
	t.Cleanup(n.stop)
	network.Serve(listener, testRaft{n}, Cluster{
		HasLeader:      func() bool { return true },
		CanSpareAbsent: func(ctx context.Context) bool { return wait.Sleep(ctx, helloTimeout*5/4) },
	})
	must.Succeed(t, network.Join(t.Context(), nil))
	network.Connect()
	return n
}

func member(store, cluster uint64) *memoryDisk {
	return newDisk(&wire.Identity{StoreId: store, ClusterId: cluster}, 1)
}

func linked(t *testing.T, a, b *testNode) {
	t.Helper()
	must.Await(t, "a link", func() bool { return a.Up(b.id) && b.Up(a.id) })
}

func next[T any](t *testing.T, c <-chan T) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(20 * time.Second):
		t.Fatal("timed out")
		panic("unreachable")
	}
}

func TestJoinersFindEveryMemberAlsoAtANewAddress(t *testing.T) {
	a := startNode(t, member(1, 9))
	b := startNode(t, member(2, 0), a)
	c := startNode(t, member(3, 0), a)
	linked(t, b, c)

	c.stop()
	if store := next(t, b.closed); store != c.id {
		t.Fatalf("told that store %v closed, want %v", store, c.id)
	}
	if _, err := b.Conn(c.id); !errors.Is(err, errUnreachable) {
		t.Fatalf("Conn to a stopped store: %v", err)
	}
	c = startNode(t, c.disk.reopened())
	linked(t, b, c)
	b.Send(c.id, []*wire.RaftMessage{{Message: &pb.Message{}}})
	if from := next(t, c.received); from != b.id {
		t.Fatalf("message from %v, want %v", from, b.id)
	}
}

// TestRolledBackStoreIsTold guards A8, also when the peer that saw it has restarted meanwhile.
func TestRolledBackStoreIsTold(t *testing.T) {
	a := startNode(t, member(1, 9))
	b := startNode(t, member(2, 0), a)
	linked(t, a, b)
	old := b.disk.reopened()
	b.disk.sequence.Store(50)
	must.Await(t, "the position to be seen", func() bool { return a.registry.link(b.id).peer().GetSeen().GetSequence() == 50 })
	b.stop()
	a.stop()

	a = startNode(t, a.disk.reopened())
	b = startNode(t, old, a)
	if err := next(t, b.Failed()); !errors.Is(err, ErrRolledBack) {
		t.Fatalf("got %v, want %v", err, ErrRolledBack)
	}
	if a.Up(b.id) || a.registry.link(b.id).peer().Seen.Sequence != 50 {
		t.Fatal("a peer believed a rolled-back store")
	}
}

// TestRetiredStoreIsTold guards J1: a removed node stays out.
func TestRetiredStoreIsTold(t *testing.T) {
	for replaced, want := range map[bool]error{false: ErrRemoved, true: ErrReplaced} {
		a := startNode(t, member(1, 9))
		b := startNode(t, member(2, 0), a)
		linked(t, a, b)
		must.Succeed(t, a.Retire(b.id, replaced))
		if err := next(t, b.Failed()); !errors.Is(err, want) {
			t.Fatalf("got %v, want %v", err, want)
		}
	}
}

// TestStrangersAreRefused guards J2: other clusters and other protocols get nothing.
func TestStrangersAreRefused(t *testing.T) {
	a := startNode(t, member(1, 0xa))
	stranger := startNode(t, member(2, 0xb), a)
	conn := must.Get(dial(stranger.opts, a.opts.Address))
	defer conn.Close()

	const byName = `node "n1" belongs to cluster a, not to cluster b`
	_, err := wire.NewFencingClient(&session{ClientConn: conn.ClientConn, caller: encodeCaller(0xb, stranger.id, a.id)}).Fence(t.Context(), &wire.FenceRequest{})
	if status.Code(err) != codes.Unavailable || !strings.Contains(err.Error(), byName) {
		t.Errorf("call from another cluster: %v", err)
	}
	newer := a.transport.handshaker.message(a.id)
	newer.Protocol++
	for want, handshake := range map[string]*wire.Handshake{byName: stranger.transport.handshaker.message(a.id), "speaks protocol 2, not 3": newer} {
		stream := must.Get(wire.NewMeetingClient(conn).Link(t.Context()))
		must.Succeed(t, stream.Send(&wire.Envelope{Handshake: handshake}))
		if _, err := stream.Recv(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	if len(a.Stores())+len(stranger.Stores()) > 0 {
		t.Error("nodes of two clusters have learned of each other")
	}
}

// TestAwaitRejoinOutwaitsASlowSurvey guards A8: a seed that must wait for a stuck node still gets to answer.
func TestAwaitRejoinOutwaitsASlowSurvey(t *testing.T) {
	seed := startNode(t, member(1, 9))
	opts := seed.opts
	opts.Seeds = []string{seed.opts.Address}
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	must.Succeed(t, AwaitRejoin(ctx, must.Get(net.Listen("tcp", "127.0.0.1:0")), opts))
}
