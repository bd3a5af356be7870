package etcdapi

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/internal/quota/clientmem"
)

// sendHalfPuts begins puts of 1 MiB on one connection and finishes none. It counts those that are refused.
func sendHalfPuts(p *port, count int) (refused *atomic.Int64) {
	conn := must.Get(net.Dial("tcp", p.address))
	p.t.Cleanup(func() { conn.Close() })
	must.Get(io.WriteString(conn, http2.ClientPreface))
	framer := http2.NewFramer(conn, conn)
	framer.ReadMetaHeaders = hpack.NewDecoder(initialHeaderTable, nil)
	must.Succeed(p.t, framer.WriteSettings())
	refused = &atomic.Int64{}
	go func() {
		for frame, err := framer.ReadFrame(); err == nil; frame, err = framer.ReadFrame() {
			if trailers, ok := frame.(*http2.MetaHeadersFrame); ok && trailers.Fields[len(trailers.Fields)-1].Value == "etcdserver: too many requests" {
				refused.Add(1)
			}
		}
	}()
	var block bytes.Buffer
	headers := hpack.NewEncoder(&block)
	data := make([]byte, initialFrameSize)
	binary.BigEndian.PutUint32(data[1:], mib)
	for i := range uint32(count) {
		block.Reset()
		for _, field := range [][2]string{{":method", "POST"}, {":scheme", "http"}, {":path", pb.KV_Put_FullMethodName}, {":authority", "a"}, {"content-type", "application/grpc"}} {
			must.Succeed(p.t, headers.WriteField(hpack.HeaderField{Name: field[0], Value: field[1]}))
		}
		must.Succeed(p.t, framer.WriteHeaders(http2.HeadersFrameParam{StreamID: 2*i + 1, BlockFragment: block.Bytes(), EndHeaders: true}))
		for range mib / 2 / len(data) {
			must.Succeed(p.t, framer.WriteData(2*i+1, false, data))
		}
	}
	return refused
}

// K4
func TestUnfinishedRequestsAreBoundedAndGiveWay(t *testing.T) {
	p := serveLists(t)
	refused := sendHalfPuts(p, 40)
	must.Await(t, "those past the connection's share are refused", func() bool { return refused.Load() == 40-23 })
	kv := pb.NewKVClient(p.dial())
	put := func(bytes int) error {
		_, err := kv.Put(t.Context(), &pb.PutRequest{Key: []byte("k"), Value: make([]byte, bytes)})
		return err
	}
	must.Succeed(t, put(100<<10))
	must.Await(t, "a large put gets the stalled sender's memory", func() bool {
		time.Sleep(100 * time.Millisecond)
		err := put(mib)
		if err != nil && !errors.Is(err, clientmem.ErrTooManyRequests) {
			t.Fatal(err)
		}
		return err == nil
	})
	p.wantNothingHeld()
}

// K4: watches, keep-alives and waiters for locks are all calls.
func TestOpenCallsAreShared(t *testing.T) {
	p := serveLists(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	fill := func() (opened int) {
		for leases := pb.NewLeaseClient(p.dial()); opened < int(smallLimits.callsPerConnection()); opened++ {
			stream := must.Get(leases.LeaseKeepAlive(ctx))
			_ = stream.Send(&pb.LeaseKeepAliveRequest{ID: 1}) // A refused stream reports why in Recv.
			if _, err := stream.Recv(); errors.Is(err, clientmem.ErrTooManyRequests) {
				return opened
			} else if err != nil {
				t.Fatalf("stream %d got %v", opened, err)
			}
		}
		return opened
	}
	if first, second := fill(), fill(); first < 600 || second < 20 || second > first/4 {
		t.Errorf("the connections opened %d and %d streams", first, second)
	}
	cancel()
	p.wantNothingHeld()
}

// K4: gRPC runs no handler for them, and they must not become labels of metrics either.
func TestUnknownMethodsLeaveNothingBehind(t *testing.T) {
	p := serveLists(t)
	conn := p.dial()
	for range 1000 {
		if err := conn.Invoke(t.Context(), "/etcdserverpb.KV/Other", anyKey, &pb.RangeResponse{}); status.Code(err) != codes.Unimplemented {
			t.Fatal(err)
		}
	}
	if observed := p.observed.Load(); observed != 0 {
		t.Errorf("%d calls were observed", observed)
	}
}

// K4
func TestSilentConnectionsShutNobodyOut(t *testing.T) {
	p := serveLists(t)
	stream := must.Get(pb.NewLeaseClient(p.dial()).LeaseKeepAlive(t.Context()))
	renew := func() {
		must.Succeed(t, stream.Send(&pb.LeaseKeepAliveRequest{ID: 1}))
		must.Get(stream.Recv())
	}
	renew()
	var closed atomic.Int64
	for range smallLimits.Connections + 49 {
		conn := must.Get(net.Dial("tcp", p.address))
		defer conn.Close()
		go func() {
			_, _ = conn.Read(make([]byte, 1))
			closed.Add(1)
		}()
	}
	must.Await(t, "those past the limit are closed", func() bool { return closed.Load() == 50 })
	must.Succeed(t, p.reader("gRPC").list(16))
	renew()
}

func TestManyJSONStreamsOnOneConnection(t *testing.T) {
	p := serve(t, &fakeNode{}, Options{})
	w := p.web(2)
	for range 1200 {
		_, replies := w.open("POST", "/v3/watch", strings.NewReader(`{"create_request":{"key":"aw=="}}`))
		defer replies.Close()
		if line := must.Get(bufio.NewReader(replies).ReadString('\n')); !strings.Contains(line, "created") {
			t.Fatal(line)
		}
	}
	if connections := p.budget().Stats().Connections; connections != 1 {
		t.Errorf("the client needed %d connections", connections)
	}
}

func TestBurstOfCallsWaitsInItsClient(t *testing.T) {
	release := make(chan struct{})
	p := serve(t, &fakeNode{read: func(context.Context) (*pb.RangeResponse, error) {
		<-release
		return &pb.RangeResponse{}, nil
	}}, Options{Limits: smallLimits})
	kv, done := pb.NewKVClient(p.dial()), make(chan error, 4*smallLimits.RequestBytes/clientmem.CallBytes)
	for range cap(done) {
		go func() {
			_, err := kv.Range(t.Context(), anyKey)
			done <- err
		}()
	}
	must.Await(t, "the node is busy", func() bool { return p.budget().Requests.Used() > smallLimits.RequestBytes/2 })
	// Time for calls to be refused, if they are going to be.
	time.AfterFunc(500*time.Millisecond, func() { close(release) })
	for range cap(done) {
		must.Succeed(t, <-done)
	}
	p.wantNothingHeld()
}
