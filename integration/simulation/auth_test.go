package simulation

import (
	"context"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"

	"github.com/flotilla-kv/flotilla/internal/must"
)

const (
	rootPassword = "secret"
	// tokenAge is when a token is replaced, well before it expires.
	tokenAge = 2 * time.Minute
)

// login is root's token, which every connection shows once auth is on.
type login struct {
	token atomic.Pointer[string]
	// at is zero while auth is off.
	at time.Time
}

func (l *login) RequireTransportSecurity() bool { return false }

func (l *login) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	if token := l.token.Load(); token != nil {
		return map[string]string{rpctypes.TokenFieldNameGRPC: *token}, nil
	}
	return nil, nil
}

func (l *login) stale() bool { return !l.at.IsZero() && time.Since(l.at) > tokenAge }

func (w *world) enableAuth() {
	auth, ctx := pb.NewAuthClient(w.hosts[0].conn), w.t.Context()
	must.Get(auth.UserAdd(ctx, &pb.AuthUserAddRequest{Name: "root", Password: rootPassword}))
	must.Get(auth.UserGrantRole(ctx, &pb.AuthUserGrantRoleRequest{User: "root", Role: "root"}))
	must.Get(auth.AuthEnable(ctx, &pb.AuthEnableRequest{}))
	w.login.at = time.Now()
	must.Succeed(w.t, w.logIn(w.hosts[0]))
}

// logIn replaces the token, if auth is on. Without a quorum the new one is good only for rescue.
func (w *world) logIn(h *host) error {
	if w.login.at.IsZero() {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	reply, err := pb.NewAuthClient(h.conn).Authenticate(ctx, &pb.AuthenticateRequest{Name: "root", Password: rootPassword}, grpc.WaitForReady(true))
	if err == nil {
		w.login.token.Store(&reply.Token)
		w.login.at = time.Now()
	}
	return err
}
