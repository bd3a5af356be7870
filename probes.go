package flotilla

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/health"
	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/transport/admin"
	"github.com/flotilla-kv/flotilla/transport/etcdapi"
	"github.com/flotilla-kv/flotilla/transport/metrics"
	"github.com/flotilla-kv/flotilla/transport/peer"
	"github.com/flotilla-kv/flotilla/wire"
)

// schedulerTimeout is below the timeout of the liveness probe in deploy/kubernetes.yaml.
const schedulerTimeout = 3 * time.Second

// probeChecks returns what /livez, /readyz and /health check besides a read (K5).
func (p *Parts) probeChecks() etcdapi.Checks {
	// Once the voting check has passed, it always passes. Otherwise raising the replica
	// count would make every node of a split store unready at once.
	var wasVoting atomic.Bool
	voting := func(context.Context) error {
		if wasVoting.Load() {
			return nil
		}
		err := p.Health.Shared().CheckVoting(p.RaftStore.ID())
		if err == nil {
			wasVoting.Store(true)
		}
		return err
	}
	return etcdapi.Checks{Live: p.checkLive, Voting: voting, Cluster: p.checkCluster, WaitingFor: p.node.waitingFor}
}

// checkLive fails if the disk or the Raft scheduler hangs. A full disk or a repair passes, since a restart would not help.
func (p *Parts) checkLive(ctx context.Context) error {
	if trouble := p.Engine.Trouble(); trouble.Kind == storage.DiskHung {
		return errors.New(trouble.Reason)
	}
	ctx, cancel := context.WithTimeout(ctx, schedulerTimeout)
	defer cancel()
	if _, err := p.RaftStore.Statuses(ctx); err != nil {
		return fmt.Errorf("the replicas do not answer: %w", err)
	}
	return nil
}

func (p *Parts) checkCluster(context.Context) (alarms []pb.AlarmType, _ error) {
	cluster := p.Health.Shared()
	for _, n := range cluster.Nodes {
		alarms = append(alarms, n.Report.GetAlarms()...)
	}
	return alarms, health.CheckReads(cluster.Verdict)
}

// condition returns what this node reports about itself for the health verdict (H1).
func (p *Parts) condition() *wire.NodeCondition {
	foreign, _ := p.Network.ForeignSeeds()
	return &wire.NodeCondition{
		DiskStalledMs:   p.Engine.Stalled().Milliseconds(),
		Shortage:        p.headroom.Shortage().Reason,
		RepairNeeds:     p.Engine.RepairNeeds(),
		MissingFile:     p.Engine.MissingFile(),
		ForeignSeeds:    slicesx.Map(foreign, peer.ForeignSeed.String),
		Refusals:        p.Network.Refusals(),
		BadCertificates: p.node.ports.Unusable(),
	}
}

func (n *Node) waitingFor() string { return n.waiting.Load().String() }

func (n *Node) notJoined() *wire.Verdict {
	why := n.waiting.Load()
	return health.NotJoined(why.Cause, why.Remedy)
}

// verdict is what `flotilla status` would say here.
func (p *Parts) verdict() *wire.Verdict {
	if p.clients.JoinState() == etcdapi.Waiting {
		return p.node.notJoined()
	}
	return p.Health.Shared().Verdict
}

// waitingPages returns what the node answers over HTTP while it takes no clients. live may be nil.
func (n *Node) waitingPages(live func(context.Context) error) *http.ServeMux {
	pages := etcdapi.WaitingPages(etcdapi.Checks{Live: live, WaitingFor: n.waitingFor})
	admin.RegisterWaiting(pages, n.notJoined)
	return pages
}

// serveWithoutStore answers probes and `flotilla status` until stop is called, which closes the ports.
func (n *Node) serveWithoutStore(ports listeners) (stop func()) {
	scrape := promhttp.Handler()
	pages := n.waitingPages(nil)
	pages.Handle("GET /metrics", scrape)
	clients, listener := etcdapi.NewStorelessPort(ports.client, n.ports.Client, pages, n.log)
	probes := metrics.NewProbeServer(etcdapi.WaitingPages(etcdapi.Checks{WaitingFor: n.waitingFor}), scrape, n.cfg.Metrics.Pprof, n.log)
	// Errors are ignored: the node must keep waiting even if one of these ports fails.
	var serving sync.WaitGroup
	serving.Go(func() { _ = clients.Serve(listener) })
	if ports.probes != nil {
		serving.Go(func() { _ = probes.Serve(ports.probes) })
	}
	return func() {
		_, _ = clients.Close(), probes.Close()
		serving.Wait()
		ports.close()
	}
}
