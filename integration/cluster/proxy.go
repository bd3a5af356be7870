package cluster

import (
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"net"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/flotilla-kv/flotilla/internal/must"
)

// PeerBytes returns how many bytes the node has sent to and received from its peers. It needs Options.Proxy.
func (n *Node) PeerBytes() int64 {
	n.needProxy()
	return n.peerBytes.Load()
}

// Isolate stalls the node's peer traffic in both directions, closing nothing, as a cut cable does.
// Clients still reach it. It needs Options.Proxy.
func (n *Node) Isolate() {
	n.needProxy()
	n.isolated.Store(true)
}

// Reconnect undoes Isolate.
func (n *Node) Reconnect() { n.isolated.Store(false) }

func (n *Node) needProxy() {
	if !n.cluster.options.Proxy {
		n.cluster.t.Fatalf("the cluster was started without Options.Proxy")
	}
}

// startProxy forwards a new address to the node's peer port until the test ends.
func startProxy(to *Node) string {
	t := to.cluster.t
	t.Helper()
	listener, err := net.Listen("tcp", FreeAddr(t))
	must.Succeed(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	t.Cleanup(func() {
		cancel()
		_ = listener.Close()
	})
	target := to.peerAddr
	go func() {
		for {
			in, err := listener.Accept()
			if err != nil {
				return
			}
			go forward(ctx, in, to, target)
		}
	}()
	return listener.Addr().String()
}

// link is the nodes at the ends of one connection: one, if the caller is not of the cluster.
type link []*Node

func forward(ctx context.Context, in net.Conn, to *Node, target string) {
	defer func() { _ = in.Close() }()
	ends := link{to}
	ends.waitUntilUp(ctx)
	out, err := net.Dial("tcp", target)
	if err != nil {
		return
	}
	if from := to.cluster.caller(in); from != nil && from != to {
		ends = append(ends, from)
	}
	go ends.pump(ctx, in, out)
	ends.pump(ctx, out, in)
}

func (l link) pump(ctx context.Context, dst, src net.Conn) {
	defer func() { _ = dst.Close() }()
	buffer := make([]byte, 64<<10)
	for {
		size, readErr := src.Read(buffer)
		l.waitUntilUp(ctx)
		for _, n := range l {
			n.peerBytes.Add(int64(size))
		}
		if _, err := dst.Write(buffer[:size]); err != nil || readErr != nil {
			return
		}
	}
}

func (l link) waitUntilUp(ctx context.Context) {
	for ctx.Err() == nil && slices.ContainsFunc(l, func(n *Node) bool { return n.isolated.Load() }) {
		time.Sleep(20 * time.Millisecond)
	}
}

// caller returns the node whose process holds the far end of conn, or nil.
func (c *Cluster) caller(conn net.Conn) *Node {
	socket := farSocket(conn)
	if socket == "" {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, n := range c.Running() {
		descriptors, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", n.PID()))
		for _, descriptor := range descriptors {
			if target, err := os.Readlink(descriptor); err == nil && target == socket {
				return n
			}
		}
	}
	return nil
}

// socketQuery and socketAnswer are the kernel's messages about one socket; see sock_diag(7).
type (
	socketQuery struct {
		unix.NlMsghdr
		Family, Protocol uint8
		_                [6]byte
		Ports            [4]byte
		Source, Target   [16]byte
		_                uint32
		Cookie           uint64
	}
	socketAnswer struct {
		unix.NlMsghdr
		_     [68]byte
		Inode uint32
	}
)

// farSocket names the other end of a loopback connection as /proc/PID/fd does, or returns "" if it has gone.
// Reading /proc/net/tcp instead can take seconds on a busy machine.
func farSocket(conn net.Conn) string {
	far, near := conn.RemoteAddr().(*net.TCPAddr), conn.LocalAddr().(*net.TCPAddr)
	query := socketQuery{Family: unix.AF_INET, Protocol: unix.IPPROTO_TCP, Cookie: math.MaxUint64}
	query.NlMsghdr = unix.NlMsghdr{Len: uint32(binary.Size(query)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST}
	binary.BigEndian.PutUint32(query.Ports[:], uint32(far.Port<<16|near.Port))
	copy(query.Source[:], far.IP.To4())
	copy(query.Target[:], near.IP.To4())

	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return ""
	}
	kernel := os.NewFile(uintptr(fd), "sock_diag")
	defer func() { _ = kernel.Close() }()
	var answer socketAnswer
	if binary.Write(kernel, binary.NativeEndian, query) != nil {
		return ""
	}
	// One read takes the whole answer, whatever its length.
	message := make([]byte, binary.Size(answer))
	if _, err := kernel.Read(message); err != nil {
		return ""
	}
	if _, err := binary.Decode(message, binary.NativeEndian, &answer); err != nil || answer.Type != unix.SOCK_DIAG_BY_FAMILY {
		return ""
	}
	return fmt.Sprintf("socket:[%d]", answer.Inode)
}
