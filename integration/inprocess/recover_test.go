package inprocess

import (
	"errors"
	"fmt"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/transport/peer"
	"github.com/flotilla-kv/flotilla/wire"
)

// recoverThrough makes a plan once the lost nodes are seen to be gone, and carries it out.
func recoverThrough(t *testing.T, c *testcluster.Cluster, n *testcluster.Node, lostNodes int) (plan *wire.RecoveryPlan) {
	t.Helper()
	admin := wire.NewAdminClient(c.Client(n).ActiveConnection())
	must.Eventually(t, func() (err error) {
		if plan, err = admin.PlanRecovery(t.Context(), &wire.ClusterStatusRequest{}); err == nil && (len(plan.LostNodes) != lostNodes || len(plan.Ranges) == 0) {
			err = fmt.Errorf("the plan is %v", plan)
		}
		return err
	})
	_, err := admin.Recover(t.Context(), plan)
	must.Succeed(t, err)
	return plan
}

func mustPut(t *testing.T, client *clientv3.Client, key string) (revision int64) {
	t.Helper()
	resp, err := client.Put(t.Context(), key, key)
	must.Succeed(t, err)
	return resp.Header.Revision
}

func wantKeys(t *testing.T, client *clientv3.Client, want string) {
	t.Helper()
	resp, err := client.Get(t.Context(), "", clientv3.WithFromKey())
	must.Succeed(t, err)
	got := ""
	for _, kv := range resp.Kvs {
		got += string(kv.Value)
	}
	if got != want {
		t.Fatalf("the store holds %q, want %q", got, want)
	}
}

func waitVerified(t *testing.T, c *testcluster.Cluster, n *testcluster.Node) {
	t.Helper()
	admin := wire.NewAdminClient(c.Client(n).ActiveConnection())
	must.Eventually(t, func() error {
		problems, err := testcluster.Verify(t.Context(), admin)
		if len(problems) > 0 {
			return fmt.Errorf("verify: %v", problems)
		}
		return err
	})
}

func TestRecoverUsesTheMostAdvancedSurvivor(t *testing.T) {
	for _, boundaries := range [][]string{nil, {"b", "d"}} {
		testcluster.Simulate(t, func(t *testing.T) {
			c := testcluster.Start(t, testcluster.Options{Nodes: 5, Configure: func(cfg *config.Config) { cfg.Ranges.Replicas = 5 }})
			behind, ahead, lost := c.Nodes[0], c.Nodes[1], c.Nodes[2:]
			client := c.Client(lost[0])
			mustPut(t, client, "a")
			behind.Stop()
			// The survivor that is behind misses the splits too.
			for _, key := range boundaries {
				must.Succeed(t, lost[0].Parts().Keyspace.Split(t.Context(), []byte(key), true))
			}
			mustPut(t, client, "c")
			c.WaitReplicated()
			ahead.Stop()
			unseen := mustPut(t, client, "e")
			for _, n := range lost {
				n.Crash()
			}
			behind.Start()
			ahead.Start()

			plan := recoverThrough(t, c, behind, len(lost))
			if len(plan.Ranges) != len(boundaries)+1 || plan.Ranges[0].Node != ahead.Config.Name {
				t.Fatalf("the plan was %v", plan)
			}
			client = c.Client(behind)
			wantKeys(t, client, "ac")
			if revision := mustPut(t, client, "f"); revision <= unseen {
				t.Fatalf("revision %d was given out after %d", revision, unseen)
			}
			if _, err := client.Get(t.Context(), "a", clientv3.WithRev(unseen)); !errors.Is(err, rpctypes.ErrCompacted) {
				t.Fatalf("a read at a lost revision: %v", err)
			}

			lost[0].Start()
			if err := <-lost[0].Failed(); !errors.Is(err, peer.ErrRemoved) {
				t.Fatalf("a lost node that came back: %v", err)
			}
			lost[0].Stop()
			for range lost {
				c.AddNode()
			}
			waitVerified(t, c, behind)
			wantKeys(t, c.Client(), "acf")
		})
	}
}

// startWithLoneRange starts a cluster with one copy of each range: key "a" is in range 1 on first, and "n" in range 2 on second.
func startWithLoneRange(t *testing.T) (c *testcluster.Cluster, first, second *testcluster.Node) {
	c = testcluster.Start(t, testcluster.Options{Configure: func(cfg *config.Config) { cfg.Ranges.Replicas = 1 }})
	first = c.Leader(wire.FirstRange)
	client, second := c.Client(first), c.Running(first)[0]
	mustPut(t, client, "a")
	mustPut(t, client, "n")
	must.Succeed(t, first.Parts().Keyspace.Split(t.Context(), []byte("m"), true))
	must.Eventually(t, func() error {
		if second.Replica(2) != nil && first.Replica(2) == nil && c.Running(first)[1].Replica(2) == nil {
			return nil
		}
		err := first.Parts().Controller.Move(t.Context(), &wire.ReplicaMove{RangeId: 2, FromStore: uint64(c.Leader(2).ID()), ToStore: uint64(second.ID())})
		return fmt.Errorf("range 2 has not moved: %w", err)
	})
	c.WaitSettled()
	return c, first, second
}

func TestRecoverRecreatesARangeWithNoSurvivor(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c, kept, lost := startWithLoneRange(t)
		client := c.Client(kept)
		lost.Crash()

		if plan := recoverThrough(t, c, kept, 1); len(plan.Ranges) != 1 || plan.Ranges[0].Kind != wire.RangeRescue_RECREATE {
			t.Fatalf("the plan was %v", plan)
		}
		mustPut(t, client, "z")
		wantKeys(t, client, "az")
		waitVerified(t, c, kept)
	})
}

// TestRecoverAcceptsOneOfOnlyQuarantinedReplicas covers A4's case of no majority, which only an operator can end.
func TestRecoverAcceptsOneOfOnlyQuarantinedReplicas(t *testing.T) {
	for _, nodes := range []int{1, 3} {
		testcluster.Simulate(t, func(t *testing.T) {
			c := testcluster.Start(t, testcluster.Options{Nodes: nodes})
			mustPut(t, c.Client(), "a")
			c.WaitReplicated()
			// Otherwise the first replica could repair itself from one that is not quarantined yet.
			for _, n := range c.Nodes {
				n.Isolate()
			}
			for _, n := range c.Nodes {
				must.Succeed(t, n.Replica(wire.FirstRange).Storage().Quarantine("outvoted"))
			}
			c.Network.Heal()
			recoverThrough(t, c, c.Nodes[0], 0)
			waitVerified(t, c, c.Nodes[0])
			wantKeys(t, c.Client(), "a")
		})
	}
}

func TestRecoverRefusesAnOutdatedPlan(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{})
		controller := c.Nodes[0].Parts().Controller
		c.Nodes[1].Crash()
		c.Nodes[2].Crash()
		plan, err := controller.PlanRecovery(t.Context())
		must.Succeed(t, err)
		c.Nodes[1].Start()
		c.Nodes[1].WaitReady()
		if err := controller.Recover(t.Context(), plan); err == nil {
			t.Fatal("a cluster that has its quorum back was recovered")
		}
		c.Nodes[2].Start()
		waitWhole(t, c)
	})
}

// TestRecoverTakesBackLostPermissions has a node without a replica, which remembers a grant that no survivor's log holds.
func TestRecoverTakesBackLostPermissions(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c, ctx := testcluster.Start(t, testcluster.Options{}), t.Context()
		survivor, bare := c.Nodes[2], c.AddNode()
		root, anns := secure(t, c)
		c.WaitReplicated()
		survivor.Stop()
		_, err := root.RoleGrantPermission(ctx, "dev", "k", "", clientv3.PermissionType(clientv3.PermWrite))
		must.Succeed(t, err)
		mustPut(t, anns[3], "k")
		c.Nodes[0].Crash()
		c.Nodes[1].Crash()
		survivor.Start()

		must.Eventually(t, func() error {
			plan, err := bare.Parts().Controller.PlanRecovery(ctx)
			if err != nil {
				return err
			}
			return bare.Parts().Controller.Recover(ctx, plan)
		})
		bare.WaitReady()
		if _, err := anns[3].Put(ctx, "k", "again"); !errors.Is(err, rpctypes.ErrPermissionDenied) {
			t.Fatalf("a put under the lost grant: %v", err)
		}
	})
}
