package raftstore_test

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"net"
	"sync"
	"sync/atomic"
	"testing"

	etcd "go.etcd.io/etcd/api/v3/etcdserverpb"
	pb "go.etcd.io/raft/v3/raftpb"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/storagetest"
	"github.com/flotilla-kv/flotilla/transport/peer"
	"github.com/flotilla-kv/flotilla/wire"
)

// fenceFunc stands between a store and its real fence client, which it gets as next.
type fenceFunc func(to *node, req *wire.FenceRequest, next func() (*wire.FenceResponse, error)) (*wire.FenceResponse, error)

// group is one range on real stores, linked by the real peer network.
type group struct {
	t     *testing.T
	nodes []*node

	mu sync.Mutex
	// drop and fence, if set, interfere with what stores send.
	drop  func(from, to *node, m *pb.Message) bool
	fence fenceFunc

	withholdChunks atomic.Bool
	refusedFetches atomic.Int64
}

type node struct {
	*raftstore.Store
	group   *group
	id      wire.StoreID
	replica wire.ReplicaID
	dir     string
	device  *storagetest.Disk
	disk    *storage.Engine
	network *peer.Network
	stop    func()
	// resume ends a stall of the disk.
	resume func()
}

// newGroup starts stores that all hold a voter. Hooks that prepare sets apply from the first message.
func newGroup(t *testing.T, size int, prepare ...func(*group)) *group {
	t.Parallel()
	g := &group{t: t}
	desc := &wire.Descriptor{RangeId: uint64(wire.FirstRange), Generation: 1, NextReplicaId: uint64(size) + 1}
	var peers []*wire.Peer
	var listeners []net.Listener
	for i := range size {
		n := &node{group: g, replica: wire.ReplicaID(i + 1), dir: t.TempDir(), device: &storagetest.Disk{}, resume: func() {}}
		n.disk = must.Get(storage.Open(n.dir, storage.Options{Disk: n.device}))
		n.id = wire.StoreID(n.disk.Identity().StoreId)
		listeners = append(listeners, must.Get(net.Listen("tcp", "127.0.0.1:0")))
		peers = append(peers, &wire.Peer{StoreId: uint64(n.id), Address: listeners[i].Addr().String()})
		desc.Replicas = append(desc.Replicas, &wire.Replica{ReplicaId: uint64(n.replica), StoreId: uint64(n.id)})
		g.nodes = append(g.nodes, n)
	}
	for _, p := range prepare {
		p(g)
	}
	log := slog.New(slog.NewTextHandler(t.Output(), nil))
	for i, n := range g.nodes {
		must.Get(n.disk.Bootstrap(1, 1, &wire.RangeState{
			Desc: desc, AppliedIndex: wire.InitialIndex, AppliedTerm: wire.InitialTerm, Machine: statemachine.Genesis(),
		}))
		must.Succeed(t, n.disk.UpdateIdentity(func(id *wire.Identity) { id.Peers = peers }))
		n.network = must.Get(peer.New(n.disk, peer.Options{Address: peers[i].Address, Room: ampleRoom, Log: log}))
		n.Store = raftstore.New(n.disk, n, 512<<20, log.With("replica", n.replica))
	}
	for i, n := range g.nodes {
		n.Start(noPuller{})
		n.network.Serve(listeners[i], n.Store, peer.Cluster{})
		n.network.Connect()
		n.stop = sync.OnceFunc(func() {
			n.resume()
			n.network.Close()
			n.Close()
			must.Succeed(t, n.disk.Close())
		})
		t.Cleanup(n.stop)
	}
	return g
}

func ampleRoom() (full bool, window int64) { return false, math.MaxInt64 }

type noPuller struct{}

func (noPuller) Pull(context.Context, *storage.Replica, wire.StoreID) (*storage.Stage, error) {
	return nil, errors.New("this test pulls nothing")
}

func (n *node) Up(store wire.StoreID) bool { return n.network.Up(store) }

func (n *node) Room(store wire.StoreID) (bool, int64) { return n.network.Room(store) }

func (n *node) FetchChunk(_ context.Context, from wire.StoreID, req *wire.ChunkRequest) (*wire.ChunkResponse, error) {
	if g := n.group; g.withholdChunks.Load() {
		g.refusedFetches.Add(1)
		return nil, errors.New("the test withholds chunks")
	}
	return n.group.node(from).ServeChunk(req)
}

func (n *node) Send(to wire.StoreID, messages []*wire.RaftMessage) {
	g := n.group
	g.mu.Lock()
	defer g.mu.Unlock()
	var kept []*wire.RaftMessage
	for _, m := range messages {
		if g.drop == nil || !g.drop(n, g.node(to), m.Message) {
			kept = append(kept, m)
		}
	}
	n.network.Send(to, kept)
}

// Fence is the store's way out. Tests that ask a store themselves use fenceOf.
func (n *node) Fence(ctx context.Context, to wire.StoreID, req *wire.FenceRequest) (*wire.FenceResponse, error) {
	g := n.group
	g.mu.Lock()
	fence := g.fence
	g.mu.Unlock()
	if fence == nil {
		return n.network.Fence(ctx, to, req)
	}
	return fence(g.node(to), req, func() (*wire.FenceResponse, error) { return n.network.Fence(g.t.Context(), to, req) })
}

func (n *node) fenceOf(other *node, term uint64) (*wire.FenceResponse, error) {
	req := &wire.FenceRequest{RangeId: uint64(wire.FirstRange), ReplicaId: uint64(other.replica), Term: term}
	return n.network.Fence(n.group.t.Context(), other.id, req)
}

func (g *group) node(id wire.StoreID) *node {
	for _, n := range g.nodes {
		if n.id == id {
			return n
		}
	}
	return nil
}

func (g *group) setDrop(drop func(from, to *node, m *pb.Message) bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.drop = drop
}

func (g *group) setFence(fence fenceFunc) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.fence = fence
}

func (g *group) isolate(n *node) {
	g.setDrop(func(from, to *node, _ *pb.Message) bool { return from == n || to == n })
}

func (g *group) others(not *node) (others []*node) {
	for _, n := range g.nodes {
		if n != not {
			others = append(others, n)
		}
	}
	return others
}

// find waits for one of the given nodes, or of all, to be as described.
func (g *group) find(what string, among []*node, is func(*node) bool) (found *node) {
	g.t.Helper()
	if among == nil {
		among = g.nodes
	}
	must.Await(g.t, what, func() bool {
		for _, found = range among {
			if is(found) {
				return true
			}
		}
		return false
	})
	return found
}

func (g *group) leader(among ...*node) *node {
	g.t.Helper()
	return g.find("a serving leader", among, func(n *node) bool { return n.leadership().Serving })
}

// settle waits until every node has applied the leader's whole log.
func (g *group) settle(leader *node, nodes ...*node) {
	g.t.Helper()
	for _, n := range nodes {
		must.Await(g.t, "a follower to catch up", func() bool {
			status, last := n.first().Status(), leader.first().Status().LastIndex
			return status.AppliedIndex == last && status.CommitIndex == last
		})
	}
}

func (n *node) first() *raftstore.Replica        { return n.Replica(wire.FirstRange) }
func (n *node) leadership() raftstore.Leadership { return n.first().Leadership() }

// propose starts a put, and returns where its outcome will arrive.
func (n *node) propose(key string) <-chan error {
	outcome := make(chan error, 1)
	put := &wire.Command{Op: &wire.Command_Put{Put: &etcd.PutRequest{Key: []byte(key)}}}
	n.first().Propose(n.leadership().Term, &wire.Entry{Commands: []*wire.Command{put}}, func(_ *wire.Results, err error) { outcome <- err })
	return outcome
}

func (n *node) put(key string) {
	n.group.t.Helper()
	must.Succeed(n.group.t, <-n.propose(key))
}

func holds(state *statemachine.State, key string) bool {
	item := must.Get(state.View().Tree().Get(storage.Key(storage.KV, []byte(key))))
	return item.Len() > 0
}

// inject gives the node a Raft message as if another had sent it.
func (n *node) inject(from *node, m *pb.Message) {
	m.From, m.To = new(uint64(from.replica)), new(uint64(n.replica))
	n.Receive(from.id, []*wire.RaftMessage{{RangeId: uint64(wire.FirstRange), Message: m}})
}

// heartbeats waits until a leader has had time for n more ticks of sending to its followers.
func (g *group) heartbeats(n int) {
	g.t.Helper()
	seen := make(chan struct{}, 1)
	g.mu.Lock()
	drop, left := g.drop, n*(len(g.nodes)-1)
	g.drop = func(from, to *node, m *pb.Message) bool {
		if m.GetType() == pb.MsgHeartbeat {
			if left--; left == 0 {
				seen <- struct{}{}
			}
		}
		return drop != nil && drop(from, to, m)
	}
	g.mu.Unlock()
	must.Await(g.t, "heartbeats", func() bool { return len(seen) > 0 })
	g.setDrop(drop)
}

func wantError(t *testing.T, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("got error %v, want %v", got, want)
	}
}

func (n *node) stall() { n.resume = sync.OnceFunc(n.device.Stall()) }
