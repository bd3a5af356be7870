package gossip

import (
	"bytes"
	"context"
	"encoding/binary"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// maxPackets bounds the packets that wait in each direction. More are dropped, as UDP would.
	maxPackets    = 256
	packetTimeout = time.Second
	chunkBytes    = 16 << 10
)

// addressOf encodes a store ID as the IP address that memberlist requires. Nothing dials it.
func addressOf(store wire.StoreID) *net.UDPAddr {
	ip := make(net.IP, net.IPv6len)
	ip[0] = 0xfd
	binary.BigEndian.PutUint64(ip[8:], uint64(store))
	return &net.UDPAddr{IP: ip, Port: 1}
}

// storeAt reverses addressOf. It returns zero, which names no store, for any other address.
func storeAt(ip []byte) wire.StoreID {
	if len(ip) != net.IPv6len {
		return 0
	}
	return wire.StoreID(binary.BigEndian.Uint64(ip[8:]))
}

func parseStore(address string) (wire.StoreID, error) {
	parsed, err := netip.ParseAddrPort(address)
	return storeAt(parsed.Addr().AsSlice()), err
}

// transport is memberlist's view of a Network.
type transport struct {
	self    wire.StoreID
	network Network
	packets chan *memberlist.Packet
	streams chan net.Conn
	sending chan struct{}

	ctx   context.Context
	tasks *wait.Tasks
}

func newTransport(self wire.StoreID, network Network) *transport {
	t := &transport{
		self:    self,
		network: network,
		packets: make(chan *memberlist.Packet, maxPackets),
		streams: make(chan net.Conn),
		sending: make(chan struct{}, maxPackets),
	}
	t.tasks, t.ctx = wait.NewTasks(context.Background())
	return t
}

func (t *transport) spawn(task func()) error {
	if !t.tasks.Go(task) {
		return net.ErrClosed
	}
	return nil
}

func (t *transport) Shutdown() error {
	t.tasks.Stop()
	return nil
}

func (t *transport) FinalAdvertiseAddr(string, int) (net.IP, int, error) {
	address := addressOf(t.self)
	return address.IP, address.Port, nil
}

func (t *transport) PacketCh() <-chan *memberlist.Packet { return t.packets }
func (t *transport) StreamCh() <-chan net.Conn           { return t.streams }

func (t *transport) WriteTo(data []byte, address string) (time.Time, error) {
	to, err := parseStore(address)
	if err != nil {
		return time.Time{}, err
	}
	select {
	case t.sending <- struct{}{}:
	default:
		return time.Now(), nil
	}
	packet := bytes.Clone(data)
	return time.Now(), t.spawn(func() {
		defer func() { <-t.sending }()
		ctx, cancel := context.WithTimeout(t.ctx, packetTimeout)
		defer cancel()
		_ = t.network.SendPacket(ctx, to, packet) // memberlist detects a failure by the missing reply.
	})
}

func (t *transport) DialTimeout(address string, timeout time.Duration) (net.Conn, error) {
	to, err := parseStore(address)
	if err != nil {
		return nil, err
	}
	// memberlist's streams are single exchanges, so the timeout may cover the whole of one.
	ctx, cancel := context.WithTimeout(t.ctx, timeout)
	stream, err := t.network.OpenStream(ctx, to)
	if err != nil {
		cancel()
		return nil, err
	}
	near, far := net.Pipe()
	err = t.spawn(func() {
		var receiver sync.WaitGroup
		receiver.Go(func() { receive(far, stream) })
		send(stream, far)
		cancel()
		receiver.Wait()
	})
	if err != nil {
		cancel()
		return nil, err
	}
	return near, nil
}

// ReceivePacket takes a packet that another store sent.
func (g *Gossip) ReceivePacket(from wire.StoreID, data []byte) {
	select {
	case g.transport.packets <- &memberlist.Packet{Buf: data, From: addressOf(from), Timestamp: time.Now()}:
	default:
	}
}

// ServeStream answers a stream that another store opened. The caller then ends the stream.
func (g *Gossip) ServeStream(ctx context.Context, stream Stream) error {
	t := g.transport
	near, far := net.Pipe()
	select {
	case t.streams <- near:
	case <-t.ctx.Done():
		return net.ErrClosed
	case <-ctx.Done():
		return ctx.Err()
	}
	// Shutdown cannot wait for this goroutine: only the end of the stream unblocks it.
	go receive(far, stream)
	send(stream, far)
	return nil
}

// send copies from conn to stream, and closes conn when either ends.
func send(stream Stream, conn net.Conn) {
	defer conn.Close()
	for {
		chunk := make([]byte, chunkBytes) // A new buffer each time, since Send may keep it.
		size, err := conn.Read(chunk)
		if err != nil || stream.Send(&wire.GossipBytes{Data: chunk[:size]}) != nil {
			return
		}
	}
}

// receive copies from stream to conn, and closes conn when either ends.
func receive(conn net.Conn, stream Stream) {
	defer conn.Close()
	for {
		chunk, err := stream.Recv()
		if err != nil {
			return
		}
		if _, err := conn.Write(chunk.Data); err != nil {
			return
		}
	}
}
