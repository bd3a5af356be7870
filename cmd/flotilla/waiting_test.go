package main

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"

	"github.com/flotilla-kv/flotilla"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/wire"
)

// TestStatusSaysWhatANodeWaitsFor guards K5, under TLS, for a node that is empty and for one with an unusable store.
func TestStatusSaysWhatANodeWaitsFor(t *testing.T) {
	dir := t.TempDir()
	nodes := planDevNodes(dir, 2, freeBasePort(2))
	must.Succeed(t, os.WriteFile(filepath.Join(dir, seedsFile), []byte(strings.Join(nodes[0].seeds, "\n")), 0o600))
	port := func(address string) string { return strings.TrimPrefix(address, "127.0.0.1:") }
	mustInit(t, dir, "n1=127.0.0.1", "--client-port", port(nodes[0].client), "--peer-port", port(nodes[0].peer))
	cfg, _ := loadKitNode(t, dir, "n1")
	run := func(args ...string) (string, error) {
		return execute(t, append(args, "--endpoints", nodes[0].client, "--dial-timeout", "100ms", "--cacert", filepath.Join(dir, "ca.crt"),
			"--cert", filepath.Join(dir, "users", "root.crt"), "--key", filepath.Join(dir, "users", "root.key"))...)
	}

	for _, cause := range []string{"needs all its seeds", "cannot use its data"} {
		node := must.Get(flotilla.Environment{}.Start(cfg, slog.New(slog.DiscardHandler)))
		must.Await(t, "status says that the node "+cause, func() bool {
			out, err := run("status")
			return err == nil && strings.HasPrefix(out, "down") && strings.Contains(out, cause) && strings.Contains(out, "Remedy: start")
		})
		must.Await(t, "so does its JSON", func() bool {
			out, _ := run("status", "-o", "json")
			status := &wire.ClusterStatus{}
			return protojson.Unmarshal([]byte(out), status) == nil && status.Verdict.State == "down" && strings.Contains(fmt.Sprint(status.Problems), cause)
		})
		must.Await(t, "other commands fail with the same cause", func() bool {
			_, err := run("verify")
			return err != nil && strings.Contains(err.Error(), cause)
		})
		must.Succeed(t, node.Stop())
		must.Succeed(t, os.Truncate(filepath.Join(cfg.DataDir, "store.db"), 100))
	}
}
