package statemachine_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/statemachine/machinetest"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// TestLineage guards A4: every state that the log produces passes the check against an earlier one, and a state
// fails it if it lacks a version that no sweep can have removed.
func TestLineage(t *testing.T) {
	const keys = 5
	r, random := machinetest.New(t), rand.New(rand.NewPCG(1, 1))
	var states []*statemachine.State
	for range 150 {
		key := fmt.Sprint(random.IntN(keys))
		switch point := r.State().Revision() - random.Int64N(8); random.IntN(8) {
		case 0:
			r.Do(&wire.Command{Op: &wire.Command_Compact{Compact: &pb.CompactionRequest{Revision: point}}})
			r.Do(&wire.Command{Op: &wire.Command_Sweep{Sweep: &wire.Sweep{Target: point}}})
		case 1, 2:
			r.Do(&wire.Command{Op: &wire.Command_DeleteRange{DeleteRange: &pb.DeleteRangeRequest{Key: []byte(key)}}})
		default:
			r.Do(put(key, "v"))
		}
		states = append(states, r.State())
	}
	for i, earlier := range states {
		for _, later := range states[i:] {
			lineage := must.Get(statemachine.NewLineage(earlier.View().State(), later.View().State()))
			for k := range keys {
				key := storage.KVPrefix + fmt.Sprint(k)
				before, after := must.Get(earlier.View().Tree().Get(key)), must.Get(later.View().Tree().Get(key))
				var versions []mst.Version
				for j := range must.Get(after.Through(lineage.Revision)) {
					versions = append(versions, must.Get(after.Index(j)))
				}
				allows := func(versions []mst.Version) bool {
					check := must.Get(lineage.Key(before))
					for _, v := range versions {
						must.Succeed(t, check.See(v))
					}
					return check.Holds()
				}
				if !allows(versions) {
					t.Fatalf("key %d at revision %d contradicts revision %d", k, later.Revision(), earlier.Revision())
				}
				if n := len(versions); n > 0 && later.Swept() <= earlier.Revision() && allows(versions[:n-1]) {
					t.Fatalf("key %d at revision %d may lack a version of revision %d", k, later.Revision(), earlier.Revision())
				}
			}
		}
	}
}
