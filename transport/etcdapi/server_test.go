package etcdapi

import (
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/net/http2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/flotilla-kv/flotilla/internal/must"
)

func TestEveryProtocolShowsTheRealCaller(t *testing.T) {
	for want, p := range map[string]*port{
		"127.0.0.1 secret":       serve(t, &fakeNode{}, Options{}),
		"127.0.0.1 secret alice": serveTLS(t, &fakeNode{}),
	} {
		ctx := metadata.AppendToOutgoingContext(t.Context(), "authorization", "secret")
		if got := must.Get(pb.NewKVClient(p.dial()).Range(ctx, anyKey)).Kvs[0].Value; string(got) != want {
			t.Errorf("over gRPC the caller is %q, want %q", got, want)
		}
		for _, version := range []int{1, 2} {
			w := p.web(version)
			w.header.Set("Authorization", "secret")
			for range 3 { // later requests reuse the connection
				w.want("POST", "/v3/kv/range", `{"key":"aw=="}`, 200, `"`+base64.StdEncoding.EncodeToString([]byte(want))+`"`)
			}
			fresh := p.web(version)
			fresh.want("POST", "/v3/kv/put", `{"key":"aw==","value":"`+strings.Repeat("AAAA", 400_000)+`"}`, 200, `"revision":"2"`)
		}
	}
}

func TestAdmitGuardsEveryProtocol(t *testing.T) {
	p := serve(t, &fakeNode{}, Options{Admit: func(net.Addr) error { return errors.New("not you") }})
	conn := p.dial()
	_, unary := pb.NewKVClient(conn).Range(t.Context(), anyKey)
	_, stream := watchFrom(t.Context(), conn, 0)
	for _, err := range []error{unary, stream} {
		if status.Code(err) != codes.PermissionDenied {
			t.Errorf("got %v, want a refusal", err)
		}
	}
	p.web(1).want("POST", "/v3/kv/range", `{"key":"aw=="}`, 403, "not you")
	p.web(2).want("GET", "/version", "", 403, "not you")
}

func TestPingIsAnsweredBeforeTheFirstCall(t *testing.T) {
	conn := must.Get(net.Dial("tcp", serve(t, &fakeNode{}, Options{}).address))
	defer conn.Close()
	must.Get(io.WriteString(conn, http2.ClientPreface))
	framer := http2.NewFramer(conn, conn)
	if err := errors.Join(framer.WriteSettings(), framer.WritePing(false, [8]byte{7})); err != nil {
		t.Fatal(err)
	}
	for {
		if ping, ok := must.Get(framer.ReadFrame()).(*http2.PingFrame); ok && ping.IsAck() {
			return
		}
	}
}

func TestShutdownFinishesCallsAndEndsStreams(t *testing.T) {
	entered, finish := make(chan struct{}), make(chan struct{})
	p := serve(t, &fakeNode{read: func(context.Context) (*pb.RangeResponse, error) {
		entered <- struct{}{}
		<-finish
		return &pb.RangeResponse{Count: 7}, nil
	}}, Options{})
	conn, unused := p.dial(), p.dial()
	unused.Connect()
	must.Await(t, "the idle channel is ready", func() bool { return unused.GetState() == connectivity.Ready })
	watching := must.Get(watchFrom(t.Context(), conn, 0))
	renewing := must.Get(pb.NewLeaseClient(conn).LeaseKeepAlive(t.Context()))
	_, lines := p.web(1).open("POST", "/v3/watch", strings.NewReader(`{"create_request":{"key":"aw=="}}`))
	defer lines.Close()

	done := make(chan error, 3)
	go func() {
		_, err := pb.NewKVClient(conn).Range(t.Context(), anyKey)
		done <- err
	}()
	go func() {
		p.web(1).want("POST", "/v3/kv/range", `{"key":"aw=="}`, 200, `"count":"7"`)
		done <- nil
	}()
	<-entered
	<-entered
	go func() { done <- p.Shutdown(t.Context()) }()

	_, watchErr := watching.Recv()
	_, renewErr := renewing.Recv()
	if !errors.Is(watchErr, rpctypes.ErrGRPCStopped) || !errors.Is(renewErr, rpctypes.ErrGRPCStopped) {
		t.Errorf("the streams ended with %v and %v", watchErr, renewErr)
	}
	if text := string(must.Get(io.ReadAll(lines))); !strings.HasSuffix(squeeze(text), squeeze(`{"error":{"code":14,"message":"etcdserver: server stopped"}}`+"\n")) {
		t.Errorf("the JSON stream ended with %q", text)
	}
	close(finish)
	for range cap(done) {
		if err := <-done; err != nil {
			t.Error(err)
		}
	}
}

func TestRequireLeader(t *testing.T) {
	t.Parallel()
	store := &fakeNode{}
	conn := serve(t, store, Options{}).dial()
	strict := metadata.AppendToOutgoingContext(t.Context(), rpctypes.MetadataRequireLeaderKey, rpctypes.MetadataHasLeader)
	ending, patient := must.Get(watchFrom(strict, conn, 0)), must.Get(watchFrom(t.Context(), conn, 0))
	store.leaderless.Store(true)
	if _, err := watchFrom(strict, conn, 0); err != nil {
		t.Errorf("a watch made at the start of an election: %v", err)
	}

	_, ended := ending.Recv()
	_, refusedCall := pb.NewKVClient(conn).Range(strict, anyKey)
	_, refusedStream := watchFrom(strict, conn, 0)
	for _, err := range []error{ended, refusedCall, refusedStream} {
		if !errors.Is(err, rpctypes.ErrGRPCNoLeader) {
			t.Errorf("got %v, want no leader", err)
		}
	}
	if err := patient.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}}); err != nil {
		t.Fatal(err)
	}
	must.Get(patient.Recv())
	store.leaderless.Store(false)
	must.Get(pb.NewKVClient(conn).Range(strict, anyKey))
}

func TestProbes(t *testing.T) {
	store := &fakeNode{}
	w := serve(t, store, Options{}).web(1)
	w.want("GET", "/version", "", 200, `{"etcdserver":"3.7.4","etcdcluster":"3.7.0","storage":"3.7.0"}`)
	w.want("GET", "/health", "", 200, `{"health":"true","reason":""}`)
	w.want("POST", "/health", "", http.StatusMethodNotAllowed, "")
	w.want("GET", "/readyz?verbose", "", 200, "[+]non_learner ok\nok\n")
	store.leaderless.Store(true)
	w.want("GET", "/health", "", 503, `{"health":"false","reason":"RAFT NO LEADER"}`)
	w.want("GET", "/health?serializable=true", "", 200, `"true"`)
	w.want("GET", "/livez", "", 200, "ok\n")
	w.want("GET", "/readyz", "", 503, "[-]linearizable_read failed: etcdserver: no leader")
	w.want("GET", "/readyz?exclude=linearizable_read", "", 200, "ok\n")
	w.want("GET", "/readyz/serializable_read", "", 200, "ok\n")

	w = serve(t, &fakeNode{alarms: []pb.AlarmType{pb.AlarmType_CORRUPT}}, Options{}).web(1)
	w.want("GET", "/health", "", 503, "ALARM CORRUPT")
	w.want("GET", "/health?exclude=CORRUPT", "", 200, `"true"`)
	w.want("GET", "/readyz", "", 503, "[-]data_corruption failed")
}

func TestHealthAndReflection(t *testing.T) {
	conn := serve(t, &fakeNode{}, Options{}).dial()
	if got := must.Get(healthpb.NewHealthClient(conn).Check(t.Context(), &healthpb.HealthCheckRequest{})).Status; got != healthpb.HealthCheckResponse_SERVING {
		t.Errorf("health is %v", got)
	}
	stream := must.Get(reflectionpb.NewServerReflectionClient(conn).ServerReflectionInfo(t.Context()))
	if err := stream.Send(&reflectionpb.ServerReflectionRequest{
		MessageRequest: &reflectionpb.ServerReflectionRequest_FileContainingSymbol{FileContainingSymbol: "v3electionpb.Election"},
	}); err != nil {
		t.Fatal(err)
	}
	var set descriptorpb.FileDescriptorSet
	for _, encoded := range must.Get(stream.Recv()).GetFileDescriptorResponse().GetFileDescriptorProto() {
		file := &descriptorpb.FileDescriptorProto{}
		if err := proto.Unmarshal(encoded, file); err != nil {
			t.Fatal(err)
		}
		set.File = append(set.File, file)
	}
	// This fails on any import that does not resolve.
	must.Get(must.Get(protodesc.NewFiles(&set)).FindDescriptorByName("etcdserverpb.KV.Range"))
}

func FuzzSniff(f *testing.F) {
	f.Add([]byte("GET / HTTP/1.1\r\n\r\n"))
	f.Add([]byte(http2.ClientPreface + "\x00\x00\x00\x04\x01\x00\x00\x00\x00" + "\x00\x00\x03\x01\x05\x00\x00\x00\x01\x82\x86\x84"))
	f.Add([]byte(http2.ClientPreface + "\xff\xff\xff\x01\x00\x00\x00\x00\x01"))
	f.Fuzz(func(t *testing.T, input []byte) {
		_, replay, err := sniff(t.Context(), struct {
			io.Reader
			io.Writer
		}{bytes.NewReader(input), io.Discard})
		if err == nil && (len(replay) > min(len(input), maxSniffed) || !bytes.HasPrefix(input, replay[:4])) {
			t.Errorf("sniffing %q left %q", input, replay)
		}
	})
}

// Metrics and JSON errors show these codes.
func TestStatusOfAHandlersError(t *testing.T) {
	for err, want := range map[error]codes.Code{
		nil:                       codes.OK,
		rpctypes.ErrGRPCCompacted: codes.OutOfRange,
		fmt.Errorf("wrapped: %w", context.Canceled): codes.Canceled,
	} {
		if got := statusOf(err).Code(); got != want {
			t.Errorf("%v: got %v, want %v", err, got, want)
		}
	}
	if n := testing.AllocsPerRun(100, func() { statusOf(nil).Code() }); n != 0 {
		t.Errorf("a call that succeeds allocates %v times", n)
	}
}
