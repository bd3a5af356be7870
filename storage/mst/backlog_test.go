package mst

import (
	"cmp"
	"math"
	"slices"
	"testing"

	"github.com/flotilla-kv/flotilla/internal/must"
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
			worlds = append(worlds, w.fork())
			seen := worlds[max(0, len(worlds)-1-w.IntN(5))]
			start, end := w.span()
			end, after := cmp.Or(end, "\xff"), w.Int64N(seen.rev)
			got := collect(t, func(visit func(Change) error) error {
				return backlog.Changes(seen.editor.View, start, end, after, visit)
			})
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
				must.Succeed(t, backlog.Changes(tree.View, half.start, half.end, places[i], func(c Change) error {
					if places[i], read = c.Rev, read+1; read%page == 0 {
						return Stop
					}
					return nil
				}))
			}
		}
		if visits := int(backlog.visits.Load()); read < keys/2 || visits > 10*read {
			t.Errorf("reading %d versions of %d keys took %d visits", read, keys, visits)
		}
	}
}
