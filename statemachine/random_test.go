package statemachine_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/statemachine/machinetest"
	"github.com/flotilla-kv/flotilla/wire"
)

const leaseIDs = 3

// dice makes requests over a few keys, so that they collide.
type dice struct {
	*rand.Rand
	model *model
}

func (d dice) oneIn(n int) bool { return d.IntN(n) == 0 }
func (d dice) key() []byte      { return []byte{'a' + byte(d.IntN(16))} }
func (d dice) value() []byte    { return []byte("xyz")[:d.IntN(4)] }
func (d dice) revision() int64  { return max(0, d.model.revision()+1-d.Int64N(25)) }

func (d dice) sometimes(n int, v int64) int64 {
	if d.oneIn(n) {
		return v
	}
	return 0
}

func (d dice) end() []byte { return [][]byte{nil, {0}, d.key(), d.key()}[d.IntN(4)] }

func (d dice) rangeRequest() *pb.RangeRequest {
	return &pb.RangeRequest{
		Key: d.key(), RangeEnd: d.end(), Limit: d.Int64N(5) - 1, Revision: d.sometimes(4, d.revision()),
		SortOrder: pb.RangeRequest_SortOrder(d.IntN(3)), SortTarget: pb.RangeRequest_SortTarget(d.IntN(5)),
		KeysOnly: d.oneIn(4), CountOnly: d.oneIn(8),
		MinModRevision: d.sometimes(8, d.revision()), MaxModRevision: d.sometimes(8, d.revision()),
		MinCreateRevision: d.sometimes(8, d.revision()), MaxCreateRevision: d.sometimes(8, d.revision()),
	}
}

func (d dice) put() *pb.PutRequest {
	return &pb.PutRequest{
		Key: d.key(), Value: d.value(), Lease: d.sometimes(5, 1+d.Int64N(leaseIDs)),
		PrevKv: d.oneIn(3), IgnoreValue: d.oneIn(16), IgnoreLease: d.oneIn(16),
	}
}

func (d dice) deleteRange() *pb.DeleteRangeRequest {
	r := &pb.DeleteRangeRequest{Key: d.key(), PrevKv: d.oneIn(2)}
	if d.oneIn(4) {
		r.RangeEnd = d.end()
	}
	return r
}

func (d dice) compare() *pb.Compare {
	c := []*pb.Compare{
		{Target: pb.Compare_VERSION, TargetUnion: &pb.Compare_Version{Version: d.Int64N(3)}},
		{Target: pb.Compare_CREATE, TargetUnion: &pb.Compare_CreateRevision{CreateRevision: d.sometimes(2, d.revision())}},
		{Target: pb.Compare_MOD, TargetUnion: &pb.Compare_ModRevision{ModRevision: d.sometimes(2, d.revision())}},
		{Target: pb.Compare_VALUE, TargetUnion: &pb.Compare_Value{Value: d.value()}},
		{Target: pb.Compare_LEASE, TargetUnion: &pb.Compare_Lease{Lease: d.Int64N(leaseIDs)}},
	}[d.IntN(5)]
	c.Key, c.RangeEnd, c.Result = d.key(), d.end(), pb.Compare_CompareResult(d.IntN(4))
	return c
}

func (d dice) txn(depth int) *pb.TxnRequest {
	txn := &pb.TxnRequest{Success: d.branch(depth), Failure: d.branch(depth)}
	for range d.IntN(3) {
		txn.Compare = append(txn.Compare, d.compare())
	}
	return txn
}

func (d dice) branch(depth int) (ops []*pb.RequestOp) {
	for range d.IntN(6) {
		switch n := d.IntN(8); {
		case n < 3:
			ops = append(ops, putOp(d.put()))
		case n == 3:
			ops = append(ops, &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: d.deleteRange()}})
		case n == 4 && depth > 0:
			ops = append(ops, &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: d.txn(depth - 1)}})
		default:
			ops = append(ops, rangeOp(d.rangeRequest()))
		}
	}
	return ops
}

func (d dice) command() *wire.Command {
	switch n := d.IntN(24); {
	case n < 8:
		return putCommand(d.put())
	case n < 17:
		return txnCommand(d.txn(2))
	case n == 17:
		return &wire.Command{Op: &wire.Command_DeleteRange{DeleteRange: d.deleteRange()}}
	case n == 18:
		return compact(d.revision())
	case n == 19:
		return sweep(d.revision())
	case n == 20:
		return revoke(1+d.Int64N(leaseIDs), 0)
	}
	return grant(1+d.Int64N(leaseIDs), 60)
}

// halves shows one range as two, as the keyspace does with many.
type halves struct{ *statemachine.Reader }

func (h halves) Part(ctx context.Context, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	middle := []byte("h")
	if span := statemachine.SpanOf(r.Key, r.RangeEnd); len(r.RangeEnd) == 0 || !span.Contains(middle) {
		return h.Reader.Part(ctx, r)
	}
	left, right := proto.CloneOf(r), proto.CloneOf(r)
	left.RangeEnd, right.Key = middle, middle
	a, errLeft := h.Reader.Part(ctx, left)
	b, errRight := h.Reader.Part(ctx, right)
	if err := errors.Join(errLeft, errRight); err != nil {
		return nil, err
	}
	return statemachine.MergeParts(r, []*pb.RangeResponse{a, b}), nil
}

// TestAgainstModel also guards A1: a follower, which skips replies and restarts
// now and then, has the leader's contents after every entry.
func TestAgainstModel(t *testing.T) {
	for seed := range uint64(4) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			d := dice{rand.New(rand.NewPCG(seed, 0)), newModel()}
			leader, follower := machinetest.New(t), machinetest.New(t)
			for range 600 {
				before := leader.State()
				heldBefore := must.Get(before.LeaseKeys(t.Context(), 1))
				applyRandomEntry(t, d, leader, follower)
				if !reflect.DeepEqual(must.Get(before.LeaseKeys(t.Context(), 1)), heldBefore) {
					t.Fatal("applying changed an earlier state")
				}
				if d.oneIn(20) {
					follower.Reopen()
				}
				wantSameContents(t, leader.State(), follower.State())
				checkRandomReads(t, d, follower.State())
				checkChanges(t, d, follower.State())
			}
		})
	}
}

func applyRandomEntry(t *testing.T, d dice, leader, follower *machinetest.Range) {
	entry := &wire.Entry{}
	for range 1 + d.IntN(3) {
		entry.Commands = append(entry.Commands, d.command())
	}
	follower.Apply(1, entry, false)
	for i, got := range leader.Apply(1, entry, true).Results {
		want, wantErr := d.model.apply(entry.Commands[i])
		if err := statemachine.Err(got); !errors.Is(err, wantErr) || err == nil && !proto.Equal(got, want) {
			t.Fatalf("%v\n got %v\nwant %v, %v", entry.Commands[i], got, want, wantErr)
		}
	}
}

func checkRandomReads(t *testing.T, d dice, s *statemachine.State) {
	for range 5 {
		r := d.rangeRequest()
		want, wantErr := d.model.rangeKeys(r)
		for _, src := range []statemachine.Source{latest(s), halves{latest(s)}} {
			if got, err := statemachine.Range(t.Context(), src, r); !errors.Is(err, wantErr) || !proto.Equal(got, want) {
				t.Fatalf("%T %v\n got %v, %v\nwant %v, %v", src, r, got, err, want, wantErr)
			}
		}
	}
	id := 1 + d.Int64N(leaseIDs)
	if got, want := must.Get(s.LeaseKeys(t.Context(), id)), d.model.leaseKeys(id); !reflect.DeepEqual(got, want) {
		t.Fatalf("lease %d holds %q, want %q", id, got, want)
	}
}

// checkChanges reads from the compaction point in small pages, and from two spans.
func checkChanges(t *testing.T, d dice, s *statemachine.State) {
	got, want := &wire.Changes{Through: max(s.Compacted()-1, 0)}, &wire.Changes{Through: s.Revision()}
	_, unswept := s.History(s.Compacted()-1, s.Revision())
	for _, c := range d.model.changes {
		switch {
		case c.Kv.ModRevision == s.Compacted() && !unswept:
			want.Changes = append(want.Changes, &wire.Change{Op: c.Op, Kv: c.Kv})
		case c.Kv.ModRevision >= s.Compacted():
			want.Changes = append(want.Changes, c)
		}
	}
	for got.Through < s.Revision() {
		var parts []*wire.Changes
		for _, span := range []statemachine.Span{{End: []byte("h")}, {Start: []byte("h")}} {
			parts = append(parts, must.Get(s.Changes(t.Context(), &wire.ChangesRequest{
				Start: span.Start, End: span.End, After: got.Through, Through: s.Revision(), MaxBytes: d.Int64N(4000), PrevKv: true,
			})))
		}
		page := statemachine.MergeChanges(s.Revision(), parts)
		if page.Through <= got.Through {
			t.Fatalf("no progress after revision %d", got.Through)
		}
		got.Changes, got.Through = append(got.Changes, page.Changes...), page.Through
	}
	if !proto.Equal(got, want) {
		t.Fatalf("changes from %d\n got %v\nwant %v", s.Compacted(), got, want)
	}
}

// FuzzApply gives the machine entries that no correct node would send.
func FuzzApply(f *testing.F) {
	d := dice{rand.New(rand.NewPCG(1, 0)), newModel()}
	for range 5 {
		f.Add(must.Get(proto.Marshal(&wire.Entry{Commands: []*wire.Command{d.command(), {}, d.command()}})))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		entry := &wire.Entry{}
		if proto.Unmarshal(data, entry) != nil || entry.Control != nil {
			return
		}
		leader, follower := machinetest.New(t), machinetest.New(t)
		leader.Apply(1, entry, true)
		follower.Apply(1, entry, false)
		wantSameContents(t, leader.State(), follower.State())
	})
}
