package resilience

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"go.etcd.io/bbolt"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/cluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

// TestDamageHeals guards S5, A4, A5, A7 and A8: whatever happens to one node's files, nothing wrong is served,
// the process stays up, and the node heals with no change to its config.
func TestDamageHeals(t *testing.T) {
	needFlotilla(t)
	t.Parallel()
	for _, role := range []string{"follower", "leader"} {
		t.Run(role, func(t *testing.T) {
			t.Parallel()
			c, random := cluster.Start(t, cluster.Options{}), newRandom(t)
			stored := fill(t, c)
			for _, damage := range []struct {
				name  string
				cause func(*cluster.Node)
			}{
				{"bits in values", func(n *cluster.Node) {
					must.Succeed(t, n.Stop())
					flipInRecords(t, n, regexp.MustCompile(valueMarker+`\d\d\d07`))
				}},
				{"bits in values, while running", func(n *cluster.Node) { flipInValuesInPlace(t, n, random) }},
				{"bits in every file", func(n *cluster.Node) {
					n.Kill()
					flipInEveryFile(t, n, random)
				}},
				{"a truncated file", func(n *cluster.Node) {
					n.Kill()
					must.Succeed(t, os.Truncate(storeFile(n), 1<<20+random.Int64N(2<<20)))
				}},
				{"a deleted directory", func(n *cluster.Node) {
					n.Kill()
					must.Succeed(t, os.RemoveAll(n.DataDir))
				}},
				{"an older copy", func(n *cluster.Node) { rollBack(t, c, n, role, stored) }},
			} {
				victim := c.Leader()
				if role == "follower" {
					victim = c.Followers()[0]
				}
				t.Logf("%s: %s", victim.Name, damage.name)
				stored.write(t, c, 100)
				damage.cause(victim)
				heal(t, c, stored)
				wantQuorumWith(t, c, victim, stored)
			}
		})
	}
}

// heal starts the stopped nodes and reads from all until verify passes.
func heal(t *testing.T, c *cluster.Cluster, stored *contents) {
	t.Helper()
	readers := stored.read(t, c)
	c.Start()
	c.WaitReady()
	readers.advance(100)
	waitUntilVerified(t, c)
	readers.stop()
}

func wantQuorumWith(t *testing.T, c *cluster.Cluster, healed *cluster.Node, stored *contents) {
	t.Helper()
	other := c.Nodes[(slices.Index(c.Nodes, healed)+1)%len(c.Nodes)]
	other.Kill()
	client := c.Client(healed)
	cluster.Eventually(t, "a write with the healed node and one other", func(ctx context.Context) error {
		_, err := client.Put(ctx, "quorum", healed.Name)
		return err
	})
	must.Succeed(t, stored.check(t.Context(), client, 0, storedKeys, clientv3.WithSerializable()))
	other.Restart()
}

func storeFile(n *cluster.Node) string { return filepath.Join(n.DataDir, "store.db") }

// flipInRecords damages the matching values of a stopped node, and leaves its pages and its Raft log sound.
func flipInRecords(t *testing.T, n *cluster.Node, values *regexp.Regexp) {
	t.Helper()
	db, err := bbolt.Open(storeFile(n), 0o600, nil)
	must.Succeed(t, err)
	flipped := map[string][]byte{}
	err = db.Update(func(tx *bbolt.Tx) error {
		state := tx.Bucket([]byte("state"))
		err := state.ForEach(func(key, record []byte) error {
			if at := values.FindIndex(record); at != nil {
				flipped[string(key)] = bytes.Clone(record)
				flipped[string(key)][at[0]] ^= 1
			}
			return nil
		})
		for key, record := range flipped {
			err = errors.Join(err, state.Put([]byte(key), record))
		}
		return err
	})
	must.Succeed(t, errors.Join(err, db.Close()))
	if len(flipped) == 0 {
		t.Fatalf("%s holds no value like %s", n.Name, values)
	}
}

func flipInValuesInPlace(t *testing.T, n *cluster.Node, random *rand.Rand) {
	t.Helper()
	flipBits(t, storeFile(n), func(file []byte) (offsets []int) {
		for range 300 {
			from := random.IntN(len(file))
			if at := bytes.Index(file[from:], []byte(valueMarker)); at >= 0 {
				offsets = append(offsets, from+at)
			}
		}
		if len(offsets) == 0 {
			t.Fatalf("%s holds no values", n.Name)
		}
		return offsets
	})
}

func flipInEveryFile(t *testing.T, n *cluster.Node, random *rand.Rand) {
	t.Helper()
	must.Succeed(t, filepath.WalkDir(n.DataDir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			flipBits(t, path, func(file []byte) (offsets []int) {
				used := len(bytes.TrimRight(file, "\x00"))
				for range min(used, 100) {
					offsets = append(offsets, random.IntN(used))
				}
				return offsets
			})
		}
		return err
	}))
}

// flipBits writes only the chosen bytes, so that the file may be in use.
func flipBits(t *testing.T, path string, choose func(file []byte) []int) {
	t.Helper()
	before, err := os.ReadFile(path)
	must.Succeed(t, err)
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	must.Succeed(t, err)
	for i, offset := range choose(before) {
		_, err := file.WriteAt([]byte{before[offset] ^ 1<<(i%8)}, int64(offset))
		must.Succeed(t, err)
	}
	must.Succeed(t, file.Close())
}

// rollBack copies the node's directory, lets it take part in more writes, and puts the copy back.
func rollBack(t *testing.T, c *cluster.Cluster, n *cluster.Node, role string, stored *contents) {
	t.Helper()
	older := n.DataDir + ".older"
	must.Succeed(t, n.Stop())
	must.Succeed(t, os.CopyFS(older, os.DirFS(n.DataDir)))
	n.Restart()
	if leader := c.Leader(); role == "leader" && leader != n {
		status, err := c.Client(n).Status(t.Context(), n.ClientAddr)
		must.Succeed(t, err)
		_, err = c.Client(leader).MoveLeader(t.Context(), status.Header.MemberId)
		must.Succeed(t, err)
	}
	stored.write(t, c, 50)
	n.Kill()
	must.Succeed(t, errors.Join(os.RemoveAll(n.DataDir), os.Rename(older, n.DataDir)))
}

// TestDamageOnEveryReplica guards A4: a record is repaired from any replica that has it, and one that none has
// fails only the requests that need it.
func TestDamageOnEveryReplica(t *testing.T) {
	needFlotilla(t)
	t.Parallel()
	c := cluster.Start(t, cluster.Options{})
	stored := fill(t, c)
	damageAll := func(values func(node int) string) {
		for _, n := range c.Nodes {
			must.Succeed(t, n.Stop())
		}
		for i, n := range c.Nodes {
			flipInRecords(t, n, regexp.MustCompile(valueMarker+values(i)))
		}
	}

	damageAll(func(node int) string { return fmt.Sprintf(`\d\d\d0%d`, node) })
	heal(t, c, stored)
	for _, n := range c.Nodes {
		must.Succeed(t, stored.check(t.Context(), c.Client(n), 0, storedKeys))
	}

	const lost = 12345
	damageAll(func(int) string { return fmt.Sprint(lost) })
	c.Start()
	c.WaitReady()
	for _, n := range c.Nodes {
		client := c.Client(n)
		if reply, err := client.Get(t.Context(), keyOf(lost)); err == nil || !strings.Contains(err.Error(), "lost") {
			t.Errorf("%s: a read of the lost key gave %v, %v", n.Name, reply, err)
		}
		must.Succeed(t, stored.check(t.Context(), client, 0, lost))
		must.Succeed(t, stored.check(t.Context(), client, lost+1, storedKeys))
	}
	cluster.Eventually(t, "status to name the lost key", func(context.Context) error {
		if out, err := c.Run("status"); !strings.Contains(out, keyOf(lost)) {
			return errors.Join(errors.New(out), err)
		}
		return nil
	})

	put, err := c.Client().Put(t.Context(), keyOf(lost), stored.value(lost))
	must.Succeed(t, err)
	must.Succeed(t, stored.check(t.Context(), c.Client(), 0, storedKeys))
	// The lost value is now history, which would still fail a snapshot.
	cluster.Eventually(t, "verify to ask for a compaction", func(context.Context) error {
		if out, err := c.Run("verify"); err == nil || !strings.Contains(out, "etcdctl compact") {
			return errors.Join(errors.New(out), err)
		}
		return nil
	})
	_, err = c.Client().Compact(t.Context(), put.Header.Revision)
	must.Succeed(t, err)
	waitUntilVerified(t, c)
}
