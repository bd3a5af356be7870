package etcdapi

import (
	"bufio"
	"context"
	"crypto/tls"
	"net"
	"sync/atomic"

	"golang.org/x/net/http2"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"

	"github.com/flotilla-kv/flotilla/internal/quota"
	"github.com/flotilla-kv/flotilla/internal/quota/clientmem"
)

// clientConn is a connection whose TLS handshake is done and whose protocol is known.
type clientConn struct {
	net.Conn
	tls     *tls.ConnectionState // nil without TLS
	sniffed []byte               // read already, and returned again by Read
	adopted chan struct{}        // closed once a server has taken the connection over

	socket *quota.Conn // below any TLS
	memory *clientmem.Connection
	logins loginRedirector
	// frames is set for gRPC, and lastRequest numbers the calls of any other connection.
	frames      *frameReader
	lastRequest atomic.Uint64
}

func (c *clientConn) Close() error {
	defer c.memory.Close()
	return c.Conn.Close()
}

// grpcConn is a clientConn as gRPC reads it.
type grpcConn struct{ *clientConn }

func (c grpcConn) Read(p []byte) (int, error) { return c.frames.Read(p) }

// localAddr carries the connection to its calls. gRPC gives them nothing of it but the addresses.
type localAddr struct {
	net.Addr
	client *clientConn
}

func (c *clientConn) LocalAddr() net.Addr { return localAddr{c.Conn.LocalAddr(), c} }

// connOf returns the connection of a gRPC call or an HTTP request.
func connOf(ctx context.Context) *clientConn {
	caller, _ := peer.FromContext(ctx)
	return caller.LocalAddr.(localAddr).client
}

func (c *clientConn) Read(p []byte) (int, error) {
	if len(c.sniffed) == 0 {
		return c.Conn.Read(p)
	}
	n := copy(p, c.sniffed)
	c.sniffed = c.sniffed[n:]
	return n, nil
}

// peer describes the caller as gRPC does.
func (c *clientConn) peer() *peer.Peer {
	caller := &peer.Peer{Addr: c.RemoteAddr(), LocalAddr: c.LocalAddr()}
	if c.tls != nil {
		caller.AuthInfo = credentials.TLSInfo{
			State:          *c.tls,
			CommonAuthInfo: credentials.CommonAuthInfo{SecurityLevel: credentials.PrivacyAndIntegrity},
		}
	}
	return caller
}

// handshaken tells gRPC the result of the handshake that the acceptor has already made.
type handshaken struct {
	credentials.TransportCredentials
}

func (handshaken) ServerHandshake(conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	client := conn.(*clientConn)
	close(client.adopted)
	client.frames = &frameReader{conn: client.memory, in: bufio.NewReaderSize(client, readBufferBytes), left: len(http2.ClientPreface)}
	return grpcConn{client}, client.peer().AuthInfo, nil
}
