package repair_test

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// TestAcceptingMissingRecordsTellsWatchers guards K1. The write that is only in the log must keep its revision.
func TestAcceptingMissingRecordsTellsWatchers(t *testing.T) {
	for _, test := range []struct {
		nodes int
		split string
	}{{1, ""}, {3, ""}, {1, "a"}, {1, "x"}, {3, "x"}} {
		t.Run(fmt.Sprint(test), func(t *testing.T) {
			simulateNodes(t, test.nodes, 10, func(t *testing.T, c *cluster) {
				n, ctx := c.nodes[0], t.Context()
				if test.split != "" {
					must.Succeed(t, n.Parts().Keyspace.Split(ctx, []byte(test.split), true))
				}
				time.Sleep(5 * time.Second)
				logged := must.Get(n.client.Put(ctx, "logged", "x")).Header.Revision
				c.crash()
				c.each(func(n *node) { n.spoilRows(indexCounters); n.spoilRecord(4); n.spoilRecord(5) })
				c.each((*node).Start)
				must.Await(t, "the alarm", n.service().Alarmed)
				must.Succeed(t, n.recover(func(plan *wire.RecoveryPlan) {
					if !plan.SkipRevisions || plan.Ranges[0].GetMissingRecords() != 2 {
						t.Errorf("plan = %v, want 2 missing records and a skip", plan)
					}
				}))
				c.wantServing()
				got := must.Get(n.client.Get(ctx, "logged"))
				if got.Kvs[0].ModRevision != logged || got.Header.Revision/statemachine.RevisionJump != 1 {
					t.Errorf("got %v, want the write at revision %d, and one jump", got, logged)
				}
				if reply := <-n.client.Watch(ctx, keyName(4), clientv3.WithRev(logged+1)); !errors.Is(reply.Err(), rpctypes.ErrCompacted) {
					t.Errorf("a watcher that resumes gets %v", reply)
				}
				must.Get(n.client.Put(ctx, "next", "x"))
				c.wantHealed(4)
			})
		})
	}
}
