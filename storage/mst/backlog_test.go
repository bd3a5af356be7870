package mst

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"testing"
	"testing/synctest"
	"time"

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

// readInTurns has a reader for each span take a page in turn, from the start of a tree's history. It returns how many versions they read.
func readInTurns(t *testing.T, backlog *Backlog, tree Tree, spans []span, afterPage func()) (read int) {
	places := make([]int64, len(spans))
	for more := true; more; {
		more = false
		for i, keys := range spans {
			must.Succeed(t, backlog.Changes(tree.View, keys.start, keys.end, places[i], func(c Change) error {
				if places[i], read, more = c.Rev, read+1, true; read%1000 == 0 {
					return Stop
				}
				return nil
			}))
			afterPage()
		}
	}
	return read
}

// TestBacklogSharesOneBudget guards I2: many readers neither exceed the budget nor refill a window for each page.
func TestBacklogSharesOneBudget(t *testing.T) {
	const keys, readers = 64_000, 16
	disjoint, overlapping := make([]span, readers), make([]span, readers)
	for i := range readers {
		disjoint[i] = span{fmt.Sprintf("kv\x00%x", i), fmt.Sprintf("kv\x00%x\xff", i)}
		overlapping[i] = span{fmt.Sprintf("kv\x000%x", i), fmt.Sprintf("kv\x00f%x", i)}
	}
	for name, spans := range map[string][]span{"disjoint": disjoint, "overlapping": overlapping} {
		var backlog Backlog
		cache := NewCache(nil, 0)
		read := readInTurns(t, &backlog, fill(cache.New(1), keys, randomKey), spans, func() {
			size := 0
			for _, w := range cache.windows.list {
				size += w.size()
			}
			if size > cache.windowBudget() {
				t.Fatalf("%s: the windows take %d bytes of %d", name, size, cache.windowBudget())
			}
		})
		visits := int(backlog.visits.Load())
		if t.Logf("%s: %d visits for %d versions", name, visits, read); read < keys || visits > 5*read {
			t.Errorf("%s: reading %d versions took %d visits", name, read, visits)
		}
	}
}

func TestIdleWindowsAreDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cache := NewCache(nil, 0)
		tree := fill(cache.New(1), 2*fewChanges, randomKey)
		must.Succeed(t, new(Backlog).Changes(tree.View, "kv\x00", "kv\x01", 0, func(Change) error { return Stop }))
		before := len(cache.windows.list)
		time.Sleep(idleWindowTime + time.Second)
		synctest.Wait()
		if after := len(cache.windows.list); before != 1 || after != 0 {
			t.Errorf("%d windows were kept, and %d are left", before, after)
		}
	})
}
