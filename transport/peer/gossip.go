package peer

import (
	"context"
	"slices"

	"github.com/flotilla-kv/flotilla/antientropy/gossip"
	"github.com/flotilla-kv/flotilla/wire"
)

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

// Gossiping returns the network through which gossip reaches other members.
func Gossiping(n *Network) gossip.Network { return gossipClient{n} }

type gossipClient struct{ network *Network }

func (c gossipClient) Reachable() []wire.StoreID {
	return slices.DeleteFunc(c.network.Stores(), func(store wire.StoreID) bool { return !c.network.Up(store) })
}

func (c gossipClient) SendPacket(ctx context.Context, to wire.StoreID, data []byte) error {
	conn, err := c.network.Conn(to)
	if err != nil {
		return err
	}
	_, err = wire.NewGossipClient(conn).Packet(ctx, &wire.GossipBytes{Data: data})
	return err
}

func (c gossipClient) OpenStream(ctx context.Context, to wire.StoreID) (gossip.Stream, error) {
	conn, err := c.network.Conn(to)
	if err != nil {
		return nil, err
	}
	return wire.NewGossipClient(conn).Stream(ctx)
}
