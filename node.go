// Package flotilla builds one node from a config, and stops it. It wires the packages
// below together (parts.go), runs them (run.go), and decides what becomes of a store
// that must not vote (lifecycle.go, datadir.go, recover.go).
//
// Invariants:
//   - A store that must not vote again is marked so on disk, and is never served from (A8).
//   - A node deletes no data: files that it cannot use are set aside.
//   - Once Stop has returned, no goroutine, port or file of the node is left.
package flotilla

import (
	"cmp"
	"context"
	"log/slog"
	"net"
	"runtime/debug"
	"sync/atomic"

	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/transport/peer"
	"github.com/flotilla-kv/flotilla/transport/security"
)

// Node is a running member of a cluster, or one that waits to become one.
type Node struct {
	cfg    config.Config
	env    Environment
	log    *slog.Logger
	ports  *security.Ports
	budget memoryBudget

	parts atomic.Pointer[Parts]
	// waiting says why the node takes no clients. It is stale while the node takes them.
	waiting atomic.Pointer[peer.Wait]

	stop   context.CancelFunc
	ended  chan struct{}
	failed chan error
	// err is set before ended is closed.
	err error
}

// Environment stands in for the machine, so that a whole cluster can run in one
// test process. A field that is left out uses the real machine.
type Environment struct {
	Listen func(address string) (net.Listener, error)
	Dial   func(ctx context.Context, address string) (net.Conn, error)
	Disk   storage.Disk
	// Memory is how many bytes the node may use.
	Memory int64
	// JournalBytes is the size of a journal file. A simulation makes it small, to fit a small disk and to checkpoint often.
	JournalBytes int64
	// InterceptRaft wraps the receiver of Raft messages. A simulation drops and reorders
	// them there, which it cannot do to the bytes of a connection.
	InterceptRaft func(peer.Raft) peer.Raft
}

// Start opens the data directory and returns once the node listens. Joining or
// founding a cluster goes on in the background, and no client can connect until it is done.
func (env Environment) Start(cfg config.Config, log *slog.Logger) (*Node, error) {
	n, err := env.newNode(cfg, log)
	if err != nil {
		return nil, err
	}
	if err := n.start(); err != nil {
		return nil, err
	}
	return n, nil
}

func (env Environment) newNode(cfg config.Config, log *slog.Logger) (*Node, error) {
	if err := cfg.Resolve(); err != nil {
		return nil, err
	}
	if env.Memory == 0 {
		env.Memory = memoryLimit()
	}
	budget, err := divideMemory(env.Memory, cfg.Storage.CacheSize)
	if err != nil {
		return nil, err
	}
	if err := storage.CheckForOtherData(cfg.DataDir); err != nil {
		return nil, err
	}
	ports, err := security.Load(cfg, log)
	if err != nil {
		return nil, err
	}
	if env.Listen == nil {
		env.Listen = func(address string) (net.Listener, error) { return net.Listen("tcp", address) }
	}
	if env.InterceptRaft == nil {
		env.InterceptRaft = func(replicas peer.Raft) peer.Raft { return replicas }
	}
	env.Disk = cmp.Or[storage.Disk](env.Disk, storage.RealDisk{})
	return &Node{cfg: cfg, env: env, log: log, ports: ports, budget: budget, ended: make(chan struct{}), failed: make(chan error, 1)}, nil
}

func (n *Node) start() error {
	first, err := n.nextPhase()
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(context.Background())
	n.stop = stop
	go func() {
		defer close(n.ended)
		if err := n.runPhases(ctx, first); ctx.Err() == nil {
			n.failed <- err
		} else {
			n.err = err
		}
	}()
	return nil
}

// Parts returns the parts built on the last opening of the store, or nil if it has
// not opened. It is for tests of whole clusters, and is not a stable API.
func (n *Node) Parts() *Parts { return n.parts.Load() }

// Failed delivers the error if the node stops without a call to Stop.
func (n *Node) Failed() <-chan error { return n.failed }

// Stop transfers leadership, lets accepted requests finish, and closes the data directory.
func (n *Node) Stop() error {
	n.stop()
	<-n.ended
	return n.err
}

// Version returns the tag or commit that the go command stamped into the binary.
func Version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}

func (n *Node) peerOptions() peer.Options {
	return peer.Options{
		Name:    n.cfg.Name,
		Address: n.cfg.Peer.Advertise,
		Seeds:   n.cfg.Cluster.Seeds,
		HadData: storage.HasSetAside(n.cfg.DataDir),
		Waiting: func(w peer.Wait) { n.waiting.Store(&w) },
		TLS:     n.ports.Peer,
		Dial:    n.env.Dial,
		Log:     n.log,
	}
}
