package repair_test

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// TestAcceptingMissingRecordsTellsWatchers guards K1. The write that is only in the log must keep its revision.
func TestAcceptingMissingRecordsTellsWatchers(t *testing.T) {
	for _, test := range []struct {
		nodes int
		split string
	}{{1, ""}, {3, ""}, {1, "a"}, {1, "x"}, {3, "x"}} {
		t.Run(fmt.Sprint(test), func(t *testing.T) {
			simulateNodes(t, test.nodes, 10, func(t *testing.T, c *cluster) {
				n, ctx := c.nodes[0], t.Context()
				if test.split != "" {
					must.Succeed(t, n.Parts().Keyspace.Split(ctx, []byte(test.split), true))
				}
				time.Sleep(5 * time.Second)
				logged := must.Get(n.client.Put(ctx, "logged", "x")).Header.Revision
				c.crash()
				c.each(func(n *node) { n.spoilRows(indexCounters); n.spoilRecord(4); n.spoilRecord(5) })
				c.each((*node).Start)
				must.Await(t, "the alarm", n.service().Alarmed)
				must.Succeed(t, n.recover(func(plan *wire.RecoveryPlan) {
					if !plan.SkipRevisions || plan.Ranges[0].GetMissingRecords() != 2 {
						t.Errorf("plan = %v, want 2 missing records and a skip", plan)
					}
				}))
				c.wantServing()
				got := must.Get(n.client.Get(ctx, "logged"))
				if got.Kvs[0].ModRevision != logged || got.Header.Revision/statemachine.RevisionJump != 1 {
					t.Errorf("got %v, want the write at revision %d, and one jump", got, logged)
				}
				if reply := <-n.client.Watch(ctx, keyName(4), clientv3.WithRev(logged+1)); !errors.Is(reply.Err(), rpctypes.ErrCompacted) {
					t.Errorf("a watcher that resumes gets %v", reply)
				}
				must.Get(n.client.Put(ctx, "next", "x"))
				c.wantHealed(4)
			})
		})
	}
}

// problems returns the kinds of problem in the node's verdict.
func (n *node) problems() (kinds string) {
	reply, err := wire.NewAdminClient(n.client.ActiveConnection()).Status(n.t.Context(), &wire.ClusterStatusRequest{}, grpc.WaitForReady(true))
	must.Succeed(n.t, err)
	for _, p := range reply.Verdict.Problems {
		kinds += p.Kind + " "
	}
	return strings.TrimSpace(kinds)
}

// awaitProblems waits for a verdict, and fails if the node says meanwhile that it is healthy.
func (n *node) awaitProblems(want string) {
	n.t.Helper()
	must.Await(n.t, "the problems "+want, func() bool {
		got := n.problems()
		if got == "" && want != "" {
			n.t.Fatalf("the node is healthy, want %s", want)
		}
		return got == want
	})
}

// TestNotHealthyUntilDamageIsScrubbed guards H1. No client reads the damaged value, so only a scrub can find it.
func TestNotHealthyUntilDamageIsScrubbed(t *testing.T) {
	for _, restart := range []bool{false, true} {
		t.Run(fmt.Sprint("restart ", restart), func(t *testing.T) {
			simulateNodes(t, 1, 10, func(t *testing.T, c *cluster) {
				n := c.nodes[0]
				n.Stop()
				n.spoilRows(indexCounters)
				n.spoilRecord(4)
				n.spoilValue(5)
				n.Start()
				n.awaitAlarm(wire.RangeAlarm_UNREPAIRED)
				must.Succeed(t, n.recover(nil))
				if restart {
					n.Stop()
					n.Start()
				}
				n.awaitProblems("lost-keys")
				n.Stop()
				n.Start()
				n.awaitProblems("lost-keys")
			})
		})
	}
}

// TestRebuiltIndexMakesAScrubDue guards H1.
func TestRebuiltIndexMakesAScrubDue(t *testing.T) {
	simulateNodes(t, 1, 1000, func(t *testing.T, c *cluster) {
		n := c.nodes[0]
		n.Stop()
		n.spoilRows(indexPages)
		n.Start()
		// This asks the node itself, since the client may reconnect only after the scrub.
		must.Await(t, "a scrub to be due", func() bool { return n.service().Report().ScrubDue })
		c.wantServing()
		n.awaitProblems("")
		n.Stop()
		n.Start()
		if n.service().Report().ScrubDue {
			t.Error("a scrub is due at the start of a sound store")
		}
	})
}

func (n *node) saveSnapshot() error {
	file, err := n.client.Snapshot(n.t.Context())
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = io.Copy(io.Discard, file)
	return err
}

// TestNotHealthyWhileASnapshotWouldFail guards H1.
func TestNotHealthyWhileASnapshotWouldFail(t *testing.T) {
	aloneAndReplicated(t, 10, func(t *testing.T, c *cluster) {
		n := c.nodes[0]
		c.each(func(n *node) { n.spoilValue(5) })
		n.wantUnreadable(5)
		c.apply(clientv3.OpPut(keyName(5), "again"))
		n.awaitProblems("lost-history")
		wantDataLoss(t, n.saveSnapshot(), 5)
		if problem := n.verify().Problem; !strings.Contains(problem, "etcdctl compact") {
			t.Errorf("verify says %q, want the remedy", problem)
		}
		c.compact()
		n.awaitProblems("")
		must.Succeed(t, n.saveSnapshot())
		c.wantHealed(5)
	})
}

// TestSnapshotWithNoSoundReplicaAsksForNoWrite guards K3. It follows the remedy, since the range takes no put or compaction.
func TestSnapshotWithNoSoundReplicaAsksForNoWrite(t *testing.T) {
	simulateNodes(t, 1, 10, func(t *testing.T, c *cluster) {
		n := c.nodes[0]
		n.Stop()
		n.spoilRows(indexCounters)
		n.spoilRecord(4)
		n.spoilValue(5)
		n.Start()
		n.awaitAlarm(wire.RangeAlarm_UNREPAIRED)
		err := n.saveSnapshot()
		if wantDataLoss(t, err, 5); !strings.Contains(err.Error(), "copy its data directory") || strings.Contains(err.Error(), "compact") {
			t.Errorf("error = %v, want a remedy that needs no write", err)
		}
		n.Stop()
		n.Start()
		must.Succeed(t, n.recover(nil))
		c.wantServing()
		c.apply(clientv3.OpDelete(keyName(5)))
		c.compact()
		must.Succeed(t, n.saveSnapshot())
	})
}

// TestDamagedLoneNodeSaysSo guards K5. A write's refusal keeps the text that makes clientv3 try another endpoint.
func TestDamagedLoneNodeSaysSo(t *testing.T) {
	simulateNodes(t, 1, 10, func(t *testing.T, c *cluster) {
		n, ctx := c.nodes[0], t.Context()
		c.restartSpoiled(n.headerOf(treeKey(keyName(2))), indexCounters)
		kv := pb.NewKVClient(n.client.ActiveConnection())
		_, err := kv.Range(ctx, &pb.RangeRequest{Key: []byte("a")}, grpc.WaitForReady(true))
		if got := status.Convert(err); got.Code() != codes.Unavailable || !strings.Contains(got.Message(), "damaged") || !strings.Contains(got.Message(), "flotilla status") {
			t.Errorf("a read: %v", err)
		}
		if _, err := kv.Put(ctx, &pb.PutRequest{Key: []byte("a")}); status.Convert(err).Message() != "there is no connection available" {
			t.Errorf("a write: %v", err)
		}
	})
}

// TestRecoverCompactsLostHistory guards H1: the jump leaves no revision at which the operator could compact.
func TestRecoverCompactsLostHistory(t *testing.T) {
	simulateNodes(t, 1, 10, func(t *testing.T, c *cluster) {
		n := c.nodes[0]
		c.apply(clientv3.OpPut(keyName(5), "again"))
		n.spoilValue(5)
		c.restartSpoiled(n.headerOf(treeKey(keyName(2))), indexCounters)
		must.Succeed(t, n.recover(nil))
		n.awaitProblems("")
		must.Succeed(t, n.saveSnapshot())
	})
}
