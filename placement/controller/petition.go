package controller

import (
	"context"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

// controllerWait is how long a petition looks for a controller that will hear it.
const controllerWait = 7 * time.Second

var errNotController = status.Error(codes.Unavailable, "this node does not lead range 1")

// RemoveMember hands a member's replicas over and removes it for good. It
// refuses if a range would lose its quorum. If ctx ends first, the removal goes on.
func (s *Controller) RemoveMember(ctx context.Context, store wire.StoreID) error {
	return s.petition(ctx, &wire.AdminRequest{Kind: &wire.AdminRequest_RemoveStore{RemoveStore: uint64(store)}})
}

// MoveLeader makes the voter on store the leader of range 1.
func (s *Controller) MoveLeader(ctx context.Context, store wire.StoreID) error {
	return s.petition(ctx, &wire.AdminRequest{Kind: &wire.AdminRequest_LeadStore{LeadStore: uint64(store)}})
}

// Move replaces one replica of a range by a new one. If ctx ends first, the move goes on.
func (s *Controller) Move(ctx context.Context, move *wire.ReplicaMove) error {
	return s.petition(ctx, &wire.AdminRequest{Kind: &wire.AdminRequest_Move{Move: move}})
}

// Merge removes the boundary at key, first moving the range that starts there
// to its left neighbor's nodes.
func (s *Controller) Merge(ctx context.Context, key []byte) error {
	return s.petition(ctx, &wire.AdminRequest{Kind: &wire.AdminRequest_MergeKey{MergeKey: key}})
}

// register enters this node in the member list, however long that takes.
func (s *Controller) register(ctx context.Context) {
	for {
		err := s.petition(ctx, &wire.AdminRequest{Kind: &wire.AdminRequest_Register{Register: s.self()}})
		if err == nil || !wait.Sleep(ctx, 100*time.Millisecond) {
			return
		}
		s.opts.Log.Debug("cannot register as a member yet", "error", err)
	}
}

// petition puts a request to the reigning controller, and again to its successors.
func (s *Controller) petition(ctx context.Context, petition *wire.AdminRequest) error {
	pause := backoff{next: 2 * time.Millisecond, limit: 100 * time.Millisecond}
	for waited := time.Duration(0); waited < controllerWait; {
		if controller := s.findController(ctx); controller != 0 {
			if err := s.petitionAt(ctx, controller, petition); status.Code(err) != codes.Unavailable {
				return err
			}
			petition = &wire.AdminRequest{Kind: petition.Kind, Retry: true}
		}
		if waited += pause.next; !pause.wait(ctx) {
			return status.FromContextError(ctx.Err()).Err()
		}
	}
	return rpctypes.ErrGRPCNoLeader
}

// findController returns the store that seems to lead range 1, or zero.
func (s *Controller) findController(ctx context.Context) wire.StoreID {
	if s.reign.Load() != nil {
		return s.id
	}
	if first, _ := s.inspect(ctx, wire.FirstRange, s.everyone()); first != nil {
		return first.Leader
	}
	return 0
}

func (s *Controller) petitionAt(ctx context.Context, store wire.StoreID, petition *wire.AdminRequest) error {
	if store == s.id {
		return s.HandleAdminRequest(ctx, petition)
	}
	client, err := s.opts.Peers.Placement(store)
	if err != nil {
		return err
	}
	_, err = client.Petition(ctx, petition)
	return err
}

// HandleAdminRequest answers a petition. The code Unavailable means: ask the next controller.
func (s *Controller) HandleAdminRequest(ctx context.Context, petition *wire.AdminRequest) error {
	r := s.reign.Load()
	if r == nil {
		return errNotController
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(r.ctx, cancel)()

	var err error
	switch kind := petition.Kind.(type) {
	case *wire.AdminRequest_Register:
		err = r.enrol(ctx, kind.Register)
	case *wire.AdminRequest_RemoveStore:
		err = r.remove(ctx, wire.StoreID(kind.RemoveStore), petition.Retry)
	case *wire.AdminRequest_LeadStore:
		err = r.abdicate(ctx, wire.StoreID(kind.LeadStore))
	case *wire.AdminRequest_Move:
		err = r.moveByHand(ctx, kind.Move, petition.Retry)
	case *wire.AdminRequest_MergeKey:
		err = r.mergeByHand(ctx, kind.MergeKey, petition.Retry)
	default:
		return status.Error(codes.Unimplemented, "unknown petition")
	}
	if err != nil && (r.state() == nil || r.ctx.Err() != nil) {
		return errNotController
	}
	return err
}
