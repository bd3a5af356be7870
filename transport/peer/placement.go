package peer

import (
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/wire"
)

// Placement returns a client of another store's placement service.
func (n *Network) Placement(store wire.StoreID) (wire.PlacementClient, error) {
	conn, err := n.Conn(store)
	if err != nil {
		return nil, status.Error(codes.Unavailable, err.Error())
	}
	return wire.NewPlacementClient(conn), nil
}
