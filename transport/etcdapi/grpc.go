package etcdapi

import (
	"context"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/tap"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/quota/clientmem"
)

const (
	// messageHeaderBytes precede each gRPC message.
	messageHeaderBytes = 5
	// streamWorkers is how many goroutines gRPC reuses for calls, so that their stacks stay grown. Further calls get new goroutines.
	streamWorkers = 256
	// With fixed flow-control windows, gRPC sends no pings to estimate bandwidth.
	connectionWindow = 4 << 20
	// etcd's clients may ping this often, some even with no call open.
	minPingInterval = 5 * time.Second
)

// grpcServer is a gRPC server whose calls are charged to their connections' memory.
type grpcServer struct{ *grpc.Server }

func newGRPCServer(calls *interceptor, limits Limits) grpcServer {
	return grpcServer{grpc.NewServer(
		grpc.Creds(handshaken{insecure.NewCredentials()}),
		grpc.InTapHandle(admitCall),
		grpc.UnaryInterceptor(calls.unary(protobufCost)),
		grpc.StreamInterceptor(calls.grpcStream),
		grpc.ForceServerCodecV2(codec{encoding.GetCodecV2(protocodec.Name)}),
		grpc.NumStreamWorkers(streamWorkers),
		grpc.ReadBufferSize(0), // frameReader buffers the reads
		grpc.StaticStreamWindowSize(clientmem.StreamWindow),
		grpc.StaticConnWindowSize(connectionWindow),
		grpc.MaxRecvMsgSize(maxMessageBytes),
		grpc.MaxHeaderListSize(maxHeaderBytes),
		grpc.MaxConcurrentStreams(limits.callsPerConnection()),
		grpc.ConnectionTimeout(handshakeTimeout),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: minPingInterval, PermitWithoutStream: true}),
		grpc.WaitForHandlers(true),
	)}
}

// admitCall charges a new call to its connection's memory, or refuses it. It runs before gRPC gives the call a goroutine.
func admitCall(ctx context.Context, info *tap.Info) (context.Context, error) {
	conn := connOf(ctx)
	return conn.memory.Open(ctx, conn.frames.opening, headerBytes(info.Header))
}

func headerBytes(header map[string][]string) (bytes int) {
	for name, values := range header {
		for _, value := range values {
			bytes += len(name) + len(value)
		}
	}
	return bytes
}

// transportStream is what gRPC's own stream can do beyond grpc.ServerTransportStream.
type transportStream interface {
	clientmem.StatusWriter
	SendCompress() string
}

// startCall starts c, and turns off compression of its replies, since the compressed copy would not be counted.
func startCall(ctx context.Context, c *clientmem.Call, streaming bool) error {
	stream := grpc.ServerTransportStreamFromContext(ctx).(transportStream)
	if err := c.Start(streaming, stream); err != nil || stream.SendCompress() == "" {
		return err
	}
	return grpc.SetSendCompressor(ctx, encoding.Identity)
}

// RegisterService wraps the unary handlers to count their memory. An interceptor would see a call only once its request has arrived.
func (s grpcServer) RegisterService(service *grpc.ServiceDesc, impl any) {
	counted := *service
	counted.Methods = slices.Clone(service.Methods)
	for i, method := range service.Methods {
		counted.Methods[i].Handler = func(impl any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
			c := clientmem.CallOf(ctx)
			defer c.End()
			if err := startCall(ctx, c, false); err != nil {
				return nil, err
			}
			reply, err := method.Handler(impl, ctx, decode, intercept)
			if err != nil {
				return nil, err
			}
			message := generated{reply.(proto.Message)}
			return encode(c, message, message.cachedSize())
		}
	}
	s.Server.RegisterService(&counted, impl)
}

func (i *interceptor) grpcStream(impl any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	c := clientmem.CallOf(stream.Context())
	defer c.End()
	if err := startCall(stream.Context(), c, true); err != nil {
		return err
	}
	return i.stream(impl, countedStream{stream, c}, info, handler)
}

// countedStream is a gRPC stream whose messages are charged to its call.
type countedStream struct {
	grpc.ServerStream
	call *clientmem.Call
}

func (s countedStream) RecvMsg(request any) error {
	err := s.ServerStream.RecvMsg(request)
	if err == nil {
		s.call.Consumed(messageHeaderBytes + proto.Size(request.(proto.Message)))
	}
	return err
}

func (s countedStream) send(ctx context.Context, reply any) error {
	if events, ok := reply.(*watchReply); ok {
		return sendEncoded(ctx, s, events)
	}
	return sendEncoded(ctx, s, generated{reply.(proto.Message)})
}

func sendEncoded[E encoder](ctx context.Context, s countedStream, reply E) error {
	size := reply.size()
	if err := s.call.EnsureMessage(ctx, int64(size+pieceOverhead)); err != nil {
		return err
	}
	message, err := encode(s.call, reply, size)
	if err != nil {
		return err
	}
	return s.SendMsg(message)
}
