package peer

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/wire"
)

const (
	windowBytes = 8 << 20
	bufferBytes = 256 << 10
	// keepaliveTime is the shortest ping interval that gRPC allows. A link's own pings detect a silent peer much sooner.
	keepaliveTime = 10 * time.Second
)

func newServer(opts Options, extra ...grpc.ServerOption) *grpc.Server {
	if opts.TLS != nil {
		extra = append(extra, grpc.Creds(credentials.NewTLS(opts.TLS)))
	}
	return grpc.NewServer(append(extra,
		grpc.MaxRecvMsgSize(math.MaxInt32),
		grpc.StaticStreamWindowSize(windowBytes),
		grpc.StaticConnWindowSize(4*windowBytes),
		grpc.ReadBufferSize(bufferBytes),
		grpc.WriteBufferSize(bufferBytes),
		grpc.NumStreamWorkers(32),
		grpc.WaitForHandlers(true),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: keepaliveTime, Timeout: keepaliveTime}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: keepaliveTime / 2, PermitWithoutStream: true}),
	)...)
}

// conn is a connection to one address.
type conn struct {
	*grpc.ClientConn
	// tlsRefused is set once either side has rejected the other's TLS.
	tlsRefused atomic.Bool
}

func dial(opts Options, address string) (c *conn, err error) {
	c, creds := &conn{}, insecure.NewCredentials()
	if opts.TLS != nil {
		creds = observedTLS{credentials.NewTLS(opts.TLS), &c.tlsRefused}
	}
	options := []grpc.DialOption{
		grpc.WithTransportCredentials(creds),
		grpc.WithNoProxy(),
		grpc.WithDisableRetry(),
		grpc.WithIdleTimeout(0),
		grpc.WithStaticStreamWindowSize(windowBytes),
		grpc.WithStaticConnWindowSize(4 * windowBytes),
		grpc.WithReadBufferSize(bufferBytes),
		grpc.WithWriteBufferSize(bufferBytes),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: keepaliveTime, Timeout: keepaliveTime}),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: maxRedial},
			MinConnectTimeout: handshakeTimeout,
		}),
	}
	if opts.Dial != nil {
		options = append(options, grpc.WithContextDialer(opts.Dial))
	}
	c.ClientConn, err = grpc.NewClient("passthrough:///"+address, options...)
	return c, err
}

// incompatibleError means that a node runs at an address, but its protocol version or its
// TLS does not fit this node's. It may be serving clients together with other nodes.
type incompatibleError struct{ reason string }

func (e incompatibleError) Error() string { return e.reason }

func isIncompatible(err error) bool { return errors.As(err, new(incompatibleError)) }

// hello calls Hello, which every protocol version answers. It may return an incompatibleError.
func (c *conn) hello(ctx context.Context, req *wire.HelloRequest) (*wire.HelloResponse, error) {
	hello, err := wire.NewMeetingClient(c).Hello(ctx, req)
	switch {
	case err != nil && c.tlsRefused.Load():
		return nil, incompatibleError{status.Convert(err).Message()}
	case err == nil && hello.Protocol != Protocol:
		return nil, incompatibleError{fmt.Sprintf("node %q speaks protocol %d, not %d", hello.Self.GetName(), hello.Protocol, Protocol)}
	}
	return hello, err
}

// explain turns the error of a failed handshake into an incompatibleError, if a mismatch of TLS or protocol version caused it.
func (c *conn) explain(ctx context.Context, err error) error {
	if c.tlsRefused.Load() {
		return incompatibleError{status.Convert(err).Message()}
	}
	// FailedPrecondition has several causes. A call of Hello shows whether a different protocol version is the one.
	if status.Code(err) == codes.FailedPrecondition {
		if _, helloErr := c.hello(ctx, &wire.HelloRequest{}); helloErr != nil {
			return helloErr
		}
	}
	return err
}

// observedTLS records whether TLS was refused, because gRPC reduces that error to text.
type observedTLS struct {
	credentials.TransportCredentials
	refused *atomic.Bool
}

func (o observedTLS) ClientHandshake(ctx context.Context, authority string, raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	secure, info, err := o.TransportCredentials.ClientHandshake(ctx, authority, raw)
	if err == nil {
		// Wait for the server's first byte; a gRPC server always speaks first. In TLS 1.3 a client learns only at its
		// first read that its certificate was rejected, and a write before that may fail with a broken pipe instead.
		defer context.AfterFunc(ctx, func() { _ = raw.Close() })()
		peeked := peekedConn{secure, bufio.NewReaderSize(secure, 1)}
		if _, err = peeked.reader.Peek(1); err == nil {
			return peeked, info, nil
		}
		_ = raw.Close()
	}
	if refusedByTLS(err) && ctx.Err() == nil {
		o.refused.Store(true)
	}
	return nil, nil, err
}

// refusedByTLS tells a handshake that one side rejected from one that the network broke.
func refusedByTLS(err error) bool {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return op.Op == "remote error" || op.Op == "local error" // This is how crypto/tls reports alerts.
	}
	return !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF)
}

type peekedConn struct {
	net.Conn
	reader *bufio.Reader
}

func (c peekedConn) Read(p []byte) (int, error) { return c.reader.Read(p) }
