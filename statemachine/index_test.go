package statemachine_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/statemachine/machinetest"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

const pagedKeys = 3000

// paged returns a range whose keys all have lease 1, and whose cache holds next to nothing.
func paged(t *testing.T) *machinetest.Range {
	r, entry := machinetest.New(t), &wire.Entry{Commands: []*wire.Command{grant(1, 60)}}
	for i := range pagedKeys {
		entry.Commands = append(entry.Commands, putCommand(&pb.PutRequest{Key: fmt.Appendf(nil, "k%06d", i), Value: []byte("v"), Lease: 1}))
	}
	r.Apply(1, entry, false)
	r.Restart(1)
	return r
}

func deleteAll() *wire.Command {
	return &wire.Command{Op: &wire.Command_DeleteRange{DeleteRange: &pb.DeleteRangeRequest{Key: []byte{0}, RangeEnd: []byte{0}}}}
}

func errorOf[T any](_ T, err error) error { return err }

// readErrors makes every kind of read.
func readErrors(ctx context.Context, s *statemachine.State) map[string]error {
	history, _ := s.History(-1, s.Revision())
	_, _, sizeErr := latest(s).Size(ctx, everything())
	return map[string]error{
		"get":        errorOf(latest(s).Part(ctx, &pb.RangeRequest{Key: []byte("k000007"), KeysOnly: true})),
		"list":       errorOf(latest(s).Part(ctx, everything())),
		"past count": errorOf(s.At(100).Part(ctx, &pb.RangeRequest{Key: []byte("k"), RangeEnd: []byte("l"), CountOnly: true})),
		"size":       sizeErr,
		"changes":    errorOf(s.Changes(ctx, &wire.ChangesRequest{After: 1, Through: 10})),
		"hash":       errorOf(s.Hash(statemachine.Span{}, 100, -1)),
		"lease keys": errorOf(s.LeaseKeys(ctx, 1)),
		"outlines":   history.Outlines(ctx, func(statemachine.Outline) {}),
		"replay":     history.Replay(ctx, 1, func(*wire.Change) error { return nil }),
	}
}

// TestUnreadableIndexIsNoAbsence guards I3.
func TestUnreadableIndexIsNoAbsence(t *testing.T) {
	r := paged(t)
	must.Succeed(t, r.Store().Close())
	errs := readErrors(t.Context(), r.State())
	errs["decision"] = errorOf(r.State().Decision(t.Context(), &wire.Round{Term: 1}))
	errs["directory"] = errorOf(r.State().Directory(t.Context()))
	errs["access"] = errorOf(statemachine.StoredAccess(t.Context(), r.State().View()))
	for read, err := range errs {
		if status.Code(err) != codes.Unavailable {
			t.Errorf("%s: got %v", read, err)
		}
	}
}

// TestUnreadableIndexIsNoOutcome guards I3 and A1: the batch fails, whatever the command, and the replica stays sound.
func TestUnreadableIndexIsNoOutcome(t *testing.T) {
	r := paged(t)
	r.Do(compact(100))
	r.Do(put("k000001", "v"))
	r.Do(compact(r.State().Revision()))
	r.Restart(1)
	must.Succeed(t, r.Store().Close())
	key, replica := []byte("k000007"), r.State().View().Replica()
	for _, c := range []*wire.Command{
		put("k000007", "v"), putCommand(&pb.PutRequest{Key: key, IgnoreValue: true}), deleteAll(), revoke(1, 0), sweep(r.State().Revision()),
		txnCommand(&pb.TxnRequest{Compare: []*pb.Compare{{Key: key}}}),
		{Op: &wire.Command_MarkLost{MarkLost: &wire.MarkLost{Key: key, Revision: 9}}},
	} {
		batch := replica.Begin()
		results, err := r.State().Begin(batch, nil).Apply(t.Context(), 1, &wire.Entry{Commands: []*wire.Command{c}}, true)
		if err == nil || !errors.Is(batch.Err(), storage.ErrClosed) || replica.QuarantineCause() != "" {
			t.Errorf("%v: got %v, %v; the batch says %v, and the replica %q", c, results, err, batch.Err(), replica.QuarantineCause())
		}
	}
}

// overtake replaces every key's history, and has the store free all that no reader has pinned.
func overtake(t *testing.T, r *machinetest.Range) {
	fill(r, pagedKeys, pagedKeys, "new")
	point := r.State().Revision()
	for r.Do(compact(point)); r.State().Swept() < point; {
		r.Do(sweep(point))
	}
	must.Succeed(t, r.Store().Defragment(t.Context()))
}

func TestOutdatedStateIsGone(t *testing.T) {
	t.Parallel()
	r := paged(t)
	old := r.State()
	overtake(t, r)
	for read, err := range readErrors(t.Context(), old) {
		if !errors.Is(err, statemachine.ErrStateGone) {
			t.Errorf("%s: got %v", read, err)
		}
	}
}

// TestLongReadKeepsItsState guards A1: the store frees nothing under a read, however long that takes.
func TestLongReadKeepsItsState(t *testing.T) {
	t.Parallel()
	r, overtaken := paged(t), false
	ctx := statemachine.WithMeter(t.Context(), func(int) error {
		if !overtaken {
			overtake(t, r)
		}
		overtaken = true
		return nil
	})
	kvs := must.Get(latest(r.State()).Part(ctx, everything())).Kvs
	if !overtaken || len(kvs) != pagedKeys || string(kvs[pagedKeys-1].Value) != "v" {
		t.Errorf("overtaken is %v, and %d keys were read", overtaken, len(kvs))
	}
}

// TestLargeDeletionsNumberTheirKeys covers deletions that list their keys a chunk at a time (I2).
func TestLargeDeletionsNumberTheirKeys(t *testing.T) {
	for _, c := range []*wire.Command{deleteAll(), revoke(1, 0)} {
		r := paged(t)
		revision := r.Do(c).Revision
		changes := must.Get(r.State().Changes(t.Context(), &wire.ChangesRequest{After: revision - 1, Through: revision})).Changes
		for i, change := range changes {
			if !statemachine.IsDeletion(change.Kv) || int(change.Op) != i || string(change.Kv.Key) != fmt.Sprintf("k%06d", i) {
				t.Fatalf("%v: change %d is %v", c, i, change)
			}
		}
		if left := must.Get(r.State().LeaseKeys(t.Context(), 1)); len(changes) != pagedKeys || len(left) > 0 {
			t.Errorf("%v: %d keys were deleted, and the lease still has %d", c, len(changes), len(left))
		}
	}
}

// TestSweepStopsWhereFormat1Did guards A1. A step passes over subtrees, but must end at the same key as a walk of all.
func TestSweepStopsWhereFormat1Did(t *testing.T) {
	const keys, stepKeys, stepVersions = 80_000, 32768, 4096
	r, random := machinetest.New(t), rand.New(rand.NewPCG(1, 1))
	fill(r, keys, keys, "")
	again := &wire.Entry{}
	for range 6000 { // The first step ends at its last key, and the second at its last version.
		again.Commands = append(again.Commands, put(fmt.Sprintf("k%06d", 32_700+random.IntN(8000)), ""))
	}
	r.Apply(1, again, false)
	point := r.State().Revision()
	r.Do(compact(point))
	var got, want []string
	for cursor := ""; r.State().Swept() < point; {
		seen, versions, next := 0, 0, ""
		must.Succeed(t, r.State().View().Tree().Ascend(storage.KVPrefix+cursor, "", func(item mst.Item) error {
			if seen, versions = seen+1, versions+item.Len()-1; seen == stepKeys || versions > stepVersions {
				next = item.Key()[len(storage.KVPrefix):]
				return mst.Stop
			}
			return nil
		}))
		r.Do(sweep(point))
		var header wire.Header
		must.Succeed(t, proto.Unmarshal(r.State().View().State().Machine, &header))
		cursor = string(header.Compaction.Cursor)
		got, want = append(got, cursor), append(want, next)
	}
	if left := r.State().View().Tree().Totals().Versions; !slices.Equal(got, want) || len(got) < 4 || left != keys {
		t.Errorf("the steps ended at %q and left %d versions, want %q", got, left, want)
	}
}

// TestCleanKeysAreNotRead guards I1 and I2: these pass over the keys that have nothing for them.
func TestCleanKeysAreNotRead(t *testing.T) {
	r := paged(t)
	r.Do(put("k000007", "again"))
	point := r.State().Revision()
	r.Do(compact(point))
	r.Restart(0)
	reads := func(do func()) int64 {
		before := r.Store().Usage().Cache.Reads
		do()
		return r.Store().Usage().Cache.Reads - before
	}
	r.Reopen()
	few := r.Store().Usage().Cache.Reads + reads(func() {
		must.Get(r.State().Hash(statemachine.Span{}, point, point))
		r.Do(sweep(point))
	})
	if rest := reads(func() { must.Get(latest(r.State()).Part(t.Context(), everything())) }); r.State().Swept() != point || few > rest/4 {
		t.Errorf("a start, a hash and a sweep to %d read %d pages, and left %d unread", r.State().Swept(), few, rest)
	}
}

// TestHistoryIsWhatASweepLeaves covers a backup or a hash that is taken between a compaction and its sweep.
func TestHistoryIsWhatASweepLeaves(t *testing.T) {
	d, r := dice{Rand: rand.New(rand.NewPCG(2, 0))}, machinetest.New(t)
	read := func(point, revision int64) (changes []string) {
		history, _ := r.State().History(point, revision)
		var outlines int
		var sum uint64
		must.Succeed(t, history.Outlines(t.Context(), func(o statemachine.Outline) { outlines, sum = outlines+1, sum+o.Digest }))
		must.Succeed(t, history.Replay(t.Context(), 1, func(c *wire.Change) error { changes = append(changes, c.String()); return nil }))
		if hash := must.Get(r.State().Hash(statemachine.Span{}, revision, point)); outlines != len(changes) || hash != sum {
			t.Fatalf("%d outlines add up to %x, but there are %d changes and the hash is %x", outlines, sum, len(changes), hash)
		}
		return changes
	}
	for range 20 {
		for range 100 {
			if d.oneIn(4) {
				r.Do(&wire.Command{Op: &wire.Command_DeleteRange{DeleteRange: &pb.DeleteRangeRequest{Key: d.key()}}})
			} else {
				r.Do(put(string(d.key()), "v"))
			}
		}
		revision := r.State().Revision() - d.Int64N(10)
		point := revision - d.Int64N(20)
		r.Do(compact(point))
		before := read(point, revision)
		r.Do(sweep(point))
		if after := read(point, revision); !slices.Equal(before, after) || len(after) == 0 {
			t.Fatalf("before the sweep to %d: %v\nafter it: %v", point, before, after)
		}
	}
}
