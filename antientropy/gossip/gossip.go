// Package gossip runs memberlist over the peer connection. It tells a node
// which stores are alive, and which roots their replicas have.
//
// Gossip is only a hint: it starts comparisons and wakes ranges, and never decides membership or correctness (A3). It opens no socket and
// resolves no name; stores are addressed by ID, so a change of address does not matter.
package gossip

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/memberlist"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// exchangeInterval is how often a store swaps roots with a random other.
	exchangeInterval = 2 * time.Second
	rejoinInterval   = 2 * time.Second
	streamTimeout    = 5 * time.Second
)

// Network reaches the Gossip of other stores.
type Network interface {
	// Reachable returns the other stores that there is a connection to.
	Reachable() []wire.StoreID
	// SendPacket hands data to ReceivePacket on another store.
	SendPacket(ctx context.Context, to wire.StoreID, data []byte) error
	// OpenStream returns a stream whose other end is given to ServeStream. It ends with ctx.
	OpenStream(ctx context.Context, to wire.StoreID) (Stream, error)
}

// Stream is one end of a two-way stream of bytes.
type Stream interface {
	Send(*wire.GossipBytes) error
	Recv() (*wire.GossipBytes, error)
}

// Listener is the node that gossips. No method may block.
type Listener interface {
	// Roots returns the roots that this store announces.
	Roots() []*wire.AnnouncedRoot
	// Heard receives the roots that another store announces.
	Heard(from wire.StoreID, roots []*wire.AnnouncedRoot)
	// Died says that neither this store nor the others that it asked can reach a store.
	Died(wire.StoreID)
}

// Gossip is one store's part in the gossip.
type Gossip struct {
	self      wire.StoreID
	listener  Listener
	log       *slog.Logger
	transport *transport

	mu    sync.Mutex
	alive map[wire.StoreID]struct{}
}

// New returns a Gossip that sends nothing until Run.
func New(self wire.StoreID, network Network, listener Listener, log *slog.Logger) *Gossip {
	return &Gossip{
		self:      self,
		listener:  listener,
		log:       log,
		transport: newTransport(self, network),
		alive:     map[wire.StoreID]struct{}{},
	}
}

// Run gossips until ctx ends. It may be called once.
func (g *Gossip) Run(ctx context.Context) error {
	config := memberlist.DefaultLANConfig()
	config.Name = g.self.String()
	config.Transport = g.transport
	config.Delegate = delegate{g}
	config.Events = delegate{g}
	// memberlist logs at debug level, since the peer network already reports who is down.
	config.Logger = slog.NewLogLogger(g.log.Handler(), slog.LevelDebug)
	config.PushPullInterval = exchangeInterval
	config.TCPTimeout = streamTimeout
	config.DisableTcpPings = true    // A TCP ping would use the same connection as a packet.
	config.EnableCompression = false // Hashes do not compress.
	defer context.AfterFunc(ctx, g.transport.tasks.Cancel)()
	list, err := memberlist.Create(config)
	if err != nil {
		return fmt.Errorf("start gossip: %w", err)
	}
	for running := true; running; running = wait.Sleep(ctx, rejoinInterval) {
		g.rejoin(list)
	}
	return list.Shutdown()
}

// rejoin joins the stores that are connected, but that memberlist does not know or considers dead.
// memberlist itself gives up on a store after half a minute.
func (g *Gossip) rejoin(list *memberlist.Memberlist) {
	for _, store := range g.transport.network.Reachable() {
		if slices.Contains(g.Alive(), store) {
			continue
		}
		if _, err := list.Join([]string{addressOf(store).String()}); err != nil {
			g.log.Debug("cannot gossip yet", "store", store, "error", err)
		}
	}
}

// Alive returns the stores that memberlist considers alive, this one included.
func (g *Gossip) Alive() []wire.StoreID {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Sorted(maps.Keys(g.alive))
}

// delegate receives memberlist's callbacks, some of which run under memberlist's lock.
type delegate struct{ *Gossip }

func (d delegate) NotifyJoin(node *memberlist.Node) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.alive[storeAt(node.Addr)] = struct{}{}
}

func (d delegate) NotifyLeave(node *memberlist.Node) {
	d.mu.Lock()
	delete(d.alive, storeAt(node.Addr))
	d.mu.Unlock()
	d.listener.Died(storeAt(node.Addr))
}

func (d delegate) LocalState(bool) []byte {
	state, err := proto.Marshal(&wire.RootAnnouncement{StoreId: uint64(d.self), Roots: d.listener.Roots()})
	if err != nil {
		d.log.Warn("cannot announce roots", "error", err)
	}
	return state
}

func (d delegate) MergeRemoteState(state []byte, _ bool) {
	var heard wire.RootAnnouncement
	if err := proto.Unmarshal(state, &heard); err != nil {
		d.log.Warn("a peer announced roots that cannot be read", "error", err)
		return
	}
	d.listener.Heard(wire.StoreID(heard.StoreId), heard.Roots)
}

func (delegate) NotifyUpdate(*memberlist.Node)   {}
func (delegate) NodeMeta(int) []byte             { return nil }
func (delegate) NotifyMsg([]byte)                {}
func (delegate) GetBroadcasts(_, _ int) [][]byte { return nil }
