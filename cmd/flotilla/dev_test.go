package main

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/flotilla-kv/flotilla/internal/must"
)

// asCommand makes the test binary act as the flotilla command, in its children too.
const asCommand = "RUN_AS_FLOTILLA"

func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

func portsAreFree(nodes []*devNode) bool {
	for _, n := range nodes {
		if n.checkPortsFree() != nil {
			return false
		}
	}
	return true
}

// freeBasePort stays below the ports that the kernel hands to outgoing connections.
func freeBasePort(size int) int {
	base := 4000 + os.Getpid()%2000*2
	for !portsAreFree(planDevNodes("", size, base)) {
		base += 2
	}
	return base
}

// devCluster is a running `flotilla dev`.
type devCluster struct {
	*exec.Cmd
	nodes  []*devNode
	pids   []int
	output *bufio.Scanner
}

func startDev(t *testing.T, size int, env ...string) *devCluster {
	t.Helper()
	dir, base := t.TempDir(), freeBasePort(size)
	c := &devCluster{nodes: planDevNodes(dir, size, base)}
	c.Cmd = exec.CommandContext(t.Context(), os.Args[0], "dev", "--dir", dir, "--nodes", strconv.Itoa(size), "--base-port", strconv.Itoa(base))
	c.Env, c.Stderr = append(append(os.Environ(), asCommand+"=1"), env...), t.Output()
	c.Cancel = func() error { return c.Process.Signal(syscall.SIGTERM) }
	stdout, err := c.StdoutPipe()
	if err != nil {
		t.Fatal(err)
	}
	if err := c.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = c.Wait() }) // a test that cares how it ended has waited already
	c.output = bufio.NewScanner(stdout)
	for _, n := range c.nodes {
		pid, err := strconv.Atoi(strings.Fields(c.awaitLine(t, n.client))[1])
		if err != nil {
			t.Fatal(err)
		}
		c.pids = append(c.pids, pid)
	}
	c.awaitLine(t, "The cluster is ready")
	return c
}

func (c *devCluster) awaitLine(t *testing.T, text string) string {
	t.Helper()
	defer time.AfterFunc(time.Minute, func() { _ = c.Cancel() }).Stop()
	for c.output.Scan() {
		if strings.Contains(c.output.Text(), text) {
			return c.output.Text()
		}
	}
	t.Fatalf("dev ended without printing %q; n1 logged:\n%s", text, c.nodes[0].logTail())
	return ""
}

func TestDevOutlivesAKilledNodeAndStopsTheRestOnInterrupt(t *testing.T) {
	c := startDev(t, 3)
	if err := syscall.Kill(c.pids[0], syscall.SIGKILL); err != nil {
		t.Fatal(err)
	}
	c.awaitLine(t, "n1 has ended")
	must.Await(t, "the others serve", func() bool {
		return isHealthy(http.DefaultClient, c.nodes[1].client) && isHealthy(http.DefaultClient, c.nodes[2].client)
	})
	if err := c.Process.Signal(os.Interrupt); err != nil {
		t.Fatal(err)
	}
	if err := c.Wait(); err != nil || !portsAreFree(c.nodes) {
		t.Errorf("dev ended with %v; ports free: %v", err, portsAreFree(c.nodes))
	}
}

func TestDevNodesEndWhenItIsKilled(t *testing.T) {
	c := startDev(t, 1)
	if err := c.Process.Kill(); err != nil {
		t.Fatal(err)
	}
	must.Await(t, "the node has stopped", func() bool { return strings.Contains(c.nodes[0].logTail(), "msg=stopped") })
}

func TestDevRefusesAPortInUse(t *testing.T) {
	port := listenOnLoopback(t).Addr().(*net.TCPAddr).Port
	_, err := execute(t, "dev", "--dir", t.TempDir(), "--nodes", "1", "--base-port", strconv.Itoa(port))
	if err == nil || !strings.Contains(err.Error(), "--base-port") {
		t.Errorf("got %v", err)
	}
}

func fetch(t *testing.T, url string) (status int, body string) {
	t.Helper()
	response, err := http.Get(url)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	content, err := io.ReadAll(response.Body)
	if err != nil {
		t.Fatal(err)
	}
	return response.StatusCode, string(content)
}

func TestMetricsOfARunningNode(t *testing.T) {
	spare := planDevNodes("", 2, freeBasePort(2))[1].client
	c := startDev(t, 1, "FLOTILLA_METRICS_LISTEN="+spare)
	client, probes := "http://"+c.nodes[0].client, "http://"+spare

	response, err := http.Post(client+"/v3/kv/put", "application/json", strings.NewReader(`{"key":"YQ==","value":"Yg=="}`))
	if err != nil {
		t.Fatal(err)
	}
	response.Body.Close()
	for _, port := range []string{client, probes} {
		_, page := fetch(t, port+"/metrics")
		for _, want := range []string{
			"etcd_server_has_leader 1", "etcd_server_is_leader 1", "etcd_server_leader_changes_seen_total 1",
			"etcd_debugging_mvcc_keys_total 1", "etcd_debugging_mvcc_current_revision 2",
			`flotilla_health_state{state="serving"} 1`, `flotilla_health_state{state="down"} 0`,
			"flotilla_health_nodes_may_fail 0", `flotilla_health_problem{kind="no-quorum"} 0`,
			"flotilla_replicas_leading 1", "flotilla_ranges_degraded 0",
			`grpc_server_handled_total{grpc_code="OK",grpc_method="Put",grpc_service="etcdserverpb.KV",grpc_type="unary"} 1`,
		} {
			if !strings.Contains(page, "\n"+want+"\n") {
				t.Errorf("%s/metrics lacks %s", port, want)
			}
		}
		if strings.Contains(page, "etcd_disk_wal_fsync_duration_seconds_count 0\n") {
			t.Error("no sync was timed")
		}
	}
	for path, want := range map[string]int{"/readyz": http.StatusOK, "/v3/kv/range": http.StatusNotFound, "/debug/pprof/": http.StatusNotFound} {
		if got, _ := fetch(t, probes+path); got != want {
			t.Errorf("%s on the probe port: got %d, want %d", path, got, want)
		}
	}
}
