package peer

import (
	"errors"
	"strings"
	"testing"

	"github.com/flotilla-kv/flotilla/transport/wire"
)

// TestDecideJoin guards J1 and J2.
func TestDecideJoin(t *testing.T) {
	seeds := []string{"a", "b", "c"}
	seed := func(name string, store, cluster uint64, edits ...func(*wire.HelloResponse)) answer {
		hello := &wire.HelloResponse{Self: &wire.Peer{StoreId: store}, ClusterId: cluster, Seeds: []string{"c", "a", "b"}}
		for _, edit := range edits {
			edit(hello)
		}
		return answer{HelloResponse: hello, seed: name}
	}
	down := answer{seed: "c", err: errors.New("refused")}
	fresh := []answer{seed("a", 5, 0), seed("b", 6, 0), seed("c", 7, 0)}
	for name, tc := range map[string]struct {
		self    wire.StoreID
		seeds   []string
		veteran bool
		answers []answer
		// want is "found", "join", or part of the reason to wait.
		want string
	}{
		"lowest seed founds":         {5, seeds, false, fresh, "found"},
		"other seeds wait":           {6, seeds, false, fresh, "lowest store ID"},
		"a non-seed never founds":    {1, seeds, false, fresh, "lowest store ID"},
		"a seed is down":             {5, seeds, false, []answer{fresh[0], fresh[1], down}, "c does not answer"},
		"one member is enough":       {5, seeds, false, []answer{fresh[0], seed("b", 6, 9), down}, "join"},
		"a veteran joins":            {5, seeds, true, []answer{fresh[0], seed("b", 6, 9), down}, "join"},
		"a veteran never founds":     {5, seeds, true, fresh, "had data before"},
		"nor a veteran on its own":   {5, nil, true, nil, "had data before"},
		"two clusters":               {5, seeds, false, []answer{fresh[0], seed("b", 6, 9), seed("c", 7, 8)}, "different clusters"},
		"no seeds":                   {5, nil, false, nil, "found"},
		"its only seed is itself":    {5, []string{"a"}, false, []answer{seed("a", 5, 0, func(h *wire.HelloResponse) { h.Seeds = []string{"a"} })}, "found"},
		"lists differ":               {5, seeds, false, []answer{fresh[0], fresh[1], seed("c", 7, 0, func(h *wire.HelloResponse) { h.Seeds = seeds[1:] })}, "one list of seeds"},
		"a seed is a veteran":        {5, seeds, false, []answer{fresh[0], fresh[1], seed("c", 7, 0, func(h *wire.HelloResponse) { h.Veteran = true })}, "c had data"},
		"a solitary node takes none": {5, []string{"b"}, false, []answer{seed("b", 6, 9, func(h *wire.HelloResponse) { h.Solitary = true })}, "add this node's peer address"},
	} {
		v := decideJoin(tc.self, tc.seeds, tc.veteran, tc.answers)
		ok := strings.Contains(v.waitingFor, tc.want)
		if tc.want == "found" || tc.want == "join" {
			ok = v.found == (tc.want == "found") && (v.join != nil) == (tc.want == "join")
		}
		if !ok {
			t.Errorf("%s: got %+v, want %q", name, v, tc.want)
		}
	}
}

// TestPassedThrough guards A8: a store can tell whether a peer saw it in a past that it does not have.
func TestPassedThrough(t *testing.T) {
	at := func(count, id, sequence uint64) *wire.Position {
		return &wire.Position{StartCount: count, StartId: id, Sequence: sequence}
	}
	starts := []*wire.Position{at(3, 33, 100), at(4, 44, 200), at(5, 55, 300)}
	for name, tc := range map[string]struct {
		seen *wire.Position
		want bool
	}{
		"never seen":                        {nil, true},
		"before its memory":                 {at(2, 22, 90), true},
		"in an earlier start":               {at(3, 33, 200), true},
		"in this start":                     {at(5, 55, 9000), true},
		"beyond where that start ended":     {at(4, 44, 301), false},
		"in a start that a copy has redone": {at(5, 56, 301), false},
		"in a start yet to come":            {at(6, 66, 301), false},
	} {
		if got := passedThrough(starts, tc.seen); got != tc.want {
			t.Errorf("%s: got %v, want %v", name, got, tc.want)
		}
	}
}
