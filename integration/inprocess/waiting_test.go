package inprocess

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/transport/admin"
	"github.com/flotilla-kv/flotilla/wire"
)

// probe returns an error unless an HTTP port answers with a code, and a body that holds text.
func probe(c *testcluster.Cluster, address, path string, code int, text string) error {
	response, err := c.HTTPClient().Get("http://" + address + path)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && (response.StatusCode != code || !strings.Contains(string(body), text)) {
		err = fmt.Errorf("%s%s: got %d %q, want %d %q", address, path, response.StatusCode, body, code, text)
	}
	return err
}

func awaitProbe(t *testing.T, c *testcluster.Cluster, n *testcluster.Node, path string, code int, text string) {
	t.Helper()
	must.Eventually(t, func() error { return probe(c, n.Config.Client.Listen, path, code, text) })
}

// wantWaiting checks all that K5 asks of a node that has not joined.
func wantWaiting(t *testing.T, c *testcluster.Cluster, n *testcluster.Node, why string) {
	t.Helper()
	awaitProbe(t, c, n, admin.WaitingPath, http.StatusOK, why)
	must.Succeed(t, probe(c, n.Config.Client.Listen, "/status", http.StatusOK, why))
	for _, address := range []string{n.Config.Client.Listen, n.Config.Metrics.Listen} {
		if address != "" {
			must.Succeed(t, probe(c, address, "/livez", http.StatusOK, "ok"))
			must.Succeed(t, probe(c, address, "/metrics", http.StatusOK, "go_goroutines"))
			must.Succeed(t, probe(c, address, "/readyz", http.StatusServiceUnavailable, why))
			must.Succeed(t, probe(c, address, "/health?serializable=true", http.StatusServiceUnavailable, why))
		}
	}
	conn := c.Client(n).ActiveConnection()
	ctx, cancel := context.WithTimeout(t.Context(), 15*time.Second)
	defer cancel()
	conn.Connect()
	for state := conn.GetState(); ctx.Err() == nil; state = conn.GetState() {
		if state == connectivity.Ready {
			t.Fatalf("%s has completed a gRPC connection", n.Config.Name)
		}
		conn.WaitForStateChange(ctx, state)
	}
}

func withProbePort(cfg *config.Config) {
	cfg.Metrics.Listen = netip.AddrPortFrom(netip.MustParseAddrPort(cfg.Client.Listen).Addr(), 2381).String()
}

// TestClientNeverNoticesANodeThatHasNotJoined guards K5.
func TestClientNeverNoticesANodeThatHasNotJoined(t *testing.T) {
	for name, tc := range map[string]struct {
		spoil func(*testing.T, *testcluster.Node)
		why   string
	}{
		"empty": {func(t *testing.T, n *testcluster.Node) { wipe(t, n) }, "does not answer"},
		"unusable": {func(t *testing.T, n *testcluster.Node) {
			must.Succeed(t, os.Truncate(filepath.Join(n.Config.DataDir, "store.db"), 100))
		}, "cannot use its data"},
		"restarted": {func(*testing.T, *testcluster.Node) {}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			testcluster.Simulate(t, func(t *testing.T) {
				c := testcluster.Start(t, testcluster.Options{Configure: withProbePort})
				n := c.Running(c.Leader(wire.FirstRange))[0]
				n.Stop()
				tc.spoil(t, n)
				n.Isolate()
				n.Start()
				if tc.why != "" {
					wantWaiting(t, c, n, tc.why)
				}
				client := c.Client()
				for range 100 {
					began := time.Now()
					mustPut(t, client, "a")
					wantKeys(t, client, "a")
					must.Get(client.KeepAliveOnce(t.Context(), must.Get(client.Grant(t.Context(), 60)).ID))
					if took := time.Since(began); took > time.Second {
						t.Fatalf("four calls took %v", took)
					}
					time.Sleep(50 * time.Millisecond)
				}
				n.Reconnect()
				awaitProbe(t, c, n, "/readyz", http.StatusOK, "ok")
				wantKeys(t, c.Client(n), "a")
			})
		})
	}
}

// TestRestartedMemberWithoutQuorumCanBeRescued guards the line between K3 and K5.
func TestRestartedMemberWithoutQuorumCanBeRescued(t *testing.T) {
	wholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
		n := c.Leader(wire.FirstRange)
		mustPut(t, c.Client(n), "a")
		time.Sleep(time.Second)
		for _, n := range c.Nodes {
			n.Crash()
		}
		n.Start()
		client := c.Client(n)
		if got := must.Get(client.Get(t.Context(), "a", clientv3.WithSerializable())); got.Count != 1 {
			t.Errorf("a serializable read: got %v", got)
		}
		must.Get(wire.NewAdminClient(client.ActiveConnection()).Status(t.Context(), &wire.ClusterStatusRequest{}))
		wantKeys(t, restoreAlone(t, must.Get(saveSnapshot(t, client))).Client(), "a")
		watch := must.Get(pb.NewWatchClient(client.ActiveConnection()).Watch(t.Context()))
		if _, err := watch.Recv(); status.Code(err) != codes.Unavailable {
			t.Errorf("a watch: got %v, want to be sent elsewhere", err)
		}
		awaitProbe(t, c, n, "/livez", http.StatusOK, "ok")
		awaitProbe(t, c, n, "/readyz", http.StatusServiceUnavailable, "has not joined")
		recoverThrough(t, c, n, 2)
		wantKeys(t, client, "a")
	})
}

// TestReadyMeansTheNextNodeMayStop guards K5.
func TestReadyMeansTheNextNodeMayStop(t *testing.T) {
	for _, split := range []bool{false, true} {
		testcluster.Simulate(t, func(t *testing.T) {
			c := testcluster.Start(t, testcluster.Options{Configure: func(cfg *config.Config) { cfg.Repair.Rate = 256 << 10 }})
			for i := range 8 {
				must.Get(c.Client().Put(t.Context(), fmt.Sprint("z", i), strings.Repeat("v", 256<<10)))
			}
			if split {
				c.Split("m")
			}
			c.WaitReplicated()
			wiped := c.Nodes[0]
			wipe(t, wiped)
			wiped.Start()
			awaitProbe(t, c, wiped, "/readyz", http.StatusServiceUnavailable, "[+]linearizable_read ok\n[-]non_learner")
			must.Succeed(t, probe(c, wiped.Config.Client.Listen, "/livez", http.StatusOK, "ok"))
			must.Succeed(t, probe(c, c.Nodes[1].Config.Client.Listen, "/readyz", http.StatusOK, "ok"))
			awaitProbe(t, c, wiped, "/readyz", http.StatusOK, "ok")
			c.Nodes[1].Stop()
			mustPut(t, c.Client(), "a")
			mustPut(t, c.Client(), "z")
		})
	}
}

// TestLivenessFailsOnlyWhereARestartMayHelp guards K5.
func TestLivenessFailsOnlyWhereARestartMayHelp(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{})
		leader := c.Leader(wire.FirstRange)
		n, client := c.Running(leader)[0], c.Client(leader)
		resume := sync.OnceFunc(n.Disk.Stall())
		defer resume()
		mustPut(t, client, "a")
		awaitProbe(t, c, n, "/livez", http.StatusServiceUnavailable, "the disk does not answer")
		resume()
		awaitProbe(t, c, n, "/livez", http.StatusOK, "ok")

		n.Disk.SetFull(true)
		defer n.Disk.SetFull(false)
		mustPut(t, client, "b")
		time.Sleep(10 * time.Second)
		must.Succeed(t, probe(c, n.Config.Client.Listen, "/livez", http.StatusOK, "ok"))
	})
}

// TestHealthCoversEveryRange guards K5: range 1 serves, and range 2 does not.
func TestHealthCoversEveryRange(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c, kept, lost := startWithLoneRange(t)
		awaitProbe(t, c, kept, "/health", http.StatusOK, `"true"`)
		lost.Crash()
		awaitProbe(t, c, kept, "/health", http.StatusServiceUnavailable, "keys fail")
	})
}

// TestStreamsOfALoggedInClientAvoidACutOffNode guards K5. The client logs in before each
// stream, so with two endpoints in turn, every stream would go to the same one.
func TestStreamsOfALoggedInClientAvoidACutOffNode(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{})
		secure(t, c)
		c.WaitReplicated()
		sound := c.Leader(wire.FirstRange)
		cutOff := c.Running(sound)[0]
		cutOff.Stop()
		cutOff.Isolate()
		cutOff.Start()
		time.Sleep(5 * time.Second)
		cfg := c.ClientConfig(sound, cutOff)
		cfg.Username, cfg.Password = "root", "secret"
		client := c.Connect(cfg)
		time.Sleep(2 * time.Second)

		lease := must.Get(client.Grant(t.Context(), 5)).ID
		must.Get(client.KeepAlive(t.Context(), lease))
		time.Sleep(20 * time.Second)
		if ttl := must.Get(client.TimeToLive(t.Context(), lease)).TTL; ttl <= 0 {
			t.Error("the lease has expired")
		}
	})
}
