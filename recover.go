package flotilla

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/placement/controller"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/transport/peer"
	"github.com/flotilla-kv/flotilla/wire"
)

// peerWait is how long a recovery waits for connections to peers. A peer that has not connected by then counts as lost.
const peerWait = 3 * time.Second

// Recovery holds the operator's decisions for Recover. Access to the data directory is enough: there is no login (K3).
type Recovery struct {
	// UseDamaged asks the operator whether to use a store that must not vote again. If so, the store refuses all its former peers.
	UseDamaged func(damage error) bool
	// Run plans the recovery and carries it out.
	Run func(context.Context, *controller.Controller) error
}

// Recover runs a stopped node for as long as the recovery takes.
func (env Environment) Recover(ctx context.Context, cfg config.Config, log *slog.Logger, recovery Recovery) error {
	if err := storage.CheckExists(cfg.DataDir); err != nil {
		return fmt.Errorf("%w, so there is nothing to recover here; use another node, or move the directory away and run `flotilla restore`", err)
	}
	n, err := env.newNode(cfg, log)
	if err != nil {
		return err
	}
	if err := n.makeUsable(ctx, recovery.UseDamaged); err != nil {
		return err
	}
	if err := n.start(); err != nil {
		return err
	}
	if p := n.Parts(); p == nil || p.Engine.Identity().ClusterId == 0 {
		err = fmt.Errorf("the store in %s belongs to no cluster; start the node, and `flotilla status` says what it waits for", cfg.DataDir)
	} else if err = p.awaitPeers(ctx); err == nil {
		err = recovery.Run(ctx, p.Controller)
	}
	return errors.Join(err, n.Stop())
}

func (p *Parts) awaitPeers(ctx context.Context) error {
	down := func(store wire.StoreID) bool { return !p.Network.Up(store) }
	for began := time.Now(); time.Since(began) < peerWait; {
		if p.Network.SeedsAsked() && !slices.ContainsFunc(p.Network.Stores(), down) {
			break
		}
		if !wait.Sleep(ctx, peerWait/100) {
			return ctx.Err()
		}
	}
	return nil
}

// makeUsable lets a store that is unreadable, disqualified or removed open again. Since it may have forgotten
// votes and writes, it refuses all its former peers from then on, and so never makes a quorum with one (A8).
func (n *Node) makeUsable(ctx context.Context, approve func(damage error) bool) error {
	options := n.storageOptions(n.env.Disk)
	engine, damage := n.openStore(options)
	if damage == nil {
		damage = errors.Join(n.checkMayVote(engine.Identity()), engine.Close())
	}
	switch {
	case errors.Is(damage, storage.ErrLocked):
		return fmt.Errorf("%w; stop the node first, or leave out --config to recover through the running node", damage)
	case !errors.Is(damage, storage.ErrUnreadable) && !errors.Is(damage, errDisqualified) && !errors.Is(damage, peer.ErrRemoved):
		return damage
	}
	// No former peer may be running: once this store refused it, the peer would conclude that it was removed, and stop for good.
	checkNoneRuns := func(addresses []string) error {
		if member := peer.RunningMember(ctx, n.peerOptions(), addresses); member != "" {
			return fmt.Errorf("this node cannot use its data (%w), and %s is running: recover through that node, or stop it first if it lacks the data", damage, member)
		}
		return nil
	}
	if err := checkNoneRuns(n.cfg.Cluster.Seeds); err != nil {
		return err
	}
	if !approve(damage) {
		return errors.New("nothing was changed")
	}
	if errors.Is(damage, storage.ErrUnreadable) {
		folder, err := storage.Rescue(n.cfg.DataDir, rescueOptions(n.env.Disk))
		if err != nil {
			return err
		}
		n.log.Warn("the store was rebuilt from what is left of it", "originals", folder)
	}
	engine, err := storage.Open(n.cfg.DataDir, options)
	if err != nil {
		return err
	}
	// Check the members that are not seeds too; their addresses are readable only now. A removed store
	// skips the check, since its former peers ignore it.
	var addresses []string
	if id := engine.Identity(); !id.Removed {
		for _, other := range id.Peers {
			addresses = append(addresses, other.Address)
		}
	}
	if err = checkNoneRuns(addresses); err == nil {
		err = engine.UpdateIdentity(func(id *wire.Identity) { refuseFormerPeers(id, engine.Replicas()) })
	}
	return errors.Join(err, engine.Close())
}

func refuseFormerPeers(id *wire.Identity, replicas []*storage.Replica) {
	for _, other := range id.Peers {
		id.RemovedStores = append(id.RemovedStores, other.StoreId)
	}
	for _, r := range replicas {
		if view := r.View(); view != nil {
			for _, other := range view.State().Desc.Replicas {
				id.RemovedStores = append(id.RemovedStores, other.StoreId)
			}
		}
	}
	slices.Sort(id.RemovedStores)
	id.RemovedStores = slices.DeleteFunc(slices.Compact(id.RemovedStores), func(store uint64) bool { return store == id.StoreId })
	id.Peers, id.Disqualified, id.Removed = nil, "", false
}
