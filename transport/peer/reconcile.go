package peer

import (
	"context"
	"errors"

	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/antientropy"
	"github.com/flotilla-kv/flotilla/wire"
)

// ServeReconcile lets other members compare with, pull from and gossip with s.
func ServeReconcile(n *Network, s *antientropy.Service) {
	wire.RegisterReconcileServer(n, reconcileServer{Peer: s})
	wire.RegisterGossipServer(n, gossipServer{gossip: s.Gossip()})
}

type reconcileServer struct {
	antientropy.Peer
	wire.UnsafeReconcileServer
}

// Reconciling returns the way to other members' anti-entropy.
func Reconciling(n *Network) func(wire.StoreID) antientropy.Peer {
	return func(store wire.StoreID) antientropy.Peer { return reconcileClient{n, store} }
}

type reconcileClient struct {
	network *Network
	store   wire.StoreID
}

func reconcileCall[Reply any](ctx context.Context, c reconcileClient, method string, req any) (*Reply, error) {
	conn, err := c.network.Conn(c.store)
	if err != nil {
		return nil, err
	}
	reply := new(Reply)
	if err := conn.Invoke(ctx, method, req, reply); err != nil {
		// Operators read these errors, and no caller tells their codes apart.
		return nil, errors.New(status.Convert(err).Message())
	}
	return reply, nil
}

func (c reconcileClient) Open(ctx context.Context, req *wire.PullOpen) (*wire.PullOffer, error) {
	return reconcileCall[wire.PullOffer](ctx, c, wire.Reconcile_Open_FullMethodName, req)
}

func (c reconcileClient) Nodes(ctx context.Context, req *wire.PullNodes) (*wire.PullNodes, error) {
	return reconcileCall[wire.PullNodes](ctx, c, wire.Reconcile_Nodes_FullMethodName, req)
}

func (c reconcileClient) Versions(ctx context.Context, req *wire.PullWants) (*wire.PullHistories, error) {
	return reconcileCall[wire.PullHistories](ctx, c, wire.Reconcile_Versions_FullMethodName, req)
}

func (c reconcileClient) Release(ctx context.Context, req *wire.PullRelease) (*wire.ReconcileDone, error) {
	return reconcileCall[wire.ReconcileDone](ctx, c, wire.Reconcile_Release_FullMethodName, req)
}

func (c reconcileClient) Fetch(ctx context.Context, req *wire.FetchRequest) (*wire.FetchResponse, error) {
	return reconcileCall[wire.FetchResponse](ctx, c, wire.Reconcile_Fetch_FullMethodName, req)
}

func (c reconcileClient) Root(ctx context.Context, req *wire.RootRequest) (*wire.RootResponse, error) {
	return reconcileCall[wire.RootResponse](ctx, c, wire.Reconcile_Root_FullMethodName, req)
}

func (c reconcileClient) Check(ctx context.Context, req *wire.CheckRequest) (*wire.CheckResponse, error) {
	return reconcileCall[wire.CheckResponse](ctx, c, wire.Reconcile_Check_FullMethodName, req)
}

func (c reconcileClient) Inspect(ctx context.Context, req *wire.RootRequest) (*wire.ReplicaVerdict, error) {
	return reconcileCall[wire.ReplicaVerdict](ctx, c, wire.Reconcile_Inspect_FullMethodName, req)
}
