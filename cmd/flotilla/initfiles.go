package main

import (
	"bytes"
	"crypto/tls"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"text/template"
	"time"

	"github.com/flotilla-kv/flotilla/transport/security"
)

var (
	//go:embed templates/flotilla.yaml
	configTemplate string
	//go:embed templates/flotilla.service
	systemdUnit []byte
)

const (
	caCertFile = "ca.crt"
	caKeyFile  = "ca.key"
	seedsFile  = "seeds"
	usersDir   = "users"
)

// setupDir is the folder that `flotilla init` fills.
type setupDir struct {
	dir     string
	aliases []string
	expires time.Time
	out     io.Writer

	written int
}

func (s *setupDir) write(hosts []host, users []string) error {
	ca, err := s.ensurePair("ca", security.NewAuthorityCertificate)
	if err != nil {
		return err
	}
	authority, err := security.LoadAuthority(ca.cert, ca.key)
	if err != nil {
		return fmt.Errorf("%s: %w", filepath.Join(s.dir, caCertFile), err)
	}
	for _, user := range users {
		issue := func(key []byte) ([]byte, error) { return authority.IssueUser(key, user, s.expires) }
		if _, err := s.ensurePair(filepath.Join(usersDir, user), issue); err != nil {
			return err
		}
	}
	if len(hosts) > 0 {
		if err := s.writeHosts(hosts, authority, ca.cert); err != nil {
			return err
		}
	}
	if s.written == 0 {
		fmt.Fprintf(s.out, "Nothing was written: %s has every file already, and init overwrites none.\n", s.dir)
	}
	return nil
}

func (s *setupDir) writeHosts(hosts []host, authority *security.Authority, caCert []byte) error {
	var founders bytes.Buffer
	for _, h := range hosts {
		fmt.Fprintln(&founders, h.Address(h.PeerPort))
	}
	seeds, err := s.ensure(seedsFile, fixed(founders.Bytes()))
	if err != nil {
		return err
	}
	for _, h := range hosts {
		h.Seeds = strings.Fields(string(seeds))
		if err := s.writeHost(h, authority, caCert); err != nil {
			return err
		}
	}
	return nil
}

func (s *setupDir) writeHost(h host, authority *security.Authority, caCert []byte) error {
	node, err := s.ensurePair(filepath.Join(h.Name, "node"), func(key []byte) ([]byte, error) {
		return authority.IssueNode(key, h.Name, slices.Concat([]string{h.Host, "localhost", "127.0.0.1"}, s.aliases), s.expires)
	})
	if err != nil {
		return err
	}
	if err := node.parsed.Leaf.VerifyHostname(h.Host); err != nil {
		return fmt.Errorf("%s is set up for another host than %s: move it away, or pick another name", filepath.Join(s.dir, h.Name), h.Host)
	}
	var settings bytes.Buffer
	if err := template.Must(template.New("config").Parse(configTemplate)).Execute(&settings, h); err != nil {
		return err
	}
	for _, file := range []struct {
		name    string
		content []byte
	}{{caCertFile, caCert}, {"flotilla.yaml", settings.Bytes()}, {"flotilla.service", systemdUnit}} {
		if _, err := s.ensure(filepath.Join(h.Name, file.name), fixed(file.content)); err != nil {
			return err
		}
	}
	return nil
}

type keyPair struct {
	cert, key []byte
	parsed    tls.Certificate
}

// ensurePair loads base.key and base.crt, and creates whichever is missing. A new certificate is issued for
// the existing key, so that a renewal replaces only one file on a running node.
func (s *setupDir) ensurePair(base string, issue func(key []byte) ([]byte, error)) (pair keyPair, err error) {
	certPath := filepath.Join(s.dir, base+".crt")
	pair.key, err = s.ensure(base+".key", func() ([]byte, error) {
		if _, err := os.Lstat(certPath); err == nil {
			return nil, fmt.Errorf("missing, though %s is there: put the key back", certPath)
		}
		return security.NewKey()
	})
	if err != nil {
		return pair, err
	}
	if pair.cert, err = s.ensure(base+".crt", func() ([]byte, error) { return issue(pair.key) }); err != nil {
		return pair, err
	}
	if pair.parsed, err = tls.X509KeyPair(pair.cert, pair.key); err != nil {
		return pair, fmt.Errorf("%s: %w", certPath, err)
	}
	return pair, nil
}

func fixed(content []byte) func() ([]byte, error) {
	return func() ([]byte, error) { return content, nil }
}

// ensure returns a file's content, first creating it if it is missing.
func (s *setupDir) ensure(name string, produce func() ([]byte, error)) ([]byte, error) {
	path := filepath.Join(s.dir, name)
	content, err := os.ReadFile(path)
	if !errors.Is(err, fs.ErrNotExist) {
		return content, err
	}
	if content, err = produce(); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	if err := createFile(path, content); err != nil {
		return nil, err
	}
	s.written++
	fmt.Fprintln(s.out, "wrote", path)
	return content, nil
}

// createFile writes a new file, and fails if one exists. If the write fails, it removes the partial file.
func createFile(path string, content []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	mode := fs.FileMode(0o644)
	if filepath.Ext(path) == ".key" {
		mode = 0o600
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	_, err = f.Write(content)
	if err := errors.Join(err, f.Sync(), f.Close()); err != nil {
		return errors.Join(err, os.Remove(path))
	}
	return nil
}
