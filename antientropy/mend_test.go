package antientropy_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/antientropy/mst"
	"github.com/flotilla-kv/flotilla/internal/testcluster"
)

// TestReadsMendDamagedRecords guards A4: no replica is whole, and no read notices.
func TestReadsMendDamagedRecords(t *testing.T) {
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
			if report := n.service().Report(); report.MendedRecords != 2 || report.ReplacedReplicas != 0 {
				t.Errorf("report = %v, want two mended records", report)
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
		testcluster.Await(t, "the scrub", func() bool { return follower.holds(0) && follower.holds(2500) && follower.holds(4999) })
	})
}

func TestVerifyMendsAndCounts(t *testing.T) {
	simulate(t, 5000, func(t *testing.T, c *cluster) {
		leader, follower, other := c.roles()
		follower.spoilValue(3)
		verdict := other.verify()
		if verdict.Problem != "" || len(verdict.Replicas) != 3 {
			t.Fatalf("verdict = %v", verdict)
		}
		for _, r := range verdict.Replicas {
			if r.Records < 5000 || (r.Mended == 1) != (r.StoreId == uint64(follower.ID())) {
				t.Errorf("verdict = %v, want 5000 records, and one mended on store %d", r, follower.ID())
			}
		}
		missing := other.ID().String()
		other.Stop()
		if problem := leader.verify().Problem; !strings.Contains(problem, missing) {
			t.Errorf("problem = %q, want it to name the missing store %v", problem, missing)
		}
	})
}

// TestValueIsLostOnlyWhenEveryVoterLacksIt guards A4.
func TestValueIsLostOnlyWhenEveryVoterLacksIt(t *testing.T) {
	simulate(t, 100, func(t *testing.T, c *cluster) {
		leader, follower, other := c.roles()
		other.Stop()
		c.each(func(n *node) { n.spoilValue(99) })
		leader.spoilValue(5)
		follower.spoilValue(5)

		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
		defer cancel()
		if _, err := leader.get(ctx, keyName(5)); !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("error = %v, want the read to wait for the third voter", err)
		}
		other.Start()
		if got, err := leader.get(t.Context(), keyName(5)); err != nil || got != valueOf(5) {
			t.Fatalf("value = %q, %v", got, err)
		}

		if _, err := follower.get(t.Context(), keyName(99)); err == nil || !strings.Contains(err.Error(), keyName(99)) {
			t.Fatalf("error = %v, want one that names the key", err)
		}
		c.each(func(n *node) {
			testcluster.Await(t, "the key to be marked lost", func() bool { return n.view().Tree().Get(treeKey(keyName(99))).Latest().Kind == mst.Lost })
			if report := n.service().Report(); report.LostKeyCount != 1 || string(report.LostKeys[0]) != keyName(99) {
				t.Errorf("report = %v, want it to name %s", report, keyName(99))
			}
		})
		if leader.verify().Problem == "" {
			t.Error("verify passes with a lost value")
		}
		c.apply(clientv3.OpPut(keyName(99), valueOf(99)))
		c.wantHealed(100)
		if report := leader.service().Report(); report.LostKeyCount != 0 {
			t.Errorf("report = %v after the key was replaced", report)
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
