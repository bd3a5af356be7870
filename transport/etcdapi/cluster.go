package etcdapi

import (
	"cmp"
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/wire"
)

var (
	errNodesAddThemselves = status.Error(codes.Unimplemented,
		"flotilla: nodes add themselves: start the new one with an empty data_dir and any member's peer address in cluster.seeds")
	errNodesPromoteThemselves = status.Error(codes.Unimplemented,
		"flotilla: a new node's replicas become voters by themselves once they have caught up; see `flotilla status`")
	errNodesUpdateThemselves = status.Error(codes.Unimplemented,
		"flotilla: nodes announce their own addresses: change peer.advertise in the node's config and restart it")
)

type clusterService struct {
	pb.UnsafeClusterServer
	Options
}

func (s clusterService) MemberList(ctx context.Context, r *pb.MemberListRequest) (*pb.MemberListResponse, error) {
	if err := s.Auth.RequireUser(ctx); err != nil {
		return nil, err
	}
	members, err := s.members(ctx, r.Linearizable)
	return &pb.MemberListResponse{Header: headerAt(s.Store, 0), Members: members}, err
}

func (s clusterService) MemberRemove(ctx context.Context, r *pb.MemberRemoveRequest) (*pb.MemberRemoveResponse, error) {
	if err := s.Auth.ConfirmRoot(ctx); err != nil {
		return nil, err
	}
	if err := s.Controller.RemoveMember(ctx, wire.StoreID(r.ID)); err != nil {
		return nil, err
	}
	members, err := s.members(ctx, true)
	return &pb.MemberRemoveResponse{Header: headerAt(s.Store, 0), Members: members}, err
}

func (s clusterService) members(ctx context.Context, fresh bool) ([]*pb.Member, error) {
	cluster, err := s.Store.Cluster(ctx, fresh)
	if err != nil {
		return nil, err
	}
	scheme := "http://"
	if s.PeerTLS {
		scheme = "https://"
	}
	var members []*pb.Member
	for _, m := range cluster.GetMembers() {
		if m.State != wire.Member_REMOVED {
			members = append(members, &pb.Member{ID: m.StoreId, Name: m.Name, PeerURLs: []string{scheme + m.PeerAddress}, ClientURLs: m.ClientUrls})
		}
	}
	return members, nil
}

func (s clusterService) MemberAdd(ctx context.Context, _ *pb.MemberAddRequest) (*pb.MemberAddResponse, error) {
	return nil, cmp.Or(s.Auth.RequireRoot(ctx), errNodesAddThemselves)
}

func (s clusterService) MemberPromote(ctx context.Context, _ *pb.MemberPromoteRequest) (*pb.MemberPromoteResponse, error) {
	return nil, cmp.Or(s.Auth.RequireRoot(ctx), errNodesPromoteThemselves)
}

func (s clusterService) MemberUpdate(ctx context.Context, _ *pb.MemberUpdateRequest) (*pb.MemberUpdateResponse, error) {
	return nil, cmp.Or(s.Auth.RequireRoot(ctx), errNodesUpdateThemselves)
}
