package backup_test

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/backup"
	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/wire"
)

// Scenario 18. The reader is served by a node that lacks ranges. While it
// pauses, all that it is to get is overwritten, compacted away, split and moved.
func TestSlowReaderStallsNothingAndLosesNothing(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		const keys, padding = 600, 16 << 10
		c := testcluster.Start(t, testcluster.Options{})
		client := c.Client()
		fill(t, client, keys, 0, 0)
		compacted := fill(t, client, keys, 0, 1)
		c.Split(key(300))
		must.Get(client.Compact(t.Context(), compacted))
		must.Get(client.Delete(t.Context(), key(290), clientv3.WithRange(key(310))))
		fill(t, client, keys-10, padding, 2)
		oldest, newest := keysAt(t, client, compacted), keysAt(t, client, 0)

		late := c.AddNode()
		d := must.Get(begin(t, c, late))
		must.Get(client.Compact(t.Context(), fill(t, client, keys, 0, 3), clientv3.WithCompactPhysical()))
		c.Split(key(100), key(400))
		if desc := must.Get(c.Leader(wire.FirstRange).Replica(wire.FirstRange).State()).Desc(); desc.On(late.ID()) == nil {
			// The first replica is the one being read.
			must.Succeed(t, late.Parts().Controller.Move(t.Context(), &wire.ReplicaMove{RangeId: 1, FromStore: desc.Replicas[0].StoreId, ToStore: uint64(late.ID())}))
		}
		for round := range 10 { // long enough for removed records to leave the disk
			time.Sleep(3 * time.Second)
			fill(t, client, 1, 0, round)
		}
		if c.Logged("sent a snapshot") {
			t.Fatal("the snapshot fitted into buffers, so the test shows nothing")
		}
		must.Succeed(t, d.finish())

		copied := restored(t, d.data, testcluster.Options{Nodes: 1}, backup.RestoreOptions{}).Client()
		wantSame(t, keysAt(t, copied, compacted), oldest)
		wantSame(t, keysAt(t, copied, 0), newest)
		if _, err := copied.Get(t.Context(), key(0), clientv3.WithRev(compacted-1)); err == nil {
			t.Error("the compaction point is lost")
		}
	})
}

// R2: a snapshot is one revision of all ranges, and holds every write acknowledged before it.
func TestSnapshotIsOneRevision(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{Nodes: 5})
		client := c.Client()
		ctx, stop := context.WithCancel(t.Context())
		var writers sync.WaitGroup
		defer writers.Wait()
		defer stop()
		for w := range 4 {
			writers.Go(func() {
				for i := 0; ctx.Err() == nil; i++ {
					ops := []clientv3.Op{clientv3.OpPut(key(i%40), fmt.Sprint(w, i)), clientv3.OpDelete(key((i + 17) % 40))}
					_, _ = client.Txn(ctx).Then(ops[:1+w%2]...).Commit() // Whatever happens is compared below.
					time.Sleep(5 * time.Millisecond)
				}
			})
		}
		var splitting errgroup.Group
		for round := range 10 {
			time.Sleep(30 * time.Millisecond)
			acknowledged := must.Get(client.Put(ctx, "round", fmt.Sprint(round))).Header.Revision
			d := must.Get(save(t, c, c.Nodes[round%5]))
			keys, rest := d.contents()
			if rest.Revision != d.revision || rest.Revision < acknowledged {
				t.Fatalf("revision %d, announced as %d, after a write at %d", rest.Revision, d.revision, acknowledged)
			}
			wantSame(t, keys, keysAt(t, client, d.revision))
			must.Get(client.Compact(ctx, d.revision))
			if round >= 2 {
				// Each split races with the next snapshot, and ends before the one after.
				must.Succeed(t, splitting.Wait())
				splitting.Go(func() error { return c.Nodes[0].Parts().Keyspace.Split(ctx, []byte(key(round*4)), true) })
			}
		}
		must.Succeed(t, splitting.Wait())
	})
}

func TestStalledReadersAreLimitedAndDropped(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{Nodes: 1})
		fill(t, c.Client(), 200, 16<<10, 0)
		var stalled *download
		for range backup.MaxSaves {
			stalled = must.Get(begin(t, c, c.Nodes[0]))
		}
		if _, err := begin(t, c, c.Nodes[0]); status.Code(err) != codes.ResourceExhausted {
			t.Fatalf("one snapshot too many: got %v", err)
		}
		time.Sleep(backup.StallLimit + time.Second)
		must.Get(save(t, c, c.Nodes[0]))
		if err := stalled.finish(); status.Code(err) != codes.DeadlineExceeded {
			t.Fatalf("a stalled reader got %v", err)
		}
	})
}

// spoil overwrites a value in a node's file.
func spoil(t *testing.T, n *testcluster.Node, value string) {
	path := filepath.Join(n.Config.DataDir, "store.db")
	must.Eventually(t, func() error {
		if must.Succeed(t, n.Parts().Engine.Flush(t.Context())); !bytes.Contains(must.Get(os.ReadFile(path)), []byte(value)) {
			return fmt.Errorf("%s lacks %q", path, value)
		}
		return nil
	})
	data, file := must.Get(os.ReadFile(path)), must.Get(os.OpenFile(path, os.O_WRONLY, 0))
	defer file.Close()
	for at := range data {
		if bytes.HasPrefix(data[at:], []byte(value)) {
			must.Get(file.WriteAt([]byte("rot"), int64(at)))
		}
	}
}

// A4, S5: damage never gets into a snapshot.
func TestDamageIsMendedOrNamed(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{})
		client := c.Client()
		fill(t, client, 20, 0, 0)
		want := keysAt(t, client, 0)
		spoil(t, c.Nodes[0], string(want[7].Value))
		got, _ := must.Get(save(t, c, c.Nodes[0])).contents()
		wantSame(t, got, want)

		for _, n := range c.Nodes {
			spoil(t, n, string(want[9].Value))
		}
		for _, n := range []*testcluster.Node{c.Nodes[0], c.AddNode()} {
			if _, err := save(t, c, n); status.Code(err) != codes.DataLoss || !strings.Contains(err.Error(), key(9)) {
				t.Fatalf("got %v", err)
			}
		}
		must.Get(client.Compact(t.Context(), must.Get(client.Delete(t.Context(), key(9))).Header.Revision))
		got, _ = must.Get(save(t, c, c.Nodes[0])).contents()
		wantSame(t, got, slices.Delete(want, 9, 10))
	})
}
