package inprocess

import (
	"archive/zip"
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage/storagetest"
)

// TestStoredDirectoryOpensWhole reads back a directory that lost power with two
// ranges, history, a compaction, a lease, a user, and a write that is only in the journal.
func TestStoredDirectoryOpensWhole(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		archive, err := zip.OpenReader("testdata/format-1.zip")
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

// releasedStores has a lone node's directory for each of storeKinds, and what that node answered.
// A released format's file is never written again. A new format gets a file of its own.
const releasedStores = "testdata/format-1-stores.zip"

var (
	storeKinds  = []string{"whole-stopped", "whole-crashed", "split-stopped", "split-crashed"}
	writeStores = flag.String("write-stores", "", "write a `file` like "+releasedStores+" with today's code")
)

// TestMigrationSurvivesAPowerCutAtEveryStep starts on what the released code wrote, and compares every answer with that code's.
func TestMigrationSurvivesAPowerCutAtEveryStep(t *testing.T) {
	archive := must.Get(zip.OpenReader(releasedStores))
	defer archive.Close()
	for _, kind := range storeKinds {
		want := string(must.Get(fs.ReadFile(archive, kind+".txt")))
		for steps, done := 0, false; !done && !t.Failed(); steps++ {
			t.Run(fmt.Sprint(kind, " after ", steps), func(t *testing.T) {
				testcluster.Simulate(t, func(t *testing.T) {
					c := testcluster.New(t, testcluster.Options{Nodes: 1})
					n, disk := c.Nodes[0], &storagetest.Disk{Tear: rand.New(rand.NewPCG(1, uint64(steps)))}
					must.Succeed(t, os.CopyFS(n.Config.DataDir, must.Get(fs.Sub(archive, kind))))
					disk.CutPowerAfter(steps)
					if err := n.StartOn(disk); err == nil {
						time.Sleep(300 * time.Millisecond) // The index is stored after the start.
					} else if !disk.Failed() {
						t.Fatal(err)
					}
					n.Crash()
					places := must.Get(storagetest.FindPlaces(n.Config.DataDir))
					if len(places["counters"]) > 0 && storedFormat(n.Config.DataDir, places) != 2 {
						t.Error("the released code would open a directory that has an index")
					}
					if done = disk.Steps() <= steps; done && len(places["index page"]) == 0 {
						t.Error("the steps that store the index were not reached")
					}
					n.Start()
					n.WaitReady()
					client := rootClient(c)
					if got := describeStore(t, c, client); got != want {
						t.Errorf("the node answers\n%s\nand the released one answered\n%s", got, want)
					}
					if built := c.Logged("built the index"); !built || c.Logged("level=ERROR") {
						t.Errorf("the log has an error, or does not tell of the migration (%v)", built)
					}
					must.Get(client.Revoke(t.Context(), 7))
					if left := must.Get(client.Get(t.Context(), "", clientv3.WithFromKey())); slices.ContainsFunc(left.Kvs, isLeased) {
						t.Error("a key outlives its lease")
					}
				})
			})
		}
	}
}

func isLeased(kv *mvccpb.KeyValue) bool { return kv.Lease != 0 }

func storedFormat(dir string, places storagetest.Places) uint64 {
	return binary.LittleEndian.Uint64(must.Get(os.ReadFile(filepath.Join(dir, "store.db")))[places["format"][0].End-8:])
}

// describeStore reads everything at every seventh revision back from the newest, and the leases and users.
func describeStore(t *testing.T, c *testcluster.Cluster, client *clientv3.Client) string {
	var text strings.Builder
	ctx := t.Context()
	for revision := must.Get(client.Get(ctx, "z-last")).Kvs[0].ModRevision; revision > 0; revision -= 7 {
		resp, err := client.Get(ctx, "", clientv3.WithFromKey(), clientv3.WithRev(revision))
		if err != nil {
			fmt.Fprintf(&text, "at %d: %v\n", revision, err)
			break
		}
		sum := sha256.New()
		for _, kv := range resp.Kvs {
			fmt.Fprintf(sum, "%q %q %d %d %d %d\n", kv.Key, kv.Value, kv.CreateRevision, kv.ModRevision, kv.Version, kv.Lease)
		}
		fmt.Fprintf(&text, "at %d: %d keys, %.8x\n", revision, resp.Count, sum.Sum(nil))
	}
	lease := must.Get(client.TimeToLive(ctx, 7, clientv3.WithAttachedKeys()))
	slices.SortFunc(lease.Keys, bytes.Compare)
	fmt.Fprintf(&text, "a lease of %d s with %q\n", lease.GrantedTTL, lease.Keys)
	fmt.Fprintf(&text, "users %q, %d ranges\n", must.Get(client.UserList(ctx)).Users, len(c.Nodes[0].Parts().RaftStore.Replicas()))
	return text.String()
}

// TestFixtureStoresSurviveARestart keeps the code that writes such files working, for the next release.
func TestFixtureStoresSurviveARestart(t *testing.T) {
	dir := t.TempDir()
	for _, kind := range storeKinds {
		testcluster.Simulate(t, func(t *testing.T) {
			c := testcluster.Start(t, testcluster.Options{Nodes: 1, JournalBytes: 256 << 10})
			n := c.Nodes[0]
			fillStore(t, c, strings.HasPrefix(kind, "split"))
			answers := describeStore(t, c, rootClient(c))
			if strings.HasSuffix(kind, "crashed") {
				n.Crash()
			}
			n.Stop()
			must.Succeed(t, os.CopyFS(filepath.Join(dir, kind), os.DirFS(n.Config.DataDir)))
			must.Succeed(t, os.WriteFile(filepath.Join(dir, kind+".txt"), []byte(answers), 0o600))
			n.Start()
			if n.WaitReady(); describeStore(t, c, rootClient(c)) != answers {
				t.Errorf("%s has changed", kind)
			}
		})
	}
	if *writeStores != "" {
		var data bytes.Buffer
		archive := zip.NewWriter(&data)
		must.Succeed(t, errors.Join(archive.AddFS(os.DirFS(dir)), archive.Close()))
		must.Succeed(t, os.WriteFile(*writeStores, data.Bytes(), 0o644))
	}
}

// fillStore leaves many keys, a long history, removed records both purged and not, a lease, a user, and writes that are only in the journal.
func fillStore(t *testing.T, c *testcluster.Cluster, split bool) {
	client, ctx := c.Client(), t.Context()
	must.Get(clientv3.RetryLeaseClient(client).LeaseGrant(ctx, &pb.LeaseGrantRequest{ID: 7, TTL: 3600}))
	for round := range 3 {
		for _, prefix := range []string{"b", "l", "m", "y"} {
			var puts []clientv3.Op
			for i := range 128 {
				puts = append(puts, clientv3.OpPut(fmt.Sprint(prefix, i*(round+1)), fmt.Sprint("round ", round)))
			}
			must.Get(client.Txn(ctx).Then(puts...).Commit())
			must.Get(client.Put(ctx, fmt.Sprint(prefix, round), "leased", clientv3.WithLease(7)))
			must.Get(client.Delete(ctx, fmt.Sprint(prefix, 5+round), clientv3.WithPrefix()))
		}
		var revisions []int64
		for i := range 40 {
			revisions = append(revisions, must.Get(client.Put(ctx, "hot", fmt.Sprint(i))).Header.Revision)
		}
		if split && round == 0 {
			must.Succeed(t, c.Nodes[0].Parts().Keyspace.Split(ctx, []byte("m"), true))
		}
		time.Sleep(5 * time.Second)
		must.Get(client.Compact(ctx, revisions[0]-8, clientv3.WithCompactPhysical()))
	}
	must.Get(client.UserAdd(ctx, "root", "fixture"))
	must.Get(client.UserGrantRole(ctx, "root", "root"))
	must.Get(client.AuthEnable(ctx))
	time.Sleep(time.Second)
	must.Get(rootClient(c).Delete(ctx, "b0"))
	must.Get(rootClient(c).Put(ctx, "z-last", "last"))
}
