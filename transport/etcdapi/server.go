// Package etcdapi is the client port: etcd's v3 API over gRPC and as JSON over
// HTTP, with health probes, on one listener.
//
// It checks requests against etcd's rules and limits, and leaves all decisions
// about data to the store. Errors that etcd has are returned undecorated,
// because clients recognise them by their text. A handler's context carries
// the caller as gRPC metadata and peer, whichever protocol the caller spoke.
package etcdapi

import (
	"context"
	"crypto/tls"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	_ "google.golang.org/grpc/encoding/gzip" // etcd accepts compressed calls
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/peer"

	"github.com/flotilla-kv/flotilla/internal/quota"
	"github.com/flotilla-kv/flotilla/keyspace/concurrency"
	"github.com/flotilla-kv/flotilla/keyspace/watch"
	"github.com/flotilla-kv/flotilla/wire/electionpb"
	"github.com/flotilla-kv/flotilla/wire/lockpb"
)

const (
	// Workers keep their grown stacks between calls. Calls beyond this many get new goroutines.
	streamWorkers = 256
	// Fixed flow-control windows spare each connection gRPC's probing pings.
	streamWindow     = 1 << 20
	connectionWindow = 4 << 20
	// etcd's clients may ping this often, some even with no call open.
	minPingInterval = 5 * time.Second
)

// Options are the parts of a node that the client port serves.
type Options struct {
	Store      Keyspace
	Auth       Auth
	Leases     Leases
	Controller Controller
	Node       Node
	Checks     Checks
	// Waiting has the pages that anyone may see while the node is in that state. See WaitingPages.
	Waiting *http.ServeMux
	// Backup streams a snapshot file.
	Backup func(ctx context.Context, send func(*pb.SnapshotResponse) error) error

	Limits Limits
	// ProgressInterval is how often quiet watchers that ask for it are told the revision.
	ProgressInterval time.Duration
	// TLS, if set, must offer h2 and http/1.1.
	TLS *tls.Config
	// PeerTLS decides the scheme of the peer URLs in the member list.
	PeerTLS bool
	// Admit is asked about every call and HTTP request.
	Admit func(remote net.Addr) error
	// Observe is told of every call when it ends.
	Observe func(method string, took time.Duration, err error)
	Log     *slog.Logger
}

// Server is the client port of one node.
type Server struct {
	log            *slog.Logger
	tls            *tls.Config
	admit          func(remote net.Addr) error
	grpc           grpcServer
	memory         *clientMemory
	maxConnections int
	http           *http.Server
	pages          *http.ServeMux
	probes         *http.ServeMux
	gate           *joinGate
	waiting        *http.ServeMux
	health         *health.Server
	hub            *watch.Hub

	// stopping ends, with etcd's "server stopped", when Shutdown begins.
	stopping context.Context
	stop     context.CancelCauseFunc
	// front counts the goroutines that must end before connections are drained.
	front sync.WaitGroup
	// back counts those that end after that, when drained is called.
	back    sync.WaitGroup
	drained context.CancelFunc
	// starting orders Serve's entry into front before Shutdown's wait for it.
	starting sync.Mutex
}

// New returns a server that serves nothing yet. It must be shut down.
func New(options Options) *Server {
	s := &Server{
		log:            quota.Throttle(options.Log),
		maxConnections: options.Limits.Connections,
		tls:            options.TLS,
		admit:          options.Admit,
		pages:          http.NewServeMux(),
		gate:           newJoinGate(),
		health:         health.NewServer(),
		hub: watch.NewHub(options.Store, watch.Options{
			ProgressInterval: options.ProgressInterval,
			Memory:           int(options.Limits.WatchBytes),
			MaxPerConnection: maxWatchesPerConnection,
		}),
	}
	s.stopping, s.stop = context.WithCancelCause(context.Background())
	leader := newLeaderMonitor(func() bool { return hasLeader(options.Store) })
	s.front.Go(func() { leader.run(s.stopping) })
	calls := &interceptor{admit: options.Admit, observe: options.Observe, auth: options.Auth, leader: leader, gate: s.gate, stopping: s.stopping}
	s.memory = newClientMemory(options.Limits, s.log)
	var draining context.Context
	draining, s.drained = context.WithCancel(context.Background())
	s.back.Go(func() { s.memory.run(draining) })
	s.grpc, s.http = newGRPCServer(calls, options.Limits), s.newHTTPServer()

	json := &gateway{calls: calls, routes: map[string]http.HandlerFunc{}}
	s.registerServices(options, s.grpc, json)
	healthpb.RegisterHealthServer(s.grpc, s.health)
	registerReflection(s.grpc)
	s.probes = probes{options.Store, options.Node, options.Checks, s.gate.get}.routes()
	s.waiting = options.Waiting
	s.pages.Handle("/", s.probes)
	s.pages.Handle("/v3/", json)
	s.pages.Handle("/v3beta/", json)
	return s
}

func (s *Server) registerServices(options Options, registrars ...grpc.ServiceRegistrar) {
	kv := &kvService{store: options.Store, auth: options.Auth}
	watches := &watchService{store: options.Store, auth: options.Auth, hub: s.hub}
	queues := &concurrency.Queues{KV: kv, GrantLease: options.Leases.LeaseGrant, Watches: s.hub, Auth: options.Auth}
	locks := concurrencyService{queues: queues, store: options.Store, stopping: s.stopping}
	for _, r := range registrars {
		pb.RegisterKVServer(r, kv)
		pb.RegisterWatchServer(r, watches)
		pb.RegisterLeaseServer(r, leaseService{Leases: options.Leases})
		pb.RegisterAuthServer(r, options.Auth)
		pb.RegisterClusterServer(r, clusterService{store: options.Store, auth: options.Auth, controller: options.Controller, peerTLS: options.PeerTLS})
		pb.RegisterMaintenanceServer(r, maintenanceService{Options: options})
		lockpb.RegisterLockServer(r, locks)
		electionpb.RegisterElectionServer(r, locks)
	}
}

type connKey struct{}

func (s *Server) newHTTPServer() *http.Server {
	// The port has already undone any TLS.
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	protocols.SetUnencryptedHTTP2(true)
	return &http.Server{
		Handler:           http.HandlerFunc(s.serveHTTP),
		Protocols:         &protocols,
		ReadHeaderTimeout: greetingTimeout,
		HTTP2:             &http.HTTP2Config{MaxConcurrentStreams: maxStreamsPerConnection},
		MaxHeaderBytes:    maxHeaderBytes,
		ErrorLog:          slog.NewLogLogger(s.log.Handler(), slog.LevelWarn),
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			client := conn.(*clientConn)
			close(client.adopted)
			return peer.NewContext(context.WithValue(ctx, connKey{}, client), client.peer())
		},
	}
}

func (s *Server) serveHTTP(w http.ResponseWriter, r *http.Request) {
	client := r.Context().Value(connKey{}).(*clientConn)
	ctx, err := client.accounts.open(r.Context(), client.lastRequest.Add(1), headerBytes(r.Header))
	if err != nil {
		writeError(w, err)
		return
	}
	c := callOf(ctx)
	defer c.end()
	_ = c.start(false, nil) // Nothing has been read that could refuse it.
	if s.gate.get() == Waiting {
		if page, pattern := s.waiting.Handler(r); pattern != "" {
			page.ServeHTTP(w, r)
			return
		}
	}
	if err := s.admit(client.RemoteAddr()); err != nil {
		http.Error(w, err.Error(), http.StatusForbidden)
		return
	}
	r = r.WithContext(withMetadata(ctx, r.Header))
	r.TLS, r.Body = client.tls, countedBody{r.Body, c}
	s.pages.ServeHTTP(w, r)
}

// RegisterService adds a gRPC service. Call it before Serve.
func (s *Server) RegisterService(service *grpc.ServiceDesc, impl any) {
	s.grpc.RegisterService(service, impl)
}

// Handle adds an HTTP handler. Its requests' contexts name the caller as those of gRPC calls do.
func (s *Server) Handle(pattern string, handler http.Handler) {
	s.pages.Handle(pattern, countPage(handler))
}

// Probes serves /health, /livez, /readyz and /version, for use on another listener too.
func (s *Server) Probes() http.Handler { return s.probes }

// SetJoinState says which clients to take from now on. A new server takes all.
func (s *Server) SetJoinState(state JoinState) { s.gate.set(state) }

// WatchStats counts the watches being served.
func (s *Server) WatchStats() watch.Stats { return s.hub.Stats() }

// Serve takes over the listener, and returns nil once Shutdown has closed it.
func (s *Server) Serve(listener net.Listener) error {
	s.starting.Lock()
	if s.stopping.Err() != nil {
		s.starting.Unlock()
		return listener.Close()
	}
	s.front.Add(1)
	s.starting.Unlock()
	defer s.front.Done()

	servers := map[protocol]*handoff{protocolGRPC: newHandoff(listener.Addr()), protocolHTTP: newHandoff(listener.Addr())}
	// A handoff fails only by being closed, which is how both of these end.
	go func() { _ = s.grpc.Serve(servers[protocolGRPC]) }()
	go func() { _ = s.http.Serve(servers[protocolHTTP]) }()
	return s.accept(quota.Limit(listener, s.maxConnections, s.log), servers)
}

// Shutdown stops accepting calls, ends streams with an error that makes clients
// reconnect elsewhere, and lets the other accepted calls finish. When ctx ends
// it closes the connections that remain, and returns ctx's error.
func (s *Server) Shutdown(ctx context.Context) error {
	s.health.Shutdown()
	s.starting.Lock()
	s.stop(rpctypes.ErrGRPCStopped)
	s.starting.Unlock()
	s.front.Wait()
	defer s.hub.Close()
	defer s.back.Wait()
	defer s.drained()

	var draining sync.WaitGroup
	draining.Go(s.grpc.GracefulStop)
	disarm := context.AfterFunc(ctx, s.grpc.Stop)
	if s.http.Shutdown(ctx) != nil {
		s.http.Close()
	}
	draining.Wait()
	disarm()
	return ctx.Err()
}
