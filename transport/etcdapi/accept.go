package etcdapi

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/flotilla-kv/flotilla/internal/quota"
	"github.com/flotilla-kv/flotilla/internal/quota/clientmem"
)

const (
	// handshakeTimeout bounds the TLS handshake and the wait for the first request.
	handshakeTimeout = 10 * time.Second
	acceptBackoff    = 100 * time.Millisecond
)

// acceptor hands each new connection to the gRPC server or to the HTTP server.
type acceptor struct {
	log      *slog.Logger
	tls      *tls.Config
	budget   *clientmem.Budget
	gate     *joinGate
	stopping context.Context
}

// accept routes the listener's connections until the server stops or the listener is closed.
func (a *acceptor) accept(listener *quota.Listener, servers map[protocol]*handoff) error {
	defer context.AfterFunc(a.stopping, func() { listener.Close() })()
	var routing sync.WaitGroup
	defer routing.Wait()
	for {
		conn, err := listener.Accept()
		switch {
		case err == nil:
			routing.Go(func() { a.route(conn.(*quota.Conn), servers) })
		case a.stopping.Err() != nil:
			return nil
		case errors.Is(err, net.ErrClosed):
			return err
		default:
			// The usual cause is a lack of file descriptors, which passes as clients leave.
			a.log.Warn("cannot accept a client connection", "error", err)
			time.Sleep(acceptBackoff)
		}
	}
}

func (a *acceptor) route(raw *quota.Conn, servers map[protocol]*handoff) {
	conn, protocol, err := a.negotiate(raw)
	if err != nil {
		raw.Close()
		if !errors.Is(err, io.EOF) && a.stopping.Err() == nil {
			a.log.Warn("dropped a client connection", "remote", raw.RemoteAddr().String(), "error", err)
		}
		return
	}
	conn.memory = a.budget.Connect(raw)
	if protocol == protocolGRPC && a.gate.get() == Waiting {
		conn.Close()
		return
	}
	servers[protocol].pass(conn)
}

// negotiate makes the TLS handshake, if any, and finds the connection's protocol.
func (a *acceptor) negotiate(raw *quota.Conn) (*clientConn, protocol, error) {
	if err := raw.SetDeadline(time.Now().Add(handshakeTimeout)); err != nil {
		return nil, 0, err
	}
	interrupted := make(chan struct{})
	disarm := context.AfterFunc(a.stopping, func() {
		_ = raw.SetReadDeadline(time.Now()) // fails only if the connection is already closed
		close(interrupted)
	})
	conn := &clientConn{Conn: raw, socket: raw, adopted: make(chan struct{})}
	hold, release := a.gate.untilOpen()
	defer release()
	protocol, err := conn.handshake(hold, a.tls)
	if !disarm() {
		<-interrupted
	}
	if err != nil {
		return nil, 0, err
	}
	return conn, protocol, raw.SetDeadline(time.Time{})
}

func (c *clientConn) handshake(hold context.Context, config *tls.Config) (found protocol, err error) {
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

// handoff is the listener through which the acceptor passes connections to one server.
type handoff struct {
	net.Listener // for Addr only
	conns        chan *clientConn
	closed       chan struct{}
	once         sync.Once
}

func newHandoff(port net.Listener) *handoff {
	return &handoff{Listener: port, conns: make(chan *clientConn), closed: make(chan struct{})}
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
	h.once.Do(func() { close(h.closed) })
	return nil
}

// pass returns once the server has adopted conn, so that a later shutdown
// drains the connection and does not drop it.
func (h *handoff) pass(conn *clientConn) {
	select {
	case h.conns <- conn:
		<-conn.adopted
	case <-h.closed:
		conn.Close()
	}
}
