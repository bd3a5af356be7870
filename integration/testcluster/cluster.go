// Package testcluster runs whole clusters inside one test process: the real
// nodes on real files, with a network in memory and disks that can fail. It
// works inside and outside a testing/synctest bubble.
package testcluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/wire"
)

// clientHost is where clients call from.
var clientHost = netip.MustParseAddr("127.0.0.1")

// SmallCache is every node's storage.cache_size, unless a test sets another. It holds a few pages, so that all are evicted all the time.
const SmallCache = 8 << 10

// Options describe a cluster.
type Options struct {
	// Nodes is the number of seeds; three if zero.
	Nodes int
	// Configure, if set, edits each node's config before its first start.
	Configure func(*config.Config)
	// JournalBytes, if small, makes checkpoints frequent.
	JournalBytes int64
	// Log, if set, takes the nodes' log in place of the test's.
	Log io.Writer
}

// Cluster is a set of nodes. Only the test's own goroutine may start, stop or add them.
type Cluster struct {
	Nodes   []*Node
	Network *Network

	t     testing.TB
	opts  Options
	dir   string
	seeds []string
	logs  *logs
}

// Start starts a cluster and waits until every node serves and range 1 has all
// its voters. The test's end stops it, and shows its log if the test has failed.
func Start(t testing.TB, opts Options) *Cluster {
	t.Helper()
	c := New(t, opts)
	for _, n := range c.Nodes {
		n.Start()
	}
	c.WaitReady()
	return c
}

// New returns a cluster whose nodes have not been started.
func New(t testing.TB, opts Options) *Cluster {
	if opts.Nodes == 0 {
		opts.Nodes = 3
	}
	c := &Cluster{Network: newNetwork(), t: t, opts: opts, dir: t.TempDir(), logs: &logs{}}
	t.Cleanup(func() {
		for _, n := range c.Nodes {
			n.disconnect()
		}
		for _, n := range c.Nodes {
			n.Stop()
		}
		c.Network.close()
		if t.Failed() && opts.Log == nil {
			t.Logf("the end of the cluster's log:\n%s", c.logs.tail())
		}
	})
	for i := range opts.Nodes {
		c.seeds = append(c.seeds, address(host(i), peerPort))
	}
	for range opts.Nodes {
		c.NewNode()
	}
	return c
}

const (
	clientPort = 2379
	peerPort   = 2380
)

func host(i int) netip.Addr { return netip.AddrFrom4([4]byte{127, 0, 1, byte(i + 1)}) }

func address(host netip.Addr, port uint16) string { return netip.AddrPortFrom(host, port).String() }

// NewNode adds a node with the cluster's seeds, and does not start it.
func (c *Cluster) NewNode() *Node {
	n := &Node{Config: config.Default(), Host: host(len(c.Nodes)), cluster: c}
	n.Config.Name = fmt.Sprintf("n%d", len(c.Nodes)+1)
	n.Config.DataDir = filepath.Join(c.dir, n.Config.Name)
	n.Config.Client.Listen, n.Config.Peer.Listen = address(n.Host, clientPort), address(n.Host, peerPort)
	n.Config.Cluster.Seeds = c.seeds
	n.Config.Storage.CacheSize = SmallCache
	if c.opts.Configure != nil {
		c.opts.Configure(&n.Config)
	}
	c.Nodes = append(c.Nodes, n)
	return n
}

// AddNode starts one more node, and waits until it serves.
func (c *Cluster) AddNode() *Node {
	c.t.Helper()
	n := c.NewNode()
	n.Start()
	n.WaitReady()
	return n
}

// Running returns the nodes that have been started and not stopped, apart from those given.
func (c *Cluster) Running(except ...*Node) (running []*Node) {
	for _, n := range c.Nodes {
		if n.node.Load() != nil && !slices.Contains(except, n) {
			running = append(running, n)
		}
	}
	return running
}

// WaitReady waits until every running node serves.
func (c *Cluster) WaitReady() {
	c.t.Helper()
	for _, n := range c.Running() {
		n.WaitReady()
	}
}

// Leader waits for the node that serves as a range's leader.
func (c *Cluster) Leader(id wire.RangeID, except ...*Node) (leader *Node) {
	c.t.Helper()
	must.Eventually(c.t, func() error {
		for _, leader = range c.Running(except...) {
			if r := leader.Replica(id); r != nil && r.Leadership().Serving {
				return nil
			}
		}
		return fmt.Errorf("range %d has no leader", id)
	})
	return leader
}

// TransferLeader makes n the leader of a range. The placement controller may move the leader again, except for range 1.
func (c *Cluster) TransferLeader(id wire.RangeID, n *Node) {
	c.t.Helper()
	must.Eventually(c.t, func() error {
		if leader := c.Leader(id); leader != n {
			return errors.Join(errors.New("another node leads"), leader.Replica(id).TransferLeader(c.t.Context(), n.ID()))
		}
		return nil
	})
}

// Split starts a new range at each key, as an operator would. Some replicas may not have applied that yet.
func (c *Cluster) Split(keys ...string) {
	c.t.Helper()
	for _, key := range keys {
		must.Succeed(c.t, c.Running()[0].Parts().Keyspace.Split(c.t.Context(), []byte(key), true))
	}
}

// Client returns a client of the given nodes, or of all that are running. The test's end closes it.
func (c *Cluster) Client(nodes ...*Node) *clientv3.Client {
	c.t.Helper()
	return c.Connect(c.ClientConfig(nodes...))
}

// ClientConfig returns what Client connects with.
func (c *Cluster) ClientConfig(nodes ...*Node) clientv3.Config {
	if len(nodes) == 0 {
		nodes = c.Running()
	}
	cfg := clientv3.Config{Logger: zap.NewNop(), DialOptions: []grpc.DialOption{grpc.WithContextDialer(c.Dial)}}
	for _, n := range nodes {
		cfg.Endpoints = append(cfg.Endpoints, n.Config.Client.Listen)
	}
	return cfg
}

// Connect returns a client that the test's end closes.
func (c *Cluster) Connect(cfg clientv3.Config) *clientv3.Client {
	c.t.Helper()
	client, err := clientv3.New(cfg)
	must.Succeed(c.t, err)
	c.t.Cleanup(func() { _ = client.Close() }) // It reports its own cancellation.
	return client
}

// Dial connects to an address as a client, which no partition between nodes affects.
func (c *Cluster) Dial(ctx context.Context, address string) (net.Conn, error) {
	return c.Network.dial(ctx, clientHost, address)
}

// HTTPClient returns a client of the nodes' HTTP ports.
func (c *Cluster) HTTPClient() *http.Client {
	return &http.Client{Timeout: 10 * time.Second, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext:       func(ctx context.Context, _, address string) (net.Conn, error) { return c.Dial(ctx, address) },
	}}
}

// Logged reports whether any node has logged a line that holds text.
func (c *Cluster) Logged(text string) bool { return c.logs.contains(text) }

// Verify returns the problems that `flotilla verify` finds.
func Verify(ctx context.Context, admin wire.AdminClient) ([]string, error) {
	stream, err := admin.Verify(ctx, &wire.VerifyRequest{})
	for err == nil {
		var v *wire.Verification
		if v, err = stream.Recv(); v.GetFinished() {
			return v.Problems, nil
		}
	}
	return nil, err
}

// Simulate runs test on a simulated clock, on which waiting costs no real time.
// It fails if a goroutine is left behind.
func Simulate(t *testing.T, test func(*testing.T)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		// memberlist's probes run out their timeouts after it has shut down.
		t.Cleanup(func() { time.Sleep(time.Minute) })
		test(t)
	})
}

// WholeAndSplit simulates test on three nodes twice: with one range, and with more that start at the boundaries.
func WholeAndSplit(t *testing.T, boundaries []string, test func(*testing.T, *Cluster)) {
	for name, boundaries := range map[string][]string{"whole": nil, "split": boundaries} {
		t.Run(name, func(t *testing.T) {
			Simulate(t, func(t *testing.T) {
				c := Start(t, Options{})
				c.Split(boundaries...)
				c.WaitReplicated()
				test(t, c)
			})
		})
	}
}
