package raftstore

import (
	"slices"
	"time"

	"go.etcd.io/raft/v3"

	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// firstCampaign lets the other followers see the same connection close.
	firstCampaign = 3 * time.Millisecond
	// campaignStagger separates the candidates, so that they do not split the vote.
	campaignStagger = 25 * time.Millisecond
	campaignRounds  = 3
)

// PeerChanged wakes the ranges shared with a store that has come up or fallen silent.
// One that comes up may complete a quorum, so ranges with no leader hold an election.
func (s *Store) PeerChanged(peer wire.StoreID) {
	s.scheduler.post(func() {
		for _, g := range s.scheduler.groups {
			// A follower of some other store would only start an election against a sleeper.
			switch leader, shared := g.replica.Leadership().Leader, g.desc.On(peer) != nil; {
			case leader == peer || g.reign != nil && shared:
				g.wake()
			case leader == 0 && shared && s.peers.Up(peer):
				g.campaignInTurn(firstCampaign, 0)
			}
		}
	})
}

// PeerClosed starts elections at once in the ranges led by a store whose
// connection has closed. If the store is in fact alive, they end at the pre-vote.
func (s *Store) PeerClosed(peer wire.StoreID) {
	// It queues behind the store's last messages, which would restore it as leader.
	s.scheduler.deliver(delivery{from: peer, closed: true})
}

func (s *scheduler) failOver(peer wire.StoreID) {
	for _, g := range s.groups {
		if g.replica.Leadership().Leader != peer {
			continue
		}
		_ = g.node.ForgetLeader() // It reports nothing.
		g.wake()
		g.campaignInTurn(firstCampaign, peer)
	}
}

// campaignInTurn campaigns in this replica's turn among the voters, leaving out the one on gone.
func (g *group) campaignInTurn(delay time.Duration, gone wire.StoreID) {
	rivals := slices.DeleteFunc(g.desc.Voters(), func(r *wire.Replica) bool { return r.Store() == gone })
	if rank := slices.IndexFunc(rivals, func(r *wire.Replica) bool { return r.ID() == g.id }); rank >= 0 {
		// The range ID turns the order, so that one store does not inherit every range.
		rank = (rank + int(g.rangeID)) % len(rivals)
		g.campaignAfter(delay+time.Duration(rank)*campaignStagger, time.Duration(len(rivals))*campaignStagger, campaignRounds)
	}
}

// campaignAfter campaigns a few times, for as long as no election has begun or been won.
func (g *group) campaignAfter(delay, period time.Duration, rounds int) {
	term := g.term()
	time.AfterFunc(delay, func() {
		g.post(func() {
			if status := g.node.BasicStatus(); status.Lead != raft.None || status.GetTerm() != term {
				return
			}
			g.campaign()
			if rounds > 1 {
				g.campaignAfter(period, period, rounds-1)
			}
		})
	})
}
