package inprocess

import (
	"fmt"
	"testing"

	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

// TestAnyTwoOfFiveMayFail guards K7. It stops nodes from the moment that the cluster opens.
func TestAnyTwoOfFiveMayFail(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{Nodes: 5})
		for i, a := range c.Nodes {
			for _, b := range c.Nodes[:i] {
				a.Crash()
				b.Crash()
				mustPut(t, c.Client(), "k")
				a.Start()
				b.Start()
				waitVerdict(t, c.Nodes[0], "serving 2")
			}
		}
	})
}

// TestReplicaCountFollowsTheMembers guards K7.
func TestReplicaCountFollowsTheMembers(t *testing.T) {
	for set, margins := range map[int][]int{0: {1, 2, 1}, 3: {1, 1, 1}} {
		testcluster.Simulate(t, func(t *testing.T) {
			c := testcluster.Start(t, testcluster.Options{Configure: func(cfg *config.Config) { cfg.Ranges.Replicas = set }})
			n := c.Nodes[0]
			must.Succeed(t, n.Parts().Keyspace.Split(t.Context(), []byte("m"), true))
			c.AddNode()
			waitVerdict(t, n, fmt.Sprint("serving ", margins[0]))
			fifth := c.AddNode()
			waitVerdict(t, n, fmt.Sprint("serving ", margins[1]))

			// The count is in range 1, so it outlasts a restart at which a member is missing.
			c.WaitSettled()
			id := fifth.ID()
			for _, n := range c.Nodes {
				n.Stop()
			}
			for _, n := range c.Nodes[:4] {
				n.Start()
			}
			c.WaitReady()
			if got, want := statusOf(t, c.Client(n)).Settings["ranges.replicas"], fmt.Sprint(2*margins[1]+1); got != want {
				t.Fatalf("after a restart the count is %s, want %s", got, want)
			}
			must.Get(c.Client(n).MemberRemove(t.Context(), uint64(id)))
			waitVerdict(t, n, fmt.Sprint("serving ", margins[2]))
		})
	}
}

// TestSplitSizeAppliesOnlyAfterASplit guards K8.
func TestSplitSizeAppliesOnlyAfterASplit(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{Nodes: 4})
		for _, want := range []string{"none", "512 MiB"} {
			if got := statusOf(t, c.Client()).Settings["ranges.split_size"]; got != want {
				t.Errorf("got %q, want %q", got, want)
			}
			c.Split("m")
			c.WaitReplicated()
		}
	})
}
