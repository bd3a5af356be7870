package mst

import (
	"cmp"
	"math"
	"slices"
	"testing"
)

// R5: readers of different spans, places and ages of a tree share one backlog, and miss nothing.
func TestBacklogServesManyReaders(t *testing.T) {
	forSeeds(t, func(t *testing.T, w *world) {
		var (
			backlog Backlog
			worlds  []*world
		)
		for range 20 {
			for range fewChanges / 10 {
				w.rev++
				for op := range uint32(1 + w.IntN(3)) {
					key, v := w.key(), w.version(w.rev, op)
					w.editor.Append(key, v)
					w.model[key] = append(slices.Clip(w.model[key]), v)
				}
			}
			if key := w.key(); len(w.model[key]) > 0 {
				lost := w.model[key][0]
				lost.Kind = Lost
				w.editor.Insert(key, lost)
				w.model.insert(key, lost)
			}
			worlds = append(worlds, w.fork())
			seen := worlds[max(0, len(worlds)-1-w.IntN(5))]
			start, end := w.span()
			end, after := cmp.Or(end, "\xff"), w.Int64N(seen.rev)
			got := keyedVersions(slices.Collect(backlog.Changes(seen.editor.View, start, end, after)))
			if want := seen.model.changes(start, end, after, math.MaxInt64); !slices.Equal(got, want) {
				t.Fatalf("[%q, %q) has %d changes after %d, which are not the %d wanted", start, end, len(got), after, len(want))
			}
		}
	})
}

func TestBacklogWorkGrowsWithItsLength(t *testing.T) {
	const page = 500
	for _, keys := range []int{10_000, 100_000} {
		var backlog Backlog
		tree := filled(keys, randomKey)
		// Two readers take turns, while the tree grows.
		halves, places, read := []span{{"kv\x000", "kv\x008"}, {"kv\x008", "kv\x01"}}, []int64{0, int64(keys / 2)}, 0
		for slices.Min(places) < int64(keys) {
			tree = touched(tree, 3, randomKey)
			for i, half := range halves {
				for c := range backlog.Changes(tree.View, half.start, half.end, places[i]) {
					if places[i], read = c.rev, read+1; read%page == 0 {
						break
					}
				}
			}
		}
		if visits := int(backlog.visits.Load()); read < keys/2 || visits > 10*read {
			t.Errorf("reading %d versions of %d keys took %d visits", read, keys, visits)
		}
	}
}

func TestBacklogShedsWhatItsReaderHasPassed(t *testing.T) {
	var backlog Backlog
	tree := filled(2*fewChanges, randomKey)
	for range 20 {
		after := tree.Totals().MaxRev
		tree = touched(tree, 2*fewChanges, randomKey)
		backlog.Changes(tree.View, "kv\x00", "kv\x01", after)
		if list := backlog.list.Value(); list != nil && len(list.changes) > 6*fewChanges {
			t.Fatalf("the backlog holds %d changes for a reader that is %d behind", len(list.changes), 2*fewChanges)
		}
	}
}
