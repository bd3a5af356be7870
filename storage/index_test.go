package storage_test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/storage/storagetest"
	"github.com/flotilla-kv/flotilla/wire"
)

func withCache(bytes int64) opener {
	return func(dir string, opts storage.Options) (*storage.Engine, error) {
		opts.CacheBytes = bytes
		return storage.Open(dir, opts)
	}
}

// attach writes keys with a lease.
func (n *node) attach(r *storage.Replica, rev, lease int64, keys ...string) error {
	return n.apply(r, "attach", func(b *storage.Batch) {
		for op, key := range keys {
			b.AppendVersion(kv(key), valueOf(kv(key), rev), func(mst.Version, bool) (mst.Version, bool) {
				return mst.Version{Rev: rev, Op: uint32(op), Lease: lease}, true
			})
		}
	})
}

// wantAttachments checks the keys of every lease that the tests use.
func (n *node) wantAttachments(v *storage.View) {
	n.t.Helper()
	want := map[int64][]string{}
	must.Succeed(n.t, v.Tree().Ascend("", "", func(it mst.Item) error {
		want[it.Latest().Lease] = append(want[it.Latest().Lease], it.Key())
		return nil
	}))
	for _, lease := range []int64{-1, 7, 8} {
		var got []string
		must.Succeed(n.t, v.LeaseKeys(lease, "", func(key string) error { got = append(got, key); return nil }))
		if !slices.Equal(got, want[lease]) || must.Get(v.LeaseKeyCount(lease)) != int64(len(got)) {
			n.t.Fatalf("lease %d has the keys %q, want %q", lease, got, want[lease])
		}
	}
}

func recordOf(v *storage.View, key string) storage.Record {
	return must.Get(v.Record(kv(key), item(v.Tree(), kv(key)).Latest()))
}

func (n *node) rows(prefix byte) [][]byte {
	return must.Get(storage.Rows(must.Get(os.ReadFile(filepath.Join(n.dir, "store.db"))), prefix))
}

// spoilRows damages the end of every copy of the rows, beyond correction.
func (n *node) spoilRows(rows ...[]byte) {
	n.edit("store.db", func(data []byte) {
		for _, row := range rows {
			for at := bytes.Index(data, row); at >= 0; at = bytes.Index(data, row) {
				data[at+len(row)-1] ^= 0xff
				data[at+len(row)-2] ^= 0xff
			}
		}
	})
}

// varied returns a stopped node with two ranges, long histories and leases, and no garbage.
func varied(t *testing.T) (n *node, world string) {
	n, r := bootstrapped(t, storage.OpenSmall)
	must.Succeed(t, n.put(r, 1, numbered("k", 100)...))
	must.Succeed(t, n.attach(r, 2, 7, numbered("k", 80)...))
	for rev := range int64(40) {
		must.Succeed(t, n.put(r, 3+rev, "k00020"))
	}
	must.Succeed(t, n.split(r, "k00050", 2))
	n.wantSound()
	world = n.world()
	must.Succeed(t, n.Close())
	return n, world
}

// TestStartReadsLittle guards I1. A start that read the records or the index would notice their damage.
func TestStartReadsLittle(t *testing.T) {
	t.Parallel()
	n, r := bootstrapped(t, storage.OpenUnhurried)
	must.Succeed(t, errors.Join(n.put(r, 1, numbered("k", 20000)...), n.Close()))
	n.restart()
	must.Succeed(t, errors.Join(n.put(n.Replica(1), 2, "k00001", "k19999"), n.Flush(ctx)))
	want := n.world()
	n.crash()
	n.flip(kv("k10000<value of k10000 at 1>"), -20)
	before := n.storeFile()
	n.restart()
	if reads := n.IndexStats().Reads; reads > 20 || !os.SameFile(before, n.storeFile()) {
		t.Errorf("the start read %d index pages, or salvaged the file", reads)
	}
	wantEqual(t, "state", n.world(), want)
	wantEqual(t, "damaged", readAll(t, n.Replica(1).View()), 1)
	n.scrub()
	wantEqual(t, "the scrub left the file alone", os.SameFile(before, n.storeFile()), false)
}

// TestTailIsBounded guards I1.
func TestTailIsBounded(t *testing.T) {
	t.Parallel()
	n, r := bootstrapped(t, storage.OpenUnhurried)
	keys := slices.Repeat([]string{kv("k")}, 20_000)
	for rev := range int64(12) {
		must.Succeed(t, n.apply(r, "put", func(b *storage.Batch) {
			for op, key := range keys {
				b.AppendVersion(key, nil, func(mst.Version, bool) (mst.Version, bool) { return mst.Version{Rev: rev + 1, Op: uint32(op)}, true })
			}
		}))
		must.Succeed(t, n.FlushOnce())
	}
	wantEqual(t, "rows of the tail", len(n.rows('o')), 2)
}

// TestUnprovedFreelistIsChecked guards I1: with or without its checksum, a freelist that names a page in use is noticed.
func TestUnprovedFreelistIsChecked(t *testing.T) {
	t.Parallel()
	original, places := churned(t)
	want := original.world()
	meta, freelist, _ := original.Pages()
	original.crash()
	records := places["record value"]
	used := records[len(records)/2].Start / storage.PageSize
	for _, proved := range []bool{true, false} {
		n := stopped(t, storage.OpenUnhurried, original.dir)
		n.edit("store.db", func(data []byte) {
			if data[freelist+16] = byte(used); !proved {
				clear(data[meta+storage.PageSize/2:][:16])
			}
		})
		n.restart()
		wantEqual(t, "state", n.world(), want)
		must.Succeed(t, errors.Join(n.put(n.Replica(1), 9, numbered("z", 2000)...), n.Flush(ctx)))
		n.wantSound()
	}
}

// TestEveryIndexPageIsRebuilt guards I3 on a lone node: whichever page is damaged, readers get what they would have.
func TestEveryIndexPageIsRebuilt(t *testing.T) {
	t.Parallel()
	original, want := varied(t)
	pages := original.rows('p')
	// Pages that are written one after the other are often siblings, in a history tree too.
	sets := slices.Concat(slices.Collect(slices.Chunk(pages, 1)), slices.Collect(slices.Chunk(pages, 2)), [][][]byte{pages})
	for i, damaged := range sets {
		n := stopped(t, storage.OpenSmall, original.dir)
		n.spoilRows(damaged...)
		n.restart()
		n.disk.SetFull(i%2 == 0) // The repair needs no room.
		for _, r := range n.Replicas() {
			wantEqual(t, "damaged", readAll(t, r.View()), 0)
			n.wantAttachments(r.View())
		}
		n.disk.SetFull(false)
		must.Succeed(t, n.Close())
		n.restart()
		before := n.IndexStats().Dirtied
		n.wantSound()
		wantEqual(t, "state", n.world(), want)
		wantEqual(t, "bytes rebuilt after the restart", n.IndexStats().Dirtied, before)
		n.crash()
		must.Succeed(t, os.RemoveAll(n.dir))
	}
}

// TestDamagedTailIsRebuilt guards I3.
func TestDamagedTailIsRebuilt(t *testing.T) {
	t.Parallel()
	original, _ := varied(t)
	original.open = storage.OpenUnhurried
	original.restart()
	must.Succeed(t, errors.Join(original.attach(original.Replica(2), 50, 8, "k00060", "z"), original.Flush(ctx)))
	want := original.world()
	original.crash()
	for _, prefix := range []byte{'o', 'p', 'j'} {
		n := stopped(t, storage.OpenUnhurried, original.dir)
		n.spoilRows(n.rows(prefix)...)
		n.restart()
		wantEqual(t, "state", n.world(), want)
		n.wantSound()
	}
}

// TestIndexIsBuiltThroughAnyCrash starts on records alone, as in format 1, and cuts the power at each step.
func TestIndexIsBuiltThroughAnyCrash(t *testing.T) {
	t.Parallel()
	original, r := bootstrapped(t, storage.OpenUnhurried)
	long := string(make([]byte, 1500)) // The index is then too large to be built in memory.
	must.Succeed(t, original.apply(r, "put", func(b *storage.Batch) {
		for op, key := range numbered("k", 13000) {
			b.AppendVersion(kv(key+long), nil, func(mst.Version, bool) (mst.Version, bool) { return mst.Version{Op: uint32(op)}, true })
		}
	}))
	must.Succeed(t, original.split(r, "k00100", 2))
	must.Succeed(t, errors.Join(original.apply(r, "compact", func(b *storage.Batch) { b.DropOldest(kv("k00001"+long), 1) }), original.FlushOnce()))
	want := original.world()
	must.Succeed(t, errors.Join(original.DropIndex(), original.SetFormat(1)))
	original.crash()
	n, spilled := stopped(t, storage.OpenSmall, original.dir), false
	for cut, done := 0, false; !done; cut++ {
		disk := new(storagetest.Disk)
		disk.CutPowerAfter(cut)
		started := n.start(disk) == nil
		spilled = spilled || started && n.IndexStats().Size > 0
		done = started && n.FlushOnce() == nil
		n.crash()
	}
	n.restart()
	wantEqual(t, "pages were stored while the index was built", spilled, true)
	wantEqual(t, "state", n.world(), want)
	n.wantSound()
}

// TestIndexPagesAreCollected guards I2 and A1: garbage is bounded, and only a pin keeps an old view's pages.
func TestIndexPagesAreCollected(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		n, r := bootstrapped(t, withCache(1))
		keys := numbered("k", 1000)
		rewrite := func(rev int64) {
			must.Succeed(t, n.apply(r, "rewrite", func(b *storage.Batch) {
				for op, key := range keys {
					b.DropOldest(kv(key), 1)
					appendVersion(b, key, rev, op)
				}
			}))
			time.Sleep(time.Second)
		}
		rewrite(1)
		unpinned, inUse := r.View(), len(n.rows('p'))
		rewrite(2)
		pinned := r.View()
		pinned.Pin(time.Hour)
		for rev := range int64(40) {
			rewrite(3 + rev)
		}
		if pages := len(n.rows('p')); pages > 16*inUse {
			t.Errorf("the file has %d index pages, for indexes of %d", pages, inUse)
		}
		wantEqual(t, "damaged under the pin", readAll(t, pinned), 0)
		_, err := unpinned.Tree().Get(kv(keys[0]))
		wantError(t, err, storage.ErrGone)
	})
}

// TestInterruptedStageIsResumed guards I5.
func TestInterruptedStageIsResumed(t *testing.T) {
	t.Parallel()
	keys := numbered("k", 3000)
	from := source(t, keys...)
	n, r := bootstrapped(t, storage.OpenSmall)
	state := &wire.RangeState{Desc: r.View().State().Desc, AppliedIndex: 50, AppliedTerm: 1}
	pull := func(upTo int) (st *storage.Stage, had int) {
		st = must.Get(n.Replica(1).Stage(state.Desc))
		st.Resume()
		had = int(st.Base().Totals().Keys)
		for _, key := range keys[had:upTo] {
			must.Succeed(t, st.Add(ctx, recordOf(from, key)))
		}
		return st, had
	}
	st, _ := pull(500)
	st.Abort()
	_, had := pull(2500)
	wantEqual(t, "keys kept by Abort", had, 500)
	must.Succeed(t, n.PurgeAll())
	n.restart()
	must.Succeed(t, n.PurgeAll())

	caughtUp := stopped(t, storage.OpenSmall, n.dir)
	caughtUp.restart()
	must.Succeed(t, errors.Join(caughtUp.put(caughtUp.Replica(1), 1000, keys[0]), caughtUp.PurgeAll()))
	wantEqual(t, "records once the log has taken over", must.Get(caughtUp.RecordsOnDisk()), 1)

	if st, had = pull(len(keys)); had < 1500 {
		t.Errorf("a crash kept %d of 2500 keys", had)
	}
	must.Succeed(t, st.Seal(state, storage.RootOf(from.Tree().Root(), state)))
	must.Get(st.Install(ctx))
	n.wantSound()
}

// TestPurgeSparesWhatCameBack guards K1: a pull brings back a record that a delete list already names.
func TestPurgeSparesWhatCameBack(t *testing.T) {
	t.Parallel()
	from := source(t, "a")
	n, r := bootstrapped(t, storage.OpenUnhurried)
	must.Succeed(t, n.put(r, 1000, "a"))
	release := r.View().Pin(time.Hour)
	must.Succeed(t, errors.Join(n.apply(r, "compact", func(b *storage.Batch) { b.DropOldest(kv("a"), 1) }), n.Flush(ctx)))
	st := must.Get(n.stage(r, from, &wire.RangeState{Desc: r.View().State().Desc, AppliedIndex: 50, AppliedTerm: 1}))
	must.Succeed(t, n.Flush(ctx))
	release()
	must.Succeed(t, n.PurgeAll())
	must.Get(st.Install(ctx))
	n.wantSound()
}

// TestRandomLifeWithAnyCache has readers, the flusher and the collector run beside random steps and crashes (I2, I4).
func TestRandomLifeWithAnyCache(t *testing.T) {
	t.Parallel()
	for seed := range uint64(2) {
		var worlds []string
		for _, cache := range []int64{1, 20 << 10, 1 << 30} {
			synctest.Test(t, func(t *testing.T) { worlds = append(worlds, randomLife(t, seed, cache)) })
		}
		wantEqual(t, fmt.Sprint("outcomes of seed ", seed), len(slices.Compact(worlds)), 1)
	}
}

func randomLife(t *testing.T, seed uint64, cache int64) string {
	random := rand.New(rand.NewPCG(seed, 9))
	n, _ := bootstrapped(t, withCache(cache))
	var readers sync.WaitGroup
	nextRange := wire.RangeID(2)
	for rev := int64(1); rev <= 120; rev++ {
		replicas := n.Replicas()
		r := replicas[random.IntN(len(replicas))]
		d := r.View().State().Desc
		keys := slices.DeleteFunc(numbered("k", 300), func(key string) bool { return random.IntN(3) > 0 || !d.Contains([]byte(key)) })
		switch choice := random.IntN(20); {
		case choice == 0 && len(replicas) == 1:
			must.Succeed(t, n.split(r, "k00150", nextRange))
			nextRange++
		case choice == 0:
			left := n.Replica(1)
			merged := n.desc(1, 1, "", "", left.View().State().Desc.Generation+1)
			must.Succeed(t, n.apply(left, "merge", func(b *storage.Batch) { b.Merge(replicas[1].View(), merged) }))
		case choice == 1:
			readers.Wait()
			must.Succeed(t, n.Flush(ctx))
			n.restart()
		case choice < 5:
			must.Succeed(t, n.apply(r, "compact", func(b *storage.Batch) {
				for _, key := range keys {
					b.DropOldest(kv(key), random.IntN(12))
				}
			}))
		case choice < 7:
			view := r.View()
			release := view.Pin(time.Hour)
			readers.Go(func() {
				defer release()
				time.Sleep(8 * time.Second)
				wantEqual(t, "damaged under a pin", readAll(t, view), 0)
			})
		default:
			must.Succeed(t, n.attach(r, rev, []int64{0, -1, 7, 8}[random.IntN(4)], keys...))
		}
		time.Sleep(time.Duration(random.IntN(600)) * time.Millisecond)
	}
	readers.Wait()
	n.wantSound()
	return n.world()
}
