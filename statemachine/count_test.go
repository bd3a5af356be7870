package statemachine_test

import (
	"math/rand/v2"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/statemachine/machinetest"
	"github.com/flotilla-kv/flotilla/wire"
)

// The count cache must stay right when lists at different revisions and with different ends alternate with writes.
func TestPagesCountWhatTheyWouldList(t *testing.T) {
	d, r := dice{Rand: rand.New(rand.NewPCG(1, 0))}, machinetest.New(t)
	for range 400 {
		revision, end := max(r.State().Revision()-d.Int64N(3), 1), [][]byte{{0}, []byte("k")}[d.IntN(2)]
		for range 3 {
			page := must.Get(latest(r.State()).Part(t.Context(), &pb.RangeRequest{Key: d.key(), RangeEnd: end, Revision: revision}))
			if d.oneIn(2) {
				r.Do(put(string(d.key()), "v"))
			} else {
				r.Do(&wire.Command{Op: &wire.Command_DeleteRange{DeleteRange: &pb.DeleteRangeRequest{Key: d.key()}}})
			}
			if page.Count != int64(len(page.Kvs)) || page.More {
				t.Fatalf("counted %d keys at revision %d, and listed %d with more %v", page.Count, revision, len(page.Kvs), page.More)
			}
		}
	}
}
