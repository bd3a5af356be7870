package inprocess

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

// TestFullNodeStopsWritesUntilThereIsRoom has the one small node refuse writes that other nodes receive.
// Its keys are so small that their index, and deleting them, take more room than they do (K2).
func TestFullNodeStopsWritesUntilThereIsRoom(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.New(t, testcluster.Options{JournalBytes: smallJournal})
		c.Nodes[0].Start()
		c.Nodes[1].Start()
		startOnDiskOf(t, c.Nodes[2], 40<<20)
		c.WaitReady()
		client, ctx := c.Client(c.Nodes[0]), t.Context()
		var err error
		for i := 0; err == nil && i < 1000; i++ {
			var puts []clientv3.Op
			for j := range 128 {
				puts = append(puts, clientv3.OpPut(fmt.Sprint("k", i, "/", j), ""))
			}
			_, err = client.Txn(ctx).Then(puts...).Commit()
			time.Sleep(10 * time.Millisecond)
		}
		if !errors.Is(err, rpctypes.ErrNoSpace) {
			t.Fatalf("got %v, want %v", err, rpctypes.ErrNoSpace)
		}
		alarms, err := client.AlarmList(ctx)
		if must.Succeed(t, err); len(alarms.Alarms) != 1 || alarms.Alarms[0].MemberID != uint64(c.Nodes[2].ID()) {
			t.Fatalf("alarms: %v", alarms.Alarms)
		}

		_, err = client.Get(ctx, "k0")
		must.Succeed(t, err)
		before := c.Nodes[2].Parts().Engine.Usage()
		deleted, err := client.Delete(ctx, "k", clientv3.WithPrefix())
		must.Succeed(t, err)
		time.Sleep(time.Second)
		after := c.Nodes[2].Parts().Engine.Usage()
		if took := after.InUse + after.DirtyPages - before.InUse - before.DirtyPages; took > before.Tombstones {
			t.Errorf("deleting %d keys took %d bytes, and %d were kept for it", deleted.Deleted, took, before.Tombstones)
		}
		// A compaction keeps the tombstones of its own revision.
		_, err = client.Compact(ctx, deleted.Header.Revision)
		must.Succeed(t, err)
		must.Eventually(t, func() error {
			_, err := client.Put(ctx, "again", "v")
			return err
		})
	})
}
