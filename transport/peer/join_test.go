package peer

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/flotilla-kv/flotilla/wire"
)

// TestDecideJoin guards J1, J2 and K6. Each case is decided by its first seed, unless it names another store.
func TestDecideJoin(t *testing.T) {
	type edit = func(*wire.HelloResponse)
	seed := func(store uint64, edits ...edit) answer {
		hello := &wire.HelloResponse{Self: &wire.Peer{StoreId: store}, Seeds: []string{"s5", "s6", "s7"}}
		for _, edit := range edits {
			edit(hello)
		}
		return answer{HelloResponse: hello, seed: fmt.Sprint("s", store)}
	}
	in := func(cluster uint64) edit {
		return func(h *wire.HelloResponse) { h.ClusterId, h.Joinable = cluster, true }
	}
	from := func(digest string, bump int64) edit {
		return func(h *wire.HelloResponse) { h.Restore = &wire.Restore{Digest: []byte(digest), Bump: bump} }
	}
	pledged := func(founder uint64) edit {
		return func(h *wire.HelloResponse) {
			h.Pledge = &wire.Pledge{Founder: founder, Seed: fmt.Sprint("s", founder), ClusterId: 100 + founder}
		}
	}
	seeds := func(list ...string) edit { return func(h *wire.HelloResponse) { h.Seeds = list } }
	leaderless := func(h *wire.HelloResponse) { h.Joinable = false }
	hadData := func(h *wire.HelloResponse) { h.HadData = true }
	standalone := func(h *wire.HelloResponse) { h.Standalone = true }
	restored, down := from("x", 0), answer{seed: "s7", err: errors.New("refused")}
	emptied := answer{HelloResponse: seed(9).HelloResponse, seed: "s7"}

	for name, tc := range map[string]struct {
		self   answer
		others []answer
		// want is part of the decision.
		want string
	}{
		"lowest seed founds":                  {seed(5), []answer{seed(6), seed(7, seeds("s7", "s5", "s6"))}, "found empty"},
		"other seeds wait":                    {seed(6), []answer{seed(5), seed(7)}, "lowest store ID"},
		"a non-seed never founds":             {seed(1), []answer{seed(5), seed(6), seed(7)}, "lowest store ID"},
		"a seed is down":                      {seed(5), []answer{seed(6), down}, "s7 does not answer"},
		"one member is enough":                {seed(5), []answer{seed(6, in(9)), down}, "join 9"},
		"but not without a leader":            {seed(5), []answer{seed(6, in(9), leaderless), seed(7)}, "has no leader"},
		"a node that had data joins":          {seed(5, hadData), []answer{seed(6, in(9)), down}, "join 9"},
		"a node that had data never founds":   {seed(5, hadData), []answer{seed(6), seed(7)}, "had data before"},
		"nor a node that had data on its own": {seed(5, hadData, seeds()), nil, "had data before"},
		"two clusters":                        {seed(5), []answer{seed(6, in(9)), seed(7, in(8))}, "different clusters"},
		"two clusters, one of most":           {seed(1), []answer{seed(5, in(8)), seed(6, in(9)), seed(7, in(9))}, "join 9"},
		"no seeds":                            {seed(5, seeds()), nil, "found empty"},
		"its only seed is itself":             {seed(5, seeds("s5")), nil, "found empty"},
		"lists differ":                        {seed(5), []answer{seed(6), seed(7, seeds("s6", "s7"))}, "one list of seeds"},
		"a seed had data":                     {seed(5), []answer{seed(6), seed(7, hadData)}, "s7 had data"},
		"a standalone node takes none":        {seed(5, seeds("s6")), []answer{seed(6, in(9), standalone)}, "add this node's peer address"},

		"a restore alone":                       {seed(5, restored), []answer{down, down}, "needs 2 of its 3 seeds, and has 1"},
		"a restore with no seeds":               {seed(5, restored, seeds(), pledged(5)), nil, "found with 1"},
		"a restored seed proposes":              {seed(5, restored), []answer{seed(6), down}, "pledge to 5"},
		"an empty seed pledges":                 {seed(5), []answer{seed(6, restored, pledged(6)), seed(7)}, "pledge to 6"},
		"most have pledged":                     {seed(5, restored, pledged(5)), []answer{seed(6, pledged(5)), down}, "found with 2"},
		"the higher founder gives way":          {seed(6, restored, pledged(6)), []answer{seed(5, restored, pledged(5)), down}, "pledge to 5"},
		"a silent founder is awaited":           {seed(5, restored, pledged(7)), []answer{seed(6, restored, pledged(6)), down}, "has pledged"},
		"an emptied founder is not":             {seed(5, restored, pledged(7)), []answer{seed(6, pledged(7)), emptied}, "pledge to 5"},
		"snapshots differ":                      {seed(5, restored, pledged(5)), []answer{seed(6, pledged(5)), seed(7, from("y", 0))}, "different snapshots"},
		"bumps differ":                          {seed(5), []answer{seed(6, restored), seed(7, from("x", 1))}, "different bumps"},
		"another cluster's seed":                {seed(5, restored), []answer{seed(6, in(9)), down}, "s6 belongs to cluster 9"},
		"another cluster has most":              {seed(5, restored), []answer{seed(6, in(9)), seed(7, in(9))}, "most seeds belong to another"},
		"an empty seed shuns the old":           {seed(5), []answer{seed(6, restored, pledged(6)), seed(7, in(9))}, "pledge to 6"},
		"an old cluster, same file":             {seed(5, restored), []answer{seed(6), seed(7, in(9), restored, leaderless)}, "pledge to 5"},
		"a latecomer":                           {seed(5, restored), []answer{seed(6, in(9), restored), down}, "join 9"},
		"a latecomer, another file":             {seed(5, from("y", 0)), []answer{seed(6, in(9), restored), down}, "belongs to cluster 9"},
		"other seeds do not count":              {seed(5, restored), []answer{seed(6, seeds("s5", "s6")), down}, "has other seeds"},
		"a node that had data may have pledged": {seed(5, restored), []answer{seed(6, hadData), down}, "an earlier store"},
		"a copied directory":                    {seed(5, restored), []answer{seed(5, restored), down}, "a copy of its directory"},
		"a restored non-seed":                   {seed(1, restored), []answer{seed(5), seed(6), seed(7)}, "not among the seeds"},
	} {
		answers := tc.others
		if slices.Contains(tc.self.Seeds, tc.self.seed) {
			answers = append(answers, tc.self)
		}
		d := decideJoin(tc.self.HelloResponse, answers, 77)
		got := d.wait.String()
		switch {
		case d.found:
			got = "found empty"
		case d.founders > 0:
			got = fmt.Sprint("found with ", d.founders)
		case d.pledge != nil:
			got = fmt.Sprint("pledge to ", d.pledge.Founder)
		case d.join != nil:
			got = fmt.Sprint("join ", d.join.ClusterId)
		}
		if !strings.Contains(got, tc.want) {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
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
