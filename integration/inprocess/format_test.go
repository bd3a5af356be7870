package inprocess

import (
	"archive/zip"
	"bytes"
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

// A released format's directory is never written again. A new format gets a file of its own.
const formatFixture = "testdata/format-1.zip"

var writeFixture = flag.Bool("write-fixture", false, "write "+formatFixture+" with today's code")

// TestStoredDirectoryOpensWhole reads back a directory that lost power with two
// ranges, history, a compaction, a lease, a user, and a write that is only in the journal.
func TestStoredDirectoryOpensWhole(t *testing.T) {
	if *writeFixture {
		testcluster.Simulate(t, writeFormatFixture)
	}
	testcluster.Simulate(t, func(t *testing.T) {
		archive, err := zip.OpenReader(formatFixture)
		must.Succeed(t, err)
		defer archive.Close()
		c := testcluster.New(t, testcluster.Options{Nodes: 1})
		must.Succeed(t, os.CopyFS(c.Nodes[0].Config.DataDir, archive))
		c.Nodes[0].Start()
		c.WaitReady()
		client, ctx := rootClient(c), t.Context()

		for revision, want := range map[int64]string{
			3: "a=2 2/3/2 0",
			4: "a=2 2/3/2 0, gone=x 4/4/1 0",
			0: "a=2 2/3/2 0, leased=l 6/6/1 7, z=last 8/9/2 0",
		} {
			resp, err := client.Get(ctx, "", clientv3.WithFromKey(), clientv3.WithRev(revision))
			must.Succeed(t, err)
			var got []string
			for _, kv := range resp.Kvs {
				got = append(got, fmt.Sprintf("%s=%s %d/%d/%d %d", kv.Key, kv.Value, kv.CreateRevision, kv.ModRevision, kv.Version, kv.Lease))
			}
			if strings.Join(got, ", ") != want {
				t.Errorf("at revision %d: got %q, want %q", revision, got, want)
			}
		}
		if _, err := client.Get(ctx, "a", clientv3.WithRev(2)); err == nil {
			t.Error("a compacted revision can be read")
		}
		lease, err := client.TimeToLive(ctx, 7, clientv3.WithAttachedKeys())
		if must.Succeed(t, err); lease.GrantedTTL != 3600 || len(lease.Keys) != 1 {
			t.Errorf("lease: %+v", lease)
		}
		if _, err := c.Client().Get(ctx, "a"); err == nil {
			t.Error("auth is off")
		}
		if ranges := c.Nodes[0].Parts().RaftStore.Replicas(); len(ranges) != 2 {
			t.Errorf("%d ranges, want 2", len(ranges))
		}
	})
}

func rootClient(c *testcluster.Cluster) *clientv3.Client {
	cfg := c.ClientConfig()
	cfg.Username, cfg.Password = "root", "fixture"
	return c.Connect(cfg)
}

func writeFormatFixture(t *testing.T) {
	c := testcluster.Start(t, testcluster.Options{Nodes: 1})
	n, client, ctx := c.Nodes[0], c.Client(), t.Context()
	must.Get(client.Put(ctx, "a", "1"))
	must.Get(client.Put(ctx, "a", "2"))
	must.Get(client.Put(ctx, "gone", "x"))
	must.Get(client.Delete(ctx, "gone"))
	must.Get(clientv3.RetryLeaseClient(client).LeaseGrant(ctx, &pb.LeaseGrantRequest{ID: 7, TTL: 3600}))
	must.Get(client.Put(ctx, "leased", "l", clientv3.WithLease(7)))
	must.Get(client.Compact(ctx, 3, clientv3.WithCompactPhysical()))
	must.Succeed(t, n.Parts().Keyspace.Split(ctx, []byte("m"), true))
	must.Get(client.Put(ctx, "z", "first"))
	must.Get(client.UserAdd(ctx, "root", "fixture"))
	must.Get(client.UserGrantRole(ctx, "root", "root"))
	must.Get(client.AuthEnable(ctx))
	time.Sleep(time.Second)
	must.Get(rootClient(c).Put(ctx, "z", "last"))
	n.Crash()

	var data bytes.Buffer
	archive := zip.NewWriter(&data)
	must.Succeed(t, archive.AddFS(os.DirFS(n.Config.DataDir)))
	must.Succeed(t, archive.Close())
	must.Succeed(t, os.WriteFile(formatFixture, data.Bytes(), 0o644))
}
