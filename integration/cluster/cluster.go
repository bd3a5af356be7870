// Package cluster runs clusters of Flotilla or etcd as real processes on loopback, for tests and benchmarks.
// It knows both only from the outside, and needs Linux.
//
// Invariants: no process outlives its test, two clusters never share a port (even across test processes),
// and a node that exits unasked fails the test. Methods report failure through T.Fatalf, so call them from
// the test's own goroutine and put the load in the background.
package cluster

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/flotilla-kv/flotilla/internal/must"
)

// Options describes a cluster.
type Options struct {
	System    System         // default: the -system test flag, whose default is Flotilla
	Nodes     int            // default 3
	Config    map[string]any // Flotilla settings by dotted name, such as "ranges.split_size"
	EtcdFlags []string
	Env       []string // more environment variables for the servers and their restores, as NAME=value
	Proxy     bool     // put a proxy before each peer port, for PeerBytes and Isolate
	TLS       bool     // serve clients over TLS. Run and Etcdctl do not follow.
}

// Cluster is a set of nodes that share their seeds.
type Cluster struct {
	Nodes []*Node

	t       T
	options Options
	dir     string
	seeds   []string

	certificate transport.TLSInfo
	clientTLS   *tls.Config // nil for plain text

	mu sync.Mutex // guards the growth of Nodes, and their processes, against the proxies
}

// Start runs a cluster and waits until every node serves.
func Start(t T, options Options) *Cluster {
	t.Helper()
	c := New(t, options)
	c.Start()
	c.WaitReady()
	return c
}

// New prepares a cluster and starts nothing.
func New(t T, options Options) *Cluster {
	t.Helper()
	if options.System == "" {
		options.System = SystemUnderTest()
	}
	if options.Nodes == 0 {
		options.Nodes = 3
	}
	c := &Cluster{t: t, options: options, dir: Dir(t, string(options.System))}
	if options.TLS {
		c.makeCertificate()
	}
	for range options.Nodes {
		c.seeds = append(c.seeds, c.NewNode().advertiseAddr)
	}
	return c
}

func (c *Cluster) makeCertificate() {
	var err error
	c.certificate, err = transport.SelfCert(zap.NewNop(), c.dir, []string{"127.0.0.1:0"}, 1)
	must.Succeed(c.t, err)
	c.clientTLS, err = transport.TLSInfo{TrustedCAFile: c.certificate.CertFile}.ClientConfig()
	must.Succeed(c.t, err)
}

func (c *Cluster) command(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(program, args...)
	cmd.Env = append(cmd.Environ(), c.options.Env...)
	return cmd
}

// TLS returns what a client needs to trust the nodes, or nil if they speak plain text.
func (c *Cluster) TLS() *tls.Config { return c.clientTLS }

// System says what the nodes run.
func (c *Cluster) System() System { return c.options.System }

// NewNode prepares one more node, with the cluster's seeds, and does not start it.
func (c *Cluster) NewNode() *Node {
	c.t.Helper()
	n := newNode(c, fmt.Sprintf("n%d", len(c.Nodes)+1), maps.Clone(c.options.Config))
	c.mu.Lock()
	defer c.mu.Unlock()
	c.Nodes = append(c.Nodes, n)
	return n
}

// AddNode grows the running cluster by one node and waits until it serves.
func (c *Cluster) AddNode() *Node {
	c.t.Helper()
	n := c.NewNode()
	if c.System() == Etcd {
		client := c.Client(c.Running()...)
		Eventually(c.t, "etcd to accept "+n.Name, func(ctx context.Context) error {
			_, err := client.MemberAdd(ctx, []string{"http://" + n.advertiseAddr})
			return err
		})
	}
	n.Start()
	n.WaitReady()
	return n
}

// Start starts every node that is not running.
func (c *Cluster) Start() {
	c.t.Helper()
	for _, n := range c.Nodes {
		if !n.Running() {
			n.Start()
		}
	}
}

// Kill ends every running node with SIGKILL.
func (c *Cluster) Kill() {
	for _, n := range c.Running() {
		n.Kill()
	}
}

// WaitReady waits until every reachable node serves a linearizable read.
func (c *Cluster) WaitReady() {
	c.t.Helper()
	for _, n := range c.Reachable() {
		n.WaitReady()
	}
}

// Running returns the nodes that have a process.
func (c *Cluster) Running() []*Node {
	return slices.DeleteFunc(slices.Clone(c.Nodes), func(n *Node) bool { return !n.Running() })
}

// Reachable returns the running nodes that are neither paused nor isolated.
func (c *Cluster) Reachable() []*Node {
	return slices.DeleteFunc(c.Running(), func(n *Node) bool { return n.paused || n.isolated.Load() })
}

// Leader waits until the reachable nodes agree that one of them leads, and returns it.
func (c *Cluster) Leader() *Node {
	c.t.Helper()
	var leader *Node
	Eventually(c.t, "a leader", func(ctx context.Context) error {
		leader = nil
		named := map[uint64]bool{}
		for _, n := range c.Reachable() {
			status, err := pb.NewMaintenanceClient(n.Conn()).Status(ctx, &pb.StatusRequest{})
			if err != nil {
				return fmt.Errorf("%s: %w", n.Name, err)
			}
			named[status.Leader] = true
			if status.Leader == status.Header.MemberId {
				leader = n
			}
		}
		if leader == nil || len(named) != 1 {
			return fmt.Errorf("the nodes name %x", slices.Sorted(maps.Keys(named)))
		}
		return nil
	})
	return leader
}

// Followers returns the reachable nodes other than the leader.
func (c *Cluster) Followers() []*Node {
	c.t.Helper()
	leader := c.Leader()
	return slices.DeleteFunc(c.Reachable(), func(n *Node) bool { return n == leader })
}

// Endpoints returns the client addresses of the given nodes, or of all nodes.
func (c *Cluster) Endpoints(nodes ...*Node) []string {
	if len(nodes) == 0 {
		nodes = c.Nodes
	}
	var endpoints []string
	for _, n := range nodes {
		endpoints = append(endpoints, n.ClientAddr)
	}
	return endpoints
}

// Client returns a new client of the given nodes, or of all nodes. It is closed when the test ends.
func (c *Cluster) Client(nodes ...*Node) *clientv3.Client {
	c.t.Helper()
	return NewClient(c.t, clientv3.Config{Endpoints: c.Endpoints(nodes...), TLS: c.clientTLS})
}

// Run runs `flotilla ARGS --endpoints REACHABLE` and returns its standard output, also after a failure.
// The error includes its standard error.
func (c *Cluster) Run(args ...string) (string, error) {
	c.t.Helper()
	endpoints := strings.Join(c.Endpoints(c.Reachable()...), ",")
	return Run(Flotilla.Binary(c.t), slices.Concat(args, []string{"--endpoints", endpoints})...)
}

// Etcdctl is like Run, for the pinned etcdctl.
func (c *Cluster) Etcdctl(args ...string) (string, error) {
	c.t.Helper()
	endpoints := strings.Join(c.Endpoints(c.Reachable()...), ",")
	return Run(Etcdctl(c.t), append([]string{"--endpoints", endpoints}, args...)...)
}

// Split makes a range boundary at each key. etcd has no ranges, so there it does nothing.
func (c *Cluster) Split(keys ...string) {
	c.t.Helper()
	if c.System() != Flotilla {
		return
	}
	for _, key := range keys {
		if out, err := c.Run("range", "split", key); err != nil {
			c.t.Fatalf("%v\n%s", err, out)
		}
	}
}

// Run runs a program to its end and returns its standard output, also after a failure.
// The error includes its standard error.
func Run(program string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*must.Timeout)
	defer cancel()
	return Output(exec.CommandContext(ctx, program, args...))
}

// Output is like Run, for a prepared command.
func Output(cmd *exec.Cmd) (string, error) {
	out, err := cmd.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%s: %w: %s", cmd, err, exit.Stderr)
	}
	return string(out), err
}
