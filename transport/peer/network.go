// Package peer connects the nodes. Each has one gRPC server and one connection to each
// other member, which carry Raft, fencing, repair, forwarding and gossip.
//
// Invariants:
//   - Only Hello is open to a node outside the cluster. Everything else names
//     the cluster, the caller and the callee, and all three are checked (J2).
//   - A link carries nothing until each end has checked, in the handshake, that
//     it is not behind the position where the other last saw it (A8).
//   - Sending never blocks, and every link's queue is bounded.
package peer

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"math"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

// Protocol is the version of the peer protocol.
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
	// Room returns whether this node is full, and its write window: the bytes that a node may have in flight to it.
	Room func() (full bool, window int64)
	// Waiting is called after each round of asking the seeds, with the reason why the node has not joined.
	Waiting func(Wait)
	// TLS serves both for listening and for dialling. It is nil on a plain network.
	TLS *tls.Config
	// Dial, if set, replaces TCP.
	Dial func(ctx context.Context, address string) (net.Conn, error)
	Log  *slog.Logger
}

// Disk is the part of the storage engine that the network uses.
type Disk interface {
	Identity() *wire.Identity
	UpdateIdentity(func(*wire.Identity)) error
	// Sequence is the journal's durable sequence number; RecoveredSequence is its value at start-up.
	Sequence() uint64
	RecoveredSequence() uint64
}

// Raft is this node's replicas. No method but Fence may block.
type Raft interface {
	Receive(from wire.StoreID, messages []*wire.RaftMessage)
	// PeerChanged is called whenever Network.Up changes for the store.
	PeerChanged(wire.StoreID)
	// PeerClosed says that the connection from a store has ended.
	PeerClosed(wire.StoreID)
	Fence(context.Context, *wire.FenceRequest) (*wire.FenceResponse, error)
	ServeChunk(*wire.ChunkRequest) (*wire.ChunkResponse, error)
}

// Cluster answers the questions of nodes that want to join.
type Cluster struct {
	// HasLeader reports whether range 1 has a leader.
	HasLeader func() bool
	// CanSpareAbsent reports whether every range can go on with the nodes that answer now.
	CanSpareAbsent func(context.Context) bool
}

// Network is one node's end of the peer network.
type Network struct {
	opts    Options
	disk    Disk
	id      wire.StoreID
	cluster Cluster
	server  *grpc.Server

	registry  *registry
	transport *transport
	seeds     *seedMonitor

	ctx    context.Context
	tasks  *wait.Tasks
	failed chan error
}

// New records this start in the store's identity, and returns a network that is not serving yet.
func New(disk Disk, opts Options) (*Network, error) {
	if err := disk.UpdateIdentity(func(id *wire.Identity) { recordStart(id, disk.RecoveredSequence()) }); err != nil {
		return nil, err
	}
	n := &Network{opts: opts, disk: disk, id: wire.StoreID(disk.Identity().StoreId), failed: make(chan error, 1)}
	n.tasks, n.ctx = wait.NewTasks(context.Background())
	n.registry = &registry{
		self: n.id, disk: disk, ctx: n.ctx, unsaved: wait.NewBell(), links: map[wire.StoreID]*link{},
		start: func(l *link) { n.tasks.Go(func() { n.transport.keepConnected(l) }) },
	}
	admission := admission{name: opts.Name, registry: n.registry}
	n.transport = &transport{opts: opts, disk: disk, registry: n.registry, handshaker: &handshaker{admission, opts.Address, n.fail}}
	n.seeds = &seedMonitor{opts: opts, registry: n.registry, members: map[string]wire.StoreID{}, foreign: map[string]answer{}}
	n.server = newServer(opts, grpc.UnaryInterceptor(admission.admitUnary), grpc.StreamInterceptor(admission.admitStream))
	return n, nil
}

// RegisterService adds a service that only members may call. It must come before Serve.
func (n *Network) RegisterService(desc *grpc.ServiceDesc, impl any) {
	n.server.RegisterService(desc, impl)
}

// Serve answers peers on listener until Close.
func (n *Network) Serve(listener net.Listener, raft Raft, cluster Cluster) {
	n.transport.raft, n.cluster = raft, cluster
	wire.RegisterMeetingServer(n.server, meetingServer{transport: n.transport, network: n})
	wire.RegisterFencingServer(n.server, fencingServer{raft: raft})
	wire.RegisterChunksServer(n.server, chunksServer{raft: raft})
	n.tasks.Go(func() {
		if err := n.server.Serve(listener); err != nil {
			n.fail(err)
		}
	})
}

// Connect starts to keep a link to every member. The store must belong to a cluster.
func (n *Network) Connect() {
	for _, p := range n.disk.Identity().Peers {
		n.registry.learn(p)
	}
	n.registry.loaded.Store(true)
	n.tasks.Go(func() { n.transport.ping(n.ctx) })
	n.tasks.Go(func() { n.registry.run(n.opts.Log) })
	n.tasks.Go(func() { n.seeds.run(n.ctx) })
}

// Close ends all calls and links, and stores the peer registry.
func (n *Network) Close() {
	n.tasks.Cancel()
	n.server.Stop()
	n.tasks.Stop()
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
	return slicesx.Map(n.registry.all(), func(l *link) wire.StoreID { return l.store })
}

// Up reports whether a store is linked and has been heard from lately. This store is always up.
func (n *Network) Up(store wire.StoreID) bool { return n.registry.up(store) }

// Room returns what a store last reported from its Options.Room. A store that is down sets no limit.
func (n *Network) Room(store wire.StoreID) (full bool, window int64) {
	if store == n.id {
		return n.opts.Room()
	}
	if l := n.registry.link(store); l != nil && l.up.Load() {
		return l.full.Load(), l.window.Load()
	}
	return false, math.MaxInt64
}

// Changed returns a channel that is closed when Up next changes for any store.
func (n *Network) Changed() <-chan struct{} { return n.transport.changed.Next() }

// Address returns a store's peer address, or "" if the store is unknown.
func (n *Network) Address(store wire.StoreID) string {
	if store == n.id {
		return n.opts.Address
	}
	if l := n.registry.link(store); l != nil {
		return l.peer().Address
	}
	return ""
}

// Conn returns the connection to a store, or errUnreachable. Calls on it end
// when the store falls silent, so they need no deadline for that.
func (n *Network) Conn(store wire.StoreID) (grpc.ClientConnInterface, error) {
	if l := n.registry.link(store); l != nil && l.up.Load() {
		if s := l.session.Load(); s != nil {
			return s, nil
		}
	}
	return nil, errUnreachable
}

// Send queues Raft messages for a store, or drops them: Raft resends.
func (n *Network) Send(to wire.StoreID, messages []*wire.RaftMessage) {
	if l := n.registry.link(to); l != nil && l.session.Load() != nil {
		l.queue.push(messages)
	}
}

// Retire refuses a store from now on. A removed one then stays out; a replaced
// one sets its files aside and joins again.
func (n *Network) Retire(store wire.StoreID, replaced bool) error {
	switch {
	case store != n.id:
		return n.registry.retire(store, replaced)
	case replaced:
		n.fail(ErrReplaced)
	default:
		n.fail(ErrRemoved)
	}
	return nil
}

// Refusals says, for each member that has no link although a node answers at its address, why the link was refused.
func (n *Network) Refusals() (refusals []*wire.Refusal) {
	for _, l := range n.registry.all() {
		if refusal := l.refusal.Load(); refusal != nil && !l.up.Load() {
			refusals = append(refusals, refusal)
		}
	}
	return refusals
}

// Keyspace returns a client of another store's keyspace, or fails at once if the store is down.
func (n *Network) Keyspace(store wire.StoreID) (wire.KeyspaceClient, error) {
	conn, err := n.Conn(store)
	return wire.NewKeyspaceClient(conn), err
}

// Placement returns a client of another store's placement service.
func (n *Network) Placement(store wire.StoreID) (wire.PlacementClient, error) {
	conn, err := n.Conn(store)
	if err != nil {
		return nil, status.Error(codes.Unavailable, err.Error())
	}
	return wire.NewPlacementClient(conn), nil
}
