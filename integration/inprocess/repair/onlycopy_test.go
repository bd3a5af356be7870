package repair_test

import (
	"fmt"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/wire"
)

// TestDeadVoterKeepsTheOnlyCopy guards K1. The damage is found before the move, or by the move's own pull.
func TestDeadVoterKeepsTheOnlyCopy(t *testing.T) {
	for _, known := range []bool{true, false} {
		t.Run(fmt.Sprint("known ", known), func(t *testing.T) {
			simulate(t, 10, func(t *testing.T, c *cluster) {
				leader, follower, dead := c.roles()
				c.AddNode()
				dead.Stop()
				leader.spoilValue(5)
				follower.spoilValue(5)
				if known {
					leader.wantUnreadable(5)
				}
				time.Sleep(deadAfter + 30*time.Second)
				leader.wantUnreadable(5)
				dead.Start()
				leader.wantValue(keyName(5), valueOf(5))
			})
		})
	}
}

func TestDeadVoterIsReplacedOnceLostKeysAre(t *testing.T) {
	simulate(t, 10, func(t *testing.T, c *cluster) {
		leader, follower, dead := c.roles()
		store := dead.ID()
		c.AddNode()
		dead.Stop()
		leader.spoilValue(5)
		follower.spoilValue(5)
		leader.wantUnreadable(5)
		time.Sleep(deadAfter)
		must.Get(leader.client.Txn(t.Context()).Then(clientv3.OpDelete(keyName(5))).Commit())
		must.Await(t, "the dead voter to go", func() bool { return leader.Replica(wire.FirstRange).Status().Desc.On(store) == nil })
	})
}
