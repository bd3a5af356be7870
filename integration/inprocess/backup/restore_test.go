package backup_test

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"

	"github.com/flotilla-kv/flotilla/backup"
	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/boltfile"
)

// Scenario 19.
func TestBumpCancelsWatchesFromNewerRevisions(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		old := testcluster.Start(t, testcluster.Options{Nodes: 1})
		fill(t, old.Client(), 10, 0, 0)
		d, want := must.Get(save(t, old, old.Nodes[0])), keysAt(t, old.Client(), 0)
		seen := fill(t, old.Client(), 200, 0, 1)

		client := restored(t, d.data, testcluster.Options{}, backup.RestoreOptions{Bump: 1000}).Client()
		if reply := must.Get(watch(t, client, seen+1).Recv()); !reply.Canceled || reply.CompactRevision != d.revision+1000 {
			t.Fatalf("got %v", reply)
		}
		wantSame(t, keysAt(t, client, 0), want)
		if got := must.Get(client.Put(t.Context(), "new", "")).Header.Revision; got != d.revision+1001 {
			t.Fatalf("the first write has revision %d", got)
		}
	})
}

func TestRestoredClusterIsNewAndLivesOn(t *testing.T) {
	testcluster.Simulate(t, func(t *testing.T) {
		old := testcluster.Start(t, testcluster.Options{Nodes: 1})
		client, ctx := old.Client(), t.Context()
		fill(t, client, 400, 8<<10, 0)
		must.Get(client.Put(ctx, "leased", "", clientv3.WithLease(must.Get(client.Grant(ctx, 30)).ID)))
		must.Get(client.UserAdd(ctx, "root", "secret"))
		must.Get(client.UserGrantRole(ctx, "root", "root"))
		want, oldHeader := keysAt(t, client, 0), must.Get(client.AuthEnable(ctx)).Header
		withToken := metadata.AppendToOutgoingContext(ctx, rpctypes.TokenFieldNameGRPC, must.Get(client.Authenticate(ctx, "root", "secret")).Token)
		d := &download{stream: must.Get(pb.NewMaintenanceClient(client.ActiveConnection()).Snapshot(withToken, &pb.SnapshotRequest{}))}
		must.Succeed(t, d.finish())
		if _, err := save(t, old, old.Nodes[0]); !errors.Is(err, rpctypes.ErrGRPCUserEmpty) {
			t.Fatalf("a snapshot without a user: got %v", err)
		}

		c := restored(t, d.data, testcluster.Options{Configure: func(cfg *config.Config) { cfg.Ranges.SplitSize = 1 << 20 }}, backup.RestoreOptions{})
		_, err := pb.NewKVClient(c.Client().ActiveConnection()).Range(withToken, &pb.RangeRequest{Key: []byte("leased")})
		if !errors.Is(err, rpctypes.ErrGRPCInvalidAuthToken) {
			t.Fatalf("the old cluster's token: got %v", err)
		}
		login := c.ClientConfig()
		login.Username, login.Password = "root", "secret"
		root := c.Connect(login)
		wantSame(t, keysAt(t, root, 0), want)
		must.Eventually(t, func() error {
			if ranges := len(c.Nodes[0].Parts().Keyspace.RangeStarts()); ranges < 3 {
				return fmt.Errorf("%d ranges", ranges)
			}
			return nil
		})
		if list := must.Get(root.MemberList(ctx)); len(list.Members) != 3 || list.Header.ClusterId == oldHeader.ClusterId {
			t.Fatalf("got %v", list)
		}
		time.Sleep(35 * time.Second)
		wantSame(t, keysAt(t, root, 0), want[:len(want)-1])
	})
}

func TestRefusedRestoreChangesNothing(t *testing.T) {
	var good []byte
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{Nodes: 1})
		fill(t, c.Client(), 100, 4<<10, 0)
		good = must.Get(save(t, c, c.Nodes[0])).data
	})
	body := good[:len(good)-sha256.Size]
	flipped, holed := slices.Clone(good), slices.Clone(body)
	flipped[len(good)/2] ^= 1
	clear(holed[len(holed)/2 : len(holed)-4096])
	digest := sha256.Sum256(holed)

	parent := t.TempDir()
	dir := filepath.Join(parent, "new", "data")
	for name, file := range map[string][]byte{
		"empty": nil, "cut": good[:len(good)-4096], "no digest": body, "flipped": flipped, "damaged before its digest": append(holed, digest[:]...),
	} {
		if _, err := backup.Restore(t.Context(), fileOf(file), dir, backup.RestoreOptions{}); !errors.Is(err, boltfile.ErrDamaged) {
			t.Errorf("%s: got %v", name, err)
		}
	}
	for _, bump := range []int64{-1, 1 << 52, 1<<63 - 1} {
		if _, err := backup.Restore(t.Context(), fileOf(good), dir, backup.RestoreOptions{Bump: bump}); err == nil {
			t.Errorf("a bump of %d is accepted", bump)
		}
	}
	if left := must.Get(os.ReadDir(parent)); len(left) > 0 {
		t.Fatalf("%v is left behind", left)
	}

	must.Get(backup.Restore(t.Context(), fileOf(body), dir, backup.RestoreOptions{SkipDigest: true}))
	before := must.Get(os.ReadFile(filepath.Join(dir, "store.db")))
	if _, err := backup.Restore(t.Context(), fileOf(good), dir, backup.RestoreOptions{}); !errors.Is(err, storage.ErrNotEmpty) {
		t.Errorf("a used directory: got %v", err)
	}
	if !slices.Equal(must.Get(os.ReadFile(filepath.Join(dir, "store.db"))), before) {
		t.Error("a used directory was changed")
	}
}
