package testcluster

import (
	"math/rand/v2"
	"time"

	"github.com/flotilla-kv/flotilla/transport/peer"
	"github.com/flotilla-kv/flotilla/wire"
)

// NetworkFaults apply to all traffic. The zero value has none.
type NetworkFaults struct {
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

// SetFaults replaces the faults from now on.
func (n *Network) SetFaults(f NetworkFaults) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.faults = f
}

func (f NetworkFaults) delay(mean time.Duration) time.Duration {
	if mean == 0 {
		return 0
	}
	return time.Duration(f.Random.ExpFloat64() * float64(mean))
}

func (f NetworkFaults) happens(share float64) bool { return share > 0 && f.Random.Float64() < share }

func (n *Network) latency() time.Duration {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.faults.delay(n.faults.Latency)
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
		switch f := in.network.faults; {
		case m.RangeId == in.node.droppedRange.Load() || f.happens(f.Loss):
		case f.happens(f.Late):
			time.AfterFunc(f.delay(f.Lateness), func() { in.Raft.Receive(from, []*wire.RaftMessage{m}) })
		default:
			prompt = append(prompt, m)
		}
	}
	in.network.mu.Unlock()
	in.Raft.Receive(from, prompt)
}
