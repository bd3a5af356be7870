package peer

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/wire"
)

// Fence asks a store to fence one replica. Any error means that it is not fenced (F2).
func (n *Network) Fence(ctx context.Context, to wire.StoreID, req *wire.FenceRequest) (*wire.FenceResponse, error) {
	conn, err := n.Conn(to)
	if err != nil {
		return nil, err
	}
	return wire.NewFencingClient(conn).Fence(ctx, req)
}

type fencingServer struct {
	wire.UnimplementedFencingServer
	raft Raft
}

func (s fencingServer) Fence(ctx context.Context, req *wire.FenceRequest) (*wire.FenceResponse, error) {
	resp, err := s.raft.Fence(ctx, req)
	if err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	return resp, nil
}
