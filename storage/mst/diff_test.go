package mst

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/flotilla-kv/flotilla/internal/must"
)

// wireSource serves a tree through the wire encoding, and measures it.
type wireSource struct {
	tree                  Tree
	tamper                func([]Node) []Node
	trips, bytes, largest int
}

func (s *wireSource) Nodes(ctx context.Context, refs []Ref) ([]Node, error) {
	request := EncodeRefs(refs)
	refs, err := DecodeRefs(request)
	if err != nil {
		return nil, err
	}
	nodes, err := s.tree.Nodes(ctx, refs)
	if err != nil {
		return nil, err
	}
	if s.tamper != nil {
		nodes = s.tamper(nodes)
	}
	reply := EncodeNodes(nodes)
	s.trips++
	s.bytes += len(request) + len(reply)
	s.largest = max(s.largest, len(request), len(reply))
	return DecodeNodes(reply)
}

func (s *wireSource) diff(t *testing.T, local Tree) (found []Difference, comparisons int) {
	t.Helper()
	comparisons, err := local.Diff(t.Context(), s.tree.Root(), s, func(d Difference) error {
		found = append(found, d)
		return nil
	})
	must.Succeed(t, err)
	return found, comparisons
}

// dribble ends each reply as early as a Source may.
func dribble(random *rand.Rand) func([]Node) []Node {
	return func(nodes []Node) []Node {
		nodes = nodes[:1+random.IntN(len(nodes))]
		last := &nodes[len(nodes)-1]
		if keep := 1 + random.IntN(len(last.Entries)); keep < len(last.Entries) {
			last.Entries, last.More = last.Entries[:keep], true
		}
		return nodes
	}
}

// TestDiffFindsExactlyTheDifference guards A2.
func TestDiffFindsExactlyTheDifference(t *testing.T) {
	forSeeds(t, func(t *testing.T, w *world) {
		for round := range 20 {
			other := w.fork()
			other.edit(w.IntN(4))
			w.edit(w.IntN([]int{w.keys, 4}[round%2]))
			for _, pair := range [][2]*world{{w, other}, {other, w}} {
				local, remote := pair[0].editor.tree(), pair[1].editor.tree()
				union := maps.Clone(w.model)
				maps.Copy(union, other.model)
				var want []Difference
				for _, key := range union.keys("", "") {
					if there := must.Get(remote.Get(key)); !slices.Equal(w.model[key], other.model[key]) {
						want = append(want, Difference{key, must.Get(local.Get(key)), uint64(there.Len()), there.Sum()})
					}
				}
				for _, source := range []*wireSource{{tree: remote}, {tree: remote, tamper: dribble(w.Rand)}} {
					if got, _ := source.diff(t, local); !slices.EqualFunc(got, want, sameDifference) {
						t.Fatalf("differences = %v, want %v", got, want)
					}
				}
			}
		}
	})
}

func sameDifference(a, b Difference) bool {
	return a.Key == b.Key && a.Versions == b.Versions && a.Sum == b.Sum && slices.Equal(versionsOf(a.Local), versionsOf(b.Local))
}

func randomKey(i int) string { return fmt.Sprintf("kv\x00%016x", uint64(i)*0x9e3779b97f4a7c15) }

func filled(keys int, key func(int) string) Tree { return fill(roomy.New(1), keys, key) }

func fill(empty Tree, keys int, key func(int) string) Tree {
	e := empty.Edit()
	for i := range keys {
		e.Insert(key(i), Version{Rev: int64(i + 1), Digest: uint64(i), Size: 256})
	}
	return e.tree()
}

// touched returns tree with a new version for each of the first n keys.
func touched(tree Tree, n int, key func(int) string) Tree {
	e := tree.Edit()
	for i := range n {
		e.Append(key(i), Version{Rev: e.Totals().MaxRev + 1, Digest: 1})
	}
	return e.tree()
}

// TestDiffCostFollowsTheDifference guards A2.
func TestDiffCostFollowsTheDifference(t *testing.T) {
	cost := func(keys, differences int) (comparisons, bytes int) {
		local := filled(keys, randomKey)
		source := wireSource{tree: touched(local, differences, randomKey)}
		found, comparisons := source.diff(t, local)
		t.Logf("%d differences among %d keys: %d comparisons, %d bytes", differences, keys, comparisons, source.bytes)
		if len(found) != differences {
			t.Errorf("found %d differences, want %d", len(found), differences)
		}
		if levels := int(local.root.level) + 1; differences <= 20 && source.trips != levels {
			t.Errorf("%d round trips for %d levels", source.trips, levels)
		}
		return comparisons, source.bytes
	}
	small, _ := cost(10_000, 20)
	large, _ := cost(300_000, 20)
	if small >= 2000 || large >= 3*small {
		t.Errorf("%d and %d comparisons, want under 2000 and under three times the first", small, large)
	}
	if _, bytes := cost(300_000, 3000); bytes > 3<<20 {
		t.Errorf("%d bytes of traffic, want at most 3 MiB", bytes)
	}
}

func TestDiffAgainstNothingIsBounded(t *testing.T) {
	const longKey = 200 << 10
	for name, tree := range map[string]Tree{
		"many keys": filled(200_000, randomKey),
		"long keys": filled(60, func(i int) string { return randomKey(i) + strings.Repeat("x", longKey) }),
	} {
		t.Run(name, func(t *testing.T) {
			source := wireSource{tree: tree}
			var found int64
			d := differ{local: roomy.New(1), remote: &source, todo: []task{{hash: tree.Root()}}}
			d.report = func(Difference) error { found++; return nil }
			for len(d.todo) > 0 {
				must.Succeed(t, d.step(t.Context()))
				if len(d.todo) > 16*maxRefs {
					t.Fatalf("%d tasks wait", len(d.todo))
				}
			}
			if found != tree.Totals().Keys || source.largest > maxReplyBytes+longKey {
				t.Errorf("found %d of %d keys; the largest message had %d bytes", found, tree.Totals().Keys, source.largest)
			}
		})
	}
}

func TestDiffRefusesBadReplies(t *testing.T) {
	remote := filled(1000, randomKey)
	for name, tamper := range map[string]func([]Node) []Node{
		"no nodes":      func([]Node) []Node { return nil },
		"extra node":    func(n []Node) []Node { return append(n, n[0]) },
		"empty node":    func(n []Node) []Node { n[0].Entries, n[0].More = nil, true; return n },
		"wrong level":   func(n []Node) []Node { n[0].Level++; return n },
		"missing entry": func(n []Node) []Node { n[0].Entries = n[0].Entries[1:]; return n },
		"wrong sum":     func(n []Node) []Node { n[0].Entries[0].Sum++; return n },
		"wrong order":   func(n []Node) []Node { slices.Reverse(n); return n },
		"never ends":    func(n []Node) []Node { n[0].More = true; return n },
	} {
		_, err := roomy.New(1).Diff(t.Context(), remote.Root(), &wireSource{tree: remote, tamper: tamper}, func(d Difference) error {
			if there := must.Get(remote.Get(d.Key)); d.Sum != there.Sum() {
				t.Errorf("%s: reported %+v", name, d)
			}
			return nil
		})
		if !errors.Is(err, ErrMalformed) {
			t.Errorf("%s: error = %v, want ErrMalformed", name, err)
		}
	}
}

func TestDiffStopsWhenReportFails(t *testing.T) {
	remote, full, calls := filled(100, randomKey), errors.New("full"), 0
	_, err := roomy.New(1).Diff(t.Context(), remote.Root(), remote, func(Difference) error { calls++; return full })
	if !errors.Is(err, full) || calls != 1 {
		t.Errorf("error = %v after %d reports, want %v after 1", err, calls, full)
	}
}

func TestDecodeNodesRefusesExpansion(t *testing.T) {
	entries := slices.Repeat([]Entry{{Key: strings.Repeat("x", 64<<10)}}, 100)
	if _, err := DecodeNodes(EncodeNodes([]Node{{Entries: entries}})); !errors.Is(err, ErrMalformed) {
		t.Errorf("error = %v, want ErrMalformed", err)
	}
}

func FuzzDecodeRefs(f *testing.F) {
	tree := filled(200, randomKey)
	f.Add(EncodeRefs([]Ref{{}, {Path: []uint32{1}, Skip: 1}}))
	f.Add(EncodeRefs([]Ref{{Path: []uint32{0, 0, 0, 0, 0, 0, 900}}}))
	f.Add([]byte{0, 3, 0xff})
	f.Fuzz(func(t *testing.T, data []byte) {
		refs, err := DecodeRefs(data)
		if err == nil {
			_, err = tree.Nodes(t.Context(), refs)
		}
		if err != nil && !errors.Is(err, ErrMalformed) {
			t.Errorf("error = %v, want ErrMalformed", err)
		}
	})
}

func FuzzDecodeNodes(f *testing.F) {
	nodes := must.Get(filled(200, randomKey).Nodes(f.Context(), []Ref{{}, {Path: []uint32{0}}}))
	f.Add(EncodeNodes(nodes))
	f.Add(EncodeNodes(nodes)[:30])
	f.Add([]byte{0, 2, 5, 0xff, 0xff, 0xff, 0x7f})
	f.Fuzz(func(t *testing.T, data []byte) {
		nodes, err := DecodeNodes(data)
		if err != nil {
			return
		}
		if again, err := DecodeNodes(EncodeNodes(nodes)); err != nil || !reflect.DeepEqual(again, nodes) {
			t.Errorf("round trip of %v = %v, %v", nodes, again, err)
		}
	})
}
