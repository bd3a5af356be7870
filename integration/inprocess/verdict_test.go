package inprocess

import (
	"bytes"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/wire"
)

func statusOf(t *testing.T, client *clientv3.Client) *wire.ClusterStatus {
	t.Helper()
	status, err := wire.NewAdminClient(client.ActiveConnection()).Status(t.Context(), &wire.ClusterStatusRequest{})
	must.Succeed(t, err)
	return status
}

// waitVerdict waits for a state, the number of nodes that may fail, and the kinds of problem.
func waitVerdict(t *testing.T, n *testcluster.Node, want string) {
	t.Helper()
	must.Eventually(t, func() error {
		time.Sleep(100 * time.Millisecond)
		verdict := n.Parts().Health.Shared().Verdict
		got := fmt.Sprint(verdict.State, " ", verdict.GetMayFail())
		for _, p := range verdict.Problems {
			got += " " + p.Kind
		}
		if got != want {
			return fmt.Errorf("%s says %q, want %q: %v", n.Config.Name, got, want, verdict.Problems)
		}
		return nil
	})
}

// TestOperatorsAlarmIsAProblem guards H1.
func TestOperatorsAlarmIsAProblem(t *testing.T) {
	wholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
		bare, client := c.AddNode(), c.Client()
		c.WaitSettled()
		for _, alarm := range []pb.AlarmType{pb.AlarmType_NOSPACE, pb.AlarmType_CORRUPT} {
			waitVerdict(t, bare, "serving 1")
			must.Get(pb.NewMaintenanceClient(client.ActiveConnection()).Alarm(t.Context(), &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: 1, Alarm: alarm}))
			c.WaitReplicated()
			status := statusOf(t, c.Client(bare))
			if v := status.Verdict; v.State != "read-only" || v.GetWrites() || !v.GetReads() || len(status.Problems) != 1 || !strings.Contains(v.Problems[0].Remedy, "alarm disarm") {
				t.Fatalf("under %v: %v", alarm, v)
			}
			must.Get(client.AlarmDisarm(t.Context(), &clientv3.AlarmMember{}))
		}
	})
}

// TestVerdictFollowsAnOutage guards H1, from a broken link to a recovery that leaves one node of three.
func TestVerdictFollowsAnOutage(t *testing.T) {
	var log lockedBuffer
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{Log: &log})
		n := c.Leader(wire.FirstRange)
		others := c.Running(n)
		waitVerdict(t, n, "serving 1")
		must.Succeed(t, probe(c, n.Config.Client.Listen, "/metrics", http.StatusOK, "flotilla_health_nodes_may_fail 1"))
		c.Network.Block(others[0].Host, others[1].Host, true)
		waitVerdict(t, n, "degraded 0 node-cut-off")
		others[0].Crash()
		waitVerdict(t, n, "degraded 0 node-down")
		others[1].Crash()
		waitVerdict(t, n, "down 0 no-quorum node-down node-down")
		for _, metric := range []string{`flotilla_health_state{state="down"} 1`, `flotilla_health_problem{kind="no-quorum"} 1`} {
			must.Succeed(t, probe(c, n.Config.Client.Listen, "/metrics", http.StatusOK, metric))
		}
		time.Sleep(150 * time.Second)
		if times := log.count("problem=no-quorum", "flotilla recover"); times != 3 {
			t.Errorf("the lost quorum and its remedy were logged %d times in two and a half minutes", times)
		}
		recoverThrough(t, c, n, 2)
		waitVerdict(t, n, "degraded 0 too-few-copies")
		c.AddNode()
		c.AddNode()
		waitVerdict(t, n, "serving 1")
		must.Await(t, "the good news", func() bool { return log.count("the cluster is healthy") > 0 })
	})
}

type lockedBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

// count returns how many lines hold all the texts.
func (b *lockedBuffer) count(texts ...string) (lines int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for line := range strings.Lines(b.text.String()) {
		missing := 0
		for _, text := range texts {
			if !strings.Contains(line, text) {
				missing++
			}
		}
		if missing == 0 {
			lines++
		}
	}
	return lines
}
