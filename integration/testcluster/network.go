package testcluster

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"
)

// Network joins hosts by pipes in memory, so it needs no ports and works under
// testing/synctest. A blocked direction holds its bytes back, as TCP does.
type Network struct {
	mu        sync.Mutex
	listeners map[string]*listener
	wires     map[*connection]struct{}
	blocked   map[route]bool
	down      map[netip.Addr]bool
	// changed is closed when blocked changes.
	changed chan struct{}
	relays  sync.WaitGroup
	faults  NetworkFaults
}

type route struct{ from, to netip.Addr }

type connection struct {
	route
	closed chan struct{}
	close  func()
}

func newNetwork() *Network {
	return &Network{
		listeners: map[string]*listener{},
		wires:     map[*connection]struct{}{},
		blocked:   map[route]bool{},
		down:      map[netip.Addr]bool{},
		changed:   make(chan struct{}),
	}
}

// Block stops or resumes what one host sends to another.
func (n *Network) Block(from, to netip.Addr, blocked bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.blocked[route{from, to}] = blocked
	close(n.changed)
	n.changed = make(chan struct{})
}

// Heal resumes every route.
func (n *Network) Heal() {
	n.mu.Lock()
	defer n.mu.Unlock()
	clear(n.blocked)
	close(n.changed)
	n.changed = make(chan struct{})
}

// Reset closes the connections that one host has made to another.
func (n *Network) Reset(from, to netip.Addr) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for c := range n.wires {
		if c.route == (route{from, to}) {
			c.close()
		}
	}
}

// setDown closes a host's connections and refuses new ones, as the end of its process would.
func (n *Network) setDown(host netip.Addr, down bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.down[host] = down
	for c := range n.wires {
		if down && (c.from == host || c.to == host) {
			c.close()
		}
	}
}

func (n *Network) close() {
	n.mu.Lock()
	for c := range n.wires {
		c.close()
	}
	n.mu.Unlock()
	n.relays.Wait()
}

// open waits until a route is not blocked, and reports false if done came first.
func (n *Network) open(r route, done <-chan struct{}) bool {
	for {
		n.mu.Lock()
		blocked, changed := n.blocked[r], n.changed
		n.mu.Unlock()
		if !blocked {
			return true
		}
		select {
		case <-changed:
		case <-done:
			return false
		}
	}
}

func (n *Network) listen(address string) (net.Listener, error) {
	addr, err := netip.ParseAddrPort(address)
	if err != nil {
		return nil, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.listeners[address] != nil {
		return nil, fmt.Errorf("listen on %s: address already in use", address)
	}
	l := &listener{addr: net.TCPAddrFromAddrPort(addr), arrivals: make(chan net.Conn), closed: make(chan struct{})}
	l.close = sync.OnceFunc(func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		delete(n.listeners, address)
		close(l.closed)
	})
	n.listeners[address] = l
	return l, nil
}

func (n *Network) dial(ctx context.Context, from netip.Addr, address string) (net.Conn, error) {
	to, err := netip.ParseAddrPort(address)
	if err != nil {
		return nil, err
	}
	out, back := route{from, to.Addr()}, route{to.Addr(), from}
	if !n.open(out, ctx.Done()) || !n.open(back, ctx.Done()) {
		return nil, ctx.Err()
	}
	refused := fmt.Errorf("dial %s: connection refused", address)
	caller, callerSide := net.Pipe()
	callee, calleeSide := net.Pipe()
	c := &connection{route: out, closed: make(chan struct{})}
	c.close = sync.OnceFunc(func() {
		close(c.closed)
		_, _ = callerSide.Close(), calleeSide.Close() // Closing a pipe cannot fail.
	})

	n.mu.Lock()
	l := n.listeners[address]
	if l == nil || n.down[from] || n.down[to.Addr()] {
		n.mu.Unlock()
		return nil, refused
	}
	n.wires[c] = struct{}{}
	n.relays.Go(func() { n.relay(c, out, callerSide, calleeSide) })
	n.relays.Go(func() { n.relay(c, back, calleeSide, callerSide) })
	n.mu.Unlock()

	local := net.TCPAddrFromAddrPort(netip.AddrPortFrom(from, 0))
	select {
	case l.arrivals <- addressed{callee, l.addr, local}:
		return addressed{caller, local, l.addr}, nil
	case <-l.closed:
		err = refused
	case <-ctx.Done():
		err = ctx.Err()
	}
	c.close()
	return nil, err
}

// relay carries one direction of a connection, its closing included.
func (n *Network) relay(c *connection, r route, from, to net.Conn) {
	buffer := make([]byte, 64<<10)
	for {
		size, err := from.Read(buffer)
		time.Sleep(n.latency())
		if !n.open(r, c.closed) || err != nil {
			break
		}
		if _, err := to.Write(buffer[:size]); err != nil {
			// The other direction's relay reports that end's closing, when it can.
			<-c.closed
			break
		}
	}
	c.close()
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.wires, c)
}

type addressed struct {
	net.Conn
	local, remote net.Addr
}

func (a addressed) LocalAddr() net.Addr  { return a.local }
func (a addressed) RemoteAddr() net.Addr { return a.remote }

type listener struct {
	addr     net.Addr
	arrivals chan net.Conn
	closed   chan struct{}
	close    func()
}

func (l *listener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.arrivals:
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *listener) Close() error   { l.close(); return nil }
func (l *listener) Addr() net.Addr { return l.addr }
