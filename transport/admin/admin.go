// Package admin is what operators call: a gRPC service and a read-only status
// page, both on the client port.
//
// Invariants:
//   - With auth on, nothing is shown or done for a caller without the root role.
//   - Status is made from the reports of whichever nodes answer, and needs no quorum.
package admin

import (
	"context"
	"net/http"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/antientropy"
	"github.com/flotilla-kv/flotilla/health"
	"github.com/flotilla-kv/flotilla/keyspace"
	"github.com/flotilla-kv/flotilla/keyspace/auth"
	"github.com/flotilla-kv/flotilla/placement/controller"
	"github.com/flotilla-kv/flotilla/transport/etcdapi"
	"github.com/flotilla-kv/flotilla/wire"
)

// maxBoundary limits the length of a split key, which is copied into every report and routing table.
const maxBoundary = 4096

// Options are the parts of a node that operators reach.
type Options struct {
	Health     *health.Monitor
	Controller *controller.Controller
	Keyspace   *keyspace.Keyspace
	Verifier   *antientropy.Verifier
	Auth       *auth.Rescue
}

// Register adds the service and the status page to a port that is not serving yet.
func Register(port *etcdapi.Server, opts Options) {
	s := &service{opts: opts}
	wire.RegisterAdminServer(port, s)
	port.Handle("GET /status", http.HandlerFunc(s.servePage))
}

type service struct {
	wire.UnimplementedAdminServer
	opts Options
}

func (s *service) Status(ctx context.Context, _ *wire.ClusterStatusRequest) (*wire.ClusterStatus, error) {
	if err := s.opts.Auth.RequireRescuer(ctx); err != nil {
		return nil, err
	}
	return statusOf(s.opts.Health.Look(ctx)), nil
}

func (s *service) Split(ctx context.Context, req *wire.BoundaryRequest) (*wire.AdminDone, error) {
	if err := s.opts.Auth.ConfirmRoot(ctx); err != nil {
		return nil, err
	}
	if len(req.Key) == 0 || len(req.Key) > maxBoundary {
		return nil, status.Errorf(codes.InvalidArgument, "expected a key of 1 to %d bytes, got %d", maxBoundary, len(req.Key))
	}
	return &wire.AdminDone{}, s.opts.Keyspace.Split(ctx, req.Key, true)
}

func (s *service) Merge(ctx context.Context, req *wire.BoundaryRequest) (*wire.AdminDone, error) {
	if err := s.opts.Auth.ConfirmRoot(ctx); err != nil {
		return nil, err
	}
	return &wire.AdminDone{}, s.opts.Controller.Merge(ctx, req.Key)
}

func (s *service) Move(ctx context.Context, req *wire.MoveRequest) (*wire.AdminDone, error) {
	if err := s.opts.Auth.ConfirmRoot(ctx); err != nil {
		return nil, err
	}
	cluster := s.opts.Health.Look(ctx)
	from, err := findStore(cluster, req.From)
	if err != nil {
		return nil, err
	}
	to, err := findStore(cluster, req.To)
	if err != nil {
		return nil, err
	}
	return &wire.AdminDone{}, s.opts.Controller.Move(ctx, &wire.ReplicaMove{RangeId: req.RangeId, FromStore: uint64(from), ToStore: uint64(to)})
}

// findStore finds a node by its name or its store ID.
func findStore(cluster *health.Cluster, text string) (wire.StoreID, error) {
	var found []wire.StoreID
	for _, n := range cluster.Nodes {
		if n.Store.String() == text || n.Name() == text && n.Membership != health.Replaced {
			found = append(found, n.Store)
		}
	}
	switch len(found) {
	case 0:
		return 0, status.Errorf(codes.NotFound, "no node is called %q; `flotilla status` lists them", text)
	case 1:
		return found[0], nil
	default:
		return 0, status.Errorf(codes.InvalidArgument, "several nodes are called %q; give one of the IDs %v", text, found)
	}
}

func (s *service) PlanRecovery(ctx context.Context, _ *wire.ClusterStatusRequest) (*wire.RecoveryPlan, error) {
	if err := s.opts.Auth.RequireRescuer(ctx); err != nil {
		return nil, err
	}
	return s.opts.Controller.PlanRecovery(ctx)
}

func (s *service) Recover(ctx context.Context, approved *wire.RecoveryPlan) (*wire.AdminDone, error) {
	if err := s.opts.Auth.RequireRescuer(ctx); err != nil {
		return nil, err
	}
	return &wire.AdminDone{}, s.opts.Controller.Recover(ctx, approved)
}
