package etcdapi

import (
	"cmp"
	"context"
	"errors"
	"net"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/wait"
)

const firstMessageWait = 50 * time.Millisecond

// interceptor does what every call has in common, over gRPC and JSON alike.
type interceptor struct {
	admit    func(remote net.Addr) error
	observe  func(method string, took time.Duration, err error)
	auth     Auth
	leader   *leaderMonitor
	gate     *joinGate
	stopping context.Context
}

// unary is for a protocol in which a reply takes the memory that cost says.
func (i *interceptor) unary(cost func(proto.Message) int64) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (reply any, err error) {
		began, c := time.Now(), callOf(ctx)
		if mayTakeLong(info.FullMethod) {
			defer i.auth.KeepToken(ctx)()
		}
		if err = cmp.Or(c.received(), i.check(ctx, info.FullMethod, request)); err == nil {
			reply, err = c.answer(ctx, request, handler, cost)
		}
		i.observe(info.FullMethod, time.Since(began), err)
		return reply, err
	}
}

// mayTakeLong spares the frequent calls, which time out well before a token does.
func mayTakeLong(method string) bool {
	switch method {
	case pb.KV_Range_FullMethodName, pb.KV_Put_FullMethodName, pb.KV_DeleteRange_FullMethodName, pb.KV_Txn_FullMethodName:
		return false
	}
	return true
}

// stream ends the handler's context when the server stops or goes back to waiting,
// or when the caller requires a leader and there has been none for a while.
func (i *interceptor) stream(impl any, stream sender, info *grpc.StreamServerInfo, handler grpc.StreamHandler) (err error) {
	began := time.Now()
	defer func() { i.observe(info.FullMethod, time.Since(began), err) }()
	if err := i.check(stream.Context(), info.FullMethod, nil); err != nil {
		if errors.Is(err, errNotJoined) && info.IsClientStream {
			i.sendElsewhere(stream.Context())
		}
		return err
	}
	defer i.auth.KeepToken(stream.Context())()
	ctx, release := endingWith(stream.Context(), i.stopping)
	defer release()
	ctx, release = endingWith(ctx, i.gate.untilShut())
	defer release()
	if requiresLeader(ctx) {
		ctx, release = endingWith(ctx, i.leader.tenure())
		defer release()
	}
	return causeOr(ctx, handler(impl, streamWithContext{stream, ctx}))
}

// sendElsewhere sees to it that etcd's client opens a stream that is about to be refused on another node.
func (i *interceptor) sendElsewhere(ctx context.Context) {
	// If the refusal comes before the client's first message, the client sees only EOF, and gives up.
	wait.Sleep(ctx, firstMessageWait)
	// It logs in before each stream and uses its endpoints in turn, so with two
	// it would open every stream here, unless it has no connection here for a while.
	if conn := callOf(ctx).conn; conn.logins.loggedInElsewhere(ctx) {
		i.gate.pause()
		_ = conn.socket.Close() // It may be closed already.
	}
}

func (i *interceptor) check(ctx context.Context, method string, request any) error {
	if err := i.gate.check(method, request); err != nil {
		return err
	}
	caller, _ := peer.FromContext(ctx)
	if err := i.admit(caller.Addr); err != nil {
		return status.Error(codes.PermissionDenied, err.Error())
	}
	// In this order, the usual call does not look at its metadata.
	if i.leader.missing() && requiresLeader(ctx) {
		return rpctypes.ErrGRPCNoLeader
	}
	if method == pb.Auth_Authenticate_FullMethodName && i.leader.missing() && callOf(ctx).conn.logins.redirect(ctx) {
		return errNotSent
	}
	return nil
}

func requiresLeader(ctx context.Context) bool {
	return slices.Contains(metadata.ValueFromIncomingContext(ctx, rpctypes.MetadataRequireLeaderKey), rpctypes.MetadataHasLeader)
}

// endingWith returns a child of ctx that also ends when other does, with its cause.
func endingWith(ctx, other context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	disarm := context.AfterFunc(other, func() { cancel(context.Cause(other)) })
	return ctx, func() {
		disarm()
		cancel(nil)
	}
}

// causeOr names the reason that ctx ended in place of the error this led to.
// Clients reconnect after "server stopped", but not after "canceled".
func causeOr(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// sender is a stream of either protocol.
type sender interface {
	grpc.ServerStream
	// send is SendMsg, once there is room for the reply. It gives up waiting for that when ctx ends.
	send(ctx context.Context, reply any) error
}

type streamWithContext struct {
	sender
	ctx context.Context
}

func (s streamWithContext) Context() context.Context { return s.ctx }
func (s streamWithContext) SendMsg(reply any) error  { return s.send(s.ctx, reply) }
