package controller

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/keyspace"
	"github.com/flotilla-kv/flotilla/wire"
)

// leaderTimeout is how long an admin request waits for the ranges that it needs to have a leader.
const leaderTimeout = 7 * time.Second

var (
	// After errNotLeader the request has had no effect. After errDeposed it may have.
	errNotLeader = status.Error(codes.Unavailable, "the placement controller does not run on this node")
	errDeposed   = status.Error(codes.Unavailable, "this node no longer leads range 1")
)

// AdminClient sends admin requests to range 1's leader.
type AdminClient struct {
	self wire.StoreID
	// local takes the requests while this node is the leader.
	local    wire.PlacementServer
	peers    Peers
	keyspace *keyspace.Keyspace
}

// RemoveMember moves a member's replicas away and removes it permanently. It
// refuses if a range would lose its quorum. If ctx ends first, the removal goes on.
func (c *AdminClient) RemoveMember(ctx context.Context, store wire.StoreID) error {
	return c.send(ctx, &wire.AdminRequest{Kind: &wire.AdminRequest_RemoveStore{RemoveStore: uint64(store)}})
}

// MoveLeader makes the voter on store the leader of range 1.
func (c *AdminClient) MoveLeader(ctx context.Context, store wire.StoreID) error {
	return c.send(ctx, &wire.AdminRequest{Kind: &wire.AdminRequest_LeadStore{LeadStore: uint64(store)}})
}

// Move replaces one replica of a range by a new one. If ctx ends first, the move goes on.
func (c *AdminClient) Move(ctx context.Context, move *wire.ReplicaMove) error {
	return c.send(ctx, &wire.AdminRequest{Kind: &wire.AdminRequest_Move{Move: move}})
}

// Merge removes the boundary at key, first moving the range that starts there
// to its left neighbor's nodes.
func (c *AdminClient) Merge(ctx context.Context, key []byte) error {
	return c.send(ctx, &wire.AdminRequest{Kind: &wire.AdminRequest_MergeKey{MergeKey: key}})
}

// register adds this node to the member list, and retries until that succeeds or ctx ends.
func (c *AdminClient) register(ctx context.Context, self *wire.Member, log *slog.Logger) {
	for {
		err := c.send(ctx, &wire.AdminRequest{Kind: &wire.AdminRequest_Register{Register: self}})
		if err == nil || !wait.Sleep(ctx, 100*time.Millisecond) {
			return
		}
		log.Debug("cannot register as a member yet", "error", err)
	}
}

// send sends a request to range 1's leader, and again to the next one if the leader changes.
func (c *AdminClient) send(ctx context.Context, req *wire.AdminRequest) error {
	pause := backoff{next: 2 * time.Millisecond, limit: 100 * time.Millisecond}
	for waited := time.Duration(0); waited < leaderTimeout; {
		_, err := c.sendTo(ctx, c.keyspace.LocateLeader(), req)
		if status.Code(err) != codes.Unavailable {
			return err
		}
		if !errors.Is(err, errNotLeader) {
			req = &wire.AdminRequest{Kind: req.Kind, Retry: true}
		}
		if waited += pause.next; !pause.wait(ctx) {
			return status.FromContextError(ctx.Err()).Err()
		}
	}
	return rpctypes.ErrGRPCNoLeader
}

func (c *AdminClient) sendTo(ctx context.Context, leader wire.StoreID, req *wire.AdminRequest) (*wire.PlacementDone, error) {
	if leader == c.self {
		return c.local.Petition(ctx, req)
	}
	client, err := c.peers.Placement(leader)
	if err != nil { // The leader is unknown or not connected.
		return nil, errNotLeader
	}
	return client.Petition(ctx, req)
}
