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
func TestFullNodeStopsWritesUntilThereIsRoom(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.New(t, testcluster.Options{})
		c.Nodes[2].Memory = 64 << 10
		for _, n := range c.Nodes {
			n.Start()
		}
		c.WaitReady()
		client, ctx := c.Client(c.Nodes[0]), t.Context()
		var err error
		for i := 0; err == nil && i < 1000; i++ {
			_, err = client.Put(ctx, fmt.Sprint("k", i), "v")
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
		deleted, err := client.Delete(ctx, "k", clientv3.WithPrefix())
		must.Succeed(t, err)
		// A compaction keeps the tombstones of its own revision.
		_, err = client.Compact(ctx, deleted.Header.Revision)
		must.Succeed(t, err)
		must.Eventually(t, func() error {
			_, err := client.Put(ctx, "again", "v")
			return err
		})
	})
}
