package security

import (
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/internal/must"
)

type testCA struct {
	*Authority
	pem []byte
}

type keyPair struct{ cert, key []byte }

func newCA() testCA {
	key := must.Get(NewKey())
	cert := must.Get(NewAuthorityCertificate(key))
	return testCA{must.Get(LoadAuthority(cert, key)), cert}
}

func (ca testCA) node(lifetime time.Duration) keyPair {
	key := must.Get(NewKey())
	return keyPair{must.Get(ca.IssueNode(key, "n1", []string{"127.0.0.1"}, time.Now().Add(lifetime))), key}
}

func (ca testCA) user(lifetime time.Duration) keyPair {
	key := must.Get(NewKey())
	return keyPair{must.Get(ca.IssueUser(key, "alice", time.Now().Add(lifetime))), key}
}

// presenting returns a config that trusts anyone and always shows the pair, so
// that only the other side's checks are tested.
func presenting(pair keyPair) *tls.Config {
	var certificate tls.Certificate
	if pair.cert != nil {
		certificate = must.Get(tls.X509KeyPair(pair.cert, pair.key))
	}
	return &tls.Config{
		InsecureSkipVerify:   true,
		Certificates:         []tls.Certificate{certificate},
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &certificate, nil },
	}
}

func write(t *testing.T, path string, content []byte) {
	t.Helper()
	if err := os.WriteFile(path, content, 0o600); err != nil {
		t.Fatal(err)
	}
}

func install(t *testing.T, authorities []byte, pair keyPair) config.Config {
	dir := t.TempDir()
	files := config.TLS{Cert: filepath.Join(dir, "crt"), Key: filepath.Join(dir, "key"), CA: filepath.Join(dir, "ca")}
	write(t, files.Cert, pair.cert)
	write(t, files.Key, pair.key)
	write(t, files.CA, authorities)
	return config.Config{Client: config.Listener{TLS: files}, Peer: config.Listener{TLS: files}}
}

func load(cfg config.Config) (*Ports, error) { return Load(cfg, slog.New(slog.DiscardHandler)) }

// handshake connects over loopback and returns what the server saw.
func handshake(server, client *tls.Config) (tls.ConnectionState, error) {
	listener := must.Get(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	dialed := tls.Client(must.Get(net.Dial("tcp", listener.Addr().String())), client)
	defer dialed.Close()
	accepted := tls.Server(must.Get(listener.Accept()), server)
	defer accepted.Close()
	clientErr := make(chan error)
	go func() { clientErr <- dialed.Handshake() }()
	err := errors.Join(accepted.Handshake(), <-clientErr)
	return accepted.ConnectionState(), err
}

func TestWhoEachPortAdmits(t *testing.T) {
	ca, other := newCA(), newCA()
	ports := must.Get(load(install(t, ca.pem, ca.node(time.Hour))))
	for _, c := range []struct {
		name         string
		pair         keyPair
		client, peer bool
	}{
		{"node", ca.node(time.Hour), true, true},
		{"user", ca.user(time.Hour), true, false},
		{"no certificate", keyPair{}, false, false},
		{"another CA's node", other.node(time.Hour), false, false},
		{"another CA's user", other.user(time.Hour), false, false},
		{"expired node", ca.node(-time.Minute), false, false},
		{"expired user", ca.user(-time.Minute), false, false},
	} {
		if _, err := handshake(ports.Client, presenting(c.pair)); (err == nil) != c.client {
			t.Errorf("%s on the client port: %v", c.name, err)
		}
		if _, err := handshake(ports.Peer, presenting(c.pair)); (err == nil) != c.peer {
			t.Errorf("%s on the peer port: %v", c.name, err)
		}
		if _, err := handshake(presenting(c.pair), ports.Peer); (err == nil) != c.peer {
			t.Errorf("%s dialed as a peer: %v", c.name, err)
		}
	}
}

func TestClientAndNodeVerifyEachOther(t *testing.T) {
	ca := newCA()
	ports := must.Get(load(install(t, ca.pem, ca.node(time.Hour))))
	client := presenting(ca.user(time.Hour))
	client.InsecureSkipVerify, client.RootCAs, client.ServerName = false, must.Get(ParseAuthorities(ca.pem)), "127.0.0.1"
	if got := must.Get(handshake(ports.Client, client)).VerifiedChains[0][0].Subject.CommonName; got != "alice" {
		t.Errorf("user = %q", got)
	}
}

func TestRotatingTheAuthorityWithoutARestart(t *testing.T) {
	old, next := newCA(), newCA()
	cfg := install(t, old.pem, old.node(time.Hour))
	ports, files := must.Get(load(cfg)), cfg.Peer.TLS
	wantAdmitted := func(step string, ca testCA, want bool) {
		t.Helper()
		for _, port := range []*tls.Config{ports.Client, ports.Peer} {
			if _, err := handshake(port, presenting(ca.node(time.Hour))); (err == nil) != want {
				t.Errorf("%s: admitted should be %v, got %v", step, want, err)
			}
		}
	}
	wantAdmitted("before", next, false)

	write(t, files.CA, slices.Concat(old.pem, next.pem))
	wantAdmitted("both trusted", next, true)

	renewed := next.node(48 * time.Hour)
	write(t, files.Cert, renewed.cert)
	wantAdmitted("new certificate beside the old key", old, true)

	write(t, files.Key, renewed.key)
	write(t, files.CA, next.pem)
	wantAdmitted("old one dropped", old, false)
	if _, err := handshake(ports.Peer, must.Get(load(install(t, next.pem, next.node(time.Hour)))).Peer); err != nil {
		t.Errorf("a peer that trusts only the new CA: %v", err)
	}
	if expiries := ports.Expiries(); time.Until(expiries["client"]) < 47*time.Hour || expiries["peer"] != expiries["client"] {
		t.Errorf("expiries = %v", expiries)
	}
}

// TestFilesThatWouldShutClientsOutAreNotLoaded guards H1.
func TestFilesThatWouldShutClientsOutAreNotLoaded(t *testing.T) {
	ca, key := newCA(), must.Get(NewKey())
	for want, pair := range map[string]keyPair{
		"not for client.advertise":  {must.Get(ca.IssueNode(key, "n2", []string{"127.0.0.2"}, time.Now().Add(9*time.Hour))), key},
		"no longer belong together": newCA().node(9 * time.Hour),
	} {
		cfg := install(t, ca.pem, ca.node(time.Hour))
		cfg.Client.Advertise = "127.0.0.1:2379"
		ports := must.Get(load(cfg))
		write(t, cfg.Client.TLS.Cert, pair.cert)
		write(t, cfg.Client.TLS.Key, pair.key)
		if problem, expiry := ports.Unusable()["client"], ports.Expiries()["client"]; !strings.Contains(problem, want) || time.Until(expiry) > time.Hour {
			t.Errorf("the problem is %q, want %q; the certificate in use expires at %v", problem, want, expiry)
		}
	}
}

func TestUnusableFilesStopStartUp(t *testing.T) {
	ca := newCA()
	node := ca.node(time.Hour)
	for want, cfg := range map[string]config.Config{
		"expected OU=flotilla-peer":  install(t, ca.pem, ca.user(time.Hour)),
		"valid one from peer.tls.ca": install(t, newCA().pem, node),
		"expired":                    install(t, ca.pem, ca.node(-time.Minute)),
		"does not match":             install(t, ca.pem, keyPair{node.cert, must.Get(NewKey())}),
		"expected PEM certificates":  install(t, nil, node),
	} {
		if _, err := load(cfg); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestRemoteClientsMustBeAuthenticated(t *testing.T) {
	ca := newCA()
	mutual := install(t, ca.pem, ca.node(time.Hour))
	serverOnly := mutual
	serverOnly.Client.TLS.CA = ""
	local, remote := &net.TCPAddr{IP: net.IPv6loopback}, &net.TCPAddr{IP: net.IPv4(192, 0, 2, 1)}
	for _, c := range []struct {
		name   string
		cfg    config.Config
		caller net.Addr
		auth   bool
		want   error
	}{
		{"no auth", serverOnly, remote, false, errLoopbackOnly},
		{"unknown address", serverOnly, nil, false, errLoopbackOnly},
		{"loopback", serverOnly, local, false, nil},
		{"auth", serverOnly, remote, true, nil},
		{"client certificates", mutual, remote, false, nil},
		{"insecure", config.Config{Insecure: true}, remote, false, nil},
	} {
		if err := must.Get(load(c.cfg)).Admit(func() bool { return c.auth })(c.caller); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", c.name, err, c.want)
		}
	}
}
