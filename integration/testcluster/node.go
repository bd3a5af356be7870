package testcluster

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/flotilla-kv/flotilla"
	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/storage/storagetest"
	"github.com/flotilla-kv/flotilla/transport/peer"
	"github.com/flotilla-kv/flotilla/wire"
)

// Node is one host of a cluster, running or not.
type Node struct {
	// Config may be changed while the node is stopped.
	Config config.Config
	Host   netip.Addr
	// Memory, if set, is how many bytes the node believes it may use.
	Memory int64
	// Disk is that of the current run.
	Disk *storagetest.Disk

	cluster *Cluster
	node    atomic.Pointer[flotilla.Node] // nil while stopped
	// droppedRange is the range whose Raft messages the node does not get, or zero.
	droppedRange atomic.Uint64
}

// Start starts the node on whatever its directory holds, and does not wait for it to serve.
func (n *Node) Start() {
	n.cluster.t.Helper()
	if err := n.StartOn(&storagetest.Disk{}); err != nil {
		n.cluster.t.Fatalf("start %s: %v", n.Config.Name, err)
	}
}

// StartOn is Start with a disk that the test has prepared.
func (n *Node) StartOn(disk *storagetest.Disk) error {
	env, log := n.boot(disk)
	node, err := env.Start(n.Config, log)
	n.node.Store(node)
	return err
}

// Recover runs a recovery on the stopped node's directory.
func (n *Node) Recover(recovery flotilla.Recovery) error {
	env, log := n.boot(&storagetest.Disk{})
	return env.Recover(n.cluster.t.Context(), n.Config, log, recovery)
}

// boot turns the host on, with a disk.
func (n *Node) boot(disk *storagetest.Disk) (flotilla.Environment, *slog.Logger) {
	c, host := n.cluster, n.Host
	n.Disk = disk
	log := cmp.Or[io.Writer](c.opts.Log, c.logs)
	c.Network.setDown(host, false)
	return flotilla.Environment{
		Listen:        c.Network.listen,
		Dial:          func(ctx context.Context, address string) (net.Conn, error) { return c.Network.dial(ctx, host, address) },
		Disk:          disk,
		JournalBytes:  c.opts.JournalBytes,
		Memory:        n.Memory,
		InterceptRaft: func(replicas peer.Raft) peer.Raft { return inbox{replicas, c.Network, n} },
	}, slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: n.Config.Log.Level})).With("node", n.Config.Name)
}

// Stop stops the node cleanly, if it runs.
func (n *Node) Stop() {
	node := n.node.Load()
	if node == nil {
		return
	}
	if err := node.Stop(); err != nil && !n.Disk.Failed() {
		n.cluster.t.Errorf("stop %s: %v", n.Config.Name, err)
	}
	n.node.Store(nil)
}

// Crash cuts the node's power: its connections close, and it loses what it has not synced.
func (n *Node) Crash() {
	n.CutPower()
	n.Stop()
}

// CutPower is the part of Crash that takes no time, so that several nodes can go at once. Stop must follow.
func (n *Node) CutPower() {
	n.Disk.CutPower()
	n.disconnect()
}

func (n *Node) disconnect() { n.cluster.Network.setDown(n.Host, true) }

// Failed delivers the error that has stopped the running node by itself.
func (n *Node) Failed() <-chan error { return n.node.Load().Failed() }

// Move gives a stopped node a new address.
func (n *Node) Move() {
	octets := n.Host.As4()
	octets[2]++
	n.Host = netip.AddrFrom4(octets)
	n.Config.Client.Listen, n.Config.Peer.Listen = address(n.Host, clientPort), address(n.Host, peerPort)
}

// Isolate silently cuts the node off from all others. Clients still reach it.
func (n *Node) Isolate() { n.block(true) }

// DropRaftMessages drops one range's Raft messages to the node until resume is called.
func (n *Node) DropRaftMessages(id wire.RangeID) (resume func()) {
	n.droppedRange.Store(uint64(id))
	return func() { n.droppedRange.Store(0) }
}

// Reconnect undoes Isolate.
func (n *Node) Reconnect() { n.block(false) }

func (n *Node) block(blocked bool) {
	for _, other := range n.cluster.Nodes {
		if other != n {
			n.cluster.Network.Block(n.Host, other.Host, blocked)
			n.cluster.Network.Block(other.Host, n.Host, blocked)
		}
	}
}

// Parts returns the node's insides as of its last opening, or nil if it is stopped or has never opened.
func (n *Node) Parts() *flotilla.Parts {
	if node := n.node.Load(); node != nil {
		return node.Parts()
	}
	return nil
}

// ID returns the ID of the node's store, or zero.
func (n *Node) ID() wire.StoreID {
	if p := n.Parts(); p != nil {
		return p.RaftStore.ID()
	}
	return 0
}

// Replica returns the node's replica of a range, or nil.
func (n *Node) Replica(id wire.RangeID) *raftstore.Replica {
	if p := n.Parts(); p != nil {
		return p.RaftStore.Replica(id)
	}
	return nil
}

// WaitReady waits until the node is a member of an open cluster, and answers a linearizable read.
func (n *Node) WaitReady() {
	n.cluster.t.Helper()
	must.Eventually(n.cluster.t, func() error {
		p := n.Parts()
		if p == nil {
			return errors.New(n.Config.Name + " has not opened its store")
		}
		if !p.Joined() {
			return errors.New(n.Config.Name + " has not joined")
		}
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		cluster, err := p.Keyspace.Cluster(ctx, true)
		if err != nil {
			return err
		}
		for _, m := range cluster.Members {
			if cluster.Open && wire.StoreID(m.StoreId) == p.RaftStore.ID() {
				return nil
			}
		}
		return errors.New(n.Config.Name + " is not a member of an open cluster")
	})
}
