package testcluster

import (
	"math/rand/v2"
	"time"

	"github.com/flotilla-kv/flotilla/transport/peer"
	"github.com/flotilla-kv/flotilla/wire"
)

// Weather is what the network does to all traffic. Its zero value does nothing.
type Weather struct {
	// Random makes the choices. Only the network may use it.
	Random *rand.Rand
	// Latency is the mean delay of a connection's bytes, which stay in order.
	Latency time.Duration
	// Loss is the share of Raft messages that vanish.
	Loss float64
	// Late is the share of Raft messages that others overtake, by Lateness on average.
	Late     float64
	Lateness time.Duration
}

// SetWeather changes the weather from now on.
func (n *Network) SetWeather(w Weather) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.weather = w
}

func (w Weather) about(mean time.Duration) time.Duration {
	if mean == 0 {
		return 0
	}
	return time.Duration(w.Random.ExpFloat64() * float64(mean))
}

func (w Weather) happens(share float64) bool { return share > 0 && w.Random.Float64() < share }

func (n *Network) latency() time.Duration {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.weather.about(n.weather.Latency)
}

// inbox drops and delays a node's Raft messages.
type inbox struct {
	peer.Raft
	network *Network
	node    *Node
}

func (in inbox) Receive(from wire.StoreID, messages []*wire.RaftMessage) {
	var prompt []*wire.RaftMessage
	in.network.mu.Lock()
	for _, m := range messages {
		switch w := in.network.weather; {
		case m.RangeId == in.node.droppedRange.Load() || w.happens(w.Loss):
		case w.happens(w.Late):
			time.AfterFunc(w.about(w.Lateness), func() { in.Raft.Receive(from, []*wire.RaftMessage{m}) })
		default:
			prompt = append(prompt, m)
		}
	}
	in.network.mu.Unlock()
	in.Raft.Receive(from, prompt)
}
