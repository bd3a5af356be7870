package security

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync"

	"github.com/flotilla-kv/flotilla/config"
)

// identity is one consistent reading of a port's files. It is immutable.
type identity struct {
	pem         [3][]byte // certificate, key, CA
	certificate tls.Certificate
	chain       []*x509.Certificate
	authorities *x509.CertPool // nil without a CA file
}

// reloader rereads a port's files, and keeps the last usable set.
type reloader struct {
	files config.TLS
	check func(*identity) error // validates the port's own certificate
	// mayReplace, if set, also validates files that change while the node runs.
	mayReplace func(old, next *identity) error
	log        *slog.Logger

	mu          sync.Mutex
	good        *identity
	lastProblem string // so that a lasting problem is logged once
}

func newReloader(files config.TLS, check func(*identity) error, log *slog.Logger) (*reloader, error) {
	r := &reloader{files: files, check: check, log: log}
	var err error
	r.good, err = r.load()
	return r, err
}

func (r *reloader) current() *identity {
	r.mu.Lock()
	defer r.mu.Unlock()
	loaded, err := r.load()
	if err != nil {
		if err.Error() != r.lastProblem {
			r.lastProblem = err.Error()
			r.log.Warn("certificate files are unusable; keeping the previous ones", "error", err)
		}
		return r.good
	}
	if loaded != r.good {
		r.log.Info("reloaded certificates", "file", r.files.Cert, "expires", loaded.certificate.Leaf.NotAfter)
	}
	r.good, r.lastProblem = loaded, ""
	return loaded
}

// usable returns why the files cannot be used. It checks unchanged files too, since they may have expired.
func (r *reloader) usable() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	id, err := r.load()
	if err != nil {
		return err
	}
	return r.check(id)
}

// load returns r.good itself if nothing changed. It compares contents, which is
// cheap beside a handshake, because copies and mounts can keep a file's time.
func (r *reloader) load() (*identity, error) {
	var (
		id  identity
		err error
	)
	for i, path := range []string{r.files.Cert, r.files.Key, r.files.CA} {
		if path == "" {
			continue
		}
		if id.pem[i], err = os.ReadFile(path); err != nil {
			return nil, err
		}
	}
	if r.good != nil && slices.EqualFunc(id.pem[:], r.good.pem[:], bytes.Equal) {
		return r.good, nil
	}

	if id.certificate, err = tls.X509KeyPair(id.pem[0], id.pem[1]); err != nil {
		return nil, fmt.Errorf("%s and %s: %w", r.files.Cert, r.files.Key, err)
	}
	if id.chain, err = x509.ParseCertificates(slices.Concat(id.certificate.Certificate...)); err != nil {
		return nil, fmt.Errorf("%s: %w", r.files.Cert, err)
	}
	if r.files.CA != "" {
		if id.authorities, err = ParseAuthorities(id.pem[2]); err != nil {
			return nil, fmt.Errorf("%s: %w", r.files.CA, err)
		}
	}
	if err := r.check(&id); err != nil {
		return nil, fmt.Errorf("%s: %w", r.files.Cert, err)
	}
	if r.mayReplace != nil {
		if err := r.mayReplace(r.good, &id); err != nil {
			return nil, fmt.Errorf("%s: %w; if that is meant, restart the node", r.files.Cert, err)
		}
	}
	return &id, nil
}

// ParseAuthorities reads a bundle of CA certificates.
func ParseAuthorities(pem []byte) (*x509.CertPool, error) {
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(pem) {
		return nil, errors.New("expected PEM certificates")
	}
	return pool, nil
}
