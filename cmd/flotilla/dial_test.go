package main

import (
	"context"
	"net"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
)

// oneUser lists the caller's token as its only user.
type oneUser struct {
	etcdserverpb.UnimplementedAuthServer
}

func (oneUser) Authenticate(_ context.Context, r *etcdserverpb.AuthenticateRequest) (*etcdserverpb.AuthenticateResponse, error) {
	if r.Name != "root" || r.Password != "se:cret" {
		return nil, rpctypes.ErrGRPCAuthFailed
	}
	return &etcdserverpb.AuthenticateResponse{Token: "ticket"}, nil
}

func (oneUser) UserList(ctx context.Context, _ *etcdserverpb.AuthUserListRequest) (*etcdserverpb.AuthUserListResponse, error) {
	return &etcdserverpb.AuthUserListResponse{Users: metadata.ValueFromIncomingContext(ctx, rpctypes.TokenFieldNameGRPC)}, nil
}

func listenOnLoopback(t *testing.T) net.Listener {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	return listener
}

// tokenSent dials with the given flags and returns the token the server saw.
func tokenSent(t *testing.T, args string) (string, error) {
	cmd := &cobra.Command{}
	flags := addClusterFlags(cmd)
	if err := cmd.ParseFlags(strings.Fields(args)); err != nil {
		return "", err
	}
	conn, err := flags.dial(t.Context())
	if err != nil {
		return "", err
	}
	defer conn.Close()
	reply, err := etcdserverpb.NewAuthClient(conn).UserList(t.Context(), &etcdserverpb.AuthUserListRequest{})
	return strings.Join(reply.GetUsers(), ""), err
}

func TestDial(t *testing.T) {
	dir := t.TempDir()
	mustInit(t, dir, "n1=127.0.0.1")
	_, ports := loadKitNode(t, dir, "n1")
	server := grpc.NewServer(grpc.Creds(credentials.NewTLS(ports.Client)))
	etcdserverpb.RegisterAuthServer(server, oneUser{})
	live, frozen := listenOnLoopback(t), listenOnLoopback(t)
	go func() { _ = server.Serve(live) }()
	defer server.Stop()

	t.Setenv("ETCDCTL_ENDPOINTS", live.Addr().String())
	ca := "--cacert " + filepath.Join(dir, "ca.crt")
	mutual := ca + " --cert " + filepath.Join(dir, "users/root.crt") + " --key " + filepath.Join(dir, "users/root.key")

	for args, want := range map[string]string{
		mutual:                          "",
		mutual + " --user root:se:cret": "ticket",
		mutual + " --user root --password se:cret --endpoints https://" + frozen.Addr().String() + "," + live.Addr().String(): "ticket",
	} {
		if got, err := tokenSent(t, args); got != want || err != nil {
			t.Errorf("%s: got %q, %v", args, got, err)
		}
	}
	for args, want := range map[string]string{
		"":                                   "no answer from " + live.Addr().String(),
		ca:                                   "--cert and --key",
		mutual + " --user root:wrong":        "authentication failed",
		"--endpoints db1":                    "expected host:port",
		"--endpoints http://a:1,https://b:1": "expected all http:// or all https://",
		"--output yaml":                      "expected text or json",
	} {
		if _, err := tokenSent(t, args); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", args, err, want)
		}
	}
}
