// Package peer is what nodes call: one gRPC server and one connection to each
// other member, which carry Raft, fencing, repair, forwarding and gossip.
//
// Invariants:
//   - Only Hello is open to a node outside the cluster. Everything else names
//     the cluster, the caller and the callee, and all three are checked (J2).
//   - A link carries nothing until both ends have compared the other's memory
//     of them with their own history (A8).
//   - Sending never blocks, and every link's queue is bounded.
package peer

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"maps"
	"math"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

// Protocol is the version of what nodes say to each other.
const Protocol = 2

var (
	// errUnreachable means that the link to a store is down. Nothing was sent.
	errUnreachable = errors.New("store is unreachable")
	// ErrRemoved means that an operator has removed this store from its cluster.
	ErrRemoved = errors.New("this node was removed from its cluster")
	// ErrReplaced means that this store's node has since joined under another store ID.
	ErrReplaced = errors.New("this store was replaced by a newer one")
	// ErrRolledBack means that a peer has seen this store further along than it is now.
	ErrRolledBack = errors.New("this store is older than its peers remember")
	// ErrOtherFounder means that another seed has founded the cluster from the snapshot that this store holds.
	ErrOtherFounder = errors.New("another node has founded the cluster from this snapshot")
)

// Options say who a node is and how it reaches others.
type Options struct {
	Name string
	// Address is where others reach this node.
	Address string
	Seeds   []string
	// HadData is true if the node once had data, so that it founds no cluster.
	HadData bool
	// Room, if set, says whether this node is full, and how many bytes of writes a node may have in flight to it.
	Room func() (full bool, window int64)
	// Waiting, if set, is told why the node has not joined, each time that it has asked its seeds.
	Waiting func(Wait)
	// TLS serves both for listening and for dialling. It is nil on a plain network.
	TLS *tls.Config
	// Dial, if set, stands in for TCP.
	Dial func(ctx context.Context, address string) (net.Conn, error)
	Log  *slog.Logger
}

// Disk is where a network keeps what it must remember.
type Disk interface {
	Identity() *wire.Identity
	UpdateIdentity(func(*wire.Identity)) error
	// Sequence is the journal's durable sequence number; RecoveredSequence is what it was found at.
	Sequence() uint64
	RecoveredSequence() uint64
}

// Raft is this node's replicas. No method but Fence may block.
type Raft interface {
	Receive(from wire.StoreID, messages []*wire.RaftMessage)
	// PeerChanged follows every change of Up.
	PeerChanged(wire.StoreID)
	// PeerClosed says that the connection from a store has ended.
	PeerClosed(wire.StoreID)
	Fence(context.Context, *wire.FenceRequest) (*wire.FenceResponse, error)
}

// Cluster is what a node that wants to join asks about.
type Cluster struct {
	// HasLeader reports whether range 1 has one.
	HasLeader func() bool
	// CanSpareAbsent reports whether every range can go on with the nodes that answer now.
	CanSpareAbsent func(context.Context) bool
}

// Network is one node's end of the peer network.
type Network struct {
	opts    Options
	disk    Disk
	raft    Raft
	cluster Cluster
	id      wire.StoreID
	server  *grpc.Server
	failed  chan error

	ctx    context.Context
	cancel context.CancelFunc
	tasks  sync.WaitGroup
	// seeds is nil until the store, as a member, has asked them once.
	seeds atomic.Pointer[seedReport]
	// connected is true once the stored address book, with its witnesses, has been loaded.
	connected atomic.Bool
	// unsaved asks for the address book to be stored soon.
	unsaved wait.Bell
	// changed is raised when a link comes up or goes down.
	changed wait.Signal
	// toldWindow is the largest write window that any peer may still go by.
	toldWindow atomic.Int64

	mu    sync.RWMutex
	links map[wire.StoreID]*link
}

const (
	windowBytes = 8 << 20
	bufferBytes = 256 << 10
	// keepaliveTime is the least that gRPC allows. Links notice silence much sooner.
	keepaliveTime = 10 * time.Second
	maxRedial     = 500 * time.Millisecond
)

// New records this start in the store's identity, and returns a network that is not serving yet.
func New(disk Disk, opts Options) (*Network, error) {
	if err := disk.UpdateIdentity(func(id *wire.Identity) { recordStart(id, disk.RecoveredSequence()) }); err != nil {
		return nil, err
	}
	if opts.Room == nil {
		opts.Room = func() (bool, int64) { return false, math.MaxInt64 }
	}
	n := &Network{
		opts:    opts,
		disk:    disk,
		id:      wire.StoreID(disk.Identity().StoreId),
		failed:  make(chan error, 1),
		unsaved: wait.NewBell(),
		links:   map[wire.StoreID]*link{},
	}
	n.ctx, n.cancel = context.WithCancel(context.Background())
	n.server = newServer(opts, grpc.UnaryInterceptor(n.admitUnary), grpc.StreamInterceptor(n.admitStream))
	return n, nil
}

func newServer(opts Options, extra ...grpc.ServerOption) *grpc.Server {
	return grpc.NewServer(append(extra,
		grpc.Creds(transportCredentials(opts.TLS)),
		grpc.MaxRecvMsgSize(math.MaxInt32),
		grpc.StaticStreamWindowSize(windowBytes),
		grpc.StaticConnWindowSize(4*windowBytes),
		grpc.ReadBufferSize(bufferBytes),
		grpc.WriteBufferSize(bufferBytes),
		grpc.NumStreamWorkers(32),
		grpc.WaitForHandlers(true),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: keepaliveTime, Timeout: keepaliveTime}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: keepaliveTime / 2, PermitWithoutStream: true}),
	)...)
}

func dial(opts Options, address string) (*grpc.ClientConn, error) {
	options := []grpc.DialOption{
		grpc.WithTransportCredentials(transportCredentials(opts.TLS)),
		grpc.WithNoProxy(),
		grpc.WithDisableRetry(),
		grpc.WithIdleTimeout(0),
		grpc.WithStaticStreamWindowSize(windowBytes),
		grpc.WithStaticConnWindowSize(4 * windowBytes),
		grpc.WithReadBufferSize(bufferBytes),
		grpc.WithWriteBufferSize(bufferBytes),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: keepaliveTime, Timeout: keepaliveTime}),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: maxRedial},
			MinConnectTimeout: greetingTimeout,
		}),
	}
	if opts.Dial != nil {
		options = append(options, grpc.WithContextDialer(opts.Dial))
	}
	return grpc.NewClient("passthrough:///"+address, options...)
}

func transportCredentials(config *tls.Config) credentials.TransportCredentials {
	if config == nil {
		return insecure.NewCredentials()
	}
	return credentials.NewTLS(config)
}

// RegisterService adds a service that only members may call. It must come before Serve.
func (n *Network) RegisterService(desc *grpc.ServiceDesc, impl any) {
	n.server.RegisterService(desc, impl)
}

// Serve answers peers on listener until Close.
func (n *Network) Serve(listener net.Listener, raft Raft, cluster Cluster) {
	n.raft, n.cluster = raft, cluster
	wire.RegisterMeetingServer(n.server, meetingServer{network: n})
	wire.RegisterFencingServer(n.server, fencingServer{raft: raft})
	n.tasks.Go(func() {
		if err := n.server.Serve(listener); err != nil {
			n.fail(err)
		}
	})
}

// Connect starts to keep a link to every member. The store must belong to a cluster.
func (n *Network) Connect() {
	for _, p := range n.disk.Identity().Peers {
		n.learn(p)
	}
	n.connected.Store(true)
	n.tasks.Go(n.watchLinks)
	n.tasks.Go(n.keepBook)
	n.tasks.Go(n.courtSeeds)
}

// Close ends all calls and links, and stores what it has witnessed.
func (n *Network) Close() {
	n.mu.Lock()
	n.cancel()
	n.mu.Unlock()
	n.server.Stop()
	n.tasks.Wait()
}

// Failed delivers the error after which this store must not take part, such as ErrRolledBack.
func (n *Network) Failed() <-chan error { return n.failed }

func (n *Network) fail(err error) {
	select {
	case n.failed <- err:
	default:
	}
}

// Stores returns every other member that this store knows, reachable or not.
func (n *Network) Stores() []wire.StoreID {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return slices.Sorted(maps.Keys(n.links))
}

// Up reports whether a store is linked and has been heard from lately. This store is always up.
func (n *Network) Up(store wire.StoreID) bool {
	l := n.link(store)
	return store == n.id || l != nil && l.up.Load()
}

// Room returns what a store last said of its room for more data. One that is down limits nothing.
func (n *Network) Room(store wire.StoreID) (full bool, window int64) {
	if store == n.id {
		return n.opts.Room()
	}
	if l := n.link(store); l != nil && l.up.Load() {
		return l.full.Load(), l.window.Load()
	}
	return false, math.MaxInt64
}

// Changed returns a channel that is closed when Up next changes for any store.
func (n *Network) Changed() <-chan struct{} { return n.changed.Next() }

// Address returns a store's peer address, or "" if the store is unknown.
func (n *Network) Address(store wire.StoreID) string {
	if store == n.id {
		return n.opts.Address
	}
	if l := n.link(store); l != nil {
		return l.entry().Address
	}
	return ""
}

// Conn returns the connection to a store, or errUnreachable. Calls on it end
// when the store falls silent, so they need no deadline for that.
func (n *Network) Conn(store wire.StoreID) (grpc.ClientConnInterface, error) {
	if l := n.link(store); l != nil && l.up.Load() {
		if s := l.session.Load(); s != nil {
			return s, nil
		}
	}
	return nil, errUnreachable
}

// Send queues Raft messages for a store, or drops them: Raft resends.
func (n *Network) Send(to wire.StoreID, messages []*wire.RaftMessage) {
	if l := n.link(to); l != nil {
		l.enqueue(messages)
	}
}

func (n *Network) link(store wire.StoreID) *link {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return n.links[store]
}
