package main

import (
	"bytes"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/transport/security"
)

// execute runs the command line in this process and returns what it printed.
func execute(t *testing.T, args ...string) (string, error) {
	var out bytes.Buffer
	root := rootCommand()
	root.SetArgs(args)
	root.SetOut(&out)
	root.SetErr(&out)
	err := root.ExecuteContext(t.Context())
	return out.String(), err
}

func mustInit(t *testing.T, dir string, args ...string) {
	t.Helper()
	if _, err := execute(t, append([]string{"init", "--dir", dir}, args...)...); err != nil {
		t.Fatal(err)
	}
}

// kitFiles also checks that only the owner can read the keys.
func kitFiles(t *testing.T, dir string) map[string]string {
	t.Helper()
	files := map[string]string{}
	err := fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := os.ReadFile(filepath.Join(dir, name))
		files[name] = string(content)
		if info, _ := entry.Info(); bytes.Contains(content, []byte("PRIVATE KEY")) && info.Mode().Perm() != 0o600 {
			t.Errorf("%s has mode %v", name, info.Mode())
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return files
}

func loadKitNode(t *testing.T, dir, name string) (config.Config, *security.Ports) {
	t.Helper()
	cfg, err := config.Load(filepath.Join(dir, name, "flotilla.yaml"))
	if err != nil {
		t.Fatal(err)
	}
	ports, err := security.Load(cfg, slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	return cfg, ports
}

func TestInitAddsAHostAndOverwritesNothing(t *testing.T) {
	dir := t.TempDir()
	mustInit(t, dir, "db1.example", "n2=192.0.2.2", "2001:db8::3")
	before := kitFiles(t, dir)
	mustInit(t, dir, "n2=192.0.2.2", "n4=127.0.0.4", "--user", "web")
	after := kitFiles(t, dir)
	for name, content := range before {
		if after[name] != content {
			t.Errorf("%s changed", name)
		}
	}
	if after["users/web.crt"] == "" || after["n4/ca.crt"] != before["ca.crt"] || after["n4/flotilla.service"] == "" {
		t.Errorf("files: %v", slices.Sorted(maps.Keys(after)))
	}

	seeds := []string{"db1.example:2380", "192.0.2.2:2380", "[2001:db8::3]:2380"}
	for _, name := range []string{"db1.example", "n2", "2001_db8__3", "n4"} {
		cfg, ports := loadKitNode(t, dir, name)
		if cfg.Name != name || !slices.Equal(cfg.Cluster.Seeds, seeds) || cfg.Client.TLS.CA == "" || ports.Peer == nil {
			t.Errorf("%s: %+v", name, cfg)
		}
	}
}

func TestInitRenewsARemovedCertificateForTheSameKey(t *testing.T) {
	dir := t.TempDir()
	mustInit(t, dir, "n1=127.0.0.1", "--valid-for", "1h")
	_, running := loadKitNode(t, dir, "n1")
	before := running.Expiries()["peer"]
	if err := os.Remove(filepath.Join(dir, "n1", "node.crt")); err != nil {
		t.Fatal(err)
	}
	mustInit(t, dir, "n1=127.0.0.1")
	if after := running.Expiries()["peer"]; !after.After(before.AddDate(1, 0, 0)) {
		t.Errorf("expiry went from %v to %v", before, after)
	}
}

func TestInitRefusalsChangeNothing(t *testing.T) {
	dir := t.TempDir()
	mustInit(t, dir, "n1=db1")
	wantRefusal := func(args, want string) {
		t.Helper()
		before := kitFiles(t, dir)
		_, err := execute(t, append([]string{"init", "--dir", dir}, strings.Fields(args)...)...)
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("init %s: got %v, want %q", args, err, want)
		}
		if !maps.Equal(before, kitFiles(t, dir)) {
			t.Errorf("init %s changed files", args)
		}
	}
	wantRefusal("", "expected the hosts")
	wantRefusal("db2 db3:2380", "no port")
	wantRefusal("0.0.0.0", "expected a DNS name")
	wantRefusal("../up=db2", "expected a name")
	wantRefusal("--user ../up", "--user")
	wantRefusal("a=db2 b=DB2", "once")
	wantRefusal("users", "pick another")
	wantRefusal("n1=db2", "another host")
	if err := os.Remove(filepath.Join(dir, caKeyFile)); err != nil {
		t.Fatal(err)
	}
	wantRefusal("db2", "put the key back")
}
