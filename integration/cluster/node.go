package cluster

import (
	"context"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.yaml.in/yaml/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/must"
)

// Node is one server. Changes to Config take effect at the next Start.
type Node struct {
	*Process // the latest run; nil before the first

	Name       string
	DataDir    string
	ClientAddr string
	Config     map[string]any // Flotilla settings by dotted name, over those that the cluster chooses

	cluster       *Cluster
	peerAddr      string
	advertiseAddr string // what peers dial: the proxy, if there is one
	conn          *grpc.ClientConn
	paused        bool
	isolated      atomic.Bool
	peerBytes     atomic.Int64
}

func newNode(c *Cluster, name string, config map[string]any) *Node {
	c.t.Helper()
	n := &Node{Name: name, DataDir: filepath.Join(c.dir, name), Config: config, cluster: c}
	if config == nil {
		n.Config = map[string]any{}
	}
	n.ClientAddr, n.peerAddr = FreeAddr(c.t), FreeAddr(c.t)
	n.advertiseAddr = n.peerAddr
	if c.options.Proxy {
		n.advertiseAddr = startProxy(n)
	}
	n.conn = dial(c.t, n.ClientAddr, c.clientTLS)
	showOnFailure(c.t, n.DataDir+".log")
	c.t.Cleanup(func() {
		if n.Process != nil {
			n.cleanUp()
		}
	})
	return n
}

// Start starts the node's process, and does not wait for it to serve.
func (n *Node) Start() {
	c := n.cluster
	c.t.Helper()
	if n.Running() {
		c.t.Fatalf("%s is already running", n.Name)
	}
	if n.Process != nil {
		n.cleanUp()
	}
	cmd := c.command(c.System().Binary(c.t))
	if c.System() == Etcd {
		cmd.Args = append(cmd.Args, n.etcdFlags()...)
	} else {
		cmd.Args = append(cmd.Args, "serve", "--config", n.writeConfig())
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	n.Process, n.paused = startProcess(c.t, cmd, n.DataDir+".log"), false
}

// Restart kills the node if it is running, starts it, and waits until it serves.
func (n *Node) Restart() {
	n.cluster.t.Helper()
	if n.Running() {
		n.Kill()
	}
	n.Start()
	n.WaitReady()
}

// WaitReady waits until the node serves a linearizable read, or refuses it for want of a user.
func (n *Node) WaitReady() {
	t := n.cluster.t
	t.Helper()
	Eventually(t, n.Name+" to serve", func(ctx context.Context) error {
		if !n.Running() {
			t.Fatalf("%s is not running", n.Name)
		}
		_, err := pb.NewKVClient(n.conn).Range(ctx, &pb.RangeRequest{Key: []byte("health")})
		if status.Code(err) == codes.InvalidArgument {
			return nil
		}
		return err
	})
}

// Pause freezes the process with SIGSTOP, leaving its connections open.
func (n *Node) Pause() {
	n.Signal(syscall.SIGSTOP)
	n.paused = true
}

// Resume undoes Pause.
func (n *Node) Resume() {
	n.Signal(syscall.SIGCONT)
	n.paused = false
}

// Conn returns a bare gRPC connection to the node's client port.
func (n *Node) Conn() *grpc.ClientConn { return n.conn }

// URL returns the HTTP address of a path on the node's client port.
func (n *Node) URL(path string) string {
	if n.cluster.options.TLS {
		return "https://" + n.ClientAddr + path
	}
	return "http://" + n.ClientAddr + path
}

// writeConfig writes the node's Flotilla configuration and returns the file's path.
func (n *Node) writeConfig() string {
	t := n.cluster.t
	t.Helper()
	settings := map[string]any{
		"name":          n.Name,
		"data_dir":      n.DataDir,
		"client.listen": n.ClientAddr,
		"peer.listen":   n.peerAddr,
		"cluster.seeds": n.cluster.seeds,
	}
	if n.advertiseAddr != n.peerAddr {
		settings["peer.advertise"] = n.advertiseAddr
	}
	if c := n.cluster; c.options.TLS {
		settings["client.tls.cert"], settings["client.tls.key"] = c.certificate.CertFile, c.certificate.KeyFile
	}
	maps.Copy(settings, n.Config)
	text, err := yaml.Marshal(nest(settings))
	must.Succeed(t, err)
	path := n.DataDir + ".yaml"
	must.Succeed(t, os.WriteFile(path, text, 0o644))
	return path
}

// nest turns dotted names into nested maps.
func nest(settings map[string]any) map[string]any {
	root := map[string]any{}
	for name, value := range settings {
		parent, path := root, strings.Split(name, ".")
		for _, section := range path[:len(path)-1] {
			if parent[section] == nil {
				parent[section] = map[string]any{}
			}
			parent = parent[section].(map[string]any)
		}
		parent[path[len(path)-1]] = value
	}
	return root
}

func (n *Node) etcdFlags() []string {
	c := n.cluster
	state := "existing"
	if slices.Contains(c.seeds, n.advertiseAddr) {
		state = "new"
	}
	var members []string
	for _, member := range c.Nodes {
		members = append(members, member.Name+"=http://"+member.advertiseAddr)
	}
	return append([]string{
		"--name", n.Name,
		"--data-dir", n.DataDir,
		"--listen-client-urls", n.URL(""),
		"--advertise-client-urls", n.URL(""),
		"--cert-file", c.certificate.CertFile,
		"--key-file", c.certificate.KeyFile,
		"--listen-peer-urls", "http://" + n.peerAddr,
		"--initial-advertise-peer-urls", "http://" + n.advertiseAddr,
		"--initial-cluster", strings.Join(members, ","),
		"--initial-cluster-state", state,
	}, c.options.EtcdFlags...)
}
