package storage_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/storagetest"
	"github.com/flotilla-kv/flotilla/wire"
)

type step struct {
	name string
	run  func(*node) error
}

// lifeStory takes a store through every step of the life cycle.
func lifeStory(t *testing.T) []step {
	wide, narrow, high := source(t, "a", "c", "p", "z"), source(t, "a", "d"), source(t, "q", "z")
	state := func(d *wire.Descriptor, index, term uint64) *wire.RangeState {
		return &wire.RangeState{Desc: d, AppliedIndex: index, AppliedTerm: term}
	}
	return []step{
		{"found", (*node).found},
		{"write", func(n *node) error { return n.put(n.Replica(1), 1, "a", "b", "m", "x") }},
		{"overwrite and compact", func(n *node) error {
			n.Replica(1).Truncate(100)
			return n.apply(n.Replica(1), "compact", func(b *storage.Batch) {
				appendVersion(b, "a", 2, 0)
				b.DropOldest(kv("a"), 1)
				b.SetRecord(storage.Key("own", nil), []byte("left"))
			})
		}},
		{"attach", func(n *node) error { return n.attach(n.Replica(1), 3, 7, "b", "x") }},
		{"split", func(n *node) error { return n.split(n.Replica(1), "m", 2) }},
		{"write right", func(n *node) error { return n.put(n.Replica(2), 4, "m", "n") }},
		{"merge", func(n *node) error {
			return n.apply(n.Replica(1), "merge", func(b *storage.Batch) { b.Merge(n.Replica(2).View(), n.desc(1, 1, "", "", 3)) })
		}},
		{"split again", func(n *node) error { return n.split(n.Replica(1), "g", 3) }},
		{"snapshot past a merge", func(n *node) error { return n.install(n.Replica(1), wide, state(n.desc(1, 1, "", "", 5), 50, 2)) }},
		{"snapshot past a split", func(n *node) error { return n.install(n.Replica(1), narrow, state(n.desc(1, 1, "", "k", 6), 60, 3)) }},
		{"create", func(n *node) error { _, err := n.Create(4, 1); return err }},
		{"first snapshot", func(n *node) error { return n.install(n.Replica(4), high, state(n.desc(4, 1, "k", "", 6), 20, 2)) }},
		{"pull half", func(n *node) error {
			st, err := n.Replica(4).Stage(n.Replica(4).View().State().Desc)
			if err != nil {
				return err
			}
			st.Resume()
			defer st.Abort()
			return st.Add(ctx, recordOf(wide, "p"))
		}},
		{"collect pages", func(n *node) error { return n.PurgeAll() }},
		{"delete", func(n *node) error { return n.Replica(4).Discard() }},
		{"create again", func(n *node) error { _, err := n.Create(4, 2); return err }},
		{"snapshot again", func(n *node) error { return n.install(n.Replica(4), high, state(n.desc(4, 2, "k", "", 8), 30, 2)) }},
		{"defragment", func(n *node) error { return n.Defragment(ctx) }},
	}
}

// TestCrashAtEveryStep cuts the power at each sync and commit of the life cycle,
// then at each of recovery, and wants each step to be all or nothing (S3, L1, L2,
// L8). It does so again with bbolt falling back one commit, at once and
// just after a start (S4).
func TestCrashAtEveryStep(t *testing.T) {
	t.Parallel()
	story := lifeStory(t)
	whole := stopped(t, storage.OpenSmall, "")
	must.Succeed(t, whole.start(new(storagetest.Disk)))
	for i, s := range story {
		must.Succeed(t, whole.Close())
		whole.restart()
		before, start := whole.world(), stopped(t, nil, whole.dir).dir
		must.Succeed(t, s.run(whole))
		after := whole.world()
		t.Run(s.name, func(t *testing.T) {
			t.Parallel()
			for cut, finished := 0, false; !finished; cut++ {
				n := stopped(t, storage.OpenSmall, start)
				must.Succeed(t, n.start(&storagetest.Disk{Tear: rand.New(rand.NewPCG(uint64(i), uint64(cut)))}))
				must.Succeed(t, n.FlushOnce())
				n.disk.CutPowerAfter(cut)
				allowed := []string{before, after}
				if err := s.run(n); err == nil && n.Flush(ctx) == nil {
					allowed, finished = allowed[1:], true
				} else if !n.disk.Failed() {
					t.Fatal(err)
				}
				n.crash()
				fallen := stopped(t, storage.OpenSmall, n.dir)
				fallen.loseNewestCommit()
				fallsLater := stopped(t, storage.OpenSmall, n.dir)
				fallsLater.restart()
				fallsLater.crash()
				fallsLater.loseNewestCommit()
				wantRecovery(t, fallsLater, allowed)
				wantRecovery(t, n, allowed)
				wantRecovery(t, fallen, allowed)
			}
		})
	}
}

// wantRecovery starts a node with the power failing ever later, until it has recovered.
func wantRecovery(t *testing.T, n *node, allowed []string) {
	t.Helper()
	for cut := 2; ; cut++ { // The first two steps only sync the journal's files.
		disk := new(storagetest.Disk)
		disk.CutPowerAfter(cut)
		err := n.start(disk)
		if err == nil {
			err = n.FlushOnce()
		}
		if err == nil {
			break
		}
		wantError(t, err, storagetest.ErrPowerCut)
		n.crash()
	}
	n.restart()
	if !slices.Contains(allowed, n.world()) {
		t.Fatalf("recovered to %s, want one of %q", n.world(), allowed)
	}
	wantEqual(t, "has a cluster ID", n.Identity().ClusterId != 0, n.Replica(1) != nil)
	n.wantSound()
	if n.Replica(4) == nil {
		// Were D2 to come before D1, recovery would take the deletion for a merge, and bar the range.
		must.Get(n.Create(4, 3))
	}
	n.crash()
	must.Succeed(t, os.RemoveAll(n.dir))
}

// TestPowerCutKeepsAcknowledgedWrites tears the journal at each step while it
// changes files and is checkpointed (S2, S3).
func TestPowerCutKeepsAcknowledgedWrites(t *testing.T) {
	t.Parallel()
	n, r := bootstrapped(t, storage.OpenSmall)
	random := rand.New(rand.NewPCG(1, 2))
	acknowledged, term := map[uint64]string{}, uint64(1)
	for round := range 25 {
		n.disk.Tear = random
		n.disk.CutPowerAfter(round)
		for {
			// Each write is a new leader's, and may replace the end of the log.
			index := max(r.LastIndex()+1-random.Uint64N(2), wire.InitialIndex+1)
			data := fmt.Sprintf("%d %s", term, make([]byte, random.IntN(3000)))
			delete(acknowledged, index)
			if n.wait(r, hardState(term+1, 3, 0), entry(index, term+1, data)) != nil {
				break
			}
			acknowledged[index], term = data, term+1
		}
		n.restart()
		r = n.Replica(1)
		for index, data := range acknowledged {
			got, err := r.Entries(index, index+1, 0)
			if err != nil || string(got[0].Data) != data {
				t.Fatalf("round %d: entry %d is gone or changed: %v", round, index, err)
			}
		}
		if hard := r.HardState(); hard.GetTerm() < term || term > 1 && hard.GetVote() != 3 {
			t.Fatalf("round %d: got %v, want the vote of term %d", round, hard, term)
		}
		term = r.HardState().GetTerm()
	}
}

// TestPowerCutDuringFirstStart wants the next start to work, whatever is half written.
func TestPowerCutDuringFirstStart(t *testing.T) {
	t.Parallel()
	for cut := 0; ; cut++ {
		n := stopped(t, storage.OpenSmall, "")
		disk := &storagetest.Disk{Tear: rand.New(rand.NewPCG(0, uint64(cut)))}
		disk.CutPowerAfter(cut)
		if n.start(disk) == nil {
			return
		}
		if err := os.Truncate(filepath.Join(n.dir, "store.db.new"), 100); !errors.Is(err, os.ErrNotExist) {
			must.Succeed(t, err)
		}
		n.restart()
		must.Succeed(t, n.found())
	}
}

// TestLogOutlivesStateByOneCommit guards S4.
func TestLogOutlivesStateByOneCommit(t *testing.T) {
	t.Parallel()
	n, r := bootstrapped(t, storage.OpenUnhurried)
	must.Succeed(t, n.put(r, 1, "a"))
	r.Truncate(r.LastIndex())
	wantEqual(t, "first index before a flush", r.FirstIndex(), 11)
	must.Succeed(t, n.FlushOnce())
	wantEqual(t, "first index after one commit", r.FirstIndex(), 11)
	must.Succeed(t, n.FlushOnce())
	wantEqual(t, "first index after two commits", r.FirstIndex(), 12)
}

// TestIdleStoreReleasesLogAndRests wants flushes to happen unasked, and then to stop.
func TestIdleStoreReleasesLogAndRests(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		n, r := bootstrapped(t, storage.Open)
		must.Succeed(t, n.put(r, 1, "a"))
		must.Succeed(t, n.put(r, 2, "a"))
		must.Succeed(t, n.apply(r, "compact", func(b *storage.Batch) { b.DropOldest(kv("a"), 1) }))
		r.Truncate(r.LastIndex())
		time.Sleep(10 * time.Second)
		wantEqual(t, "first index", r.FirstIndex(), r.LastIndex()+1)
		stored := must.Get(n.RecordsOnDisk())
		wantEqual(t, "records on disk", stored, 1)
		steps := n.disk.Steps()
		time.Sleep(time.Hour)
		wantEqual(t, "steps while idle", n.disk.Steps(), steps)
	})
}
