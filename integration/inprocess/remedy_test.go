package inprocess

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/crypto/bcrypt"

	"github.com/flotilla-kv/flotilla"
	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/placement/controller"
	"github.com/flotilla-kv/flotilla/transport/peer"
)

// TestSnapshotNamesTheSurvivorThatHasMore guards K3.
func TestSnapshotNamesTheSurvivorThatHasMore(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{Nodes: 5})
		stale, fresh := c.Nodes[0], c.Nodes[1]
		waitVerdict(t, stale, "serving 2")
		mustPut(t, c.Client(stale), "a")
		stale.Stop()
		time.Sleep(5 * time.Second)
		mustPut(t, c.Client(fresh), "z")
		c.WaitReplicated()
		for _, n := range c.Running() {
			n.Stop()
		}
		stale.Start()
		fresh.Start()
		time.Sleep(5 * time.Second)
		if _, err := saveSnapshot(t, c.Client(stale)); err == nil || !strings.Contains(err.Error(), "node "+fresh.Config.Name+" has writes") {
			t.Fatalf("a save on the stale node: %v", err)
		}
		wantKeys(t, restoreAlone(t, must.Get(saveSnapshot(t, c.Client(fresh)))).Client(), "az")
	})
}

// TestForgottenRootPasswordCanBeReplaced guards K3.
func TestForgottenRootPasswordCanBeReplaced(t *testing.T) {
	wholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
		root, _ := secure(t, c)
		mustPut(t, root, "a")
		c.Nodes[0].Stop()
		must.Succeed(t, c.Nodes[0].Recover(flotilla.Recovery{Run: func(ctx context.Context, s *controller.Controller) error {
			return s.SetRootPassword(ctx, must.Get(bcrypt.GenerateFromPassword([]byte("new"), bcrypt.MinCost)))
		}}))
		time.Sleep(5 * time.Second)
		if _, err := logInBriefly(t, c, c.Nodes[1], "root", "secret"); !errors.Is(err, rpctypes.ErrAuthFailed) {
			t.Fatalf("the old password: %v", err)
		}
		must.Get(logInBriefly(t, c, c.Nodes[1], "ann", "secret"))
		wantKeys(t, must.Get(logInBriefly(t, c, c.Nodes[1], "root", "new")), "a")
	})
}

// TestRemovedNodeGivesUpItsWrites guards K3: a node that a recovery left out may hold the only copy of a write.
func TestRemovedNodeGivesUpItsWrites(t *testing.T) {
	wholeAndSplit(t, func(t *testing.T, c *testcluster.Cluster) {
		removed, survivor := c.Nodes[0], c.Nodes[2]
		mustPut(t, c.Client(survivor), "a")
		c.WaitReplicated()
		survivor.Stop()
		time.Sleep(5 * time.Second)
		mustPut(t, c.Client(removed), "z")
		c.WaitReplicated()
		removed.Stop()
		c.Nodes[1].Stop()
		survivor.Start()
		time.Sleep(5 * time.Second)
		recoverAs(t, c.Client(survivor))
		removed.Start()
		if err := <-removed.Failed(); !errors.Is(err, peer.ErrRemoved) {
			t.Fatal(err)
		}
		removed.Stop()

		removed.Config.Cluster.Seeds = nil
		must.Succeed(t, recoverStopped(removed))
		removed.Start()
		removed.WaitReady()
		wantKeys(t, c.Client(removed), "az")
		time.Sleep(10 * time.Second)
		wantKeys(t, c.Client(survivor), "a")
	})
}

// TestWaitingNodeIsNotCalledDown guards H1, and that a recovery says whom it would leave out.
func TestWaitingNodeIsNotCalledDown(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{})
		waitVerdict(t, c.Nodes[2], "serving 1")
		for _, n := range c.Nodes[:2] {
			n.Stop()
			must.Succeed(t, os.Remove(filepath.Join(n.Config.DataDir, "journal.0")))
		}
		c.Nodes[0].Start()
		waitVerdict(t, c.Nodes[2], "down 0 no-quorum node-waiting node-down")
		plan := must.Get(c.Nodes[2].Parts().Controller.PlanRecovery(t.Context()))
		for _, lost := range plan.LostNodes {
			if (lost.Refusal != "") != (lost.Name == c.Nodes[0].Config.Name) {
				t.Errorf("the plan says %v", lost)
			}
		}
	})
}
