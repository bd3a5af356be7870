package auth

import (
	"context"
	"errors"
	"testing"

	"go.etcd.io/etcd/api/v3/authpb"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/crypto/bcrypt"
	"google.golang.org/grpc/metadata"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/statemachine/machinetest"
	"github.com/flotilla-kv/flotilla/wire"
)

// node is a gate whose copy of the Access record is as stale as it can be: it
// changes only when the gate asks for a fresh one.
type node struct {
	*Gate
	t          *testing.T
	first      *machinetest.Range
	known      *wire.Access
	leaderless bool
}

func newNode(t *testing.T, first *machinetest.Range) *node {
	n := &node{t: t, first: first, known: first.State().Access()}
	n.Gate = NewGate(nodeStore{n})
	n.passwords.cost = bcrypt.MinCost
	return n
}

type nodeStore struct{ *node }

func (s nodeStore) Access(_ context.Context, fresh bool) (*wire.Access, error) {
	if fresh && s.leaderless {
		s.t.Error("waited for a leader")
	}
	if fresh {
		s.known = s.first.State().Access()
	}
	return s.known, nil
}

func (s nodeStore) LeaseKeys(ctx context.Context, id int64) ([][]byte, error) {
	return s.first.State().LeaseKeys(ctx, id)
}

func (s nodeStore) Submit(_ context.Context, c *wire.Command) (*wire.Result, error) {
	res := s.first.Do(c)
	return res, statemachine.Err(res)
}

func (nodeStore) Header(int64) *pb.ResponseHeader { return &pb.ResponseHeader{} }

func (s nodeStore) HasLeader() bool { return !s.leaderless }

// secured returns a node with auth on, and the credentials of root and of
// "ann", whose role "dev" has no permissions yet.
func secured(t *testing.T) (n *node, root, ann context.Context) {
	n, ctx := newNode(t, machinetest.New(t)), t.Context()
	must.Get(n.RoleAdd(ctx, &pb.AuthRoleAddRequest{Name: "dev"}))
	for user, role := range map[string]string{"root": "root", "ann": "dev"} {
		must.Get(n.UserAdd(ctx, &pb.AuthUserAddRequest{Name: user, Password: "secret"}))
		must.Get(n.UserGrantRole(ctx, &pb.AuthUserGrantRoleRequest{User: user, Role: role}))
	}
	must.Get(n.AuthEnable(ctx, &pb.AuthEnableRequest{}))
	return n, n.login("root", "secret"), n.login("ann", "secret")
}

func (n *node) login(user, password string) context.Context {
	return withToken(n.t.Context(), must.Get(n.Authenticate(n.t.Context(), &pb.AuthenticateRequest{Name: user, Password: password})).Token)
}

func withToken(ctx context.Context, token string) context.Context {
	return metadata.NewIncomingContext(ctx, metadata.Pairs("token", token))
}

func (n *node) permit(root context.Context, kind authpb.Permission_Type, key, end string) {
	perm := &authpb.Permission{PermType: kind, Key: []byte(key), RangeEnd: []byte(end)}
	must.Get(n.RoleGrantPermission(root, &pb.AuthRoleGrantPermissionRequest{Name: "dev", Perm: perm}))
}

func (n *node) put(ctx context.Context, key string) error {
	r := &pb.PutRequest{Key: []byte(key)}
	return failure(n.Submit(ctx, ToPut(r), &wire.Command{Op: &wire.Command_Put{Put: r}}))
}

func failure[T any](_ T, err error) error { return err }

func want(t *testing.T, wanted, got error) {
	t.Helper()
	if !errors.Is(got, wanted) {
		t.Errorf("got %v, want %v", got, wanted)
	}
}
