//go:build root

package resilience

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/cluster"
)

// TestFullFilesystem fills each node's own filesystem, first with another program's file and then with keys.
func TestFullFilesystem(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	mounts := []string{t.TempDir(), t.TempDir(), t.TempDir()}
	for _, dir := range mounts {
		check(syscall.Mount("tmpfs", dir, "tmpfs", 0, "size=256m"))
		t.Cleanup(func() { check(syscall.Unmount(dir, 0)) })
	}
	c := cluster.New(t, cluster.Options{System: cluster.Flotilla})
	for i, n := range c.Nodes {
		n.Config["data_dir"] = filepath.Join(mounts[i], "data")
	}
	c.Start()
	c.WaitReady()
	client, ctx, value := c.Client(), t.Context(), strings.Repeat("v", 16<<10)

	wantPut := func(want error) {
		t.Helper()
		cluster.Eventually(t, fmt.Sprint("a put to end with ", want), func(ctx context.Context) error {
			if _, err := client.Put(ctx, "probe", "v"); !errors.Is(err, want) {
				return fmt.Errorf("it ended with %w", err)
			}
			return nil
		})
	}
	readDeleteAndCompact := func(prefix string) {
		t.Helper()
		got, err := client.Get(ctx, prefix, clientv3.WithPrefix(), clientv3.WithLimit(1))
		if check(err); len(got.Kvs) != 1 || string(got.Kvs[0].Value) != value {
			t.Fatalf("%d keys under %s, or a wrong value", got.Count, prefix)
		}
		deleted, err := client.Delete(ctx, prefix, clientv3.WithPrefix())
		check(err)
		_, err = client.Compact(ctx, deleted.Header.Revision)
		check(err)
	}

	_, err := client.Put(ctx, "first", value)
	check(err)
	for _, dir := range mounts {
		if err := os.WriteFile(filepath.Join(dir, "filler"), make([]byte, 256<<20), 0o600); !errors.Is(err, syscall.ENOSPC) {
			t.Fatalf("filling the filesystem: %v", err)
		}
	}
	wantPut(rpctypes.ErrNoSpace)
	readDeleteAndCompact("first")
	for _, dir := range mounts {
		check(os.Remove(filepath.Join(dir, "filler")))
	}

	// Every other key goes, so that freeing the space rewrites every page.
	keys := 0
	fill := func(ctx context.Context, upTo int) error {
		for ; keys < upTo; keys++ {
			if _, err := client.Put(ctx, fmt.Sprintf("%d/%d", keys%2, keys), value); err != nil {
				return err
			}
		}
		return nil
	}
	// The nodes hear at different moments that the others have room again.
	cluster.Eventually(t, "room for 64 MiB", func(ctx context.Context) error { return fill(ctx, 4096) })
	err = fill(ctx, 100_000)
	if !errors.Is(err, rpctypes.ErrNoSpace) {
		t.Fatalf("got %v, want %v", err, rpctypes.ErrNoSpace)
	}
	readDeleteAndCompact("0/")
	wantPut(nil)
	waitUntilVerified(t, c)
}
