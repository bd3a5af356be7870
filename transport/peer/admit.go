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

// callerKey holds the cluster, the calling store and the called store, eight bytes each.
const callerKey = "flotilla-caller-bin"

func (n *Network) caller(to wire.StoreID) string {
	b := binary.BigEndian.AppendUint64(nil, n.disk.Identity().ClusterId)
	b = binary.BigEndian.AppendUint64(b, uint64(n.id))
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

// From returns the store that made the call which ctx belongs to.
func From(ctx context.Context) wire.StoreID {
	_, from, _ := callerOf(ctx)
	return from
}

// admit lets members through. Meeting makes its own checks. A refusal is
// Unavailable, so that the caller tries elsewhere and its client is not blamed.
func (n *Network) admit(ctx context.Context, method string) error {
	if strings.HasPrefix(method, "/flotilla.v1.Meeting/") {
		return nil
	}
	cluster, from, to := callerOf(ctx)
	if err := n.checkAddressee(cluster, to); err != nil {
		return status.Error(codes.Unavailable, status.Convert(err).Message())
	}
	if n.refusal(from) != wire.Handshake_NONE {
		return status.Errorf(codes.Unavailable, "store %v is no longer a member", from)
	}
	return nil
}

func (n *Network) checkAddressee(cluster wire.ClusterID, to wire.StoreID) error {
	switch ours := wire.ClusterID(n.disk.Identity().ClusterId); {
	case !n.connected.Load():
		return status.Errorf(codes.FailedPrecondition, "node %q has not joined a cluster yet", n.opts.Name)
	case cluster != ours:
		return status.Errorf(codes.PermissionDenied, "node %q belongs to cluster %v, not to cluster %v", n.opts.Name, ours, cluster)
	case to != n.id:
		return status.Errorf(codes.FailedPrecondition, "node %q is store %v, not store %v", n.opts.Name, n.id, to)
	default:
		return nil
	}
}

func (n *Network) admitUnary(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	if err := n.admit(ctx, info.FullMethod); err != nil {
		return nil, err
	}
	return handler(ctx, req)
}

func (n *Network) admitStream(srv any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	if err := n.admit(stream.Context(), info.FullMethod); err != nil {
		return err
	}
	return handler(srv, stream)
}
