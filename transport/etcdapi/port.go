package etcdapi

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http2"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/peer"

	"github.com/flotilla-kv/flotilla/internal/quota"
)

const (
	// greetingTimeout bounds the TLS handshake and the wait for the first request.
	greetingTimeout = 10 * time.Second
	acceptBackoff   = 100 * time.Millisecond
)

// clientConn is a connection whose TLS handshake is done and whose protocol is known.
type clientConn struct {
	net.Conn
	tls     *tls.ConnectionState // nil without TLS
	sniffed []byte
	adopted chan struct{} // closed once a server answers for the connection

	accounts *connection
	// frames is set for gRPC, and lastRequest numbers the calls of any other connection.
	frames      *frameReader
	lastRequest atomic.Uint64
}

func (c *clientConn) Close() error {
	defer c.accounts.close()
	return c.Conn.Close()
}

// grpcConn is a clientConn as gRPC reads it.
type grpcConn struct{ *clientConn }

func (c grpcConn) Read(p []byte) (int, error) { return c.frames.Read(p) }

// localAddr leads from a call to its connection, of which gRPC shows nothing but the addresses.
type localAddr struct {
	net.Addr
	client *clientConn
}

func (c grpcConn) LocalAddr() net.Addr { return localAddr{c.Conn.LocalAddr(), c.clientConn} }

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

// handshaken tells gRPC the result of the handshake that the port has already made.
type handshaken struct {
	credentials.TransportCredentials
}

func portCredentials() credentials.TransportCredentials {
	return handshaken{insecure.NewCredentials()}
}

func (handshaken) ServerHandshake(conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	client := conn.(*clientConn)
	close(client.adopted)
	client.frames = &frameReader{conn: client.accounts, in: bufio.NewReaderSize(client, readBufferBytes), left: len(http2.ClientPreface)}
	return grpcConn{client}, client.peer().AuthInfo, nil
}

// handoff is the listener through which the port passes connections to one server.
type handoff struct {
	addr      net.Addr
	conns     chan *clientConn
	closed    chan struct{}
	closeOnce sync.Once
}

func newHandoff(addr net.Addr) *handoff {
	return &handoff{addr: addr, conns: make(chan *clientConn), closed: make(chan struct{})}
}

func (h *handoff) Accept() (net.Conn, error) {
	select {
	case conn := <-h.conns:
		return conn, nil
	case <-h.closed:
		return nil, net.ErrClosed
	}
}

func (h *handoff) Close() error {
	h.closeOnce.Do(func() { close(h.closed) })
	return nil
}

func (h *handoff) Addr() net.Addr { return h.addr }

// pass returns once the server has adopted conn, so that a stop that follows
// drains the connection and does not drop it.
func (h *handoff) pass(conn *clientConn) {
	select {
	case h.conns <- conn:
		<-conn.adopted
	case <-h.closed:
		conn.Close()
	}
}

// accept routes the listener's connections until the server stops or the listener is closed.
func (s *Server) accept(listener *quota.Listener, servers map[protocol]*handoff) error {
	defer context.AfterFunc(s.stopping, func() { listener.Close() })()
	var routing sync.WaitGroup
	defer routing.Wait()
	for {
		conn, err := listener.Accept()
		switch {
		case err == nil:
			routing.Go(func() { s.route(conn.(*quota.Conn), servers) })
		case s.stopping.Err() != nil:
			return nil
		case errors.Is(err, net.ErrClosed):
			return err
		default:
			// Usually out of file descriptors, which passes as clients leave.
			s.log.Warn("cannot accept a client connection", "error", err)
			time.Sleep(acceptBackoff)
		}
	}
}

func (s *Server) route(raw *quota.Conn, servers map[protocol]*handoff) {
	conn, protocol, err := s.greet(raw)
	if err != nil {
		raw.Close()
		if !errors.Is(err, io.EOF) && s.stopping.Err() == nil {
			s.log.Warn("dropped a client connection", "remote", raw.RemoteAddr().String(), "error", err)
		}
		return
	}
	conn.accounts = s.memory.connect(raw)
	if protocol == protocolGRPC && s.gate.get() == Waiting {
		conn.Close()
		return
	}
	servers[protocol].pass(conn)
}

// greet makes the TLS handshake, if any, and finds the connection's protocol.
func (s *Server) greet(raw net.Conn) (*clientConn, protocol, error) {
	if err := raw.SetDeadline(time.Now().Add(greetingTimeout)); err != nil {
		return nil, 0, err
	}
	hurried := make(chan struct{})
	disarm := context.AfterFunc(s.stopping, func() {
		_ = raw.SetReadDeadline(time.Now()) // fails only if the connection is already closed
		close(hurried)
	})
	conn := &clientConn{Conn: raw, adopted: make(chan struct{})}
	protocol, err := conn.open(s.gate.untilOpen(), s.tls)
	if !disarm() {
		<-hurried
	}
	if err != nil {
		return nil, 0, err
	}
	return conn, protocol, raw.SetDeadline(time.Time{})
}

func (c *clientConn) open(hold context.Context, config *tls.Config) (found protocol, err error) {
	if config != nil {
		secured := tls.Server(c.Conn, config)
		if err := secured.Handshake(); err != nil {
			return 0, err
		}
		c.Conn, c.tls = secured, new(secured.ConnectionState())
	}
	found, c.sniffed, err = sniff(hold, c.Conn)
	return found, err
}
