package repair_test

import (
	"encoding/binary"
	"errors"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

// TestDivergedReplicaIsOutvoted guards A3 and A4. The replica has lost one key,
// and brought a deleted one back.
func TestDivergedReplicaIsOutvoted(t *testing.T) {
	for _, name := range []string{"follower at rest", "follower under load", "leader under load"} {
		t.Run(name, func(t *testing.T) {
			simulate(t, 100, func(t *testing.T, c *cluster) {
				c.apply(clientv3.OpPut("deleted", "x"))
				leader, victim, _ := c.roles()
				deleted := must.Get(leader.view().Record(treeKey("deleted"), itemOf(leader.view().Tree(), treeKey("deleted")).Latest()))
				c.apply(clientv3.OpDelete("deleted"))
				c.apply(clientv3.OpPut("later", "x"))
				c.compact()
				if strings.HasSuffix(name, "load") {
					c.load()
				}
				if strings.HasPrefix(name, "leader") {
					victim = leader
				}
				victim.diverge(wire.FirstRange, func(stage *storage.Stage) {
					dropping(7)(stage)
					must.Succeed(t, stage.Add(t.Context(), deleted))
				})
				victim.awaitRepair("majority")
				time.Sleep(10 * time.Second) // Long enough for old check entries to mislead it.
				c.wantHealed(100)
				c.each(func(n *node) {
					if item := itemOf(n.view().Tree(), treeKey("deleted")); item.Len() > 0 {
						t.Errorf("the deleted key is back on store %v", n.ID())
					}
					if replaced := n.service().Report().ReplacedReplicas; replaced > 1 || (replaced == 1) != (n == victim) {
						t.Errorf("store %v was replaced %d times; the victim is %v", n.ID(), replaced, victim.ID())
					}
				})
			})
		})
	}
}

// TestNothingIsOverwrittenWithoutAMajority guards A4.
func TestNothingIsOverwrittenWithoutAMajority(t *testing.T) {
	simulate(t, 100, func(t *testing.T, c *cluster) {
		leader, follower, other := c.roles()
		c.wantHealed(100) // The check that they agree on must not settle what comes later.
		c.apply(clientv3.OpPut("later", "x"))
		other.Stop()
		leader.diverge(wire.FirstRange, dropping(7))
		must.Await(t, "both to raise the alarm", func() bool { return leader.service().Alarmed() && follower.service().Alarmed() })
		for range 100 {
			time.Sleep(100 * time.Millisecond)
			if !leader.service().Alarmed() || !follower.service().Alarmed() {
				t.Fatal("the alarm has cleared while its cause stands")
			}
		}
		if follower.verify().Problem == "" {
			t.Error("verify passes")
		}
		if leader.holds(7) || !follower.holds(7) || leader.first().Storage().QuarantineCause()+follower.first().Storage().QuarantineCause() != "" {
			t.Fatal("one side has given way")
		}
		if _, err := leader.service().Server.Open(t.Context(), &wire.PullOpen{RangeId: uint64(wire.FirstRange)}); err == nil {
			t.Error("a replica in dispute lets itself be copied")
		}
		other.Start()
		leader.awaitRepair("majority")
		c.wantHealed(100)
	})
}

// TestMissingRecordsAreFetched guards A7 and I1: the start does not notice, the index still lists them, and nobody reads them.
func TestMissingRecordsAreFetched(t *testing.T) {
	simulate(t, 1000, func(t *testing.T, c *cluster) {
		c.each((*node).Stop)
		for i, n := range c.nodes {
			n.spoilRecord(100 + 300*i)
		}
		c.each((*node).Start)
		for i, n := range c.nodes {
			must.Await(t, "the scrub", func() bool { return n.service().Report().RepairedRecords == 1 && n.holds(100+300*i) })
			if report := n.service().Report(); report.ReplacedReplicas > 0 {
				t.Errorf("report = %v, want no pull", report)
			}
		}
		c.wantHealed(1000)
	})
}

// TestVerifyChecksIndexPages guards I1 and I3. The pages are cached, so no read finds their damage.
func TestVerifyChecksIndexPages(t *testing.T) {
	simulateWith(t, 1, 1000, func(cfg *config.Config) { cfg.Storage.CacheSize = 64 << 20 }, func(t *testing.T, c *cluster) {
		n := c.nodes[0]
		n.Stop()
		n.Start()
		must.Await(t, "the scrub", func() bool { return n.service().Report().ScrubbedAt != 0 })
		must.Succeed(t, n.Parts().Engine.Flush(t.Context()))
		n.spoilRows(indexPages)
		if problem := n.verify().Problem; problem != "" || !c.Logged("rebuilding damaged pages") {
			t.Errorf("verify has not repaired the pages, and says %q", problem)
		}
		c.wantHealed(1000)
	})
}

// TestIndexThatCannotBeRebuiltIsPulled guards I3 and A5: a record that a damaged page listed is missing too.
func TestIndexThatCannotBeRebuiltIsPulled(t *testing.T) {
	simulate(t, 1000, func(t *testing.T, c *cluster) {
		_, follower, _ := c.roles()
		follower.Stop()
		follower.spoilRows(indexPages)
		follower.spoilRecord(500)
		follower.Start()
		must.Await(t, "a pull", func() bool { return follower.service().Report().ReplacedReplicas == 1 })
		if repair := follower.service().Report().Recent[0]; repair.Records == 0 || repair.Records > 100 {
			t.Errorf("repair = %v, want only what was lost", repair)
		}
		c.wantHealed(1000)
	})
}

// TestLoneReplicaComesBackIfItsRecordsAddUp guards I3 and A4. An index that adds up says nothing about any other cause.
func TestLoneReplicaComesBackIfItsRecordsAddUp(t *testing.T) {
	simulateNodes(t, 1, 100, func(t *testing.T, c *cluster) {
		n := c.nodes[0]
		must.Succeed(t, n.first().Storage().Quarantine(storage.CauseIndexRebuilt))
		n.Stop()
		n.Start()
		c.wantServing()
		c.wantHealed(100)

		must.Succeed(t, n.first().Storage().Quarantine("it was outvoted"))
		n.awaitAlarm(wire.RangeAlarm_UNREPAIRED)
	})
}

// TestLostRecordsAreRepaired guards A5 and A7. The index is lost too.
func TestLostRecordsAreRepaired(t *testing.T) {
	simulate(t, 1000, func(t *testing.T, c *cluster) {
		leader, follower, other := c.roles()
		c.each((*node).Stop)
		leader.spoilRows(indexCounters)
		leader.spoilRecord(500)
		leader.Start()
		must.Await(t, "the alarm", leader.service().Alarmed)
		if _, err := leader.first().State(); !errors.Is(err, raftstore.ErrUnavailable) {
			t.Fatalf("error = %v, want a replica that lacks a record to serve nothing", err)
		}
		follower.Start()
		if repair := leader.awaitRepair("do not add up"); repair.Records == 0 || repair.Records > 100 {
			t.Errorf("repair = %v, want only what was lost", repair)
		}
		c.apply(clientv3.OpPut("two", "make a quorum"))
		other.Start()
		c.wantHealed(1000)
	})
}

// TestAllReplicasLoseDifferentRecords guards A7. They have lost their indexes too, and stop at different indexes.
func TestAllReplicasLoseDifferentRecords(t *testing.T) {
	simulate(t, 1000, func(t *testing.T, c *cluster) {
		_, follower, _ := c.roles()
		follower.Stop()
		c.apply(clientv3.OpPut("later", "x"))
		c.apply(clientv3.OpPut("later", "y"))
		c.each((*node).Stop)
		for i, n := range c.nodes {
			n.spoilRows(indexCounters)
			n.spoilRecord(100 + 300*i)
			n.spoilRecord(200 + 300*i)
		}
		c.each((*node).Start)
		c.wantHealed(1000)
		if got, err := follower.get(t.Context(), "later"); err != nil || got != "y" {
			t.Errorf("value = %q, %v", got, err)
		}
	})
}

// TestBackfillIgnoresRewrittenRecords guards A7: what peers have since made of the
// leases that a replica still holds must not hide the one that it has lost.
func TestBackfillIgnoresRewrittenRecords(t *testing.T) {
	simulate(t, 300, func(t *testing.T, c *cluster) {
		leader, follower, other := c.roles()
		var leases []clientv3.LeaseID
		for range 20 {
			leases = append(leases, must.Get(leader.client.Grant(t.Context(), 600)).ID)
		}
		time.Sleep(2 * time.Second) // so that a renewal changes the record
		c.settle()
		leaseKey := func(id clientv3.LeaseID) string {
			return storage.Key("lease", binary.BigEndian.AppendUint64(nil, uint64(id)))
		}
		first := follower.headerOf(leaseKey(leases[0]))
		follower.Stop()
		for _, id := range leases[1:] {
			must.Get(leader.client.KeepAliveOnce(t.Context(), id))
		}
		c.settle()
		renewed := leader.headerOf(leaseKey(leases[1]))
		c.each((*node).Stop)
		c.each(func(n *node) { n.spoilRows(indexCounters) })
		follower.spoil(first)
		// No replica holds this version, so these two can only pull from the follower.
		for _, n := range []*node{leader, other} {
			n.spoil(renewed)
		}
		c.each((*node).Start)
		c.wantHealed(300)
		if got := must.Get(leader.client.Leases(t.Context())).Leases; len(got) != len(leases) {
			t.Errorf("%d leases are left of %d", len(got), len(leases))
		}
	})
}

// TestRangesHealApart damages three ranges of one store in three ways.
func TestRangesHealApart(t *testing.T) {
	simulate(t, 900, func(t *testing.T, c *cluster) {
		leader, victim, _ := c.roles()
		for _, at := range []int{300, 600} {
			must.Succeed(t, leader.Parts().Keyspace.Split(t.Context(), []byte(keyName(at)), true))
		}
		c.wantHealed(900)
		victim.Stop()
		victim.spoilValue(100)
		victim.spoilRecord(400)
		victim.Start()
		victim.WaitReady()
		for _, r := range victim.Parts().Engine.Replicas() {
			if r.View().State().Desc.Contains([]byte(keyName(700))) {
				victim.diverge(r.RangeID(), dropping(700))
			}
		}
		must.Await(t, "all three to heal", func() bool { return victim.holds(100) && victim.holds(400) && victim.holds(700) })
		c.wantHealed(900)

		c.each(func(n *node) { n.spoilValue(800) })
		if _, err := victim.get(t.Context(), keyName(800)); err == nil {
			t.Error("a value that no replica holds was read")
		}
		must.Await(t, "the key to be reported", func() bool { return leader.service().Report().LostKeyCount == 1 })
	})
}
