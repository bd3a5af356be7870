package cluster

import (
	"crypto/tls"
	"math"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/flotilla-kv/flotilla/internal/must"
)

// quickReconnect replaces gRPC's pause of a second or more after a refused connection.
var quickReconnect = grpc.WithConnectParams(grpc.ConnectParams{
	Backoff:           backoff.Config{BaseDelay: 10 * time.Millisecond, Multiplier: 1.1, MaxDelay: 50 * time.Millisecond},
	MinConnectTimeout: must.Timeout,
})

// NewClient returns a silent client that reconnects quickly and is closed when the test ends.
func NewClient(t T, config clientv3.Config) *clientv3.Client {
	t.Helper()
	config.Logger = zap.NewNop()
	config.DialOptions = append([]grpc.DialOption{quickReconnect}, config.DialOptions...)
	client, err := clientv3.New(config)
	must.Succeed(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// dial returns a bare connection, with none of clientv3's retries or limits. It is closed when the test ends.
func dial(t T, addr string, config *tls.Config) *grpc.ClientConn {
	t.Helper()
	security := insecure.NewCredentials()
	if config != nil {
		security = credentials.NewTLS(config)
	}
	conn, err := grpc.NewClient(addr, quickReconnect,
		grpc.WithTransportCredentials(security),
		grpc.WithDefaultCallOptions(grpc.WaitForReady(true), grpc.MaxCallRecvMsgSize(math.MaxInt32)))
	must.Succeed(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}
