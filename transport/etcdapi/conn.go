package etcdapi

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/binary"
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

// localAddr carries a clientConn to its calls, because addresses are all that gRPC tells a call about its connection.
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

const (
	frameHeaderBytes = 9
	readBufferBytes  = 32 << 10
)

// frameReader follows the HTTP/2 frames that a gRPC client sends, and charges their bytes to the calls. gRPC
// buffers up to a whole request for each stream before it calls the handler, so only the frames show that memory.
type frameReader struct {
	conn *clientmem.Connection
	in   *bufio.Reader
	// left is what remains of the current frame, or of the preface.
	left int
	// opening is the stream of the last HEADERS frame. No Read goes past a frame's
	// end, so this is the stream of gRPC's next admitCall, which runs on the same goroutine.
	opening uint64
}

func (f *frameReader) Read(p []byte) (int, error) {
	if f.left == 0 {
		header, err := f.in.Peek(frameHeaderBytes)
		if err != nil {
			return 0, err
		}
		length := int(binary.BigEndian.Uint32(header) >> 8)
		f.left = frameHeaderBytes + length
		f.note(http2.FrameType(header[3]), http2.Flags(header[4]), uint64(binary.BigEndian.Uint32(header[5:])&^(1<<31)), length)
	}
	n, err := f.in.Read(p[:min(len(p), f.left)])
	f.left -= n
	return n, err
}

func (f *frameReader) note(kind http2.FrameType, flags http2.Flags, stream uint64, length int) {
	switch {
	case kind == http2.FrameHeaders:
		f.opening = stream
	case kind == http2.FrameRSTStream:
		if call := f.conn.Find(stream); call != nil {
			call.Drop()
		}
	case kind == http2.FrameData && (length > clientmem.SmallBytes || !flags.Has(http2.FlagDataEndStream)):
		if call := f.conn.Find(stream); call != nil {
			_ = call.Receive(length) // The client has been told of a refusal, or will be when the handler starts.
		}
	}
}
