package peer

import (
	"context"
	"encoding/binary"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/wire"
)

// callerKey is the gRPC header that names the cluster, the calling store and the called store, in eight bytes each.
const callerKey = "flotilla-caller-bin"

func encodeCaller(cluster wire.ClusterID, from, to wire.StoreID) string {
	b := binary.BigEndian.AppendUint64(nil, uint64(cluster))
	b = binary.BigEndian.AppendUint64(b, uint64(from))
	return string(binary.BigEndian.AppendUint64(b, uint64(to)))
}

func withCaller(ctx context.Context, caller string) context.Context {
	return metadata.NewOutgoingContext(ctx, metadata.MD{callerKey: {caller}})
}

func callerOf(ctx context.Context) (cluster wire.ClusterID, from, to wire.StoreID) {
	values := metadata.ValueFromIncomingContext(ctx, callerKey)
	if len(values) != 1 || len(values[0]) != 24 {
		return 0, 0, 0
	}
	b := []byte(values[0])
	return wire.ClusterID(binary.BigEndian.Uint64(b)), wire.StoreID(binary.BigEndian.Uint64(b[8:])), wire.StoreID(binary.BigEndian.Uint64(b[16:]))
}

// admission checks the caller and the callee of each incoming call (J2).
type admission struct {
	name     string
	registry *registry
}

// admit refuses a call unless it is from a member, to this store. The Meeting service makes its own checks.
// A refusal has the code Unavailable, so that the caller tries another node instead of failing its client.
func (a admission) admit(ctx context.Context, method string) error {
	if strings.HasPrefix(method, "/flotilla.v1.Meeting/") {
		return nil
	}
	cluster, from, to := callerOf(ctx)
	if err := a.checkCallee(cluster, to); err != nil {
		return status.Error(codes.Unavailable, status.Convert(err).Message())
	}
	if a.registry.refusal(from) != wire.Handshake_NONE {
		return status.Errorf(codes.Unavailable, "store %v is no longer a member", from)
	}
	return nil
}

func (a admission) checkCallee(cluster wire.ClusterID, to wire.StoreID) error {
	switch ours := wire.ClusterID(a.registry.disk.Identity().ClusterId); {
	case !a.registry.loaded.Load():
		return status.Errorf(codes.FailedPrecondition, "node %q has not joined a cluster yet", a.name)
	case cluster != ours:
		return status.Errorf(codes.PermissionDenied, "node %q belongs to cluster %v, not to cluster %v", a.name, ours, cluster)
	case to != a.registry.self:
		return status.Errorf(codes.FailedPrecondition, "node %q is store %v, not store %v", a.name, a.registry.self, to)
	default:
		return nil
	}
}

func (a admission) admitUnary(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	if err := a.admit(ctx, info.FullMethod); err != nil {
		return nil, err
	}
	return handler(ctx, req)
}

func (a admission) admitStream(srv any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	if err := a.admit(stream.Context(), info.FullMethod); err != nil {
		return err
	}
	return handler(srv, stream)
}
