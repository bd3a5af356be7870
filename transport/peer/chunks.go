package peer

import (
	"context"

	"github.com/flotilla-kv/flotilla/wire"
)

type chunksServer struct {
	wire.UnsafeChunksServer
	raft Raft
}

func (s chunksServer) FetchChunk(_ context.Context, req *wire.ChunkRequest) (*wire.ChunkResponse, error) {
	return s.raft.ServeChunk(req)
}

// FetchChunk asks a store for a staged chunk.
func (n *Network) FetchChunk(ctx context.Context, from wire.StoreID, req *wire.ChunkRequest) (*wire.ChunkResponse, error) {
	conn, err := n.Conn(from)
	if err != nil {
		return nil, err
	}
	return wire.NewChunksClient(conn).FetchChunk(ctx, req)
}
