package storage_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/storage/storagetest"
)

var damageRounds = flag.Int("damage-rounds", 40, "how many randomly damaged stores to try")

// filled returns a running node with several pages of flushed records.
func filled(t *testing.T) (*node, *storage.Replica) {
	n, r := bootstrapped(t, storage.OpenUnhurried)
	for rev := range int64(4) {
		must.Succeed(t, n.put(r, rev+1, numbered("k", 150)...))
		must.Succeed(t, n.Flush(ctx))
	}
	return n, r
}

// twin returns a running copy of a node's files, and makes the node read-repair from it.
func (n *node) twin() *node {
	twin := stopped(n.t, storage.OpenUnhurried, n.dir)
	twin.restart()
	n.repair = func(_ context.Context, view *storage.View, key string, v mst.Version, _ storage.Purpose) (storage.Record, error) {
		return twin.Replica(view.Replica().RangeID()).View().Record(key, v)
	}
	return twin
}

// spoil is flip for two bytes, which is more than a search corrects.
func (n *node) spoil(text string, offset int) {
	n.t.Helper()
	n.flip(text, offset)
	n.flip(text[1:], offset)
}

// scramble flips bits or cuts a file short. It aims at bytes that are not zero,
// and often at the start of a page, since damage elsewhere tests little.
func (n *node) scramble(random *rand.Rand, name string) {
	path := filepath.Join(n.dir, name)
	data := must.Get(os.ReadFile(path))
	used := len(bytes.TrimRight(data, "\x00"))
	if random.IntN(6) == 0 {
		must.Succeed(n.t, os.Truncate(path, random.Int64N(int64(used)+1)))
		return
	}
	n.edit(name, func(data []byte) {
		for range 1 + random.IntN(8) {
			at := random.IntN(used)
			if random.IntN(2) == 0 {
				at = at/storage.PageSize*storage.PageSize + random.IntN(96)
			}
			data[at] ^= 1 << random.IntN(8)
		}
	})
}

// TestRandomDamageIsNeverServed wants a damaged store to be unreadable, quarantined,
// or else right in all that it yields (S5, A7, A8).
func TestRandomDamageIsNeverServed(t *testing.T) {
	t.Parallel()
	original, r := filled(t)
	must.Succeed(t, original.split(r, "k00100", 2))
	must.Succeed(t, original.Close())
	original.restart()
	r = original.Replica(1)
	must.Succeed(t, original.apply(r, "compact", func(b *storage.Batch) { b.DropOldest(kv("k00001"), 2) }))
	must.Succeed(t, original.Flush(ctx))
	must.Succeed(t, original.wait(r, hardState(5, 2, 0), entry(r.LastIndex()+1, 5, "not applied")))
	must.Succeed(t, original.wait(original.Replica(2), hardState(6, 0, 0))) // The newest write may pass for torn.
	want, last := original.world(), r.LastIndex()
	original.crash()

	outcomes := map[string]int{}
	for round := range *damageRounds {
		random := rand.New(rand.NewPCG(3, uint64(round)))
		n := stopped(t, storage.OpenUnhurried, original.dir)
		n.scramble(random, storeFiles[max(0, random.IntN(5)-2)])
		err := n.start(new(storagetest.Disk))
		if errors.Is(err, storage.ErrUnreadable) {
			outcomes["unreadable"]++
			continue
		}
		must.Succeed(t, err)
		n.wantConsistent()
		r := n.Replica(1)
		wantEqual(t, fmt.Sprint("round ", round, ": last index and vote"), [2]uint64{r.LastIndex(), r.HardState().GetVote()}, [2]uint64{last, 2})
		if r.QuarantineCause() != "" || n.Replica(2).QuarantineCause() != "" {
			outcomes["quarantined"]++
		} else {
			wantEqual(t, fmt.Sprint("round ", round), n.world(), want)
			must.Succeed(t, n.put(n.Replica(2), 9, "z"))
			outcomes["sound"]++
		}
		readAll(t, r.View())
		must.Succeed(t, errors.Join(n.Close(), os.RemoveAll(n.dir)))
	}
	if t.Log(outcomes); outcomes["sound"] == 0 {
		t.Fatal("no damage was survived")
	}
}

// TestRandomDamageWhileRunning wants a running store to repair whatever happens to its file (S5, A7).
func TestRandomDamageWhileRunning(t *testing.T) {
	t.Parallel()
	original, _ := filled(t)
	original.twin()
	original.crash()
	for round := range *damageRounds / 2 {
		n := stopped(t, storage.OpenUnhurried, original.dir)
		n.repair = original.repair
		n.restart()
		must.Succeed(t, n.FlushOnce())
		r := n.Replica(1)
		n.scramble(rand.New(rand.NewPCG(4, uint64(round))), "store.db")
		must.Succeed(t, n.put(r, 9, "z"))
		must.Succeed(t, n.Flush(ctx))
		wantEqual(t, "damaged after repair", readAll(t, r.View()), 0)
		must.Succeed(t, n.Defragment(ctx))
		wantEqual(t, "damaged after repair", readAll(t, r.View()), 0)
		want := n.world()
		must.Succeed(t, n.Close())
		n.restart()
		wantEqual(t, fmt.Sprint("round ", round), n.world(), want)
		n.wantSound()
		must.Succeed(t, errors.Join(n.Close(), os.RemoveAll(n.dir)))
	}
}

// TestDamagedStructureLosesNothing breaks pages that hold no records, in the ways that bbolt cannot survive (S5, A7).
func TestDamagedStructureLosesNothing(t *testing.T) {
	t.Parallel()
	native := binary.NativeEndian
	for name, damage := range map[string]func(data []byte, meta, freelist, top int64){
		"cycle":           func(data []byte, _, _, top int64) { native.PutUint64(data[top+24:], uint64(top/storage.PageSize)) },
		"zeroed branch":   func(data []byte, _, _, top int64) { clear(data[top:][:storage.PageSize]) },
		"huge key":        func(data []byte, _, _, top int64) { data[top+23] = 0x7F },
		"used page free":  func(data []byte, _, list, top int64) { native.PutUint64(data[list+16:], uint64(top/storage.PageSize)) },
		"endless list":    func(data []byte, _, list, _ int64) { data[list+15] = 0x7F },
		"newest meta bad": func(data []byte, meta, _, _ int64) { data[meta+40] ^= 1 },
	} {
		for _, running := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", running=", running), func(t *testing.T) {
				t.Parallel()
				n, r := filled(t)
				must.Succeed(t, n.put(r, 8, "y"))
				must.Succeed(t, n.FlushOnce())
				if !running {
					must.Succeed(t, n.FlushOnce())
				}
				meta, freelist, top := n.Pages()
				n.edit("store.db", func(data []byte) { damage(data, meta, freelist, top) })
				readAll(t, r.View())
				if running {
					must.Succeed(t, n.put(r, 9, "z"))
					must.Succeed(t, n.Flush(ctx))
				}
				want := n.world()
				n.restart()
				wantEqual(t, "state", n.world(), want)
				n.wantSound()
			})
		}
	}
}

// TestDamagedValueIsRepaired flips one value in every file, the log's copy included (S5, A4).
func TestDamagedValueIsRepaired(t *testing.T) {
	t.Parallel()
	for _, checkpointed := range []bool{false, true} {
		n, r := filled(t)
		want := n.world()
		if checkpointed {
			must.Succeed(t, n.Close())
		}
		n.crash()
		alone := stopped(t, storage.OpenUnhurried, n.dir)
		n.twin()
		for _, n := range []*node{alone, n} {
			n.flip("<value of k00000 at 4>", 3)
			n.restart()
			wantEqual(t, "state", n.world(), want)
			wantEqual(t, "first index", n.Replica(1).FirstIndex(), r.LastIndex()+1)
		}
		wantEqual(t, "damaged with nobody to ask", readAll(t, alone.Replica(1).View()), 1)
		n.wantSound()
		n.repair = nil
		n.restart()
		n.wantSound()
	}
}

func TestOneDamagedHeaderByteIsUndone(t *testing.T) {
	t.Parallel()
	original, _ := filled(t)
	want := original.world()
	original.crash()
	for _, offset := range []int{-70, -61, -45, -9, 4} { // The location, digest, revision, key length and key.
		n := stopped(t, storage.OpenUnhurried, original.dir)
		n.flip(kv("k00070<value of k00070 at 2>"), offset)
		n.restart()
		wantEqual(t, "state", n.world(), want)
		n.wantSound()
	}
}

// TestLostRecordQuarantinesReplica guards A7 and I3: an index that is rebuilt without a record does not pass for whole.
func TestLostRecordQuarantinesReplica(t *testing.T) {
	t.Parallel()
	n, _ := filled(t)
	must.Succeed(t, n.Close())
	n.crash()
	good := n.twin().Replica(1).View()
	n.flip(kv("k00070<value of k00070 at 2>"), -20)
	n.flip(kv("k00070<value of k00070 at 2>"), -30)
	n.spoilRows(n.rows('p')...)
	n.restart()
	_, err := n.Replica(1).View().Tree().Get(kv("k00070"))
	wantError(t, err, mst.ErrDamaged)
	must.Succeed(t, n.Flush(ctx))
	n.restart()
	r := n.Replica(1)
	if r.QuarantineCause() == "" {
		t.Fatal("a replica that lost a record is not quarantined")
	}
	st := must.Get(r.Stage(r.View().State().Desc))
	wantError(t, st.SealRestored(), storage.ErrMismatch)
	record, err := good.Record(kv("k00070"), must.Get(item(good.Tree(), kv("k00070")).Index(1)))
	must.Succeed(t, errors.Join(err, st.Add(ctx, record), st.SealRestored()))
	view := must.Get(st.Install(ctx))
	wantEqual(t, "root", view.Root(), good.Root())
	n.restart()
	n.wantSound()
}

// TestLostRaftStateIsUnreadable wants no loss to pass for a torn write, a deleted range or a new store (A8).
func TestLostRaftStateIsUnreadable(t *testing.T) {
	t.Parallel()
	original, r := filled(t)
	must.Succeed(t, original.split(r, "where the ranges meet", 2))
	older := stopped(t, nil, original.dir)
	must.Succeed(t, original.wait(r, nil, entry(r.LastIndex()+1, 1, "acknowledged, not applied")))
	sequence := original.Sequence()
	must.Await(t, "an empty frame follows the last write", func() bool { return original.Sequence() > sequence })
	original.crash()

	cases := map[string]func(*node){
		"entry":       func(n *node) { n.spoil("acknowledged, not applied", 0) },
		"frame":       func(n *node) { n.spoil("acknowledged, not applied", -2) },
		"descriptors": func(n *node) { n.spoil("where the ranges meet", 0) },
		"cut frame": func(n *node) {
			for _, name := range storeFiles[1:] {
				data, _ := os.ReadFile(filepath.Join(n.dir, name))
				if at := bytes.Index(data, []byte("acknowledged")); at > 0 {
					must.Succeed(t, os.Truncate(filepath.Join(n.dir, name), int64(at)))
				}
			}
		},
		"older file": func(n *node) {
			n.restart()
			must.Succeed(t, n.split(n.Replica(2), "x", 3))
			n.crash()
			must.Succeed(t, os.Rename(filepath.Join(older.dir, "store.db"), filepath.Join(n.dir, "store.db")))
		},
	}
	for _, name := range storeFiles {
		cases["no "+name] = func(n *node) { must.Succeed(t, os.Remove(filepath.Join(n.dir, name))) }
		cases["empty "+name] = func(n *node) { must.Succeed(t, os.Truncate(filepath.Join(n.dir, name), 0)) }
	}
	for name, damage := range cases {
		n := stopped(t, storage.OpenUnhurried, original.dir)
		damage(n)
		for range 2 {
			if err := n.start(new(storagetest.Disk)); !errors.Is(err, storage.ErrUnreadable) {
				t.Errorf("%s: got error %v, want ErrUnreadable", name, err)
				break
			}
		}
	}
}

// TestRebuildKeepsWhatSoundPagesList guards K1 and I3: a missing record is forgotten only if a page that leads to it is damaged too.
func TestRebuildKeepsWhatSoundPagesList(t *testing.T) {
	t.Parallel()
	original, _ := filled(t)
	must.Succeed(t, original.Close())
	original.crash()
	lost, kept := []string{"k00010", "k00070"}, 0
	for _, page := range original.rows('p') {
		n := stopped(t, original.open, original.dir)
		for _, key := range lost {
			n.flip(kv(key+"<value of "+key+" at 2>"), -20)
			n.flip(kv(key+"<value of "+key+" at 2>"), -30)
		}
		n.spoilRows(page)
		n.restart()
		for _, key := range lost {
			_, _ = n.Replica(1).View().Tree().Get(kv(key)) // It fails if it has had the index rebuilt.
		}
		if missing := n.Replica(1).View().MissingRecords(); missing != nil && *missing == 1 {
			kept++
		}
		n.crash()
	}
	if kept < len(lost) {
		t.Errorf("the other missing record stayed listed after %d rebuilds, want one for each leaf at least", kept)
	}
}
