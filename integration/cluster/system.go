package cluster

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/flotilla-kv/flotilla/internal/must"
)

// System names a server that speaks etcd's API.
type System string

// The systems that a cluster can run.
const (
	Flotilla System = "flotilla"
	Etcd     System = "etcd"
)

var systemUnderTest = Flotilla

func init() {
	if testing.Testing() {
		flag.Var(&systemUnderTest, "system", "the system under test: flotilla, or etcd to check the tests themselves")
	}
}

// SystemUnderTest returns the value of the -system test flag.
func SystemUnderTest() System { return systemUnderTest }

func (s *System) String() string { return string(*s) }

// Set implements flag.Value.
func (s *System) Set(name string) error {
	if name != string(Flotilla) && name != string(Etcd) {
		return fmt.Errorf("want %s or %s", Flotilla, Etcd)
	}
	*s = System(name)
	return nil
}

// Binary returns the path of the system's server, built if need be.
// INTEGRATION_FLOTILLA names a Flotilla binary to use instead of the checkout's.
func (s System) Binary(t T) string {
	t.Helper()
	if s == Etcd {
		return built(t, etcdBinary)
	}
	return built(t, flotillaBinary)
}

// Etcdctl returns the path of the pinned etcdctl.
func Etcdctl(t T) string { return built(t, etcdctlBinary) }

// Etcdutl returns the path of the pinned etcdutl.
func Etcdutl(t T) string { return built(t, etcdutlBinary) }

var (
	flotillaBinary = sync.OnceValues(buildFlotilla)
	etcdBinary     = tool("go.etcd.io/etcd/server/v3", "INTEGRATION_ETCD")
	etcdctlBinary  = tool("go.etcd.io/etcd/etcdctl/v3", "INTEGRATION_ETCDCTL")
	etcdutlBinary  = tool("go.etcd.io/etcd/etcdutl/v3", "INTEGRATION_ETCDUTL")
)

func built(t T, build func() (string, error)) string {
	t.Helper()
	path, err := build()
	must.Succeed(t, err)
	return path
}

// tool builds a pinned program, unless the variable names another.
func tool(name, variable string) func() (string, error) {
	return sync.OnceValues(func() (string, error) {
		if path := os.Getenv(variable); path != "" {
			return path, nil
		}
		path, err := Output(exec.Command("go", "tool", "-n", name))
		return strings.TrimSpace(path), err
	})
}

// buildFlotilla builds in the product's own module, so with exactly its dependencies.
// Test processes take turns, and all but the first find the binary up to date.
func buildFlotilla() (string, error) {
	if path := os.Getenv("INTEGRATION_FLOTILLA"); path != "" {
		return path, nil
	}
	goMod, err := Output(exec.Command("go", "env", "GOMOD"))
	if err != nil {
		return "", err
	}
	module := filepath.Dir(strings.TrimSpace(goMod))
	lock, err := os.Open(module)
	if err != nil {
		return "", err
	}
	defer func() { _ = lock.Close() }()
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX); err != nil {
		return "", err
	}
	path := filepath.Join(module, "bin", "flotilla")
	_, err = Output(exec.Command("go", "build", "-C", filepath.Dir(module), "-o", path, "./cmd/flotilla"))
	return path, err
}
