package storage_test

import (
	"math"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/raft/v3"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/storage/storagetest"
	"github.com/flotilla-kv/flotilla/wire"
)

func TestOpenRefusals(t *testing.T) {
	t.Parallel()
	n, _ := bootstrapped(t, storage.OpenUnhurried)
	_, err := storage.Open(n.dir, storage.Options{})
	wantError(t, err, storage.ErrLocked)
	must.Succeed(t, n.SetFormat(3))
	n.crash()
	wantError(t, n.start(new(storagetest.Disk)), storage.ErrNewerFormat)
}

func TestLogReads(t *testing.T) {
	t.Parallel()
	n, r := bootstrapped(t, storage.OpenUnhurried)
	must.Succeed(t, n.wait(r, hardState(2, 1, 0), entry(11, 2, "a"), entry(12, 2, "b"), entry(13, 2, "c")))
	must.Succeed(t, n.wait(r, hardState(3, 0, 11), entry(12, 3, "longer")))
	for range 2 {
		wantEqual(t, "last index", r.LastIndex(), 12)
		_, err := r.Term(9)
		wantEqual(t, "term below the log", err, raft.ErrCompacted)
		_, err = r.Term(13)
		wantEqual(t, "term above the log", err, raft.ErrUnavailable)
		_, err = r.Entries(10, 12, math.MaxUint64)
		wantEqual(t, "entries below the log", err, raft.ErrCompacted)
		one, _ := r.Entries(11, 13, 0)
		both, _ := r.Entries(11, 13, r.LogBytes(0))
		wantEqual(t, "entries within no bytes", len(one), 1)
		wantEqual(t, "second entry", string(both[1].Data), "longer")
		wantEqual(t, "bytes of the first entry", r.LogBytes(10)-r.LogBytes(11)+5, r.LogBytes(11))
		must.Succeed(t, n.Close())
		n.restart()
		r = n.Replica(1)
	}
}

// TestReplicaIDsAreNeverReused guards L3 and L4.
func TestReplicaIDsAreNeverReused(t *testing.T) {
	t.Parallel()
	n, _ := bootstrapped(t, storage.OpenUnhurried)
	r := must.Get(n.Create(2, 5))
	_, err := n.Create(2, 6)
	wantError(t, err, storage.ErrExists)
	must.Succeed(t, r.Discard())
	wantEqual(t, "phase", r.Phase(), storage.Deleted)
	for range 3 { // From memory, from the journal, and from a checkpoint.
		for _, id := range []wire.ReplicaID{4, 5} {
			_, err = n.Create(2, id)
			wantError(t, err, storage.ErrDeleted)
		}
		n.restart()
		must.Succeed(t, n.FlushOnce())
	}
	r, err = n.Create(2, 6)
	must.Succeed(t, err)
	wantEqual(t, "phase", r.Phase(), storage.Uninitialized)
}

// TestInstallAlignsLog guards L1, L5 and A5.
func TestInstallAlignsLog(t *testing.T) {
	t.Parallel()
	from := source(t, "a")
	for name, c := range map[string]struct{ index, term, wantFirst, wantLast, wantTerm, wantVote uint64 }{
		"the log holds it":  {12, 2, 11, 13, 3, 9},
		"another leader's":  {12, 3, 13, 12, 3, 9},
		"from a later term": {20, 4, 21, 20, 4, 0},
	} {
		t.Run(name, func(t *testing.T) {
			n, r := bootstrapped(t, storage.OpenUnhurried)
			must.Succeed(t, n.wait(r, hardState(3, 9, 0), entry(11, 2, ""), entry(12, 2, ""), entry(13, 2, "")))
			must.Succeed(t, r.Quarantine("outvoted"))
			n.restart()
			r = n.Replica(1)
			_, err := r.Begin().Commit(ctx)
			wantError(t, err, storage.ErrQuarantined)
			state := &wire.RangeState{Desc: r.View().State().Desc, AppliedIndex: 9, AppliedTerm: 1}
			wantError(t, n.install(r, from, state), storage.ErrStale)

			state.AppliedIndex, state.AppliedTerm = c.index, c.term
			must.Succeed(t, n.install(r, from, state))
			must.Succeed(t, n.wait(r, hardState(3, 9, 0))) // A write from before the install changes nothing.
			for range 2 {
				hard := r.HardState()
				got := [...]uint64{r.FirstIndex(), r.LastIndex(), hard.GetTerm(), hard.GetVote(), hard.GetCommit()}
				wantEqual(t, "first, last, term, vote, commit", got, [...]uint64{c.wantFirst, c.wantLast, c.wantTerm, c.wantVote, c.index})
				n.wantSound()
				n.restart()
				r = n.Replica(1)
			}
		})
	}
}

// TestStageRefusals guards L6 and A6.
func TestStageRefusals(t *testing.T) {
	t.Parallel()
	n, left := bootstrapped(t, storage.OpenUnhurried)
	must.Succeed(t, n.split(left, "m", 2))
	third := must.Get(n.Create(3, 1))
	_, err := third.Stage(n.desc(3, 1, "t", "", 3))
	wantError(t, err, storage.ErrOverlap)
	_, err = left.Stage(n.desc(1, 1, "", "", 1))
	wantError(t, err, storage.ErrStale)

	must.Succeed(t, n.Replica(2).Discard())
	st := must.Get(third.Stage(n.desc(3, 1, "t", "", 3)))
	_, err = left.Stage(n.desc(1, 1, "", "", 4))
	wantError(t, err, storage.ErrOverlap)
	from := source(t, "a")
	record := must.Get(from.Record(kv("a"), item(from.Tree(), kv("a")).Latest()))
	if st.Add(ctx, record) == nil {
		t.Fatal("a stage took a key outside its span")
	}
	wantError(t, st.Add(ctx, record[:len(record)-1]), storage.ErrDamaged)
	wantError(t, st.Seal(&wire.RangeState{Desc: n.desc(3, 1, "t", "", 3), AppliedIndex: 20}, from.Root()), storage.ErrMismatch)
	st.Abort()

	// What a stale stage wrote must not take with it the same record, applied since.
	st, err = n.stage(left, from, &wire.RangeState{Desc: left.View().State().Desc, AppliedIndex: 20, AppliedTerm: 1})
	must.Succeed(t, err)
	must.Succeed(t, n.put(left, 1000, "a"))
	_, err = st.Install(ctx)
	wantError(t, err, storage.ErrStale)
	n.wantSound()
	n.restart()
	n.wantSound()
}

// TestSplitLooksAtRightHalf guards L7.
func TestSplitLooksAtRightHalf(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		existing wire.ReplicaID
		discard  bool
		wantKeys int64
	}{
		"has voted":  {existing: 1, wantKeys: 1},
		"added back": {existing: 2},
		"removed":    {existing: 1, discard: true},
	} {
		t.Run(name, func(t *testing.T) {
			n, left := bootstrapped(t, storage.OpenUnhurried)
			must.Succeed(t, n.put(left, 1, "a", "x"))
			right := must.Get(n.Create(2, c.existing))
			must.Succeed(t, n.wait(right, hardState(5, 3, 0)))
			if c.discard {
				must.Succeed(t, right.Discard())
			}
			must.Succeed(t, n.split(left, "m", 2))
			for range 2 {
				n.wantSound()
				right, keys := n.Replica(2), int64(0)
				wantEqual(t, "right half exists", right != nil, !c.discard)
				if right != nil {
					wantEqual(t, "vote", right.HardState().GetVote(), 3)
					if v := right.View(); v != nil {
						keys = must.Get(v.Tree().SpanTotals(storage.Span(nil))).Keys
					}
				}
				wantEqual(t, "keys on the right", keys, c.wantKeys)
				wantEqual(t, "keys on the left", n.Replica(1).View().Tree().Totals().Keys, 1)
				n.restart()
			}
		})
	}
}

// TestMergedRangeStaysGone guards L8.
func TestMergedRangeStaysGone(t *testing.T) {
	t.Parallel()
	n, left := bootstrapped(t, storage.OpenUnhurried)
	must.Succeed(t, n.split(left, "m", 2))
	right := n.Replica(2)
	early := right.View()
	must.Succeed(t, n.put(right, 1, "x"))
	merge := func(v *storage.View) error {
		return n.apply(left, "merge", func(b *storage.Batch) { b.Merge(v, n.desc(1, 1, "", "", 3)) })
	}
	wantError(t, merge(early), storage.ErrStale)
	must.Succeed(t, merge(right.View()))
	wantEqual(t, "phase", right.Phase(), storage.Deleted)
	n.restart()
	n.wantSound()
	wantEqual(t, "keys", n.Replica(1).View().Tree().Totals().Keys, 1)
	_, err := n.Create(2, 99)
	wantError(t, err, storage.ErrDeleted)
}

// TestPinsKeepRecordsButCrashesDoNot guards A1.
func TestPinsKeepRecordsButCrashesDoNot(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		n, r := bootstrapped(t, storage.Open)
		own := storage.Key("own", nil)
		set := func(value string) {
			must.Succeed(t, n.apply(r, value, func(b *storage.Batch) {
				// The same value is the same record only at the same index, or 2^32 entries on.
				defer b.Advance(b.State().AppliedIndex, b.State().AppliedTerm)
				b.Advance(1, b.State().AppliedTerm)
				b.SetRecord(own, []byte(value))
			}))
		}
		set("first")
		must.Succeed(t, n.put(r, 1, "a"))
		old := r.View()
		old.Pin(time.Minute)
		set("second")
		must.Succeed(t, n.apply(r, "compact", func(b *storage.Batch) { b.DropOldest(kv("a"), 1) }))
		time.Sleep(30 * time.Second)
		set("first") // The record is live again, though a delete list names it.
		must.Succeed(t, n.Flush(ctx))
		wantEqual(t, "damaged under the pin", readAll(t, old), 0)

		crashed := stopped(t, storage.OpenUnhurried, n.dir)
		crashed.restart()
		wantEqual(t, "state after a crash", crashed.world(), n.world())
		crashed.wantSound()

		time.Sleep(time.Minute)
		_, err := old.Value(ctx, kv("a"), item(old.Tree(), kv("a")).Latest())
		wantError(t, err, storage.ErrGone)
		n.wantSound()
	})
}

func TestBatch(t *testing.T) {
	t.Parallel()
	n, r := bootstrapped(t, storage.OpenUnhurried)
	before := r.View().Root()
	b := r.Begin()
	appendVersion(b, "a", 1, 0)
	v := item(b.Index(), kv("a")).Latest()
	got := must.Get(b.Value(ctx, kv("a"), v))
	wantEqual(t, "own write", string(got), string(valueOf(kv("a"), 1)))
	wantEqual(t, "value size", storage.ValueSize(kv("a"), v), len(got))
	b.MarkLost(kv("a"), v)
	for term := range uint64(100) {
		b.Advance(11+2*term, 2+term)
		b.Advance(12+2*term, 2+term)
	}
	wantEqual(t, "root before Commit", r.View().Root(), before)
	_, err := b.Commit(ctx)
	must.Succeed(t, err)
	must.Succeed(t, n.Close())
	n.restart()
	view := n.Replica(1).View()
	_, err = view.Value(ctx, kv("a"), item(view.Tree(), kv("a")).Latest())
	wantError(t, err, storage.ErrLost)
	terms := view.State().Terms
	wantEqual(t, "terms kept, and the start of the last", [2]uint64{uint64(len(terms)), terms[63].Index}, [2]uint64{64, 209})
}

func TestLoader(t *testing.T) {
	t.Parallel()
	n := stopped(t, storage.OpenUnhurried, "")
	load := func() *storage.Loader {
		l := must.Get(storage.NewLoader(n.dir))
		for i, key := range numbered("k", 20000) {
			must.Succeed(t, l.AppendVersion(kv(key), mst.Version{Rev: int64(i + 1)}, valueOf(kv(key), int64(i+1))))
		}
		l.SetRecord(storage.Key("own", nil), []byte("replaced"))
		l.SetRecord(storage.Key("own", nil), []byte("kept"))
		return l
	}
	must.Succeed(t, load().Abort())
	left := must.Get(os.ReadDir(n.dir))
	wantEqual(t, "files after Abort", len(left), 0)

	l := load()
	desc := &wire.Descriptor{RangeId: 1, Replicas: []*wire.Replica{{ReplicaId: 1, StoreId: uint64(l.StoreID())}}}
	must.Succeed(t, l.Finish(&wire.Restore{Bump: 7}, seed, &wire.RangeState{Desc: desc, AppliedIndex: wire.InitialIndex, AppliedTerm: wire.InitialTerm}))
	must.Succeed(t, l.Abort())
	_, err := storage.NewLoader(n.dir)
	wantError(t, err, storage.ErrNotEmpty)
	n.restart()
	n.wantSound()
	wantEqual(t, "keys", n.Replica(1).View().Tree().Totals().Keys, 20001)
	wantEqual(t, "cluster", n.Identity().ClusterId, 0)
	wantEqual(t, "bump", n.Identity().Restore.Bump, 7)
}

// TestSetAsideDeletesNothing guards A8.
func TestSetAsideDeletesNothing(t *testing.T) {
	t.Parallel()
	n, _ := bootstrapped(t, storage.OpenUnhurried)
	old := n.Identity().StoreId
	n.crash()
	wantEqual(t, "has set aside", storage.HasSetAside(n.dir), false)
	folder := must.Get(storage.SetAside(n.dir))
	wantEqual(t, "has set aside", storage.HasSetAside(n.dir), true)
	n.restart()
	wantEqual(t, "keeps its ID", n.Identity().StoreId == old, false)
	kept := stopped(t, storage.OpenUnhurried, folder)
	kept.restart()
	wantEqual(t, "ID of the old files", kept.Identity().StoreId, old)
}

// A lost delete list brings an old version back beside the new, and recovery may accept
// the replica so. The next write must still leave nothing of either.
func TestRecordHeldTwiceIsReplacedWhole(t *testing.T) {
	own := storage.Key("own", nil)
	set := func(b *storage.Batch) { b.SetRecord(own, []byte("value")) }
	for versions, write := range []func(*storage.Batch){func(b *storage.Batch) { b.DeleteRecord(own) }, set} {
		n, r := bootstrapped(t, storage.OpenUnhurried)
		must.Succeed(t, n.apply(r, "set", set))
		old := must.Get(r.View().Record(own, item(r.View().Tree(), own).Latest()))
		must.Succeed(t, n.apply(r, "set again", set))
		state := r.View().State()
		st := must.Get(r.Stage(state.Desc))
		must.Succeed(t, st.Add(ctx, old))
		must.Succeed(t, st.SealAsIs(state))
		must.Get(st.Install(ctx))

		must.Succeed(t, n.apply(r, "write", write))
		must.Succeed(t, n.Flush(ctx))
		n.restart()
		wantEqual(t, "versions", item(n.Replica(1).View().Tree(), own).Len(), versions)
		wantEqual(t, "quarantine cause", n.Replica(1).QuarantineCause(), "")
	}
}
