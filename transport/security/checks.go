package security

import (
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"
)

// peerUnit is the organizational unit (OU) that marks a node's certificate.
const peerUnit = "flotilla-peer"

// verifyPeer checks that a chain is a node's certificate from the peer CA. It checks no host name:
// every peer is trusted alike, and nodes tell each other apart by store ID.
func verifyPeer(chain []*x509.Certificate, authorities *x509.CertPool) error {
	if len(chain) == 0 {
		return errors.New("no certificate was presented")
	}
	subject := chain[0].Subject
	if err := verifyChain(chain, authorities); err != nil {
		return fmt.Errorf("certificate %q is not a valid one from peer.tls.ca: %w", subject.CommonName, err)
	}
	if !slices.Contains(subject.OrganizationalUnit, peerUnit) {
		return fmt.Errorf("certificate %q is not a node's: expected OU=%s in its subject, as `flotilla init` writes", subject.CommonName, peerUnit)
	}
	return nil
}

func verifyChain(chain []*x509.Certificate, authorities *x509.CertPool) error {
	options := x509.VerifyOptions{
		Roots:         authorities,
		Intermediates: x509.NewCertPool(),
		KeyUsages:     []x509.ExtKeyUsage{x509.ExtKeyUsageAny},
	}
	for _, intermediate := range chain[1:] {
		options.Intermediates.AddCert(intermediate)
	}
	_, err := chain[0].Verify(options)
	return err
}

func checkNotExpired(id *identity) error {
	if expiry := id.certificate.Leaf.NotAfter; time.Now().After(expiry) {
		return fmt.Errorf("the certificate expired at %s: renew it", expiry.Format(time.RFC3339))
	}
	return nil
}

// checkReplacement returns a check that refuses new certificate files if they would lock out clients that accept
// the old ones. It does not apply at start-up, where the clients may well dial another name or trust another CA.
func checkReplacement(address string) func(old, next *identity) error {
	host, _, _ := net.SplitHostPort(address) // The config reader has validated the address.
	return func(old, next *identity) error {
		if err := next.chain[0].VerifyHostname(host); err != nil && old.chain[0].VerifyHostname(host) == nil {
			return fmt.Errorf("the new certificate is not for client.advertise: %w", err)
		}
		if old.authorities == nil || verifyChain(old.chain, old.authorities) != nil {
			return nil
		}
		if err := verifyChain(next.chain, next.authorities); err != nil {
			return fmt.Errorf("the certificate and client.tls.ca no longer belong together: %w", err)
		}
		return nil
	}
}
