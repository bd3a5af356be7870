package peer

import (
	"context"
	"errors"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/antientropy"
	"github.com/flotilla-kv/flotilla/antientropy/gossip"
	"github.com/flotilla-kv/flotilla/wire"
)

// ServeReconcile lets other members compare with, pull from and gossip with s.
func ServeReconcile(n *Network, s *antientropy.Service) {
	wire.RegisterReconcileServer(n, s.Server)
	wire.RegisterGossipServer(n, gossipServer{gossip: s.Gossip()})
}

// Reconciling returns a function that makes a client for another member's anti-entropy.
func Reconciling(n *Network) func(wire.StoreID) wire.ReconcileClient {
	return func(store wire.StoreID) wire.ReconcileClient {
		return wire.NewReconcileClient(reconcileConn{network: n, store: store})
	}
}

// reconcileConn looks up the connection to a store for each call. The service has no streams.
type reconcileConn struct {
	grpc.ClientConnInterface
	network *Network
	store   wire.StoreID
}

func (c reconcileConn) Invoke(ctx context.Context, method string, req, reply any, opts ...grpc.CallOption) error {
	conn, err := c.network.Conn(c.store)
	if err != nil {
		return err
	}
	if err := conn.Invoke(ctx, method, req, reply, opts...); err != nil {
		// Keep only the message: operators read these errors, and no caller looks at their codes.
		return errors.New(status.Convert(err).Message())
	}
	return nil
}

type gossipServer struct {
	wire.UnimplementedGossipServer
	gossip *gossip.Gossip
}

func (s gossipServer) Packet(ctx context.Context, packet *wire.GossipBytes) (*wire.GossipAck, error) {
	_, from, _ := callerOf(ctx)
	s.gossip.ReceivePacket(from, packet.Data)
	return &wire.GossipAck{}, nil
}

func (s gossipServer) Stream(stream wire.Gossip_StreamServer) error {
	return s.gossip.ServeStream(stream.Context(), stream)
}

// Reachable implements gossip.Network.
func (n *Network) Reachable() []wire.StoreID {
	return slices.DeleteFunc(n.Stores(), func(store wire.StoreID) bool { return !n.Up(store) })
}

// SendPacket implements gossip.Network.
func (n *Network) SendPacket(ctx context.Context, to wire.StoreID, data []byte) error {
	conn, err := n.Conn(to)
	if err != nil {
		return err
	}
	_, err = wire.NewGossipClient(conn).Packet(ctx, &wire.GossipBytes{Data: data})
	return err
}

// OpenStream implements gossip.Network.
func (n *Network) OpenStream(ctx context.Context, to wire.StoreID) (gossip.Stream, error) {
	conn, err := n.Conn(to)
	if err != nil {
		return nil, err
	}
	return wire.NewGossipClient(conn).Stream(ctx)
}
