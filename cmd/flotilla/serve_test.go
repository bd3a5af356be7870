package main

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/flotilla-kv/flotilla"
	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/wire"
)

// startLoneNode runs, in this process and with a JSON log, a node set up by `flotilla init`. It waits until that serves.
func startLoneNode(t *testing.T, dir string, log io.Writer) (cfg config.Config, parts *flotilla.Parts) {
	n := planDevNodes(dir, 1, freeBasePort(1))[0]
	port := func(address string) string { return strings.TrimPrefix(address, "127.0.0.1:") }
	mustInit(t, dir, "n1=127.0.0.1", "--client-port", port(n.client), "--peer-port", port(n.peer))
	cfg, _ = loadKitNode(t, dir, "n1")
	cfg.Log.Format = config.LogJSON
	node := must.Get(flotilla.Environment{}.Start(cfg, newLogger(log, cfg.Log)))
	parts = node.Parts()
	t.Cleanup(func() { must.Succeed(t, node.Stop()) })
	must.Await(t, "the node serves", parts.Joined)
	return cfg, parts
}

// TestCertificateThatAStartWouldRefuseIsAProblem guards H1.
func TestCertificateThatAStartWouldRefuseIsAProblem(t *testing.T) {
	dir := t.TempDir()
	cfg, parts := startLoneNode(t, dir, io.Discard)
	reported := func() bool {
		return slices.ContainsFunc(parts.Health.Shared().Verdict.Problems, func(p *wire.Problem) bool {
			return p.Kind == "bad-certificate" && strings.Contains(p.Cause, "peer.tls") && strings.Contains(p.Cause, "is not a node's")
		})
	}
	if reported() {
		t.Fatal("a sound certificate is reported")
	}
	must.Succeed(t, os.Rename(filepath.Join(dir, "users", "root.crt"), cfg.Peer.TLS.Cert))
	must.Succeed(t, os.Rename(filepath.Join(dir, "users", "root.key"), cfg.Peer.TLS.Key))
	if !reported() {
		t.Fatalf("the verdict is %v", parts.Health.Shared().Verdict)
	}
}

func TestJSONLogHasIDsInHex(t *testing.T) {
	dir := t.TempDir()
	file := must.Get(os.Create(filepath.Join(dir, "log")))
	t.Cleanup(func() { must.Succeed(t, file.Close()) })
	_, parts := startLoneNode(t, dir, file)
	log, id := string(must.Get(os.ReadFile(file.Name()))), parts.Engine.Identity()
	if want := fmt.Sprintf(`"store":"%x","cluster":"%x"`, id.StoreId, id.ClusterId); !strings.Contains(log, want) {
		t.Errorf("the log lacks %s:\n%s", want, log)
	}
	if number := regexp.MustCompile(`"\w+":\d{17,}`).FindString(log); number != "" {
		t.Errorf("a reader would round %s", number)
	}
}
