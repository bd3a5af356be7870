package repair_test

import (
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/antientropy"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
)

// TestReadsRepairDamagedRecords guards A4: no replica is whole, and no read notices.
func TestReadsRepairDamagedRecords(t *testing.T) {
	simulate(t, 100, func(t *testing.T, c *cluster) {
		for i, n := range c.nodes {
			n.spoilValue(i)
			n.spoilValue((i + 1) % 3)
		}
		c.each(func(n *node) {
			for i := range 100 {
				if got, err := n.get(t.Context(), keyName(i)); err != nil || got != valueOf(i) || !n.holds(i) {
					t.Fatalf("value of %s = %q, %v", keyName(i), got, err)
				}
			}
			if report := n.service().Report(); report.RepairedRecords != 2 || report.ReplacedReplicas != 0 {
				t.Errorf("report = %v, want two repaired records", report)
			}
		})
	})
}

// TestScrubFindsBitRot guards A7: nobody reads the records, and the roots are equal.
func TestScrubFindsBitRot(t *testing.T) {
	simulate(t, 5000, func(t *testing.T, c *cluster) {
		_, follower, _ := c.roles()
		follower.Stop()
		for _, i := range []int{0, 2500, 4999} {
			follower.spoilValue(i)
		}
		follower.Start()
		must.Await(t, "the scrub", func() bool { return follower.holds(0) && follower.holds(2500) && follower.holds(4999) })
	})
}

func TestVerifyRepairsAndCounts(t *testing.T) {
	simulate(t, 5000, func(t *testing.T, c *cluster) {
		leader, follower, other := c.roles()
		follower.spoilValue(3)
		verdict := other.verify()
		if verdict.Problem != "" || len(verdict.Replicas) != 3 {
			t.Fatalf("verdict = %v", verdict)
		}
		for _, r := range verdict.Replicas {
			if r.Records < 5000 || (r.Repaired == 1) != (r.StoreId == uint64(follower.ID())) {
				t.Errorf("verdict = %v, want 5000 records, and one repaired on store %d", r, follower.ID())
			}
		}
		missing := other.ID().String()
		other.Stop()
		if problem := leader.verify().Problem; !strings.Contains(problem, missing) {
			t.Errorf("problem = %q, want it to name the missing store %v", problem, missing)
		}
	})
}

// TestVerifyScansAStoreOnce guards I1: its time must not grow with the number of ranges.
func TestVerifyScansAStoreOnce(t *testing.T) {
	simulateWith(t, 1, 0, slowRepair, func(t *testing.T, c *cluster) {
		n := c.nodes[0]
		c.fill(4 << 20)
		c.Split("large010", "large020", "large030")
		timed := func(run antientropy.Verification, replicas ...*storage.Replica) time.Duration {
			began := time.Now()
			for _, r := range replicas {
				if verdict := run.Verify(t.Context(), r.View().State().Desc); verdict.Problem != "" {
					t.Fatal(verdict)
				}
			}
			return time.Since(began)
		}
		must.Succeed(t, n.Parts().Engine.Flush(t.Context()))
		run, replicas := n.service().Verifier.Begin(), n.Parts().Engine.Replicas()
		if first, others := timed(run, replicas[0]), timed(run, replicas[1:]...); first < 2*time.Second || others > time.Second/2 {
			t.Errorf("the first range took %v, and the others %v", first, others)
		}
	})
}

// TestApplyDoesNotGuess guards A4. The others used a value and then compacted
// it, so the follower cannot know what the entry did without it.
func TestApplyDoesNotGuess(t *testing.T) {
	simulate(t, 100, func(t *testing.T, c *cluster) {
		_, follower, _ := c.roles()
		follower.Stop()
		follower.spoilValue(99)
		c.apply(clientv3.OpPut(keyName(99), "", clientv3.WithIgnoreValue()))
		c.compact()
		follower.Start()
		follower.awaitRepair("cannot apply")
		c.wantHealed(100)
	})
}
