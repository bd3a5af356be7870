package inprocess

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/wire"
)

// TestStoreFromItsTimeAloneDoesNotVote puts back a store.db that was copied before any other node had
// joined. It is rebuilt as a lone node's, and its peers must still see that it has forgotten them (A8).
func TestStoreFromItsTimeAloneDoesNotVote(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{Nodes: 1})
		victim, others := c.Nodes[0], []*testcluster.Node{c.NewNode(), c.NewNode()}
		victim.Stop()
		victim.Config.Cluster.Seeds = []string{victim.Config.Peer.Listen, others[0].Config.Peer.Listen, others[1].Config.Peer.Listen}
		victim.Start()
		victim.WaitReady()
		old, path := victim.ID(), filepath.Join(victim.Config.DataDir, "store.db")
		victim.Parts().Engine.RequestCheckpoint()
		time.Sleep(time.Second)
		copied := must.Get(os.ReadFile(path))
		for _, n := range others {
			n.Start()
			n.WaitReady()
		}
		waitWhole(t, c)
		lagging, ahead := others[0], others[1]
		c.WaitReplicated()
		time.Sleep(time.Second)
		lagging.Isolate()
		l := startLedger(t, c.Client(victim), 1)
		l.advance(20)
		l.stop()
		ahead.Crash()

		victim.Stop()
		must.Succeed(t, os.RemoveAll(victim.Config.DataDir))
		must.Succeed(t, os.Mkdir(victim.Config.DataDir, 0o700))
		must.Succeed(t, os.WriteFile(path, copied, 0o600))
		victim.Start()
		lagging.Reconnect()
		time.Sleep(20 * time.Second)
		if lagging.Replica(wire.FirstRange).Leadership().Leader != 0 {
			t.Error("the cluster went on without the only node that has the writes")
		}
		ahead.Start()
		waitNewStore(t, victim, old)
		l.audit(c.Client(ahead))
	})
}
