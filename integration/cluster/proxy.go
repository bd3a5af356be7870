package cluster

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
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
	must(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	t.Cleanup(func() {
		cancel()
		_ = listener.Close()
	})
	target := to.PeerAddr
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
	// Finding the caller takes milliseconds, too long to spend on each attempt to reach a dead node.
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

// farSocket names the other end of a loopback connection as /proc/PID/fd does, or returns "" if it has gone.
func farSocket(conn net.Conn) string {
	port := func(addr net.Addr) string { return fmt.Sprintf(":%04X", addr.(*net.TCPAddr).Port) }
	far, near := port(conn.RemoteAddr()), port(conn.LocalAddr())
	// The table is read in pieces, so a reading can miss a row while other sockets come and go.
	for range 3 {
		table, _ := os.ReadFile("/proc/net/tcp")
		for row := range strings.Lines(string(table)) {
			const local, remote, inode = 1, 2, 9
			fields := strings.Fields(row)
			if len(fields) > inode && strings.HasSuffix(fields[local], far) && strings.HasSuffix(fields[remote], near) {
				return "socket:[" + fields[inode] + "]"
			}
		}
	}
	return ""
}
