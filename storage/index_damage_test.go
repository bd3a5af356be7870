package storage_test

import (
	"bytes"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// TestScrubSuspectsOnlyWhatIsUnsound guards A7 and I1.
func TestScrubSuspectsOnlyWhatIsUnsound(t *testing.T) {
	t.Parallel()
	n, r := bootstrapped(t, storage.OpenUnhurried)
	for i, keys := range slices.Collect(slices.Chunk(numbered("k", 1000), 100)) {
		must.Succeed(t, n.put(r, 100*int64(i+1), keys...))
	}
	suspected := func() (revisions []int64) {
		must.Succeed(t, n.Flush(ctx))
		suspects := must.Get(n.Scrub(ctx, func(int) error { return nil }))
		for rev := int64(100); rev <= min(1000, suspects.Last()); rev += 100 {
			if suspects.Has(rev) {
				revisions = append(revisions, rev)
			}
		}
		return revisions
	}
	if got := suspected(); got != nil {
		t.Errorf("in a sound store, the revisions %v are suspect", got)
	}
	n.flip("<value of k00250 at", 5)
	n.spoil(kv("k00750<value of k00750 at"), -20) // This one cannot even be identified.
	if got, want := suspected(), []int64{300, 800}; !slices.Equal(got, want) {
		t.Errorf("the revisions %v are suspect, want %v", got, want)
	}
}

// TestNoStageStartsFromAnIndexBeingRebuilt guards I3. Its damaged page has the right hash, so a pull would keep it.
func TestNoStageStartsFromAnIndexBeingRebuilt(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		n, _ := varied(t)
		n.open = withCache(1)
		n.spoilRows(n.rows('p')...)
		n.spoil(kv("k00010<value of k00010 at 1>"), -20)
		n.restart()
		n.disk.SetFull(true) // The rebuild waits for a flush.
		r, read := n.Replica(1), make(chan error, 1)
		go func() { _, err := r.View().Tree().Get(kv("k00010")); read <- err }()
		must.Await(t, "the quarantine", func() bool { return r.QuarantineCause() == storage.CauseIndexRebuilt })
		_, err := r.Stage(r.View().State().Desc)
		wantError(t, err, storage.ErrStale)

		n.disk.SetFull(false)
		wantError(t, <-read, mst.ErrDamaged) // Its view still has the page.
		st := must.Get(r.Stage(r.View().State().Desc))
		defer st.Abort()
		wantError(t, st.SealRestored(), storage.ErrMismatch)
	})
}

// interruptedStage leaves range 1 with a stage that has a newer version of each key.
func (n *node) interruptedStage(keys []string) {
	n.t.Helper()
	from, r := source(n.t, keys...), n.Replica(1)
	st := must.Get(r.Stage(r.View().State().Desc))
	st.Resume()
	for _, key := range keys {
		must.Succeed(n.t, st.Add(ctx, recordOf(from, key)))
	}
	st.Abort()
}

// TestStagedRecordsDoNotSpoilAPageRepair guards I3 and I5.
func TestStagedRecordsDoNotSpoilAPageRepair(t *testing.T) {
	t.Parallel()
	n, r := bootstrapped(t, storage.OpenSmall)
	keys := numbered("k", 200)
	must.Succeed(t, errors.Join(n.put(r, 1, keys...), n.PurgeAll()))
	own := n.rows('p')
	n.interruptedStage(keys)
	must.Succeed(t, n.Close())
	n.spoilRows(own...)
	n.restart()
	wantEqual(t, "damaged", readAll(t, n.Replica(1).View()), 0)
	wantEqual(t, "quarantine", n.Replica(1).QuarantineCause(), "")
}

// TestCollectionKeepsTheSoundPagesOfAStage guards I3 and I5: whichever of its pages is damaged, an
// installed stage can be repaired. A page that was purged would count as gone, and never be.
func TestCollectionKeepsTheSoundPagesOfAStage(t *testing.T) {
	t.Parallel()
	original, _ := bootstrapped(t, storage.OpenSmall)
	original.interruptedStage(numbered("k", 200))
	must.Succeed(t, errors.Join(original.PurgeAll(), original.Close()))
	installed := 0
	for _, page := range original.rows('p') {
		n := stopped(t, storage.OpenSmall, original.dir)
		n.spoilRows(page)
		n.restart()
		must.Succeed(t, n.PurgeAll())
		state := &wire.RangeState{Desc: n.Replica(1).View().State().Desc, AppliedIndex: 50, AppliedTerm: 1}
		st := must.Get(n.Replica(1).Stage(state.Desc))
		st.Resume()
		must.Succeed(t, st.SealAsIs(state))
		if _, err := st.Install(ctx); errors.Is(err, storage.ErrGone) {
			t.Fatal(err)
		} else if err == nil {
			installed++
		} else {
			st = must.Get(n.Replica(1).Stage(state.Desc))
			wantEqual(t, "a stage that cannot be installed was kept", st.Resume(), false)
			st.Discard()
		}
		n.wantSound()
		n.crash()
	}
	wantEqual(t, "any stage was installed", installed > 0, true)
}

// TestDamageInTheLastCheckpointStopsNoCollection guards I2 and I3. The replica's index no longer has the page.
func TestDamageInTheLastCheckpointStopsNoCollection(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		n, r := bootstrapped(t, storage.Open)
		must.Succeed(t, errors.Join(n.put(r, 1, numbered("k", 20000)...), n.Close()))
		pages := n.rows('p')
		root := pages[len(pages)-1]
		n.restart()
		must.Succeed(t, errors.Join(n.put(n.Replica(1), 2, "k00001"), n.Flush(ctx)))
		n.spoilRows(root)
		n.WakeCollector()
		time.Sleep(time.Minute)
		if slices.ContainsFunc(n.rows('p'), func(row []byte) bool { return bytes.HasPrefix(row, root[:9]) }) {
			t.Error("the page is still in the file")
		}
	})
}

// TestPinIndexKeepsPagesButNoRecords guards A1.
func TestPinIndexKeepsPagesButNoRecords(t *testing.T) {
	t.Parallel()
	n, r := bootstrapped(t, storage.OpenSmall)
	must.Succeed(t, errors.Join(n.put(r, 1, "a"), n.FlushOnce()))
	pinned := r.View()
	pinned.PinIndex(time.Hour)
	must.Succeed(t, errors.Join(n.apply(r, "compact", func(b *storage.Batch) { b.DropOldest(kv("a"), 1) }), n.PurgeAll()))
	_, err := pinned.Record(kv("a"), item(pinned.Tree(), kv("a")).Latest())
	wantError(t, err, storage.ErrGone)
}
