package peer

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/placement/controller"
	"github.com/flotilla-kv/flotilla/wire"
)

// ServePlacement lets members call controller. It must come before Serve.
func ServePlacement(n *Network, controller *controller.Controller) {
	wire.RegisterPlacementServer(n, placementServer{controller: controller})
}

type placementServer struct {
	wire.UnimplementedPlacementServer
	controller *controller.Controller
}

func (s placementServer) Report(ctx context.Context, req *wire.ReportRequest) (*wire.NodeReport, error) {
	return s.controller.Report(ctx, req)
}

func (s placementServer) Order(ctx context.Context, order *wire.PlacementOrder) (*wire.PlacementDone, error) {
	return &wire.PlacementDone{}, s.controller.HandleOrder(ctx, order)
}

func (s placementServer) Petition(ctx context.Context, req *wire.AdminRequest) (*wire.PlacementDone, error) {
	return &wire.PlacementDone{}, s.controller.HandleAdminRequest(ctx, req)
}

// Placement returns a client of another store's placement service.
func (n *Network) Placement(store wire.StoreID) (wire.PlacementClient, error) {
	conn, err := n.Conn(store)
	if err != nil {
		return nil, status.Error(codes.Unavailable, err.Error())
	}
	return wire.NewPlacementClient(conn), nil
}
