package peer

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"testing"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/wire"
)

// testTLS returns a peer port's configuration whose check of the other side ends with verdict.
func testTLS(verdict error) *tls.Config {
	key, template := ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)), &x509.Certificate{}
	der := must.Get(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))
	return &tls.Config{
		MinVersion:         tls.VersionTLS13,
		Certificates:       []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}},
		ClientAuth:         tls.RequireAnyClientCert,
		InsecureSkipVerify: true,
		VerifyConnection:   func(tls.ConnectionState) error { return verdict },
	}
}

// TestRefusedTLSShowsARunningNode guards K3: a recovery removes no node that may be serving.
func TestRefusedTLSShowsARunningNode(t *testing.T) {
	accepts, rejects := testTLS(nil), testTLS(errors.New("no"))
	for name, tc := range map[string]struct {
		caller, callee *tls.Config
		want           bool
	}{
		"both accept":           {accepts, accepts, false},
		"the caller rejects":    {rejects, accepts, true},
		"the callee rejects":    {accepts, rejects, true},
		"the callee has no TLS": {accepts, nil, true},
	} {
		t.Run(name, func(t *testing.T) {
			listener, server := must.Get(net.Listen("tcp", "127.0.0.1:0")), newServer(Options{TLS: tc.callee})
			wire.RegisterMeetingServer(server, rejoinServer{})
			go func() { _ = server.Serve(listener) }()
			defer server.Stop()
			c := must.Get(dial(Options{TLS: tc.caller}, listener.Addr().String()))
			defer c.Close()
			if _, err := c.hello(t.Context(), &wire.HelloRequest{}); isIncompatible(err) != tc.want {
				t.Errorf("Hello: %v", err)
			}
			_, err := wire.NewFencingClient(c).Fence(t.Context(), &wire.FenceRequest{})
			if refusal := refusalOf(1, c.explain(t.Context(), err)); refusal.GetMayServe() != tc.want {
				t.Errorf("%v gives the refusal %v", err, refusal)
			}
		})
	}
}

func TestUnreachableNodeIsNotRunningWhateverItsName(t *testing.T) {
	opts := Options{TLS: testTLS(nil), Dial: func(_ context.Context, address string) (net.Conn, error) {
		return nil, fmt.Errorf("lookup %s: no such host", address)
	}}
	if member := RunningMember(t.Context(), opts, []string{"certificate-store:2380", "tls:2380"}); member != "" {
		t.Fatalf("%s is taken for a running member", member)
	}
}
