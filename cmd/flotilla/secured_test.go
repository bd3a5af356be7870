package main

import (
	"crypto/tls"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/flotilla-kv/flotilla"
	"github.com/flotilla-kv/flotilla/internal/must"
)

// startSecured runs, in this process, a cluster set up by `flotilla init`.
func startSecured(t *testing.T, dir string) []*devNode {
	nodes := planDevNodes(dir, 3, freeBasePort(3))
	// The nodes share a host, so each needs its own run of init for its ports.
	if err := os.WriteFile(filepath.Join(dir, seedsFile), []byte(strings.Join(nodes[0].seeds, "\n")), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, n := range nodes {
		_, clientPort, _ := net.SplitHostPort(n.client)
		_, peerPort, _ := net.SplitHostPort(n.peer)
		mustInit(t, dir, n.name+"=127.0.0.1", "--client-port", clientPort, "--peer-port", peerPort)
		cfg, _ := loadKitNode(t, dir, n.name)
		node, err := flotilla.Environment{}.Start(cfg, slog.New(slog.NewTextHandler(t.Output(), nil)).With("node", n.name))
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() {
			if err := node.Stop(); err != nil {
				t.Error(err)
			}
		})
	}
	return nodes
}

// answers reports whether address sends anything to an HTTP/2 client that
// presents base.crt, or no certificate if base is empty.
func answers(t *testing.T, address, base string) bool {
	t.Helper()
	var (
		certificate tls.Certificate
		err         error
	)
	if base != "" {
		if certificate, err = tls.LoadX509KeyPair(base+".crt", base+".key"); err != nil {
			t.Fatal(err)
		}
	}
	conn, err := tls.Dial("tcp", address, &tls.Config{
		InsecureSkipVerify:   true,
		NextProtos:           []string{"h2"},
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &certificate, nil },
	})
	if err != nil {
		return false
	}
	defer conn.Close()
	const prefaceAndSettings = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + "\x00\x00\x00\x04\x00\x00\x00\x00\x00"
	// A refusal may come before or after the write; the read shows it either way.
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	_, _ = io.WriteString(conn, prefaceAndSettings)
	_, err = conn.Read(make([]byte, 1))
	return err == nil
}

func TestClusterFromInitAdmitsOnlyItsOwn(t *testing.T) {
	dir, other := t.TempDir(), t.TempDir()
	nodes := startSecured(t, dir)
	asRoot := fmt.Sprintf("verify --endpoints %s --cacert %[2]s/ca.crt --cert %[2]s/users/root.crt --key %[2]s/users/root.key", devEndpoints(nodes), dir)
	must.Await(t, "the cluster verifies", func() bool {
		_, err := execute(t, strings.Fields(asRoot)...)
		return err == nil
	})

	mustInit(t, other, "n1=127.0.0.1")
	mustInit(t, dir, "expired=127.0.0.1", "--valid-for", "1ns")
	for base, want := range map[string]struct{ client, peer bool }{
		filepath.Join(dir, "n2/node"):      {true, true},
		filepath.Join(dir, "users/root"):   {true, false},
		filepath.Join(dir, "expired/node"): {},
		filepath.Join(other, "n1/node"):    {},
		"":                                 {},
	} {
		if client, peer := answers(t, nodes[0].client, base), answers(t, nodes[0].peer, base); client != want.client || peer != want.peer {
			t.Errorf("certificate %q: client port answers: %v, peer port: %v", base, client, peer)
		}
	}
}

func devEndpoints(nodes []*devNode) string {
	var endpoints []string
	for _, n := range nodes {
		endpoints = append(endpoints, n.client)
	}
	return strings.Join(endpoints, ",")
}
