package etcdapi

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/internal/quota/clientmem"
	"github.com/flotilla-kv/flotilla/statemachine"
)

const mib = 1 << 20

var smallLimits = Limits{ReplyBytes: 32 * mib, RequestBytes: 16 * mib, Connections: 100}

// serveLists answers a Range with as many KiB as its metadata names, and meters them as the store does.
func serveLists(t *testing.T) *port {
	t.Parallel()
	value := make([]byte, 16<<10)
	return serve(t, &fakeNode{read: func(ctx context.Context) (*pb.RangeResponse, error) {
		reply := &pb.RangeResponse{}
		for i := range must.Get(strconv.Atoi(metadata.ValueFromIncomingContext(ctx, "kib")[0])) / 16 {
			if i%16 == 15 {
				if err := statemachine.Charge(ctx, 256<<10); err != nil {
					return nil, err
				}
			}
			reply.Kvs = append(reply.Kvs, &mvccpb.KeyValue{Value: value})
		}
		return reply, nil
	}}, Options{Limits: smallLimits})
}

// reader is a client on one connection, which reads as slowly as the test says.
type reader struct {
	// pause follows each read of 32 KiB. A negative one lasts until it is changed.
	pause atomic.Int64
	conn  atomic.Pointer[pausedConn]
	list  func(kib int) error
}

type pausedConn struct {
	net.Conn
	reader *reader
}

func (c *pausedConn) Read(p []byte) (int, error) {
	for c.reader.pause.Load() < 0 {
		time.Sleep(10 * time.Millisecond)
	}
	time.Sleep(time.Duration(c.reader.pause.Load()))
	return c.Conn.Read(p[:min(len(p), 32<<10)])
}

var protocols = []string{"gRPC", "gzip", "HTTP1", "HTTP2"}

func (p *port) reader(protocol string) *reader {
	r := &reader{}
	dial := func(_ context.Context, address string) (net.Conn, error) {
		if r.conn.Load() != nil {
			return nil, net.ErrClosed
		}
		conn, err := net.Dial("tcp", address)
		if err != nil {
			return nil, err
		}
		r.conn.Store(&pausedConn{conn, r})
		return r.conn.Load(), conn.(*net.TCPConn).SetReadBuffer(128 << 10)
	}
	if version, isHTTP := strings.CutPrefix(protocol, "HTTP"); isHTTP {
		w := p.web(must.Get(strconv.Atoi(version)))
		w.Transport.(*http.Transport).DialContext = func(ctx context.Context, _, address string) (net.Conn, error) { return dial(ctx, address) }
		r.list = func(kib int) error {
			request := must.Get(http.NewRequestWithContext(p.t.Context(), "POST", "http://"+p.address+"/v3/kv/range", strings.NewReader(`{"key":"YQ==","range_end":"eg=="}`)))
			request.Header.Set("Grpc-Metadata-Kib", strconv.Itoa(kib))
			response, err := w.Do(request)
			if err != nil {
				return err
			}
			defer response.Body.Close()
			n, err := io.Copy(io.Discard, response.Body)
			if err == nil && n < int64(kib<<10) {
				err = fmt.Errorf("%d bytes, with status %d", n, response.StatusCode)
			}
			return err
		}
	} else {
		options := []grpc.CallOption{grpc.MaxCallRecvMsgSize(clientmem.MaxReplyBytes)}
		if protocol == "gzip" {
			options = append(options, grpc.UseCompressor(gzip.Name))
		}
		kv := pb.NewKVClient(p.dial(grpc.WithContextDialer(dial), grpc.WithDefaultCallOptions(options...)))
		r.list = func(kib int) error {
			reply, err := kv.Range(metadata.AppendToOutgoingContext(p.t.Context(), "kib", strconv.Itoa(kib)), &pb.RangeRequest{Key: []byte("a"), RangeEnd: []byte("z")})
			if err == nil && len(reply.Kvs) != kib/16 {
				err = fmt.Errorf("%d keys", len(reply.Kvs))
			}
			return err
		}
	}
	p.t.Cleanup(func() { r.pause.Store(0) })
	must.Succeed(p.t, r.list(0))
	return r
}

// begin asks for a list, and returns once the server holds its reply.
func (r *reader) begin(p *port, kib int, pause time.Duration) <-chan error {
	r.pause.Store(int64(pause))
	before, done := p.budget().Replies.Used(), make(chan error, 1)
	go func() { done <- r.list(kib) }()
	must.Await(p.t, "the reply is held", func() bool { return p.budget().Replies.Used()-before > int64(kib<<10)*3/4 })
	return done
}

func (p *port) wantNothingHeld() {
	p.t.Helper()
	must.Await(p.t, "all memory is back", func() bool { return p.budget().Replies.Used() == 0 && p.budget().Requests.Used() == 0 })
}

// K4
func TestStalledReaderLosesOnlyItsOwnReply(t *testing.T) {
	for _, protocol := range protocols {
		t.Run(protocol, func(t *testing.T) {
			p := serveLists(t)
			stalled, other := p.reader(protocol), p.reader("gRPC")
			lost := stalled.begin(p, 18<<10, -1)
			must.Succeed(t, other.list(1<<10))
			if held := p.budget().Replies.Used(); held < 12*mib {
				t.Fatalf("%d bytes are held: the reader was dropped, though there was room for both", held)
			}
			must.Succeed(t, other.list(16<<10))
			if stalled.pause.Store(0); <-lost == nil {
				t.Error("both replies were in memory at once")
			}
			p.wantNothingHeld()
		})
	}
}

// K4
func TestSlowReaderKeepsItsReply(t *testing.T) {
	for _, protocol := range []string{"gRPC", "HTTP1"} {
		t.Run(protocol, func(t *testing.T) {
			p := serveLists(t)
			slow := p.reader(protocol)
			kept := slow.begin(p, 16<<10, 100*time.Millisecond)
			defer time.AfterFunc(clientmem.StallTime+2*time.Second, func() { slow.pause.Store(0) }).Stop()
			must.Succeed(t, p.reader("gRPC").list(20<<10))
			must.Succeed(t, <-kept)
			p.wantNothingHeld()
		})
	}
}

// K4
func TestMemoryReturnsWhenAConnectionEnds(t *testing.T) {
	for _, protocol := range protocols {
		t.Run(protocol, func(t *testing.T) {
			p := serveLists(t)
			killed := p.reader(protocol)
			killed.begin(p, 8<<10, -1)
			killed.conn.Load().Close()
			p.wantNothingHeld()
		})
	}
}

// K4
func TestManySmallUnreadRepliesStayWithinAShare(t *testing.T) {
	for _, protocol := range []string{"gRPC", "HTTP2"} {
		t.Run(protocol, func(t *testing.T) {
			p := serveLists(t)
			greedy, done := p.reader(protocol), make(chan error, 200)
			greedy.pause.Store(-1)
			for range cap(done) {
				go func() { done <- greedy.list(128) }()
			}
			must.Await(t, "most of the reads wait", func() bool { return p.budget().Stats().WaitingCalls > 100 })
			if held := p.budget().Replies.Used(); held > smallLimits.ReplyBytes/3 {
				t.Errorf("one connection holds %d bytes", held)
			}
			must.Succeed(t, p.reader("gRPC").list(8<<10))
			greedy.pause.Store(0)
			for range cap(done) {
				must.Succeed(t, <-done)
			}
			p.wantNothingHeld()
		})
	}
}

func TestLargeReadsThatDoNotFitTogetherAllFinish(t *testing.T) {
	p, done := serveLists(t), make(chan error, 8)
	for range cap(done) {
		r := p.reader("gRPC")
		go func() { done <- r.list(14 << 10) }()
	}
	for range cap(done) {
		must.Succeed(t, <-done)
	}
	if err := p.reader("gRPC").list(25 << 10); status.Code(err) != codes.ResourceExhausted || !strings.Contains(err.Error(), "24 MiB") {
		t.Errorf("a reply that can never fit got %v", err)
	}
	p.wantNothingHeld()
}

func TestLimitsForANode(t *testing.T) {
	for _, files := range []int{64, 256, 1024, 1 << 20} {
		if l := LimitsFor(1<<40, files); files-l.Connections-l.ProbeConnections < min(files/2, 64) || l.Connections < files/3 {
			t.Errorf("%d descriptors give %+v", files, l)
		}
	}
	for memory, reply := range map[int64]int64{1: statemachine.MaxWriteReply, 1 << 30: 300 * mib, 7 << 30: clientmem.MaxReplyBytes} {
		if most := clientmem.NewBudget(LimitsFor(memory, 1024).ReplyBytes, 0, nil).Replies.Most(); most < reply {
			t.Errorf("%d bytes of memory allow a reply of %d, want %d", memory, most, reply)
		}
	}
}
