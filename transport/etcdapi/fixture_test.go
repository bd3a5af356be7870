package etcdapi

import (
	"cmp"
	"context"
	"crypto/tls"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/internal/quota/clientmem"
	"github.com/flotilla-kv/flotilla/transport/security"
	"github.com/flotilla-kv/flotilla/wire"
)

// fakeNode stands in for the store in tests of the port itself. Its history is
// one put of "k" at revision 2, and a read returns who the caller is.
type fakeNode struct {
	Keyspace
	Auth
	Leases
	Node
	leaderless atomic.Bool
	alarms     []pb.AlarmType
	// laterPuts follow the first, a revision each. All put value.
	laterPuts int64
	value     []byte
	// read, if set, answers Range.
	read func(context.Context) (*pb.RangeResponse, error)
}

func (m *fakeNode) Range(ctx context.Context, _ *pb.RangeRequest) (*pb.RangeResponse, error) {
	if m.read != nil {
		return m.read(ctx)
	}
	caller, _ := peer.FromContext(ctx)
	host, _, _ := net.SplitHostPort(caller.Addr.String())
	who := append([]string{host}, metadata.ValueFromIncomingContext(ctx, "authorization")...)
	if info, ok := caller.AuthInfo.(credentials.TLSInfo); ok {
		who = append(who, info.State.VerifiedChains[0][0].Subject.CommonName)
	}
	return &pb.RangeResponse{Kvs: []*mvccpb.KeyValue{{Value: []byte(strings.Join(who, " "))}}}, nil
}

func (m *fakeNode) Put(context.Context, *pb.PutRequest) (*pb.PutResponse, error) {
	return &pb.PutResponse{Header: m.Header(0)}, nil
}

func (m *fakeNode) Header(int64) *pb.ResponseHeader { return &pb.ResponseHeader{Revision: 2} }

func (m *fakeNode) Leader() (wire.StoreID, uint64) {
	if m.leaderless.Load() {
		return 0, 1
	}
	return 1, 1
}

func (m *fakeNode) HasLeader() bool { return !m.leaderless.Load() }

func (m *fakeNode) Revision(_ context.Context, linearizable bool) (int64, int64, error) {
	if linearizable && m.leaderless.Load() {
		return 0, 0, rpctypes.ErrGRPCNoLeader
	}
	return 2 + m.laterPuts, -1, nil
}

func (m *fakeNode) WaitRevision(ctx context.Context, _ int64) (int64, error) {
	<-ctx.Done()
	return 0, ctx.Err()
}

func (m *fakeNode) Changes(_ context.Context, r *wire.ChangesRequest) (*wire.Changes, error) {
	next := max(r.After+1, 2)
	return &wire.Changes{Through: next, Changes: []*wire.Change{{Kv: &mvccpb.KeyValue{Key: []byte("k"), Value: m.value, ModRevision: next, Version: 1}}}}, nil
}

func (m *fakeNode) Renew(_ context.Context, ids []int64) (replies []*pb.LeaseKeepAliveResponse, _ error) {
	for _, id := range ids {
		replies = append(replies, &pb.LeaseKeepAliveResponse{ID: id})
	}
	return replies, nil
}

func (m *fakeNode) PermitWatch(context.Context, []byte, []byte) (func(context.Context) error, error) {
	return func(context.Context) error { return nil }, nil
}

func (m *fakeNode) KeepToken(context.Context) func()                   { return func() {} }
func (m *fakeNode) HoldHistory(context.Context, int64)                 {}
func (m *fakeNode) WaitOpen(context.Context) error                     { return nil }
func (m *fakeNode) RangeStarts() []string                              { return nil }
func (m *fakeNode) Access(context.Context, bool) (*wire.Access, error) { return &wire.Access{}, nil }
func (m *fakeNode) Alarms() []pb.AlarmType                             { return m.alarms }

type port struct {
	*Server
	t        testing.TB
	address  string
	client   *tls.Config
	observed *atomic.Int64
}

func (p *port) budget() *clientmem.Budget { return p.acceptor.budget }

func serve(t testing.TB, store *fakeNode, options Options) *port {
	options.Store, options.Auth, options.Leases, options.Node = store, store, store, store
	options.ProgressInterval, options.Log = time.Hour, slog.New(slog.DiscardHandler)
	observed := &atomic.Int64{}
	options.Observe = func(string, time.Duration, codes.Code) { observed.Add(1) }
	options.Limits = cmp.Or(options.Limits, LimitsFor(1<<30, 1024))
	if options.Admit == nil {
		options.Admit = func(net.Addr) error { return nil }
	}
	listener := must.Get(net.Listen("tcp", "127.0.0.1:0"))
	p := &port{Server: New(options), t: t, observed: observed, address: listener.Addr().String()}
	served := make(chan error)
	go func() { served <- p.Serve(listener) }()
	t.Cleanup(func() {
		_ = p.Shutdown(t.Context()) // the context has ended, so this is the abrupt stop
		if err := <-served; err != nil {
			t.Errorf("Serve: %v", err)
		}
	})
	return p
}

// serveTLS requires client certificates. The port's clients have alice's.
func serveTLS(t testing.TB, store *fakeNode) *port {
	key, expires := must.Get(security.NewKey()), time.Now().Add(time.Hour)
	root := must.Get(security.NewAuthorityCertificate(key))
	authority, roots := must.Get(security.LoadAuthority(root, key)), must.Get(security.ParseAuthorities(root))
	node := must.Get(tls.X509KeyPair(must.Get(authority.IssueNode(key, "n1", []string{"127.0.0.1"}, expires)), key))
	alice := must.Get(tls.X509KeyPair(must.Get(authority.IssueUser(key, "alice", expires)), key))
	p := serve(t, store, Options{TLS: &tls.Config{
		Certificates: []tls.Certificate{node}, NextProtos: []string{"h2", "http/1.1"},
		ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: roots,
	}})
	p.client = &tls.Config{Certificates: []tls.Certificate{alice}, RootCAs: roots}
	return p
}

func (p *port) dial(options ...grpc.DialOption) *grpc.ClientConn {
	creds := insecure.NewCredentials()
	if p.client != nil {
		creds = credentials.NewTLS(p.client)
	}
	conn := must.Get(grpc.NewClient("passthrough:///"+p.address, append(options, grpc.WithTransportCredentials(creds), grpc.WithNoProxy())...))
	p.t.Cleanup(func() { conn.Close() })
	return conn
}

// web is an HTTP client of the port that speaks one major version.
type web struct {
	*port
	*http.Client
	header http.Header
}

func (p *port) web(version int) web {
	transport := &http.Transport{TLSClientConfig: p.client.Clone(), Protocols: &http.Protocols{}}
	transport.Protocols.SetHTTP1(version == 1)
	transport.Protocols.SetHTTP2(version == 2)
	transport.Protocols.SetUnencryptedHTTP2(version == 2)
	p.t.Cleanup(transport.CloseIdleConnections)
	return web{p, &http.Client{Transport: transport}, http.Header{}}
}

// open returns the response's status and body.
func (w web) open(method, path string, body io.Reader) (int, io.ReadCloser) {
	w.t.Helper()
	scheme := "http://"
	if w.client != nil {
		scheme = "https://"
	}
	request := must.Get(http.NewRequestWithContext(w.t.Context(), method, scheme+w.address+path, body))
	request.Header = w.header
	response, err := w.Do(request)
	if err != nil {
		w.t.Fatal(err)
	}
	return response.StatusCode, response.Body
}

// want compares without spaces, which protojson scatters on purpose.
func (w web) want(method, path, body string, wantCode int, wantText string) {
	w.t.Helper()
	code, reply := w.open(method, path, strings.NewReader(body))
	defer reply.Close()
	if text := string(must.Get(io.ReadAll(reply))); code != wantCode || !strings.Contains(squeeze(text), squeeze(wantText)) {
		w.t.Errorf("%s %s: got %d %q, want %d %q", method, path, code, text, wantCode, wantText)
	}
}

func squeeze(text string) string { return strings.ReplaceAll(text, " ", "") }

func watchFrom(ctx context.Context, conn *grpc.ClientConn, revision int64) (pb.Watch_WatchClient, error) {
	stream := must.Get(pb.NewWatchClient(conn).Watch(ctx))
	// A refused stream reports why in Recv.
	_ = stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{
		CreateRequest: &pb.WatchCreateRequest{Key: []byte("k"), StartRevision: revision},
	}})
	_, err := stream.Recv()
	return stream, err
}

var anyKey = &pb.RangeRequest{Key: []byte("k")}
