package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	etcdcredentials "go.etcd.io/etcd/client/v3/credentials"
	"google.golang.org/grpc"
)

// session keeps a connection logged in.
type session struct {
	// login is nil if no user was given.
	login *etcdserverpb.AuthenticateRequest
	token etcdcredentials.PerRPCCredentialsBundle
	// mu and logins, which counts the successful ones, let calls that are refused together share one login.
	mu     sync.Mutex
	logins atomic.Int64
}

// logIn gets a new token, unless there have been more logins than the caller has seen.
func (s *session) logIn(ctx context.Context, conn *grpc.ClientConn, seen int64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.login == nil || s.logins.Load() > seen {
		return nil
	}
	reply, err := etcdserverpb.NewAuthClient(conn).Authenticate(ctx, s.login)
	if errors.Is(err, rpctypes.ErrGRPCNoLeader) {
		return fmt.Errorf("log in as %q, which without a quorum needs the root role: %w", s.login.Name, err)
	} else if err != nil && !errors.Is(err, rpctypes.ErrGRPCAuthNotEnabled) {
		return fmt.Errorf("log in as %q: %w", s.login.Name, err)
	}
	s.token.UpdateAuthToken(reply.GetToken())
	s.logins.Add(1)
	return nil
}

// intercept repeats a call with a new token if the old one is missing, has expired, or was issued without a quorum.
func (s *session) intercept(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	seen := s.logins.Load()
	err := invoke(ctx, method, request, reply, conn, options...)
	if s.login == nil || method == etcdserverpb.Auth_Authenticate_FullMethodName || !needsLogin(err) {
		return err
	}
	if err := s.logIn(ctx, conn, seen); err != nil {
		return err
	}
	return newTokenError(invoke(ctx, method, request, reply, conn, options...))
}

func needsLogin(err error) bool {
	return errors.Is(err, rpctypes.ErrGRPCInvalidAuthToken) || errors.Is(err, rpctypes.ErrGRPCUserEmpty) || errors.Is(err, rpctypes.ErrGRPCAuthOldRevision)
}

// newTokenError translates the error of a call whose token was just issued. A node
// refuses such a token if it is a rescue token, which means that there is no quorum (K3).
func newTokenError(err error) error {
	if errors.Is(err, rpctypes.ErrGRPCInvalidAuthToken) {
		return rpctypes.ErrGRPCNoLeader
	}
	return err
}
