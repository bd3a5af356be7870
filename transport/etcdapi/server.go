// Package etcdapi is the client port: etcd's v3 API over gRPC and as JSON over
// HTTP, with health probes, on one listener.
//
// It checks requests against etcd's rules and limits, and leaves all decisions
// about data to the store. Errors that etcd has are returned undecorated,
// because clients recognise them by their text. A handler's context carries
// the caller as gRPC metadata and peer, whichever protocol the caller spoke.
//
// A call passes through these, in order:
//
//	acceptor                 TLS, and whether the connection is gRPC or HTTP
//	grpcServer or gateway    decoding and encoding, with the memory counted by clientmem
//	interceptor              the checks that all calls share, and metrics
//	kvService and the rest   etcd's rules for the request, then the keyspace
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
	"google.golang.org/grpc/codes"
	_ "google.golang.org/grpc/encoding/gzip" // etcd accepts compressed calls
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/flotilla-kv/flotilla/internal/quota"
	"github.com/flotilla-kv/flotilla/internal/quota/clientmem"
	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/keyspace/concurrency"
	"github.com/flotilla-kv/flotilla/keyspace/watch"
	"github.com/flotilla-kv/flotilla/placement/controller"
	"github.com/flotilla-kv/flotilla/wire"
	"github.com/flotilla-kv/flotilla/wire/electionpb"
	"github.com/flotilla-kv/flotilla/wire/lockpb"
)

// Options are the parts of a node that the client port serves.
type Options struct {
	Store      Keyspace
	Auth       Auth
	Leases     Leases
	Controller *controller.Controller
	Node       Node
	Checks     Checks
	// Waiting holds the pages that are served, with no check of the caller, while the JoinState is Waiting. See WaitingPages.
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
	// Admit checks the remote address of every call and HTTP request. An error refuses the request.
	Admit func(remote net.Addr) error
	// Observe is told of every call when it ends.
	Observe func(method string, took time.Duration, code codes.Code)
	Log     *slog.Logger
}

// Server is the client port of one node.
type Server struct {
	acceptor       acceptor
	maxConnections int
	grpc           grpcServer
	http           *http.Server
	pages, probes  *http.ServeMux
	gate           joinGate
	health         *health.Server
	hub            *watch.Hub

	// stopping ends, with etcd's "server stopped", when Shutdown begins.
	stopping context.Context
	stop     context.CancelCauseFunc
	// serving tracks the running Serve calls. background tracks the goroutines that Shutdown waits for after draining the connections.
	serving, background *wait.Tasks
}

// New returns a server that serves nothing yet. It must be shut down.
func New(options Options) *Server {
	s := &Server{
		maxConnections: options.Limits.Connections,
		pages:          http.NewServeMux(),
		health:         health.NewServer(),
		hub: watch.NewHub(options.Store, watch.Options{
			ProgressInterval: options.ProgressInterval,
			Memory:           int(options.Limits.WatchBytes),
			MaxPerConnection: maxWatchesPerConnection,
		}),
	}
	s.stopping, s.stop = context.WithCancelCause(context.Background())
	s.serving, _ = wait.NewTasks(s.stopping)
	log := quota.Throttle(options.Log)
	budget := clientmem.NewBudget(options.Limits.ReplyBytes, options.Limits.RequestBytes, log)
	leader := &leaderMonitor{store: options.Store}
	background, undrained := wait.NewTasks(context.Background())
	s.background = background
	s.background.Go(func() { budget.Run(undrained) })
	s.background.Go(func() { leader.run(s.stopping) })

	calls := &interceptor{admit: options.Admit, observe: options.Observe, auth: options.Auth, leader: leader, gate: &s.gate, stopping: s.stopping}
	s.acceptor = acceptor{log: log, tls: options.TLS, budget: budget, gate: &s.gate, stopping: s.stopping}
	s.grpc = newGRPCServer(calls, options.Limits)
	s.http = newHTTPServer(httpHandler{gate: &s.gate, admit: options.Admit, pages: s.pages, waiting: options.Waiting}, log)

	json := &gateway{calls: calls, routes: map[string]http.HandlerFunc{}}
	s.registerServices(options, s.grpc, json)
	wire.RegisterBulkServer(s.grpc, bulkService{store: options.Store})
	healthpb.RegisterHealthServer(s.grpc, s.health)
	registerReflection(s.grpc)
	s.probes = probes{options.Store, options.Node, options.Checks, s.gate.get, s.gate.refusal}.routes()
	s.pages.Handle("/", s.probes)
	s.pages.Handle("/v3/", json)
	s.pages.Handle("/v3beta/", json)
	return s
}

func (s *Server) registerServices(options Options, registrars ...grpc.ServiceRegistrar) {
	kv := &kvService{store: options.Store, auth: options.Auth}
	watches := &watchService{store: options.Store, auth: options.Auth, hub: s.hub}
	locks := &concurrency.Service{KV: kv, GrantLease: options.Leases.LeaseGrant, Header: options.Store.Header, Watches: s.hub, Auth: options.Auth, Stopping: s.stopping}
	for _, r := range registrars {
		pb.RegisterKVServer(r, kv)
		pb.RegisterWatchServer(r, watches)
		pb.RegisterLeaseServer(r, leaseService{Leases: options.Leases})
		pb.RegisterAuthServer(r, options.Auth)
		pb.RegisterClusterServer(r, clusterService{Options: options})
		pb.RegisterMaintenanceServer(r, maintenanceService{Options: options})
		lockpb.RegisterLockServer(r, locks)
		electionpb.RegisterElectionServer(r, locks)
	}
}

// RegisterService adds a gRPC service. Call it before Serve.
func (s *Server) RegisterService(service *grpc.ServiceDesc, impl any) {
	s.grpc.RegisterService(service, impl)
}

// Handle adds a page that is built whole before it is sent, and charges each request pageBytes of
// memory for that. A request's context identifies the caller in the same way as a gRPC call's.
func (s *Server) Handle(pattern string, page http.Handler) {
	s.pages.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		if err := clientmem.CallOf(r.Context()).Receive(pageBytes); err != nil {
			writeError(w, err)
			return
		}
		page.ServeHTTP(w, r)
	})
}

// Probes serves /health, /livez, /readyz and /version, for use on another listener too.
func (s *Server) Probes() http.Handler { return s.probes }

// SetJoinState says which clients to take from now on. A new server takes all.
func (s *Server) SetJoinState(state JoinState) { s.gate.set(state) }

// SetDamaged says whether the node's replica of range 1 is quarantined. It changes only the text with which a CutOff node refuses calls.
func (s *Server) SetDamaged(damaged bool) { s.gate.damaged.Store(damaged) }

// JoinState returns what SetJoinState was last given.
func (s *Server) JoinState() JoinState { return s.gate.get() }

// WatchStats counts the watches being served.
func (s *Server) WatchStats() watch.Stats { return s.hub.Stats() }

// Serve takes over the listener, and returns nil once Shutdown has closed it.
func (s *Server) Serve(listener net.Listener) error {
	if !s.serving.Add() {
		return listener.Close()
	}
	defer s.serving.Done()

	servers := map[protocol]*handoff{protocolGRPC: newHandoff(listener), protocolHTTP: newHandoff(listener)}
	// Both Serve calls end only when their handoff is closed, so their errors say nothing.
	go func() { _ = s.grpc.Serve(servers[protocolGRPC]) }()
	go func() { _ = s.http.Serve(servers[protocolHTTP]) }()
	return s.acceptor.accept(quota.Limit(listener, s.maxConnections, s.acceptor.log), servers)
}

// Shutdown stops accepting calls, ends streams with an error that makes clients
// reconnect elsewhere, and lets the other accepted calls finish. When ctx ends
// it closes the connections that remain, and returns ctx's error.
func (s *Server) Shutdown(ctx context.Context) error {
	s.health.Shutdown()
	s.stop(rpctypes.ErrGRPCStopped)
	s.serving.Stop()
	defer s.hub.Close()
	defer s.background.Stop()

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
