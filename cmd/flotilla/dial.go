package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	etcdcredentials "go.etcd.io/etcd/client/v3/credentials"
	"golang.org/x/term"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/transport/security"
	"github.com/flotilla-kv/flotilla/wire"
)

// clusterFlags are the flags of every command that calls a running cluster.
// They have etcdctl's names, and default to its environment variables.
type clusterFlags struct {
	endpoints         []string
	caFile, cert, key string
	user, password    string
	dialTimeout       time.Duration
	output            outputFormat
	// patient is set by a command that waits for a quorum. If the login finds none, dial leaves it to the command's calls.
	patient bool
}

// addClusterFlags adds the flags to cmd and its subcommands.
func addClusterFlags(cmd *cobra.Command) *clusterFlags {
	f := &clusterFlags{output: outputText}
	flags := cmd.PersistentFlags()
	endpoints := cmp.Or(os.Getenv("ETCDCTL_ENDPOINTS"), "127.0.0.1:2379")
	flags.StringSliceVar(&f.endpoints, "endpoints", strings.Split(endpoints, ","), "client `addresses` of any nodes [$ETCDCTL_ENDPOINTS]")
	flags.StringVar(&f.caFile, "cacert", os.Getenv("ETCDCTL_CACERT"), "verify the nodes with this CA `file` [$ETCDCTL_CACERT]")
	flags.StringVar(&f.cert, "cert", os.Getenv("ETCDCTL_CERT"), "client certificate `file` [$ETCDCTL_CERT]")
	flags.StringVar(&f.key, "key", os.Getenv("ETCDCTL_KEY"), "private key `file` of --cert [$ETCDCTL_KEY]")
	// login reads the variables for --user and --password. If they were the flags' defaults, --help would print the password.
	flags.StringVar(&f.user, "user", "", "`name[:password]`; asks for a missing password [$ETCDCTL_USER]")
	flags.StringVar(&f.password, "password", "", "password of --user [$ETCDCTL_PASSWORD]")
	flags.DurationVar(&f.dialTimeout, "dial-timeout", 5*time.Second, "how long to wait for a node to answer")
	flags.VarP(&f.output, "output", "o", "text or json")
	return f
}

// callAdmin runs call against the cluster, and rewords its error for a terminal.
func (f *clusterFlags) callAdmin(cmd *cobra.Command, call func(context.Context, wire.AdminClient) error) error {
	conn, err := f.dial(cmd.Context())
	if err != nil {
		return err
	}
	defer conn.Close()
	return plainError(call(cmd.Context(), wire.NewAdminClient(conn)))
}

// dial connects to the first endpoint that answers, and logs in if a user was
// given. The connection moves to another endpoint when that one fails.
func (f *clusterFlags) dial(ctx context.Context) (*grpc.ClientConn, error) {
	addresses, scheme, err := parseEndpoints(f.endpoints)
	if err != nil {
		return nil, err
	}
	settings, err := f.tlsSettings(scheme)
	if err != nil {
		return nil, err
	}
	transport := insecure.NewCredentials()
	if settings != nil {
		transport = credentials.NewTLS(settings)
	}
	login, err := f.login()
	if err != nil {
		return nil, err
	}

	endpoints := manual.NewBuilderWithScheme("endpoints")
	endpoints.InitialState(resolver.State{Addresses: addresses})
	user := &session{login: login, token: etcdcredentials.NewPerRPCCredentialBundle()}
	conn, err := grpc.NewClient("endpoints:///flotilla",
		grpc.WithResolvers(endpoints),
		grpc.WithTransportCredentials(transport),
		grpc.WithPerRPCCredentials(user.token.PerRPCCredentials()),
		grpc.WithUnaryInterceptor(user.intercept),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 15 * time.Second, Timeout: 15 * time.Second}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)))
	if err != nil {
		return nil, err
	}
	if err = f.reach(ctx, conn, addresses, settings); err == nil {
		if err = user.logIn(ctx, conn, 0); f.patient && status.Code(err) == codes.Unavailable {
			return conn, nil
		}
	}
	if err != nil {
		conn.Close()
		return nil, plainError(err)
	}
	return conn, nil
}

// reach waits for an endpoint to answer. If none does soon, it asks over HTTP whether they are waiting to join.
func (f *clusterFlags) reach(ctx context.Context, conn *grpc.ClientConn, addresses []resolver.Address, settings *tls.Config) error {
	deadline := time.Now().Add(f.dialTimeout)
	check := func(timeout time.Duration) error {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		// Even an error shows that a node answers. If the error matters, the command's own call reports it.
		_, err := grpc_health_v1.NewHealthClient(conn).Check(ctx, &grpc_health_v1.HealthCheckRequest{})
		if code := status.Code(err); code == codes.Unavailable || code == codes.DeadlineExceeded {
			return fmt.Errorf("no answer from %s (check --endpoints, and for TLS --cacert, --cert and --key): %s",
				strings.Join(f.endpoints, ","), status.Convert(err).Message())
		}
		return nil
	}
	if check(min(f.dialTimeout, firstDialTimeout)) == nil {
		return nil
	}
	if err := findWaiting(ctx, addresses, settings); err != nil {
		return err
	}
	return check(time.Until(deadline))
}

// parseEndpoints also returns the scheme that the endpoints name, if any does.
func parseEndpoints(endpoints []string) (addresses []resolver.Address, scheme string, err error) {
	for _, endpoint := range endpoints {
		address := strings.TrimSuffix(strings.TrimSpace(endpoint), "/")
		if named, rest, ok := strings.Cut(address, "://"); ok {
			if named != "http" && named != "https" || scheme != "" && scheme != named {
				return nil, "", fmt.Errorf("--endpoints: expected all http:// or all https://, got %q", endpoint)
			}
			scheme, address = named, rest
		}
		if _, _, err := net.SplitHostPort(address); err != nil {
			return nil, "", fmt.Errorf("--endpoints: expected host:port, got %q", endpoint)
		}
		addresses = append(addresses, resolver.Address{Addr: address, ServerName: address})
	}
	if len(addresses) == 0 {
		return nil, "", errors.New("--endpoints: expected at least one host:port")
	}
	return addresses, scheme, nil
}

// tlsSettings returns nil for plain text.
func (f *clusterFlags) tlsSettings(scheme string) (*tls.Config, error) {
	if scheme == "http" || scheme == "" && f.caFile == "" && f.cert == "" && f.key == "" {
		return nil, nil
	}
	var settings tls.Config
	if f.caFile != "" {
		authorities, err := os.ReadFile(f.caFile)
		if err != nil {
			return nil, fmt.Errorf("--cacert: %w", err)
		}
		if settings.RootCAs, err = security.ParseAuthorities(authorities); err != nil {
			return nil, fmt.Errorf("--cacert: %s: %w", f.caFile, err)
		}
	}
	if (f.cert == "") != (f.key == "") {
		return nil, errors.New("expected both --cert and --key, or neither")
	}
	if f.cert != "" {
		certificate, err := tls.LoadX509KeyPair(f.cert, f.key)
		if err != nil {
			return nil, fmt.Errorf("--cert and --key: %w", err)
		}
		settings.Certificates = []tls.Certificate{certificate}
	}
	return &settings, nil
}

// login returns nil if no user was given.
func (f *clusterFlags) login() (*etcdserverpb.AuthenticateRequest, error) {
	name, password := cmp.Or(f.user, os.Getenv("ETCDCTL_USER")), cmp.Or(f.password, os.Getenv("ETCDCTL_PASSWORD"))
	if name == "" {
		return nil, nil
	}
	if password == "" {
		name, password, _ = strings.Cut(name, ":")
	}
	if password == "" {
		if !term.IsTerminal(int(os.Stdin.Fd())) {
			return nil, errors.New("--user needs a password: use --password or ETCDCTL_PASSWORD")
		}
		fmt.Fprint(os.Stderr, "Password: ")
		typed, err := term.ReadPassword(int(os.Stdin.Fd()))
		fmt.Fprintln(os.Stderr)
		if err != nil {
			return nil, fmt.Errorf("read password: %w", err)
		}
		password = string(typed)
	}
	return &etcdserverpb.AuthenticateRequest{Name: name, Password: password}, nil
}
