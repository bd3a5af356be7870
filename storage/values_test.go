package storage_test

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/flotilla-kv/flotilla/internal/must"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
)

// storedValues reads every version in shuffled groups, and counts those left to Value. A wrong one fails the test.
func storedValues(t *testing.T, random *rand.Rand, view *storage.View) (left int) {
	t.Helper()
	type named struct {
		key     string
		version mst.Version
	}
	var all []named
	eachVersion(t, view.Tree(), func(key string, v mst.Version) { all = append(all, named{key, v}) })
	random.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
	for group := range slices.Chunk(all, storage.GroupSize) {
		values := view.StoredValues(len(group), func(i int) (string, mst.Version) { return group[i].key, group[i].version })
		for i, n := range group {
			if values[i] == nil {
				left++
			} else if !bytes.Equal(values[i], valueOf(n.key, n.version.Rev)) {
				t.Fatalf("%q at %d: got %q", n.key, n.version.Rev, values[i])
			}
		}
	}
	return left
}

// TestStoredValuesAreAllThatIsSoundOnDisk guards S5 for reads of many values.
func TestStoredValuesAreAllThatIsSoundOnDisk(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(5, 0))
	n, r := filled(t)
	must.Succeed(t, n.put(r, 5, numbered("many", 25_000)...)) // for three levels of pages
	must.Succeed(t, n.Flush(ctx))
	wantEqual(t, "missed", storedValues(t, random, r.View()), 0)
	must.Succeed(t, n.put(r, 6, "unflushed"))
	n.flip("<value of k00007 at 2>", 3)
	wantEqual(t, "unflushed or damaged", storedValues(t, random, r.View()), 2)

	n, r = filled(t)
	for range *damageRounds / 4 {
		n.scramble(random, "store.db")
		storedValues(t, random, r.View())
	}
	n.crash()
}
