// Package security decides who may connect to a node's two ports, and issues
// the certificates for them.
//
// A peer is whoever holds a certificate from the peer CA that carries peerUnit.
// A client's certificate lacks it, so one CA can safely serve both ports.
//
// Certificate files are reread at each handshake. Files that do not make a
// usable set, as halfway through a renewal, leave the last good set in use.
// Connections that are already open are not checked again.
package security

import (
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"time"

	"github.com/flotilla-kv/flotilla/config"
)

// Ports holds the TLS settings of a node. A nil config means plain text.
type Ports struct {
	Client *tls.Config // for the client listener
	Peer   *tls.Config // for the peer listener and for dialing peers

	reloaders map[string]*reloader // by port name
	needsAuth bool                 // no client certificate is required, so remote clients need auth enabled
}

// Load reads the certificates that cfg names.
func Load(cfg config.Config, log *slog.Logger) (*Ports, error) {
	p := &Ports{reloaders: map[string]*reloader{}, needsAuth: !cfg.Insecure && cfg.Client.TLS.CA == ""}
	if cfg.Client.TLS.Enabled() {
		r, err := newReloader(cfg.Client.TLS, checkNotExpired, log)
		if err != nil {
			return nil, fmt.Errorf("client.tls: %w", err)
		}
		r.mayReplace = checkReplacement(cfg.Client.Advertise)
		p.Client, p.reloaders["client"] = clientPortConfig(r), r
	}
	if cfg.Peer.TLS.Enabled() {
		// The node checks its own certificate as a peer would. That gives one clear error, in place of a refusal from every peer.
		r, err := newReloader(cfg.Peer.TLS, func(id *identity) error { return verifyPeer(id.chain, id.authorities) }, log)
		if err != nil {
			return nil, fmt.Errorf("peer.tls: %w", err)
		}
		p.Peer, p.reloaders["peer"] = peerPortConfig(r), r
	}
	return p, nil
}

// Expiries says when the certificate in use on each TLS port, "client" or
// "peer", expires.
func (p *Ports) Expiries() map[string]time.Time {
	expiries := map[string]time.Time{}
	for port, r := range p.reloaders {
		expiries[port] = r.current().certificate.Leaf.NotAfter
	}
	return expiries
}

// Unusable says, by port, why the port's files cannot be used.
func (p *Ports) Unusable() map[string]string {
	problems := map[string]string{}
	for port, r := range p.reloaders {
		if err := r.usable(); err != nil {
			problems[port] = err.Error()
		}
	}
	return problems
}

// errLoopbackOnly refuses a remote client that nothing would authenticate.
var errLoopbackOnly = errors.New("this node serves only loopback callers until clients must prove who they are: " +
	"run `etcdctl auth enable` on its host, or set client.tls.ca, or set `insecure: true` on a network you trust")

// Admit returns a check that refuses remote clients which nothing authenticates. It must run for each request,
// since auth can be turned off while a connection is open. authEnabled must return false when it does not know.
func (p *Ports) Admit(authEnabled func() bool) func(remote net.Addr) error {
	return func(remote net.Addr) error {
		if p.needsAuth && !isLoopback(remote) && !authEnabled() {
			return errLoopbackOnly
		}
		return nil
	}
}

func isLoopback(remote net.Addr) bool {
	address, ok := remote.(*net.TCPAddr)
	return ok && address.IP.IsLoopback()
}

func clientPortConfig(r *reloader) *tls.Config {
	return &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		id := r.current()
		settings := &tls.Config{
			Certificates: []tls.Certificate{id.certificate},
			NextProtos:   []string{"h2", "http/1.1"},
			// A resumed session would skip the check against the certificates that are now in the files.
			SessionTicketsDisabled: true,
		}
		if id.authorities != nil {
			settings.ClientAuth, settings.ClientCAs = tls.RequireAndVerifyClientCert, id.authorities
		}
		return settings, nil
	}}
}

func peerPortConfig(r *reloader) *tls.Config {
	return &tls.Config{
		MinVersion:             tls.VersionTLS13,
		SessionTicketsDisabled: true,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
			return &r.current().certificate, nil
		},
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			return &r.current().certificate, nil
		},
		// crypto/tls's own checks cannot follow a CA file that changes, so VerifyConnection replaces them, in both directions.
		ClientAuth:         tls.RequireAnyClientCert,
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			return verifyPeer(state.PeerCertificates, r.current().authorities)
		},
	}
}
