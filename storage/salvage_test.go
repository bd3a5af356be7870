package storage_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/storagetest"
)

// churned returns a running node whose free pages hold removed records and stale copies of live ones.
func churned(t *testing.T) (*node, storagetest.Places) {
	n, r := filled(t)
	must.Succeed(t, n.apply(r, "compact", func(b *storage.Batch) {
		for _, key := range numbered("k", 100) {
			b.DropOldest(kv(key), 2)
		}
	}))
	must.Succeed(t, errors.Join(n.FlushOnce(), n.FlushOnce(), n.FlushOnce(), n.FlushOnce()))
	return n, must.Get(storagetest.FindPlaces(n.dir))
}

// setAside returns the contents of the files with a name in set-aside/.
func (n *node) setAside(name string) (files [][]byte) {
	for _, path := range must.Get(filepath.Glob(filepath.Join(n.dir, "set-aside", "*", name))) {
		files = append(files, must.Get(os.ReadFile(path)))
	}
	return files
}

func (n *node) storeFile() os.FileInfo { return must.Get(os.Stat(filepath.Join(n.dir, "store.db"))) }

func erase(data []byte, places ...storagetest.Place) {
	for _, p := range places {
		clear(data[p.Start:p.End])
	}
}

// TestSalvageKeepsWhatPassesItsChecksum wants all live records and no others, whatever the pages say (K1).
func TestSalvageKeepsWhatPassesItsChecksum(t *testing.T) {
	t.Parallel()
	original, places := churned(t)
	want := original.world()
	original.crash()
	cases := map[string]func(n *node){}
	for _, kinds := range [][]string{
		{"leaf header", "leaf table"},
		{"root header", "root table", "branch header"},
		{"newest meta", "older meta"},
		{"freelist header", "leaf header"},
		{"record location"},
	} {
		cases[fmt.Sprint("no ", kinds)] = func(n *node) {
			n.edit("store.db", func(data []byte) {
				for _, kind := range kinds {
					erase(data, places[kind]...)
				}
			})
		}
	}
	for round := range *damageRounds {
		kinds := []string{"leaf header", "leaf table", "branch header", "branch table", "branch key", "freelist", "freelist header", "root header", "root table"}
		kind := kinds[round%len(kinds)]
		cases[fmt.Sprint("bit ", round, " in ", kind)] = func(n *node) { must.Get(places.FlipBit(n.dir, kind, rand.New(rand.NewPCG(5, uint64(round))))) }
	}
	for name, damage := range cases {
		t.Run(name, func(t *testing.T) {
			n := stopped(t, storage.OpenUnhurried, original.dir)
			damage(n)
			n.restart()
			wantEqual(t, "state", n.world(), want)
			n.wantSound()
		})
	}
}

// TestBranchToAStalePageBringsNothingBack points a branch at each free page in turn. Some are earlier versions of its child (K1).
func TestBranchToAStalePageBringsNothingBack(t *testing.T) {
	t.Parallel()
	original, places := churned(t)
	want := original.world()
	original.crash()
	firstChild, list := places["branch table"][0].Start+8, places["freelist"][0]
	for at := list.Start; at < list.End; at += 8 {
		n := stopped(t, storage.OpenUnhurried, original.dir)
		n.edit("store.db", func(data []byte) { copy(data[firstChild:][:8], data[at:]) })
		n.restart()
		wantEqual(t, "state", n.world(), want)
		n.crash()
	}
}

// TestUnreadableBytesAreSetAside destroys a record's header. Neither a scrub nor a Defragment may drop its value (K1).
func TestUnreadableBytesAreSetAside(t *testing.T) {
	t.Parallel()
	for _, running := range []bool{false, true} {
		n, _ := churned(t)
		n.spoil(kv("k00140<value of k00140 at 2>"), -20)
		if running {
			must.Succeed(t, n.Defragment(ctx))
		} else {
			n.restart()
			n.scrub()
			wantEqual(t, "pages set aside though a salvage gains nothing", len(n.setAside("store.db.pages")), 0)
			n.flip(kv("k00141<value of k00141 at 2>"), -20)
			n.scrub()
		}
		wantEqual(t, "damaged", readAll(t, n.Replica(1).View()), 1)
		kept := n.setAside("store.db.pages")
		if len(kept) != 1 || !bytes.Contains(kept[0], valueOf("k00140", 2)) || bytes.Contains(kept[0], valueOf("k00140", 4)) {
			t.Fatalf("running=%v: set-aside/ does not hold just the damaged page", running)
		}
		wantEqual(t, "HasSetAside", storage.HasSetAside(n.dir), false)
	}
}

// TestWholeFileIsKeptWhenLivePagesAreUnknown loses both the tree and the freelist (K1).
func TestWholeFileIsKeptWhenLivePagesAreUnknown(t *testing.T) {
	t.Parallel()
	n, places := churned(t)
	want := n.world()
	n.crash()
	n.edit("store.db", func(data []byte) { erase(data, places["freelist header"][0], places["branch header"][0]) })
	n.restart()
	wantEqual(t, "state", n.world(), want)
	wantEqual(t, "files set aside", len(n.setAside("store.db")), 1)
	n.wantSound() // The removed records that came back are purged again.
}

// TestDefragmentKeepsDamagedValues wants one flipped bit corrected, and worse damage copied as it is (K1).
func TestDefragmentKeepsDamagedValues(t *testing.T) {
	t.Parallel()
	n, r := filled(t)
	n.flip("<value of k00001 at 2>", 30)
	n.spoil("<value of k00002 at 2>", 30)
	must.Succeed(t, n.Defragment(ctx))
	wantEqual(t, "damaged", readAll(t, r.View()), 1)
	n.spoil("<value of k00002 at 2>", 30)
	wantEqual(t, "damaged once the fault has passed", readAll(t, r.View()), 0)
}

// TestPurgeRewritesNoDamagedPage damages a leaf so that bbolt would drop a live record from it, or keep a removed one (K1).
func TestPurgeRewritesNoDamagedPage(t *testing.T) {
	t.Parallel()
	for name, damage := range map[string]func(data []byte, header, table storagetest.Place){
		"count":    func(data []byte, header, _ storagetest.Place) { data[header.Start+10]-- },
		"size":     func(data []byte, _, table storagetest.Place) { data[table.End-4]-- },
		"key size": func(data []byte, _, table storagetest.Place) { data[table.End-8]-- },
		"key": func(data []byte, header, _ storagetest.Place) {
			data[header.Start+bytes.Index(data[header.Start:], []byte(kv("k00001<")))-62] ^= 1
		},
	} {
		t.Run(name, func(t *testing.T) {
			n, r := filled(t)
			unpin := r.View().Pin(time.Hour)
			must.Succeed(t, n.apply(r, "compact", func(b *storage.Batch) { b.DropOldest(kv("k00001"), 2) }))
			must.Succeed(t, n.Flush(ctx))
			places := must.Get(storagetest.FindPlaces(n.dir))
			n.edit("store.db", func(data []byte) {
				for i, header := range places["leaf header"] {
					if bytes.Contains(data[header.Start:][:storage.PageSize], []byte(kv("k00001<value of k00001 at 2>"))) {
						damage(data, header, places["leaf table"][i])
					}
				}
			})
			unpin()
			must.Succeed(t, n.FlushOnce())
			n.wantSound()
			n.restart()
			n.wantSound()
		})
	}
}

// TestSalvageWaitsForRoom guards K2. The damage hides every record from bbolt.
func TestSalvageWaitsForRoom(t *testing.T) {
	t.Parallel()
	for _, ending := range []string{"room is made", "the fault passes"} {
		synctest.Test(t, func(t *testing.T) {
			const capacity = 16 << 20
			original, _ := filled(t)
			must.Succeed(t, original.Close())
			n := stopped(t, storage.Open, original.dir)
			n.restart()
			time.Sleep(time.Minute)
			n.disk.SetCapacity(capacity)
			_, _, top := n.Pages()
			flip := func() { n.edit("store.db", func(data []byte) { data[top] ^= 1 }) }
			flip()
			damaged := n.storeFile()
			must.Succeed(t, n.put(n.Replica(1), 9, "z"))
			wantWaiting := func() {
				t.Helper()
				time.Sleep(time.Second)
				steps := n.disk.Steps()
				time.Sleep(10 * time.Minute)
				wantEqual(t, "writes while waiting", n.disk.Steps(), steps)
				if u := n.Usage(); u.RepairNeeds <= 0 || u.Salvaging {
					t.Fatalf("got %+v, want a repair that waits", u)
				}
				wantEqual(t, "damaged", readAll(t, n.Replica(1).View()), 0)
				r := n.Replica(1)
				must.Succeed(t, n.wait(r, hardState(r.HardState().GetTerm()+1, 7, 0)))
			}
			wantWaiting()
			if ending == "room is made" {
				must.Succeed(t, n.Close())
				disk := new(storagetest.Disk)
				disk.SetCapacity(capacity)
				must.Succeed(t, n.start(disk))
				wantEqual(t, "vote", n.Replica(1).HardState().GetVote(), 7)
				wantWaiting()
				disk.SetCapacity(capacity + n.Usage().RepairNeeds)
			} else {
				flip()
			}
			must.Succeed(t, n.Flush(ctx))
			time.Sleep(time.Second)
			wantEqual(t, "RepairNeeds", n.Usage().RepairNeeds, 0)
			wantEqual(t, "the file is the same", os.SameFile(damaged, n.storeFile()), ending == "the fault passes")
			want := n.world()
			n.restart()
			wantEqual(t, "state", n.world(), want)
			n.wantSound()
		})
	}
}

// TestFailedCopiesGrowRare has a disk that promises room and then refuses it (K2).
func TestFailedCopiesGrowRare(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		original, places := churned(t)
		original.crash()
		n, disk := stopped(t, storage.Open, original.dir), new(storagetest.Disk)
		n.edit("store.db", func(data []byte) { erase(data, places["branch header"]...) })
		disk.SetFull(true)
		must.Succeed(t, n.start(disk))
		if time.Sleep(time.Hour); disk.Steps() > 25 || n.Usage().RepairNeeds == 0 {
			t.Fatalf("%d writes in an hour, and %+v", disk.Steps(), n.Usage())
		}
		disk.SetFull(false)
		must.Succeed(t, n.put(n.Replica(1), 9, "z"))
		must.Succeed(t, n.Flush(ctx))
	})
}

// slowCopy starts a node on a copy of a filled store, where each step of copying the file takes a second.
func slowCopy(t *testing.T) (n *node, copying func() bool) {
	original, _ := churned(t)
	original.crash()
	n = stopped(t, storage.Open, original.dir)
	copying = func() bool { _, err := os.Stat(filepath.Join(n.dir, "store.db.copy")); return err == nil }
	must.Succeed(t, n.start(&storagetest.Disk{Latency: func() time.Duration {
		if copying() {
			return time.Second
		}
		return 0
	}}))
	time.Sleep(time.Minute)
	return n, copying
}

func TestSalvageHoldsUpNeitherTheJournalNorReads(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		n, copying := slowCopy(t)
		_, _, top := n.Pages()
		n.edit("store.db", func(data []byte) { data[top] ^= 1 })
		r := n.Replica(1)
		must.Succeed(t, n.put(r, 9, "z"))
		must.Await(t, "the copy starts", copying)
		must.Succeed(t, n.put(r, 10, "z"))
		wantEqual(t, "damaged", readAll(t, r.View()), 0)
		if u := n.Usage(); !copying() || !u.Salvaging || u.RepairNeeds != 0 {
			t.Fatalf("the salvage has ended, or is not reported: %+v", u)
		}
	})
}

func TestDefragmentOutlivesItsCaller(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		n, copying := slowCopy(t)
		leave := func() {
			t.Helper()
			impatient, cancel := context.WithTimeout(ctx, 500*time.Millisecond)
			defer cancel()
			wantError(t, n.Defragment(impatient), context.DeadlineExceeded)
			wantEqual(t, "copying", copying(), true)
		}
		before, steps := n.storeFile(), n.disk.Steps()
		leave()
		time.Sleep(time.Minute)
		wantEqual(t, "the file is the same", os.SameFile(before, n.storeFile()), false)
		once := n.disk.Steps() - steps

		leave()
		must.Succeed(t, n.Defragment(ctx))
		time.Sleep(time.Minute)
		if twice := n.disk.Steps() - steps - once; twice == 0 || twice > once {
			t.Errorf("two callers took %d steps, and one %d", twice, once)
		}

		leave()
		want := n.world()
		must.Succeed(t, n.Close())
		wantEqual(t, "copying", copying(), false)
		wantError(t, n.Defragment(ctx), storage.ErrClosed)
		n.restart()
		wantEqual(t, "state", n.world(), want)
	})
}

func TestMissingFileIsNamed(t *testing.T) {
	t.Parallel()
	for _, name := range storeFiles {
		n, _ := bootstrapped(t, storage.OpenUnhurried)
		must.Succeed(t, n.Defragment(ctx))
		wantEqual(t, "missing", n.MissingFile(), "")
		path := filepath.Join(n.dir, name)
		must.Succeed(t, os.Remove(path))
		wantEqual(t, "deleted", n.MissingFile(), name)
		must.Succeed(t, os.WriteFile(path, nil, 0o600))
		wantEqual(t, "replaced", n.MissingFile(), name)
	}
}

// TestReadAloneStartsASalvage has an idle store, whose damage no commit meets (K1).
func TestReadAloneStartsASalvage(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		n, _ := slowCopy(t)
		view, original := n.Replica(1).View(), n.storeFile()
		damagedLater := func() int {
			readAll(t, view)
			time.Sleep(2 * time.Minute)
			return readAll(t, view)
		}
		destroy := func() { n.spoil(kv("k00140<value of k00140 at 2>"), -20) }
		destroy()
		wantEqual(t, "damaged", damagedLater(), 1)
		wantEqual(t, "the file is left alone", os.SameFile(original, n.storeFile()), true)
		destroy()
		wantEqual(t, "damaged once the fault has passed", damagedLater(), 0)

		_, _, top := n.Pages()
		n.edit("store.db", func(data []byte) { data[top] ^= 1 })
		wantEqual(t, "damaged behind a bad page", damagedLater(), 0)
	})
}

// TestDamagedBranchKeyIsFound lowers each key of a branch a little, so that it still divides its children (S5).
func TestDamagedBranchKeyIsFound(t *testing.T) {
	t.Parallel()
	n, places := churned(t)
	for _, key := range places["branch key"][1:] {
		n.edit("store.db", func(data []byte) { data[key.End-1]-- })
		if _, err := n.RecordsOnDisk(); err == nil {
			t.Fatalf("the key at %d passes the audit", key.Start)
		}
		n.edit("store.db", func(data []byte) { data[key.End-1]++ })
	}
}

// TestLargeValuesSurviveEveryPageHeader has stale records whose overflow pages now hold live ones (K1).
func TestLargeValuesSurviveEveryPageHeader(t *testing.T) {
	t.Parallel()
	for name, damage := range map[string]func(header []byte){
		"ID":     func(header []byte) { header[0] ^= 1 },
		"erased": func(header []byte) { clear(header) },
	} {
		t.Run(name, func(t *testing.T) {
			n, r := bootstrapped(t, storage.OpenUnhurried)
			// Large records leave long runs of free pages, and smaller ones then take parts of those.
			for i := range 60 {
				size := 20_000 + i*7919%30_000
				if i < 12 {
					size *= 10
				}
				value := make([]byte, size)
				must.Get(rand.NewChaCha8([32]byte{byte(i)}).Read(value))
				must.Succeed(t, n.apply(r, "", func(b *storage.Batch) {
					b.DeleteRecord(storage.Key("own", fmt.Append(nil, i-12)))
					b.SetRecord(storage.Key("own", fmt.Append(nil, i)), value)
				}))
				must.Succeed(t, n.FlushOnce())
			}
			must.Succeed(t, errors.Join(n.FlushOnce(), n.FlushOnce(), n.FlushOnce()))
			n.edit("store.db", func(data []byte) {
				for id := 2; id < len(data)/storage.PageSize; id++ {
					if header := data[id*storage.PageSize:][:16]; binary.NativeEndian.Uint64(header) == uint64(id) {
						damage(header)
					}
				}
			})
			must.Succeed(t, errors.Join(n.put(r, 1, "z"), n.Flush(ctx)))
			wantEqual(t, "damaged", readAll(t, r.View()), 0)
		})
	}
}
