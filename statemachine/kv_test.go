package statemachine_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/statemachine/machinetest"
	"github.com/flotilla-kv/flotilla/wire"
)

func everything() *pb.RangeRequest { return &pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}} }

// TestSweepIsBounded guards A1, for one long history and for many keys.
func TestSweepIsBounded(t *testing.T) {
	for _, keys := range []int{1, 40_000} {
		r := machinetest.New(t)
		fill(r, keys+10_000, keys, "v")
		point := r.State().Revision()
		wantFailure(t, r.Do(compact(point)), wire.Failure_NO_FAILURE)
		hash := must.Get(r.State().Hash(statemachine.Span{}, point, point))
		history := &wire.ChangesRequest{After: 1, Through: 2}
		if got := must.Get(r.State().Changes(t.Context(), history)); len(got.Changes) != 1 {
			t.Fatalf("before the sweep a watcher got %v", got)
		}

		versions := func() int64 { return r.State().View().Tree().Totals().Versions }
		for steps := 0; r.State().Swept() < point; steps++ {
			before := versions()
			r.Do(sweep(point))
			if removed := before - versions(); removed > 4096 || steps > 5 {
				t.Fatalf("step %d removed %d versions", steps, removed)
			}
			if got := must.Get(r.State().Hash(statemachine.Span{}, point, point)); got != hash {
				t.Fatalf("step %d changed the hash", steps)
			}
			if _, err := r.State().Changes(t.Context(), history); !errors.Is(err, rpctypes.ErrGRPCCompacted) {
				t.Fatalf("during the sweep a watcher got %v", err)
			}
		}
		if versions() != int64(keys) {
			t.Fatalf("%d versions are left of %d keys", versions(), keys)
		}
	}
}

func TestHashIsOfOneRevision(t *testing.T) {
	r := machinetest.New(t)
	hash := func(revision int64) uint64 { return must.Get(r.State().Hash(statemachine.Span{}, revision, -1)) }
	r.Do(put("a", "1"))
	before := hash(2)
	r.Do(put("a", "2"))
	if hash(2) != before || hash(3) == before {
		t.Fatalf("hashes %x, then %x and %x", before, hash(2), hash(3))
	}
}

func withLostKey(t *testing.T) *machinetest.Range {
	r := machinetest.New(t)
	for _, key := range []string{"a", "b", "c"} {
		r.Do(put(key, "v"))
	}
	r.Do(&wire.Command{Op: &wire.Command_MarkLost{MarkLost: &wire.MarkLost{Key: []byte("b"), Revision: 3}}})
	return r
}

// TestLostValueFailsOnlyItsReaders guards A4. It also shows that these reads fetch no other value.
func TestLostValueFailsOnlyItsReaders(t *testing.T) {
	s := withLostKey(t).State()
	if _, err := statemachine.Range(t.Context(), latest(s), everything()); status.Code(err) != codes.DataLoss || !strings.Contains(err.Error(), `"b"`) {
		t.Fatalf("reading a lost value: %v", err)
	}
	for _, narrow := range []func(*pb.RangeRequest){
		func(r *pb.RangeRequest) { r.KeysOnly = true },
		func(r *pb.RangeRequest) { r.Limit = 1 },
		func(r *pb.RangeRequest) { r.MinModRevision = 4 },
		func(r *pb.RangeRequest) {
			r.Limit, r.SortTarget, r.SortOrder = 1, pb.RangeRequest_CREATE, pb.RangeRequest_DESCEND
		},
	} {
		r := everything()
		narrow(r)
		if resp, err := statemachine.Range(t.Context(), latest(s), r); err != nil || resp.Count != 3 {
			t.Errorf("%v: got %v, %v", r, resp, err)
		}
	}

	if got := must.Get(s.Changes(t.Context(), &wire.ChangesRequest{After: 1, Through: 4})); got.Through != 2 || len(got.Changes) != 1 {
		t.Errorf("history up to the lost value: %v", got)
	}
	if _, err := s.Changes(t.Context(), &wire.ChangesRequest{After: 2, Through: 4}); status.Code(err) != codes.DataLoss {
		t.Errorf("history from the lost value: %v", err)
	}
}

// TestWritesOverLostValue guards A1 and A4: replicas agree, whether or not they work out the reply.
func TestWritesOverLostValue(t *testing.T) {
	b := []byte("b")
	write := []*pb.RequestOp{putOp(&pb.PutRequest{Key: b})}
	for _, test := range []struct {
		command  *wire.Command
		failure  wire.Failure
		revision int64
	}{
		{put("b", "new"), wire.Failure_NO_FAILURE, 5},
		{&wire.Command{Op: &wire.Command_DeleteRange{DeleteRange: &pb.DeleteRangeRequest{Key: b}}}, wire.Failure_NO_FAILURE, 5},
		{txnCommand(&pb.TxnRequest{Compare: []*pb.Compare{{Key: b, Target: pb.Compare_MOD}}, Failure: write}), wire.Failure_NO_FAILURE, 5},
		{putCommand(&pb.PutRequest{Key: b, PrevKv: true}), wire.Failure_REPLY_LOST, 5},
		{putCommand(&pb.PutRequest{Key: b, IgnoreValue: true}), wire.Failure_VALUE_LOST, 4},
		{txnCommand(&pb.TxnRequest{Compare: []*pb.Compare{{Key: b, Target: pb.Compare_VALUE}}, Failure: write}), wire.Failure_VALUE_LOST, 4},
	} {
		leader, follower := withLostKey(t), withLostKey(t)
		wantFailure(t, leader.Do(test.command), test.failure)
		follower.Apply(1, &wire.Entry{Commands: []*wire.Command{test.command}}, false)
		wantSameContents(t, leader.State(), follower.State())
		if got := leader.State().Revision(); got != test.revision {
			t.Errorf("%v: revision %d, want %d", test.command, got, test.revision)
		}
		if _, err := leader.State().Changes(t.Context(), &wire.ChangesRequest{After: 4, Through: test.revision, PrevKv: true}); err != nil {
			t.Errorf("%v: watching it: %v", test.command, err)
		}
	}
}

func TestLargeReadPaysBeforeReading(t *testing.T) {
	r := machinetest.New(t)
	fill(r, 100, 100, strings.Repeat("v", 64<<10))
	var paid int
	ctx := statemachine.WithMeter(t.Context(), func(bytes int) error { paid += bytes; return nil })
	must.Get(statemachine.Range(ctx, latest(r.State()), everything()))
	if size := 100 * 64 << 10; paid < size*9/10 || paid > size*11/10 {
		t.Errorf("paid %d for %d bytes", paid, size)
	}

	// Had the first value been read, the error would be that it is lost.
	r.Do(&wire.Command{Op: &wire.Command_MarkLost{MarkLost: &wire.MarkLost{Key: []byte("k000000"), Revision: 2}}})
	full := errors.New("full")
	ctx = statemachine.WithMeter(t.Context(), func(int) error { return full })
	if _, err := statemachine.Range(ctx, latest(r.State()), everything()); !errors.Is(err, full) {
		t.Errorf("got %v", err)
	}
}

func TestCompareSeesEveryPage(t *testing.T) {
	r := machinetest.New(t)
	fill(r, 5000, 5000, "v")
	for _, want := range []bool{true, false} {
		for _, c := range []*pb.Compare{
			{Target: pb.Compare_VALUE, TargetUnion: &pb.Compare_Value{Value: []byte("v")}},
			{Target: pb.Compare_VERSION, TargetUnion: &pb.Compare_Version{Version: 1}},
		} {
			c.Key, c.RangeEnd = []byte("k"), []byte("l")
			if got := must.Get(statemachine.ReadTxn(t.Context(), latest(r.State()), &pb.TxnRequest{Compare: []*pb.Compare{c}})); got.Succeeded != want {
				t.Errorf("%v: got %v", c, got.Succeeded)
			}
		}
		r.Do(put("k004999", "other"))
	}
}

func BenchmarkApply(b *testing.B) {
	value := make([]byte, 256)
	for name, command := range map[string]func(*pb.PutRequest) *wire.Command{
		"put": putCommand,
		"swap": func(p *pb.PutRequest) *wire.Command {
			return txnCommand(&pb.TxnRequest{Compare: []*pb.Compare{{Key: p.Key, Target: pb.Compare_MOD}}, Success: []*pb.RequestOp{putOp(p)}})
		},
	} {
		b.Run(name, func(b *testing.B) {
			r := machinetest.New(b)
			commands := make([]*wire.Command, b.N)
			for i := range commands {
				commands[i] = command(&pb.PutRequest{Key: fmt.Appendf(nil, "%08x", uint32(i)*2654435761), Value: value})
			}
			b.ReportAllocs()
			b.ResetTimer()
			for i := 0; i < b.N; i += 64 {
				r.Apply(1, &wire.Entry{Commands: commands[i:min(i+64, b.N)]}, false)
			}
		})
	}
}
