package flotilla

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/transport/etcdapi"
	"github.com/flotilla-kv/flotilla/transport/peer"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// cutOffAfter is how long a restarted member looks for its cluster before it accepts
	// the calls that need no quorum. It is below etcdctl's dial timeout.
	cutOffAfter = 1500 * time.Millisecond
	// The join state is polled with a pause that grows from minPollPause to maxPollPause.
	minPollPause = time.Millisecond
	maxPollPause = 250 * time.Millisecond
)

var starting = peer.Wait{Cause: "this node is starting, and looks for its cluster", Remedy: "wait a few seconds"}

// joinFacts are the inputs that decide a member's join state.
type joinFacts struct {
	running                 time.Duration
	seedsAsked, outnumbered bool
	foreign                 []peer.ForeignSeed
	// confirmed is true once a quorum has said, since this start, that the cluster is open.
	confirmed bool
	// forming is true if the cluster has a leader, and has never been open.
	forming bool
	// rescuable is true if the node holds an initialized replica, or reaches another member, which may hold one.
	rescuable bool
}

// state decides which clients the node takes (K5), and says why if it takes none. A member that has only lost its quorum
// still takes calls: it may hold the only copy, and `flotilla recover` and snapshots need gRPC (K3).
func (f joinFacts) state() (etcdapi.JoinState, peer.Wait) {
	switch {
	case f.outnumbered:
		return etcdapi.Waiting, peer.Wait{
			Cause: "this node's seeds belong to another cluster than it does: " + strings.Join(slicesx.Map(f.foreign, peer.ForeignSeed.String), ", "),
			Remedy: "to join them, stop this node, move its directory away and start it again; " +
				"to get at its own data, take them out of its cluster.seeds and restart it",
		}
	case f.confirmed && f.seedsAsked:
		return etcdapi.Joined, peer.Wait{}
	case f.running < cutOffAfter || !f.seedsAsked:
		return etcdapi.Waiting, starting
	case f.forming:
		return etcdapi.Waiting, peer.Wait{
			Cause:  "the cluster is still forming, and range 1 has too few voters",
			Remedy: "start the remaining seeds with empty directories, and wait while they copy the data",
		}
	case !f.rescuable:
		return etcdapi.Waiting, peer.Wait{
			Cause:  "this node holds no data, and reaches no other member of its cluster",
			Remedy: "start the other nodes, or check the network and the peer certificates; if they are gone for good, empty this node's directory and restore a backup",
		}
	default:
		return etcdapi.CutOff, peer.Wait{}
	}
}

// followJoinState tells the client port which clients to take, from when the store belongs to a cluster until ctx ends.
func (p *Parts) followJoinState(ctx context.Context) {
	var confirming sync.WaitGroup
	defer confirming.Wait()
	confirmation := make(chan bool, 1)
	confirming.Go(func() { confirmation <- p.confirmOpen(ctx) })
	began, confirmed, outnumbered := time.Now(), false, false
	for pause := minPollPause; ; pause = min(pause*5/4, maxPollPause) {
		facts := joinFacts{running: time.Since(began), confirmed: confirmed, seedsAsked: p.Network.SeedsAsked()}
		facts.foreign, facts.outnumbered = p.Network.ForeignSeeds()
		if !facts.confirmed {
			facts.forming, facts.rescuable = p.forming(), p.rescuable()
		}
		state, why := facts.state()
		if state == etcdapi.Waiting {
			p.node.waiting.Store(&why)
		}
		if facts.outnumbered && !outnumbered {
			p.node.log.Error("this node takes no clients", "because", why.Cause, "remedy", why.Remedy)
		}
		outnumbered = facts.outnumbered
		first := p.RaftStore.Replica(wire.FirstRange)
		p.clients.SetDamaged(first != nil && first.Storage().QuarantineCause() != "")
		p.clients.SetJoinState(state)
		select {
		case confirmed = <-confirmation:
		case <-time.After(pause):
		case <-ctx.Done():
			return
		}
	}
}

// confirmOpen waits until a quorum says that the cluster is open, and reports false if ctx ends first.
func (p *Parts) confirmOpen(ctx context.Context) bool {
	for {
		if p.Keyspace.WaitOpen(ctx) == nil {
			if _, err := p.Keyspace.Cluster(ctx, true); err == nil {
				return true
			}
		}
		if !wait.Sleep(ctx, maxPollPause) {
			return false
		}
	}
}

// Joined reports whether the node takes every call.
func (p *Parts) Joined() bool { return p.clients.JoinState() == etcdapi.Joined }

func (p *Parts) forming() bool {
	first := p.RaftStore.Replica(wire.FirstRange)
	if first == nil || !p.Keyspace.HasLeader() {
		return false
	}
	state, err := first.State()
	return err == nil && !state.IsOpen()
}

func (p *Parts) rescuable() bool {
	return slices.ContainsFunc(p.Network.Stores(), p.Network.Up) ||
		slices.ContainsFunc(p.RaftStore.Replicas(), func(r *raftstore.Replica) bool { return r.Storage().View() != nil })
}
