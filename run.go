package flotilla

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/flotilla-kv/flotilla/transport/peer"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	transferTimeout = 3 * time.Second
	drainTimeout    = 5 * time.Second
	stopTimeout     = transferTimeout + drainTimeout + 5*time.Second
)

// run serves until ctx ends or a part fails, and stops every part but the engine.
// It returns the failure, if there was one.
func (p *Parts) run(ctx context.Context) (fault error) {
	failed := make(chan error, 3)
	var servers, tasks sync.WaitGroup
	serve := func(name string, serve func() error) {
		servers.Go(func() {
			if err := serve(); err != nil {
				failed <- fmt.Errorf("%s: %w", name, err)
			}
		})
	}
	p.RaftStore.Start(p.Repair.Puller)
	p.Network.Serve(p.listeners.peer, p.node.env.InterceptRaft(p.RaftStore), peer.Cluster{HasLeader: p.Keyspace.HasLeader, CanSpareAbsent: p.canSpareAbsent})
	serve("client.listen", func() error { return p.clients.Serve(p.listeners.client) })
	if p.listeners.probes != nil {
		serve("metrics.listen", func() error { return p.probes.Serve(p.listeners.probes) })
	}

	ctx, stopTasks := context.WithCancel(ctx)
	tasks.Go(func() {
		if err := p.Network.Join(ctx, p.RaftStore.Found); err != nil {
			failed <- err
			return
		}
		p.Network.Connect()
		p.node.log.Info("serving", "client", p.node.cfg.Client.URL(), "peer", p.node.cfg.Peer.Advertise,
			"store", p.RaftStore.ID(), "cluster", wire.ClusterID(p.Engine.Identity().ClusterId))
		tasks.Go(func() { p.followJoinState(ctx) })
		tasks.Go(func() { p.Controller.Run(ctx) })
		tasks.Go(func() { p.Repair.Run(ctx) })
		tasks.Go(func() { p.Health.Run(ctx) })
		tasks.Go(func() { p.headroom.Run(ctx) })
		tasks.Go(func() { p.leases.Run(ctx) })
		tasks.Go(func() { p.metrics.CountLeaderChanges(ctx, p.RaftStore) })
	})

	select {
	case <-ctx.Done():
	case fault = <-failed:
	case fault = <-p.Engine.Failed():
	case fault = <-p.Network.Failed():
	case fault = <-p.RaftStore.Failed():
	}
	if ctx.Err() != nil {
		fault = nil
	}
	// On a full disk a part may wait for a write for ever. Closing the engine fails that write.
	giveUp := time.AfterFunc(stopTimeout, func() {
		p.node.log.Warn("closing the store before every part has stopped", "error", p.Engine.Close())
	})
	defer giveUp.Stop()
	// The placement controller stops first, or it would transfer leadership back to this node.
	stopTasks()
	p.stop(fault == nil || errors.Is(fault, peer.ErrRemoved))
	tasks.Wait()
	servers.Wait()
	return fault
}

// stop transfers leadership, drains the clients, and closes the parts. Unless graceful is set it waits for neither
// transfers nor clients, because a store that has failed must not answer anyone again.
func (p *Parts) stop(graceful bool) {
	within := func(limit time.Duration, step func(context.Context)) {
		if !graceful {
			limit = 0
		}
		ctx, cancel := context.WithTimeout(context.Background(), limit)
		defer cancel()
		step(ctx)
	}
	within(transferTimeout, p.RaftStore.DrainLeaders)
	within(drainTimeout, func(ctx context.Context) {
		if err := p.clients.Shutdown(ctx); err != nil && graceful {
			p.node.log.Warn("some clients were cut off", "error", err)
		}
	})
	_ = p.probes.Close() // Its error is only that of closing the listener.
	p.Keyspace.Close()
	// The replicas close before the network, which waits for peers' calls that may be blocked on a failed disk.
	p.RaftStore.Close()
	p.Network.Close()
	p.listeners.close()
}
