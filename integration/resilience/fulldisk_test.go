//go:build root

package resilience

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/cluster"
	"github.com/flotilla-kv/flotilla/integration/faults"
	"github.com/flotilla-kv/flotilla/internal/must"
)

// smallDisks is a cluster in which some nodes have a small filesystem each.
type smallDisks struct {
	*cluster.Cluster
	t      *testing.T
	mounts []string
	client *clientv3.Client
	value  string
	keys   atomic.Int64
}

// startSmall starts a cluster whose first nodes are on filesystems of the given sizes.
func startSmall(t *testing.T, nodes, valueBytes int, sizes ...string) *smallDisks {
	c := &smallDisks{t: t, value: strings.Repeat("v", valueBytes)}
	for _, size := range sizes {
		dir := t.TempDir()
		must.Succeed(t, syscall.Mount("tmpfs", dir, "tmpfs", 0, "size="+size))
		t.Cleanup(func() { must.Succeed(t, syscall.Unmount(dir, 0)) })
		c.mounts = append(c.mounts, dir)
	}
	c.Cluster = cluster.New(t, cluster.Options{System: cluster.Flotilla, Nodes: nodes})
	for i, dir := range c.mounts {
		c.Nodes[i].Config["data_dir"] = filepath.Join(dir, "data")
	}
	c.Start()
	c.WaitReady()
	c.client = c.Client()
	return c
}

// write has 64 writers put new keys until there are upTo of them, and returns the errors that stopped them sooner.
// The keys alternate between two prefixes, so that deleting one of them rewrites every page.
func (c *smallDisks) write(upTo int64) []error {
	var writers sync.WaitGroup
	errs := make([]error, 64)
	for i := range errs {
		writers.Go(func() {
			for errs[i] == nil && c.keys.Load() < upTo {
				key := c.keys.Add(1)
				_, errs[i] = c.client.Put(c.t.Context(), fmt.Sprintf("%d/%d", key%2, key), c.value)
			}
		})
	}
	writers.Wait()
	return errs
}

func (c *smallDisks) writeUntilFull() {
	c.t.Helper()
	for _, err := range c.write(1 << 30) {
		if !errors.Is(err, rpctypes.ErrNoSpace) {
			c.t.Fatalf("got %v, want %v", err, rpctypes.ErrNoSpace)
		}
	}
}

// occupy fills the filesystems as another program would, and returns how to undo that.
func (c *smallDisks) occupy() (undo func()) {
	for _, dir := range c.mounts {
		file, err := os.Create(filepath.Join(dir, "filler"))
		for chunk := make([]byte, 4<<20); err == nil; {
			_, err = file.Write(chunk)
		}
		if !errors.Is(err, syscall.ENOSPC) {
			c.t.Errorf("filling the filesystem: %v", err)
		}
		must.Succeed(c.t, file.Close())
	}
	return func() {
		for _, dir := range c.mounts {
			must.Succeed(c.t, os.Remove(filepath.Join(dir, "filler")))
		}
	}
}

func (c *smallDisks) put(ctx context.Context) error {
	_, err := c.client.Put(ctx, "probe", c.value)
	return err
}

// wantFull checks that NOSPACE comes, and then stays.
func (c *smallDisks) wantFull() {
	c.t.Helper()
	refused := func(ctx context.Context) error {
		if err := c.put(ctx); !errors.Is(err, rpctypes.ErrNoSpace) {
			return fmt.Errorf("a put ended with %w", err)
		}
		return nil
	}
	for range c.Nodes { // They hear of it at different moments.
		cluster.Eventually(c.t, "NOSPACE", refused)
	}
	for range 100 {
		must.Succeed(c.t, refused(c.t.Context()))
		time.Sleep(50 * time.Millisecond)
	}
}

func (c *smallDisks) readDeleteAndCompact(prefix string) {
	c.t.Helper()
	got, err := c.client.Get(c.t.Context(), prefix, clientv3.WithPrefix(), clientv3.WithLimit(1))
	if must.Succeed(c.t, err); len(got.Kvs) != 1 || string(got.Kvs[0].Value) != c.value {
		c.t.Fatalf("%d keys under %s, or a wrong value", got.Count, prefix)
	}
	c.t.Logf("deleting %d keys under %s", got.Count, prefix)
	deleted, err := c.client.Delete(c.t.Context(), prefix, clientv3.WithPrefix())
	must.Succeed(c.t, err)
	_, err = c.client.Compact(c.t.Context(), deleted.Header.Revision)
	must.Succeed(c.t, err)
}

func (c *smallDisks) wantRoom() {
	c.t.Helper()
	for range c.Nodes {
		cluster.Eventually(c.t, "room for a put", c.put)
	}
	waitUntilVerified(c.t, c.Cluster)
}

// TestFullFilesystem guards K2. It fills filesystems with keys, twice, and restarts the full node in between.
func TestFullFilesystem(t *testing.T) {
	for name, tc := range map[string]struct {
		nodes, valueBytes int
		sizes             []string
		split             bool
	}{
		"alone":               {1, 1_000_000, []string{"512m"}, false},
		"alone, small values": {1, 1000, []string{"160m"}, false},
		"one of three":        {3, 1_000_000, []string{"384m"}, false},
		"one of three, split": {3, 1_000_000, []string{"384m"}, true},
		"all three":           {3, 16 << 10, []string{"256m", "256m", "256m"}, false},
	} {
		t.Run(name, func(t *testing.T) {
			c := startSmall(t, tc.nodes, tc.valueBytes, tc.sizes...)
			if tc.split {
				c.Split("1")
			}
			c.writeUntilFull()
			c.wantFull()
			c.Nodes[0].Kill()
			c.Nodes[0].Start()
			c.WaitReady()
			c.writeUntilFull() // A start forgets the margin by which room must return.
			c.wantFull()
			c.readDeleteAndCompact("0/")
			c.wantRoom()

			c.writeUntilFull()
			c.readDeleteAndCompact("1/")
			c.wantRoom()
		})
	}
}

func TestFullFilesystemOfAnotherProgram(t *testing.T) {
	t.Run("three small stores", func(t *testing.T) {
		c := startSmall(t, 3, 16<<10, "256m", "256m", "256m")
		must.Succeed(t, errors.Join(c.write(2)...))
		undo := c.occupy()
		c.wantFull()
		c.readDeleteAndCompact("1/")
		undo()
		c.wantRoom()
	})
	t.Run("alone, under load", func(t *testing.T) {
		c := startSmall(t, 1, 100_000, "1g")
		must.Succeed(t, errors.Join(c.write(2500)...))
		var load sync.WaitGroup
		load.Go(func() { c.write(1 << 30) })
		c.occupy()
		load.Wait()
		c.wantFull()
		c.Nodes[0].Kill()
		c.Nodes[0].Start()
		c.WaitReady()
		c.readDeleteAndCompact("0/")
		c.readDeleteAndCompact("1/")
		c.wantRoom()
	})
}

// TestFullFilesystemPull has a small node miss more than it can hold.
func TestFullFilesystemPull(t *testing.T) {
	c := startSmall(t, 3, 1_000_000, "192m")
	must.Succeed(t, c.Nodes[0].Stop())
	c.client = c.Client(c.Nodes[1:]...)
	must.Succeed(t, errors.Join(c.write(200)...))
	c.Nodes[0].Start()
	cluster.Eventually(t, "status to say what the node needs", func(context.Context) error {
		if status, _ := c.Run("status"); !strings.Contains(status, "no room") {
			return errors.New(status)
		}
		return nil
	})
	c.client = c.Client(c.Nodes[0])
	must.Succeed(t, c.put(t.Context()))
	c.readDeleteAndCompact("0/")
	c.wantRoom()
}

// TestFullFilesystemSalvage damages the file of a busy leader that has no room for a copy.
func TestFullFilesystemSalvage(t *testing.T) {
	c := startSmall(t, 3, 100_000, "512m")
	sick := c.Nodes[0]
	must.Succeed(t, errors.Join(c.write(2600)...))
	id := must.Get(c.client.Status(t.Context(), c.Endpoints(sick)[0])).Header.MemberId
	cluster.Eventually(t, "the small node to lead", func(ctx context.Context) error {
		_, err := c.Client(c.Leader()).MoveLeader(ctx, id)
		return err
	})
	waitUntilVerified(t, c.Cluster) // By then no commit is under way, which could replace the damaged page.
	must.Succeed(t, faults.LoseCommit(filepath.Join(c.mounts[0], "data")))

	began := time.Now()
	for _, err := range c.write(6000) { // More than the sick node could hold.
		if err != nil && !errors.Is(err, rpctypes.ErrLeaderChanged) {
			t.Fatal(err)
		}
	}
	t.Logf("%d writes took %v", c.keys.Load()-2600, time.Since(began))
	if c.Leader() == sick {
		t.Fatal("the sick node still leads")
	}
	c.client = c.Client(sick)
	must.Succeed(t, c.put(t.Context()))
	must.Get(c.client.Get(t.Context(), "probe"))
	must.Succeed(t, syscall.Mount("tmpfs", c.mounts[0], "tmpfs", syscall.MS_REMOUNT, "size=2g"))
	c.wantRoom()
}
