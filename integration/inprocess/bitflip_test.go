package inprocess

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/flotilla-kv/flotilla/integration/testcluster"
	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage/storagetest"
	"github.com/flotilla-kv/flotilla/wire"
)

var (
	bitFlips    = flag.Int("flips", 32, "how many bits TestLoneNodeSurvivesAnyFlippedBit flips")
	bitFlipSeed = flag.Int("flip-seed", 0, "the seed of its first flip")
)

// loneImage is the directory of a lone node that has stopped, and what the node held.
type loneImage struct {
	name, dir string
	values    map[string]string
	revision  int64 // of the last write
	places    storagetest.Places
}

// newLoneImage leaves history, purged and deferred deletes, large values, a long key, a lease and
// a user. After a crash the last writes are only in the journal, and one is too large to correct.
func newLoneImage(t *testing.T, split, crashed bool) *loneImage {
	image := &loneImage{name: fmt.Sprintf("split=%v crashed=%v", split, crashed), dir: t.TempDir(), values: map[string]string{}}
	testcluster.Simulate(t, func(t *testing.T) {
		c := testcluster.Start(t, testcluster.Options{Nodes: 1, JournalBytes: 256 << 10})
		n, client, ctx := c.Nodes[0], c.Client(), t.Context()
		var revision int64
		put := func(key string, size int, options ...clientv3.OpOption) {
			image.values[key] = fmt.Sprintf("<%.20s after %d>%s", key, revision, strings.Repeat(".", size))
			revision = must.Get(client.Put(ctx, key, image.values[key], options...)).Header.Revision
		}
		must.Get(client.UserAddWithOptions(ctx, "ann", "", &clientv3.UserAddOptions{NoPassword: true}))
		put("leased", 10, clientv3.WithLease(must.Get(client.Grant(ctx, 3600)).ID))
		put("long"+strings.Repeat("g", 1000), 10)
		for round := range 2 {
			for i := round; i < 200; i += 1 + round {
				put(fmt.Sprintf("%c%03d", 'a'+i%26, i), 700)
			}
			put(fmt.Sprint("large", round), 20<<10)
			gone := fmt.Sprintf("%c%03d", 'a'+round, round)
			revision = must.Get(client.Delete(ctx, gone)).Header.Revision
			delete(image.values, gone)
			if split && round == 0 {
				must.Succeed(t, n.Parts().Keyspace.Split(ctx, []byte("m"), true))
			}
			time.Sleep(5 * time.Second)
			put("compacted", 10)
			must.Get(client.Compact(ctx, revision, clientv3.WithCompactPhysical()))
			time.Sleep(time.Second)
		}
		put("b-late", 10)
		put("huge", 100<<10)
		for _, key := range []string{"c-late", "x-late", "y-late"} {
			put(key, 10)
		}
		image.revision = revision
		if synctest.Wait(); crashed {
			n.Crash()
		}
		n.Stop()
		must.Succeed(t, os.CopyFS(image.dir, os.DirFS(n.Config.DataDir)))
	})
	image.places = must.Get(storagetest.FindPlaces(image.dir))
	return image
}

// touched returns the key whose value a byte belongs to, or whose log entry if that is too large to correct.
func (image *loneImage) touched(at storagetest.Place) string {
	data := must.Get(os.ReadFile(filepath.Join(image.dir, at.File)))
	for key, value := range image.values {
		around := 0
		if key == "huge" && at.File != "store.db" {
			around = 64
		}
		reach := len(value) - 1 + around
		if bytes.Contains(data[max(at.Start-reach, 0):min(at.End+reach, len(data))], []byte(value)) {
			return key
		}
	}
	return ""
}

// start starts a node on a damaged copy of the image, and recovers it if it asks for that.
func (image *loneImage) start(t *testing.T, damage func(dir string)) (c *testcluster.Cluster, recovered bool) {
	c = testcluster.New(t, testcluster.Options{Nodes: 1})
	n := c.Nodes[0]
	must.Succeed(t, os.CopyFS(n.Config.DataDir, os.DirFS(image.dir)))
	damage(n.Config.DataDir)
	if n.Start(); n.Parts() == nil {
		t.Fatal("the node stands by")
	}
	for _, r := range n.Parts().Engine.Replicas() {
		recovered = recovered || r.QuarantineCause() != ""
	}
	if recovered {
		recoverThrough(t, c, n, 0)
	}
	n.WaitReady()
	return c, recovered
}

// wantServed checks that the node holds the image's keys and no others, and takes writes.
// It reports whether the spared key, which need not be served, is.
func (image *loneImage) wantServed(t *testing.T, c *testcluster.Cluster, spared string) (served bool) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), must.Timeout)
	defer cancel()
	client, got, want := c.Client(), map[string]string{}, maps.Clone(image.values)
	delete(want, spared)
	spans := [][2]string{{"\x00", "\x00"}}
	if spared != "" {
		spans = [][2]string{{"\x00", spared}, {spared + "\x00", "\x00"}}
	}
	for _, span := range spans {
		resp, err := client.Get(ctx, span[0], clientv3.WithRange(span[1]))
		must.Succeed(t, err)
		for _, kv := range resp.Kvs {
			got[string(kv.Key)] = string(kv.Value)
		}
	}
	for key := range want {
		if got[key] != want[key] {
			t.Fatalf("%.20s is %.40q, want %.40q", key, got[key], want[key])
		}
	}
	if len(got) != len(want) {
		t.Errorf("%d keys are served, want %d", len(got), len(want))
	}
	users, err := client.UserList(ctx)
	must.Succeed(t, err)
	leases, err := client.Leases(ctx)
	if must.Succeed(t, err); len(users.Users) != 1 || len(leases.Leases) != 1 {
		t.Errorf("got the users %v and the leases %v, want one of each", users.Users, leases.Leases)
	}
	_, err = client.Txn(ctx).Then(clientv3.OpPut("a-new", ""), clientv3.OpPut("z-new", "")).Commit()
	must.Succeed(t, err)
	if spared == "" {
		return true
	}
	resp, err := client.Get(ctx, spared)
	if served = err == nil && len(resp.Kvs) == 1; served && string(resp.Kvs[0].Value) != image.values[spared] {
		t.Errorf("%s is served damaged", spared)
	}
	return served
}

// TestLoneNodeSurvivesAnyFlippedBit guards K1. The seed chooses the image, the kind of place and the bit.
func TestLoneNodeSurvivesAnyFlippedBit(t *testing.T) {
	images := []*loneImage{newLoneImage(t, false, false), newLoneImage(t, false, true), newLoneImage(t, true, false), newLoneImage(t, true, true)}
	outcomes, kindsHit := map[string]int{}, map[string]bool{}
	for seed := *bitFlipSeed; seed < *bitFlipSeed+*bitFlips; seed++ {
		image := images[seed%len(images)]
		kinds := image.places.Kinds()
		kind := kinds[(seed/len(images)+seed%len(images)*len(kinds)/len(images))%len(kinds)]
		kindsHit[kind] = true
		t.Run(fmt.Sprint("seed ", seed, " ", image.name, " ", kind), func(t *testing.T) {
			testcluster.Simulate(t, func(t *testing.T) {
				var touched string
				c, recovered := image.start(t, func(dir string) {
					at := must.Get(image.places.FlipBit(dir, kind, rand.New(rand.NewPCG(1, uint64(seed)))))
					touched = image.touched(at)
					t.Logf("flipped a bit at %d of %s", at.Start, at.File)
				})
				outcome := "all served"
				if !image.wantServed(t, c, touched) {
					outcome = "all but the touched key served"
				}
				if recovered {
					outcome += " after recover"
				}
				outcomes[outcome]++
			})
		})
	}
	t.Logf("%v, in %d kinds of place: %q", outcomes, len(kindsHit), slices.Sorted(maps.Keys(kindsHit)))
}

// TestLoneNodeOpensWithWhatIsLeft destroys, beyond correction, each thing without which a store is unreadable (K1).
func TestLoneNodeOpensWithWhatIsLeft(t *testing.T) {
	for _, split := range []bool{false, true} {
		stopped, crashed := newLoneImage(t, split, false), newLoneImage(t, split, true)
		erase := func(image *loneImage, kind string, which ...int) func(dir string) {
			return func(dir string) {
				path := filepath.Join(dir, "store.db")
				data := must.Get(os.ReadFile(path))
				for i, p := range image.places[kind] {
					if len(which) == 0 || slices.Contains(which, i) {
						clear(data[p.Start+1 : p.End])
					}
				}
				must.Succeed(t, os.WriteFile(path, data, 0o600))
			}
		}
		removeJournal := func(dir string) {
			must.Succeed(t, os.Remove(filepath.Join(dir, "journal.0")))
			must.Succeed(t, os.Remove(filepath.Join(dir, "journal.1")))
		}
		// eraseFrame clears so many bytes of the journal before the value of "huge".
		eraseFrame := func(size int) func(dir string) {
			return func(dir string) {
				for _, name := range []string{"journal.0", "journal.1"} {
					data := must.Get(os.ReadFile(filepath.Join(dir, name)))
					if at := bytes.Index(data, []byte(crashed.values["huge"])); at > 0 {
						clear(data[at-size : at])
						must.Succeed(t, os.WriteFile(filepath.Join(dir, name), data, 0o600))
					}
				}
			}
		}
		for name, tc := range map[string]struct {
			image  *loneImage
			damage func(dir string)
			lost   string
		}{
			"entry":             {crashed, eraseFrame(4), "huge"},
			"frame":             {crashed, eraseFrame(60), "huge"},
			"checkpoint":        {crashed, erase(crashed, "checkpoint"), ""},
			"manifest":          {crashed, erase(crashed, "manifest"), ""},
			"every range state": {stopped, erase(stopped, "range state"), ""},
			"last range state":  {stopped, erase(stopped, "range state", len(stopped.places["range state"])-1), ""},
			"journal":           {stopped, removeJournal, ""},
			"identity":          {stopped, func(dir string) { erase(stopped, "checkpoint")(dir); removeJournal(dir) }, ""},
		} {
			t.Run(fmt.Sprint(name, " split=", split), func(t *testing.T) {
				testcluster.Simulate(t, func(t *testing.T) {
					var original []byte
					c, _ := tc.image.start(t, func(dir string) {
						tc.damage(dir)
						original = must.Get(os.ReadFile(filepath.Join(dir, "store.db")))
					})
					n := c.Nodes[0]
					// A client may have seen a write that is lost. It must list again, and never see that revision reused.
					if _, err := c.Client().Get(t.Context(), "y-late", clientv3.WithRev(tc.image.revision)); !errors.Is(err, rpctypes.ErrCompacted) {
						t.Errorf("a read from before the loss gets %v, want it compacted", err)
					}
					if revision := mustPut(t, c.Client(), "a-new"); revision <= tc.image.revision {
						t.Errorf("revision %d is given out again", revision)
					}
					must.Get(c.Client().Delete(t.Context(), "a-new"))
					tc.image.wantServed(t, c, tc.lost)
					kept := must.Get(filepath.Glob(filepath.Join(n.Config.DataDir, "set-aside", "*", "store.db")))
					if len(kept) != 1 || !bytes.Equal(must.Get(os.ReadFile(kept[0])), original) {
						t.Errorf("the original file is not among %v", kept)
					}
					must.Succeed(t, n.Parts().Keyspace.Split(t.Context(), []byte("t"), true))
					n.Stop()
					n.Start()
					n.WaitReady()
					if got := must.Get(c.Client().Get(t.Context(), "y-late")); len(got.Kvs) != 1 || n.Replica(wire.FirstRange) == nil {
						t.Error("a key is gone after a split and a restart")
					}
				})
			})
		}
	}
}
