package security

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"time"
)

const (
	authorityLifetime = 20 * 365 * 24 * time.Hour
	// backdating lets a host whose clock is behind accept a new certificate.
	backdating = time.Hour
)

// NewKey returns a new private key. Keys and certificates here are all PEM.
func NewKey() ([]byte, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	der, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, err
	}
	return pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}), nil
}

func parseKey(key []byte) (crypto.Signer, error) {
	block, _ := pem.Decode(key)
	if block == nil {
		return nil, errors.New("expected a PEM private key")
	}
	parsed, err := x509.ParsePKCS8PrivateKey(block.Bytes)
	if err != nil {
		return nil, err
	}
	signer, ok := parsed.(crypto.Signer)
	if !ok {
		return nil, errors.New("expected a signing key")
	}
	return signer, nil
}

// NewAuthorityCertificate makes key a certificate authority.
func NewAuthorityCertificate(key []byte) ([]byte, error) {
	signer, err := parseKey(key)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		// The suffix tells two authorities apart in a bundle and in errors.
		Subject:               pkix.Name{CommonName: "Flotilla CA " + rand.Text()[:8]},
		NotAfter:              time.Now().Add(authorityLifetime),
		KeyUsage:              x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
		BasicConstraintsValid: true,
		IsCA:                  true,
		MaxPathLenZero:        true,
	}
	return (&Authority{certificate: template, key: signer}).issue(template, key)
}

// Authority issues certificates.
type Authority struct {
	certificate *x509.Certificate
	key         crypto.PrivateKey
}

// LoadAuthority checks that the certificate and key belong together.
func LoadAuthority(certificate, key []byte) (*Authority, error) {
	pair, err := tls.X509KeyPair(certificate, key)
	if err != nil {
		return nil, err
	}
	if !pair.Leaf.IsCA {
		return nil, errors.New("expected a CA certificate")
	}
	return &Authority{certificate: pair.Leaf, key: pair.PrivateKey}, nil
}

// IssueNode certifies key for both ports of a node that clients dial as any of hosts.
func (a *Authority) IssueNode(key []byte, name string, hosts []string, expires time.Time) ([]byte, error) {
	template := &x509.Certificate{
		Subject:     pkix.Name{CommonName: name, OrganizationalUnit: []string{peerUnit}},
		NotAfter:    expires,
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	return a.issue(template, key)
}

// IssueUser certifies key as a client acting as user.
func (a *Authority) IssueUser(key []byte, user string, expires time.Time) ([]byte, error) {
	return a.issue(&x509.Certificate{
		Subject:     pkix.Name{CommonName: user},
		NotAfter:    expires,
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}, key)
}

func (a *Authority) issue(template *x509.Certificate, key []byte) ([]byte, error) {
	holder, err := parseKey(key)
	if err != nil {
		return nil, err
	}
	template.NotBefore = time.Now().Add(-backdating)
	der, err := x509.CreateCertificate(rand.Reader, template, a.certificate, holder.Public(), a.key)
	if err != nil {
		return nil, err
	}
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), nil
}
