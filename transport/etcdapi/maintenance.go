package etcdapi

import (
	"cmp"
	"context"
	"slices"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/quota/clientmem"
	"github.com/flotilla-kv/flotilla/wire"
)

var (
	errNoDowngrade = status.Error(codes.Unimplemented,
		"flotilla: Downgrade does not apply; to go back to etcd, save a snapshot and restore it with etcdutl")
	errUnknownAlarm = status.Error(codes.InvalidArgument, "flotilla: unknown alarm action or type")
)

type maintenanceService struct {
	pb.UnsafeMaintenanceServer
	Options
}

// Status answers from what this node knows, so that it works without a leader.
func (s maintenanceService) Status(ctx context.Context, _ *pb.StatusRequest) (*pb.StatusResponse, error) {
	if err := s.Auth.RequireUser(ctx); err != nil {
		return nil, err
	}
	leader, term := s.Store.Leader()
	replica, usage := s.Node.FirstRange(), s.Node.Usage()
	reply := &pb.StatusResponse{
		Header:           s.Store.Header(0),
		Version:          etcdVersion,
		StorageVersion:   etcdMinorVersion,
		Leader:           uint64(leader),
		RaftTerm:         term,
		RaftIndex:        replica.GetCommitIndex(),
		RaftAppliedIndex: replica.GetAppliedIndex(),
		DbSize:           usage.FileSize,
		DbSizeInUse:      usage.InUse,
		DbSizeQuota:      usage.FileSize + usage.DiskFree,
		DowngradeInfo:    &pb.DowngradeInfo{},
	}
	if leader == 0 {
		reply.Errors = append(reply.Errors, rpctypes.ErrNoLeader.Error())
	}
	for _, alarm := range localAlarms(ctx, s.Store, s.Node) {
		reply.Errors = append(reply.Errors, alarm.String())
	}
	return reply, nil
}

// localAlarms returns the node's own alarms, and those raised through the API as far as it knows them.
func localAlarms(ctx context.Context, store Keyspace, node Node) []*pb.AlarmMember {
	access, _ := store.Access(ctx, false) // The probes' own reads report a store that cannot be read.
	alarms := slices.Clone(access.GetAlarms())
	for _, alarm := range node.Alarms() {
		alarms = append(alarms, &pb.AlarmMember{MemberID: store.Header(0).MemberId, Alarm: alarm})
	}
	return alarms
}

func (s maintenanceService) Alarm(ctx context.Context, r *pb.AlarmRequest) (*pb.AlarmResponse, error) {
	if r.Action == pb.AlarmRequest_GET {
		return s.listAlarms(ctx, r.Alarm)
	}
	if err := s.Auth.ConfirmRoot(ctx); err != nil {
		return nil, err
	}
	if pb.AlarmRequest_AlarmAction_name[int32(r.Action)] == "" || pb.AlarmType_name[int32(r.Alarm)] == "" {
		return nil, errUnknownAlarm
	}
	result, err := s.Store.Submit(ctx, &wire.Command{Op: &wire.Command_Alarm{Alarm: r}})
	if err != nil {
		return nil, err
	}
	reply := &pb.AlarmResponse{Header: s.Store.Header(0)}
	if result.Alarm != nil {
		reply.Alarms = []*pb.AlarmMember{result.Alarm}
	}
	return reply, nil
}

func (s maintenanceService) listAlarms(ctx context.Context, only pb.AlarmType) (*pb.AlarmResponse, error) {
	if err := s.Auth.RequireUser(ctx); err != nil {
		return nil, err
	}
	access, err := s.Store.Access(ctx, true)
	if err != nil {
		return nil, err
	}
	reply := &pb.AlarmResponse{Header: s.Store.Header(0)}
	for _, alarm := range slices.Concat(access.GetAlarms(), s.Controller.Alarms(ctx)) {
		listed := slices.ContainsFunc(reply.Alarms, func(other *pb.AlarmMember) bool { return proto.Equal(alarm, other) })
		if !listed && (only == pb.AlarmType_NONE || only == alarm.Alarm) {
			reply.Alarms = append(reply.Alarms, alarm)
		}
	}
	return reply, nil
}

func (s maintenanceService) HashKV(ctx context.Context, r *pb.HashKVRequest) (*pb.HashKVResponse, error) {
	if err := s.Auth.ConfirmRoot(ctx); err != nil {
		return nil, err
	}
	return s.Store.HashKV(ctx, r)
}

// Hash is HashKV of the current revision, since the nodes' files differ even when their contents agree.
func (s maintenanceService) Hash(ctx context.Context, _ *pb.HashRequest) (*pb.HashResponse, error) {
	keys, err := s.HashKV(ctx, &pb.HashKVRequest{})
	return &pb.HashResponse{Header: keys.GetHeader(), Hash: keys.GetHash()}, err
}

func (s maintenanceService) Defragment(ctx context.Context, _ *pb.DefragmentRequest) (*pb.DefragmentResponse, error) {
	if err := s.Auth.RequireRoot(ctx); err != nil {
		return nil, err
	}
	return &pb.DefragmentResponse{}, s.Node.Defragment(ctx)
}

func (s maintenanceService) MoveLeader(ctx context.Context, r *pb.MoveLeaderRequest) (*pb.MoveLeaderResponse, error) {
	if err := s.Auth.RequireRoot(ctx); err != nil {
		return nil, err
	}
	if leader, _ := s.Store.Leader(); uint64(leader) != s.Store.Header(0).MemberId {
		return nil, rpctypes.ErrGRPCNotLeader
	}
	return &pb.MoveLeaderResponse{}, s.Controller.MoveLeader(ctx, wire.StoreID(r.TargetID))
}

func (s maintenanceService) Snapshot(_ *pb.SnapshotRequest, client pb.Maintenance_SnapshotServer) error {
	ctx := client.Context()
	if err := s.Auth.RequireRescuer(ctx); err != nil {
		return err
	}
	// Check the caller again before the first piece: if a quorum has returned meanwhile, it may show that the permission was revoked.
	stillAllowed := sync.OnceValue(func() error { return s.Auth.RequireRescuer(ctx) })
	send := func(piece *pb.SnapshotResponse) error {
		clientmem.CallOf(ctx).MarkSnapshot()
		if err := stillAllowed(); err != nil {
			return err
		}
		piece.Version = etcdMinorVersion
		return client.Send(piece)
	}
	return clientmem.CallOf(ctx).RetrySnapshot(ctx, func() error { return s.Backup(ctx, send) })
}

func (s maintenanceService) Downgrade(ctx context.Context, _ *pb.DowngradeRequest) (*pb.DowngradeResponse, error) {
	return nil, cmp.Or(s.Auth.RequireRoot(ctx), errNoDowngrade)
}
