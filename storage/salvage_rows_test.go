package storage

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage/mst"
)

// TestRowSetMergesOverlappingLeaves takes every leaf that a file has had, and compares with sorting their rows.
func TestRowSetMergesOverlappingLeaves(t *testing.T) {
	f := must.Get(createFile(RealDisk{}, t.TempDir()+"/file"))
	defer f.close()
	random := rand.New(rand.NewPCG(1, 1))
	var set rowSet
	var want [][]byte
	for round := range 6 {
		var b stateBatch
		for range 200 {
			b = append(b, checksummedRow(pageKey(mst.PageID(random.IntN(2000))), make([]byte, 400)))
		}
		must.Succeed(t, f.commit(b))
		sc := &salvageScanner{snapshot: snapshot{meta: f.meta, data: bytes.Clone(f.data)}, bits: newCorrector(), raw: newRawScanner(), irregular: map[uint64]run{}}
		sc.readFreelist()
		for id := uint64(2); id < sc.pageCount(); id++ {
			if r := sc.runAt(id); r.leaf != nil && random.IntN(3) == 0 {
				for _, w := range r.rows {
					want = append(want, w.key)
				}
				if round == 0 {
					r.leaf = nil
				}
				set.add(r)
			}
		}
	}
	set.sort()
	slices.SortFunc(want, bytes.Compare)
	for want = slices.CompactFunc(want, bytes.Equal); len(want) > 0; want = want[min(37, len(want)):] {
		var got [][]byte
		for w := range set.from(want[0]) {
			got = append(got, w.key)
		}
		if !slices.EqualFunc(got, want, bytes.Equal) {
			t.Fatalf("from %x there are %d rows, want %d", want[0], len(got), len(want))
		}
	}
	if len(set.leaves) < 10 {
		t.Errorf("only %d leaves were tried", len(set.leaves))
	}
}
