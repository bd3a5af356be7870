package flotilla

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/antientropy"
	"github.com/flotilla-kv/flotilla/backup"
	"github.com/flotilla-kv/flotilla/health"
	"github.com/flotilla-kv/flotilla/internal/quota"
	"github.com/flotilla-kv/flotilla/keyspace"
	"github.com/flotilla-kv/flotilla/keyspace/auth"
	"github.com/flotilla-kv/flotilla/keyspace/lease"
	"github.com/flotilla-kv/flotilla/placement/controller"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/headroom"
	"github.com/flotilla-kv/flotilla/transport/admin"
	"github.com/flotilla-kv/flotilla/transport/etcdapi"
	"github.com/flotilla-kv/flotilla/transport/metrics"
	"github.com/flotilla-kv/flotilla/transport/peer"
	"github.com/flotilla-kv/flotilla/wire"
)

// Parts is everything that a node builds on one opening of its store. Each part is built after those that it uses.
type Parts struct {
	Engine     *storage.Engine
	Network    *peer.Network
	RaftStore  *raftstore.Store
	Keyspace   *keyspace.Keyspace
	Repair     *antientropy.Service
	Controller *controller.Controller
	Health     *health.Monitor

	node      *Node
	headroom  *headroom.Guard
	leases    *lease.Service
	metrics   *metrics.Metrics
	clients   *etcdapi.Server
	probes    *http.Server
	listeners listeners
}

// listeners are a node's ports. probes is nil unless it is configured.
type listeners struct{ client, peer, probes net.Listener }

// open opens the store and the ports, and builds the parts on them. Nothing is served yet.
func (n *Node) open() (_ *Parts, err error) {
	p := &Parts{node: n, metrics: metrics.New()}
	p.Engine, err = n.openStore(n.storageOptions(p.metrics.TimeDisk(n.env.Disk)))
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			p.listeners.close()
			err = errors.Join(err, p.Engine.Close())
		}
	}()
	if err := n.checkMayVote(p.Engine.Identity()); err != nil {
		return nil, err
	}
	if err := p.listeners.open(n); err != nil {
		return nil, err
	}
	p.headroom = headroom.New(p.Engine, headroom.Leases{Count: p.leaseCount, Memory: n.budget.leases}, n.log)
	options := n.peerOptions()
	options.Room = p.headroom.Admits
	if p.Network, err = peer.New(p.Engine, options); err != nil {
		return nil, err
	}
	p.buildCore()
	p.buildPorts()
	n.parts.Store(p)
	return p, nil
}

func (l *listeners) open(n *Node) (err error) {
	if l.client, err = n.env.Listen(n.cfg.Client.Listen); err != nil {
		return fmt.Errorf("client.listen: %w", err)
	}
	if l.peer, err = n.env.Listen(n.cfg.Peer.Listen); err != nil {
		return fmt.Errorf("peer.listen: %w", err)
	}
	if n.cfg.Metrics.Listen != "" {
		if l.probes, err = n.env.Listen(n.cfg.Metrics.Listen); err != nil {
			return fmt.Errorf("metrics.listen: %w", err)
		}
		l.probes = quota.Limit(l.probes, n.clientLimits().ProbeConnections, quota.Throttle(n.log))
	}
	return nil
}

func (n *Node) clientLimits() etcdapi.Limits {
	return etcdapi.LimitsFor(n.env.Memory, quota.OpenFiles())
}

func (l *listeners) close() {
	for _, listener := range []net.Listener{l.client, l.peer, l.probes} {
		if listener != nil {
			_ = listener.Close() // Its server may have closed it already.
		}
	}
}

func (p *Parts) buildCore() {
	cfg, log := p.node.cfg, p.node.log
	p.RaftStore = raftstore.New(p.Engine, p.Network, p.node.budget.log, log)
	p.Keyspace = keyspace.New(keyspace.Options{
		Cluster:   func() wire.ClusterID { return wire.ClusterID(p.Engine.Identity().ClusterId) },
		Store:     keyspace.Local(p.RaftStore),
		Peers:     p.Network,
		Room:      p.Network.Room,
		Retention: cfg.History.Retention,
		Log:       log,
	})
	p.leases = lease.New(p.Keyspace)
	p.Repair = antientropy.New(antientropy.Options{
		Store:  p.RaftStore,
		Peers:  peer.Reconciling(p.Network),
		Gossip: p.Network,
		Config: cfg.Repair,
		Log:    log,
	})
	// Repair is built on the engine, so this callback cannot be an engine option. It is in time: no value has been read yet.
	p.Engine.SetReadRepair(p.Repair.Reads.Repair)
	p.Controller = controller.New(controller.Options{
		Config:     cfg,
		Version:    Version(),
		Store:      p.RaftStore,
		Keyspace:   p.Keyspace,
		Peers:      p.Network,
		Alarms:     p.alarms,
		Repairs:    p.Repair.Report,
		Unreadable: p.Repair.RangesWithUnreadableKeys,
		Restored:   func() bool { return p.Engine.Identity().Restore != nil },
		Condition:  p.condition,
		Capacity:   p.headroom.Capacity,
		Log:        log,
	})
	p.Health = health.NewMonitor(p.Controller.Survey, log)
}

func (p *Parts) buildPorts() {
	cfg, log, ports := p.node.cfg, p.node.log, p.node.ports
	wire.RegisterKeyspaceServer(p.Network, p.Keyspace.Service())
	peer.ServeReconcile(p.Network, p.Repair)
	wire.RegisterPlacementServer(p.Network, p.Controller)
	snapshots := backup.New(backup.Options{
		Store: p.RaftStore, Cut: p.Keyspace.Cut, NodeAhead: p.Controller.NodeAhead, Remote: peer.Exporting(p.Network), Log: log,
	})
	peer.ServeBackup(p.Network, snapshots)

	checks := p.probeChecks()
	gate := auth.NewRescue(p.Keyspace.Gate(), p.Keyspace.Leaderless, p.Controller.NewestAccess)
	p.clients = etcdapi.New(etcdapi.Options{
		Store:            p.Keyspace,
		Auth:             gate,
		Leases:           p.leases,
		Controller:       p.Controller,
		Node:             localNode{p.Engine, p},
		Checks:           checks,
		Waiting:          p.node.waitingPages(checks.Live),
		Backup:           snapshots.Save,
		Limits:           p.node.clientLimits(),
		ProgressInterval: cfg.Watch.ProgressInterval,
		TLS:              ports.Client,
		PeerTLS:          ports.Peer != nil,
		Admit:            ports.Admit(p.authEnabled),
		Observe:          p.metrics.ObserveCall,
		Log:              log,
	})
	p.clients.SetJoinState(etcdapi.Waiting)
	admin.Register(p.clients, admin.Options{Health: p.Health, Controller: p.Controller, Keyspace: p.Keyspace, Verifier: p.Repair.Verifier, Auth: gate})
	scrape := p.metrics.Handler(metrics.Node{
		Disk:         p.Engine,
		Replicas:     p.RaftStore,
		Peers:        p.Network,
		HasLeader:    p.Keyspace.HasLeader,
		Watches:      p.clients.WatchStats,
		Alarms:       p.alarms,
		Repairs:      p.Repair.Report,
		Certificates: ports.Expiries,
		Verdict:      p.verdict,
	})
	p.clients.Handle("/metrics", scrape)
	p.probes = metrics.NewProbeServer(p.clients.Probes(), scrape, cfg.Metrics.Pprof, quota.Throttle(log))
}

// leaseCount returns how many leases the node's replicas hold. The guard first asks before there are any replicas.
func (p *Parts) leaseCount() (count int) {
	if p.RaftStore == nil {
		return 0
	}
	for _, r := range p.RaftStore.Replicas() {
		if state, err := r.State(); err == nil {
			count += state.LeaseCount()
		}
	}
	return count
}

func (p *Parts) authEnabled() bool {
	if p.Keyspace.KnownAccess() == nil {
		return p.Controller.NewestAccess(context.Background()).GetAuthEnabled()
	}
	access, err := p.Keyspace.Access(context.Background(), false)
	return err == nil && access.GetAuthEnabled()
}

// canSpareAbsent reports whether every range works without the stores that do not answer. A node that waits to rejoin
// asks this before it sets its files aside; its old store is one of those that do not answer.
func (p *Parts) canSpareAbsent(ctx context.Context) bool {
	plan, err := p.Controller.PlanRecovery(ctx)
	return err == nil && len(plan.Ranges) == 0
}

// alarms returns the alarms that the node raises by itself. Each clears when its cause is gone.
func (p *Parts) alarms() (alarms []pb.AlarmType) {
	if p.headroom.Full() {
		alarms = append(alarms, pb.AlarmType_NOSPACE)
	}
	if p.Repair.Alarmed() {
		alarms = append(alarms, pb.AlarmType_CORRUPT)
	}
	return alarms
}

// localNode is what the client port may ask about this node alone.
type localNode struct {
	*storage.Engine
	parts *Parts
}

func (l localNode) FirstRange() *wire.ReplicaStatus {
	if r := l.parts.RaftStore.Replica(wire.FirstRange); r != nil {
		return r.Status()
	}
	return nil
}

func (l localNode) Alarms() []pb.AlarmType { return l.parts.alarms() }
