package main

import (
	"context"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla"
	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/wire"
)

// TestRecoverFromADirectory guards K3, on the last node of two, whose journal is lost.
func TestRecoverFromADirectory(t *testing.T) {
	dir := t.TempDir()
	configs := twoNodes(dir)
	last := configs[0]
	runUntil := func(status string, configs ...config.Config) {
		for _, cfg := range configs {
			node := must.Get(flotilla.Environment{}.Start(cfg, slog.New(slog.DiscardHandler)))
			defer func() { must.Succeed(t, node.Stop()) }()
		}
		must.Await(t, "status says "+status, func() bool {
			out, _ := execute(t, "status", "--endpoints", last.Client.Listen)
			return strings.Contains(out, status)
		})
	}
	runUntil("healthy", configs...)
	must.Succeed(t, os.Remove(filepath.Join(last.DataDir, "journal.0")))

	file := filepath.Join(dir, "last.yaml")
	must.Succeed(t, os.WriteFile(file, []byte("{name: "+last.Name+", data_dir: "+last.DataDir+
		", client: {listen: '"+last.Client.Listen+"'}, peer: {listen: '"+last.Peer.Listen+"'}}"), 0o600))
	for _, step := range [][2]string{{"no\n", "nothing was changed"}, {"yes\nno\n", "run this command again"}} {
		root := rootCommand()
		root.SetArgs([]string{"recover", "--config", file})
		root.SetIn(strings.NewReader(step[0]))
		root.SetOut(io.Discard)
		root.SetErr(io.Discard)
		if err := root.ExecuteContext(t.Context()); err == nil || !strings.Contains(err.Error(), step[1]) {
			t.Fatalf("after the answers %q: got %v, want %q", step[0], err, step[1])
		}
	}
	if out, err := execute(t, "recover", "--config", file, "--yes"); err != nil || !strings.Contains(out, "The ranges serve again") {
		t.Fatalf("recover printed %q, %v", out, err)
	}
	runUntil("reads and writes work", last)
}

func twoNodes(dir string) (configs []config.Config) {
	for _, n := range planDevNodes(dir, 2, freeBasePort(2)) {
		cfg := config.Default()
		cfg.Name, cfg.DataDir, cfg.Client.Listen, cfg.Peer.Listen, cfg.Cluster.Seeds = n.name, n.dir, n.client, n.peer, n.seeds
		configs = append(configs, cfg)
	}
	return configs
}

// TestNodeOfAnotherVersionIsNotRecoveredFrom guards H1: such a node may be serving, with others like it.
func TestNodeOfAnotherVersionIsNotRecoveredFrom(t *testing.T) {
	configs := twoNodes(t.TempDir())
	waitStatus := func(want string) {
		must.Await(t, "status says "+want, func() bool {
			out, _ := execute(t, "status", "--endpoints", configs[0].Client.Listen)
			return strings.Contains(out, want)
		})
	}
	asked := must.Get(flotilla.Environment{}.Start(configs[0], slog.New(slog.DiscardHandler)))
	defer func() { must.Succeed(t, asked.Stop()) }()
	replaced := must.Get(flotilla.Environment{}.Start(configs[1], slog.New(slog.DiscardHandler)))
	waitStatus("healthy")
	must.Succeed(t, replaced.Stop())

	older := grpc.NewServer()
	wire.RegisterMeetingServer(older, protocolOne{})
	listener := must.Get(net.Listen("tcp", configs[1].Peer.Listen))
	go func() { _ = older.Serve(listener) }()
	defer older.Stop()
	waitStatus("node-incompatible")
	waitStatus("no-quorum")
	if _, err := execute(t, "recover", "--yes", "--endpoints", configs[0].Client.Listen); err == nil || !strings.Contains(err.Error(), "two clusters") {
		t.Fatalf("recover: %v", err)
	}
}

// protocolOne answers as a node of peer protocol 1 does.
type protocolOne struct{ wire.UnsafeMeetingServer }

func (protocolOne) Hello(context.Context, *wire.HelloRequest) (*wire.HelloResponse, error) {
	return &wire.HelloResponse{Protocol: 1, Self: &wire.Peer{Name: "n2"}}, nil
}

func (protocolOne) Link(wire.Meeting_LinkServer) error {
	return status.Error(codes.FailedPrecondition, `node "n2" speaks protocol 1, not 2`)
}

// disputed is a node whose only trouble is a dispute between n1 and n2.
type disputed struct {
	wire.UnimplementedAdminServer
	kept chan string
}

func (disputed) PlanRecovery(context.Context, *wire.ClusterStatusRequest) (*wire.RecoveryPlan, error) {
	return &wire.RecoveryPlan{Disputes: []*wire.Dispute{{RangeId: 1, Nodes: []string{"n1", "n2"}}}}, nil
}

func (d disputed) Recover(_ context.Context, approved *wire.RecoveryPlan) (*wire.AdminDone, error) {
	d.kept <- approved.KeepNode
	return &wire.AdminDone{}, nil
}

func TestRecoverKeepsOnlyANamedSide(t *testing.T) {
	node, server, listener := disputed{kept: make(chan string, 3)}, grpc.NewServer(), listenOnLoopback(t)
	wire.RegisterAdminServer(server, node)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	keep := func(name string) (string, error) {
		return execute(t, "recover", "--yes", "--keep", name, "--endpoints", listener.Addr().String())
	}
	for _, name := range []string{"", "n3"} {
		if _, err := keep(name); err == nil || !strings.Contains(err.Error(), "--keep NODE") || len(node.kept) > 0 {
			t.Fatalf("--keep %q: %v", name, err)
		}
	}
	if out, err := keep("n2"); err != nil || !strings.Contains(out, "The replica on n2 is kept") || len(node.kept) != 1 || <-node.kept != "n2" {
		t.Fatalf("--keep n2 printed %q, %v", out, err)
	}
}
