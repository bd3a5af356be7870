package cluster_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/flotilla-kv/flotilla/integration/cluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

// TestFaultsReachTheNodes checks that each fault the harness offers really takes the leader away.
func TestFaultsReachTheNodes(t *testing.T) {
	c := cluster.Start(t, cluster.Options{Proxy: true})
	faults := []struct {
		name       string
		make, undo func(*cluster.Node)
	}{
		{"kill", (*cluster.Node).Kill, (*cluster.Node).Start},
		{"pause", (*cluster.Node).Pause, (*cluster.Node).Resume},
		{"isolate", (*cluster.Node).Isolate, (*cluster.Node).Reconnect},
	}
	for _, fault := range faults {
		old := c.Leader()
		fault.make(old)
		client := c.Client(c.Leader())
		cluster.Eventually(t, "a write after "+fault.name, func(ctx context.Context) error {
			_, err := client.Put(ctx, "fault", fault.name)
			return err
		})
		before := old.PeerBytes()
		fault.undo(old)
		c.WaitReady()
		if old.PeerBytes() == before {
			t.Errorf("%s: %s caught up without peer traffic", fault.name, old.Name)
		}
	}

	added := c.AddNode()
	out, err := cluster.Run(cluster.Etcdctl(t), "--endpoints", added.ClientAddr, "get", "fault")
	if got, want := fmt.Sprint(strings.Fields(out)), "[fault isolate]"; err != nil || got != want {
		t.Errorf("the added node returned %s, %v; want %s", got, err, want)
	}
	if cpu, memory := added.CPU(), must.Get(cluster.AnonymousMiB(added.PID())); cpu <= 0 || memory <= 0 {
		t.Errorf("measured %v of CPU and %v MiB", cpu, memory)
	}
}
