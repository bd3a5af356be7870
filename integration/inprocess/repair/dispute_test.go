package repair_test

import (
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// TestVoterBehindTheLogDecidesByItsOwnRecords guards A4. One side has brought
// back a key that the third voter saw deleted and compacted.
func TestVoterBehindTheLogDecidesByItsOwnRecords(t *testing.T) {
	for _, name := range []string{"leader", "follower"} {
		t.Run(name, func(t *testing.T) {
			simulate(t, 100, func(t *testing.T, c *cluster) {
				c.apply(clientv3.OpPut("deleted", "x"))
				diverged, correct, behind := c.roles()
				if name == "follower" {
					diverged, correct = correct, diverged
				}
				deleted := must.Get(correct.view().Record(treeKey("deleted"), itemOf(correct.view().Tree(), treeKey("deleted")).Latest()))
				c.apply(clientv3.OpDelete("deleted"))
				c.apply(clientv3.OpPut("later", "x"))
				c.compact()
				c.leaveBehind(behind)
				diverged.diverge(wire.FirstRange, func(stage *storage.Stage) { must.Succeed(t, stage.Add(t.Context(), deleted)) })
				diverged.awaitAlarm(wire.RangeAlarm_DISPUTE)
				correct.awaitAlarm(wire.RangeAlarm_DISPUTE)
				behind.Start()
				diverged.awaitRepair("majority")
				c.wantHealed(100)
				if itemOf(correct.view().Tree(), treeKey("deleted")).Len() > 0 || correct.service().Report().ReplacedReplicas > 0 {
					t.Error("the correct side has given way")
				}
			})
		})
	}
}

// TestDisputeWithoutEvidenceIsLeftToRecover guards A4. The third voter cannot
// tell whether one side lost the key, or the other missed its deletion.
func TestDisputeWithoutEvidenceIsLeftToRecover(t *testing.T) {
	simulate(t, 100, func(t *testing.T, c *cluster) {
		leader, follower, behind := c.roles()
		last := c.leaveBehind(behind)
		leader.diverge(wire.FirstRange, dropping(7))
		for _, n := range []*node{leader, follower} {
			if cause := n.awaitAlarm(wire.RangeAlarm_DISPUTE); !strings.Contains(cause, keyName(7)) {
				t.Errorf("cause = %q, want it to name the key", cause)
			}
		}
		behind.Start()
		must.Succeed(t, leader.recover(nil))
		time.Sleep(40 * time.Second)
		if !leader.service().Alarmed() || !follower.service().Alarmed() || behind.view().State().AppliedIndex > last {
			t.Fatal("one side has been copied")
		}

		must.Succeed(t, leader.recover(func(plan *wire.RecoveryPlan) { plan.KeepNode = follower.Config.Name }))
		c.wantHealed(100)
	})
}

// TestDisputeOutlastsRestartsAndAbsence guards A4: either would let the third voter copy a side unasked.
func TestDisputeOutlastsRestartsAndAbsence(t *testing.T) {
	simulate(t, 100, func(t *testing.T, c *cluster) {
		diverged, correct, behind := c.roles()
		last := c.leaveBehind(behind)
		diverged.diverge(wire.FirstRange, dropping(7))
		diverged.awaitAlarm(wire.RangeAlarm_DISPUTE)
		correct.awaitAlarm(wire.RangeAlarm_DISPUTE)
		correct.Stop()
		time.Sleep(10 * time.Second)
		diverged.Stop()
		diverged.Start()
		behind.Start()
		time.Sleep(20 * time.Second)
		if !diverged.service().Alarmed() || behind.view().State().AppliedIndex > last {
			t.Fatal("the side that is left has been copied")
		}
		must.Succeed(t, diverged.recover(func(plan *wire.RecoveryPlan) { plan.KeepNode = diverged.Config.Name }))
		behind.wantValue(keyName(8), valueOf(8))
	})
}
