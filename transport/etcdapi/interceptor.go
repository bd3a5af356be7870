package etcdapi

import (
	"cmp"
	"context"
	"errors"
	"net"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/quota/clientmem"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/keyspace"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire/electionpb"
)

// interceptor does what every call has in common, over gRPC and JSON alike.
type interceptor struct {
	admit    func(remote net.Addr) error
	observe  func(method string, took time.Duration, code codes.Code)
	auth     Auth
	leader   *leaderMonitor
	gate     *joinGate
	stopping context.Context
}

// unary returns the interceptor for one protocol. cost estimates the memory of a reply in that protocol.
func (i *interceptor) unary(cost func(proto.Message) int64) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (reply any, err error) {
		began, c := time.Now(), clientmem.CallOf(ctx)
		if mayTakeLong(info.FullMethod) {
			defer i.auth.KeepToken(ctx)()
		}
		if err = cmp.Or(c.Received(), i.check(ctx, info.FullMethod, request)); err == nil {
			reply, err = runHandler(ctx, c, request, handler, cost)
		}
		i.observe(info.FullMethod, time.Since(began), statusOf(err).Code())
		return reply, err
	}
}

// mayTakeLong reports whether a call could outlast its token. The frequent KV calls time out well before.
func mayTakeLong(method string) bool {
	switch method {
	case pb.KV_Range_FullMethodName, pb.KV_Put_FullMethodName, pb.KV_DeleteRange_FullMethodName, pb.KV_Txn_FullMethodName:
		return false
	}
	return true
}

// stream ends the handler's context when the server stops or goes back to waiting,
// or when the caller requires a leader and there has been none for a while.
func (i *interceptor) stream(impl any, stream serverStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) (err error) {
	began := time.Now()
	defer func() { i.observe(info.FullMethod, time.Since(began), statusOf(err).Code()) }()
	gateClosed := i.gate.closed.next()
	if err := i.check(stream.Context(), info.FullMethod, nil); err != nil {
		if (errors.Is(err, errNotJoined) || errors.Is(err, errDamaged)) && info.IsClientStream {
			redirectStream(stream.Context(), i.gate)
		}
		return err
	}
	defer i.auth.KeepToken(stream.Context())()
	ctx, release := wait.EndingWith(stream.Context(), i.stopping)
	defer release()
	ctx, release = wait.EndingWith(ctx, gateClosed)
	defer release()
	if requiresLeader(ctx) {
		ctx, release = wait.EndingWith(ctx, i.leader.lost.next())
		defer release()
	}
	return wait.CauseOr(ctx, handler(impl, streamWithContext{stream, ctx}))
}

func (i *interceptor) check(ctx context.Context, method string, request any) error {
	if err := i.gate.check(method, request); err != nil {
		return err
	}
	caller, _ := peer.FromContext(ctx)
	if err := i.admit(caller.Addr); err != nil {
		return status.Error(codes.PermissionDenied, err.Error())
	}
	// The leader is checked first, so that the usual call does not parse its metadata.
	if i.leader.missing() && requiresLeader(ctx) {
		return rpctypes.ErrGRPCNoLeader
	}
	if method == pb.Auth_Authenticate_FullMethodName && i.leader.missing() && connOf(ctx).logins.redirect(ctx) {
		return errNotSent
	}
	return nil
}

// serverStream is a gRPC or JSON stream.
type serverStream interface {
	grpc.ServerStream
	// send is SendMsg, once there is room for the reply. It gives up waiting for that when ctx ends.
	send(ctx context.Context, reply any) error
}

type streamWithContext struct {
	serverStream
	ctx context.Context
}

func (s streamWithContext) Context() context.Context { return s.ctx }
func (s streamWithContext) SendMsg(reply any) error  { return s.send(s.ctx, reply) }

// runHandler runs a unary handler. If a repeatable or metered call finds no room for its reply, it waits
// for room and runs the handler again. cost estimates the memory that a reply takes until it has been sent.
func runHandler(ctx context.Context, c *clientmem.Call, request any, handler grpc.UnaryHandler, cost func(proto.Message) int64) (reply any, _ error) {
	if metered(request) {
		ctx = statemachine.WithMeter(ctx, c.Charge)
	}
	err := c.Retry(ctx, func() error {
		built, err := handler(ctx, request)
		if err != nil {
			return err
		}
		// Only a read can be repeated when there is no room. A write's reply is always kept; if it can be large, the meter has reserved it.
		if bytes := cost(built.(proto.Message)); bytes > clientmem.SmallBytes && repeatable(request) {
			if err := c.Need(bytes); err != nil {
				return err
			}
		}
		reply = built
		return nil
	})
	return reply, err
}

// metered reports whether the store may charge for the reply's memory as it builds it. It never does for a plain Put or single-key Range.
func metered(request any) bool {
	switch r := request.(type) {
	case *pb.RangeRequest:
		return len(r.RangeEnd) > 0
	case *pb.PutRequest:
		return r.PrevKv
	case *pb.LeaseTimeToLiveRequest:
		return r.Keys
	case *pb.DeleteRangeRequest, *pb.TxnRequest:
		return true
	}
	return false
}

// repeatable reports whether the request is a read whose reply may be large.
func repeatable(request any) bool {
	switch r := request.(type) {
	case *pb.TxnRequest:
		readOnly, _ := keyspace.Classify(r)
		return readOnly
	case *pb.RangeRequest, *pb.LeaseTimeToLiveRequest, *pb.LeaseLeasesRequest, *electionpb.LeaderRequest,
		*pb.AuthUserGetRequest, *pb.AuthUserListRequest, *pb.AuthRoleGetRequest, *pb.AuthRoleListRequest:
		return true
	}
	return false
}
