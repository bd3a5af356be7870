package antientropy

import (
	"cmp"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// TestJudge guards A4. Store 1 judges itself. A role is a voter, a learner,
// incoming or outgoing; a root of "-" is no answer.
func TestJudge(t *testing.T) {
	roles := map[rune]wire.Replica_Role{'l': wire.Replica_LEARNER, 'i': wire.Replica_INCOMING, 'o': wire.Replica_OUTGOING}
	for _, test := range []struct {
		roles, roots string
		want         outcome
	}{
		{"v", "a", inMajority},
		{"vvv", "aab", inMajority},
		{"vvv", "aa-", inMajority},
		{"vvv", "abb", outvoted},
		{"vvv", "ab-", disputed},
		{"vvv", "abc", disputed},
		{"vvv", "a--", inconclusive},
		{"vv", "ab", disputed},
		{"vvvvv", "abb--", disputed},
		{"vvvl", "ab-b", disputed},
		{"vvvl", "a--b", inconclusive},
		{"lv", "ab", outvoted},
		{"vvoi", "abb-", disputed},
		{"vvoi", "abbb", outvoted},
	} {
		desc, roots := &wire.Descriptor{}, map[wire.StoreID]mst.Hash{}
		for i, role := range test.roles {
			desc.Replicas = append(desc.Replicas, &wire.Replica{StoreId: uint64(i + 1), Role: roles[role]})
			if test.roots[i] != '-' {
				roots[wire.StoreID(i+1)] = mst.Hash{test.roots[i]}
			}
		}
		if got, _ := judge(desc, 1, roots); got != test.want {
			t.Errorf("roles %s with roots %s: outcome = %d, want %d", test.roles, test.roots, got, test.want)
		}
	}
}

// TestWhyMissing guards A4. The damaged replica is at index 20.
func TestWhyMissing(t *testing.T) {
	type fetched = answer[*wire.FetchResponse]
	var (
		damaged     = fetched{reply: &wire.FetchResponse{Indexed: true, AppliedIndex: 20}}
		ahead       = fetched{reply: &wire.FetchResponse{Indexed: true, AppliedIndex: 21}}
		compacted   = fetched{reply: &wire.FetchResponse{AppliedIndex: 21}}
		diverged    = fetched{reply: &wire.FetchResponse{AppliedIndex: 20}}
		lagging     = fetched{reply: &wire.FetchResponse{AppliedIndex: 19}}
		stalled     = fetched{reply: &wire.FetchResponse{AppliedIndex: 19, Stalled: true}}
		away        = fetched{err: errBadReply}
		learnerAway = fetched{member: &wire.Replica{Role: wire.Replica_LEARNER}, err: errBadReply}
	)
	for name, test := range map[string]struct {
		answers           []fetched
		reading, applying error
	}{
		"only copy":     {nil, storage.ErrLost, storage.ErrLost},
		"all damaged":   {[]fetched{damaged, damaged}, storage.ErrLost, storage.ErrLost},
		"voter away":    {[]fetched{damaged, away}, errVoterAway, errVoterAway},
		"cut off":       {[]fetched{away, away}, errUndecided, errUndecided},
		"stalled, away": {[]fetched{stalled, away}, errUndecided, errUndecided},
		"learner away":  {[]fetched{damaged, learnerAway}, storage.ErrLost, storage.ErrLost},
		"lagging":       {[]fetched{damaged, lagging}, errVoterAway, errVoterAway},
		"stalled":       {[]fetched{damaged, stalled}, storage.ErrLost, storage.ErrLost},
		"ahead":         {[]fetched{damaged, ahead}, storage.ErrLost, errPeerAhead},
		"compacted":     {[]fetched{away, compacted}, storage.ErrGone, errPeerAhead},
		"diverged":      {[]fetched{diverged, diverged}, storage.ErrGone, errPeerAhead},
	} {
		desc := &wire.Descriptor{Replicas: []*wire.Replica{{}}}
		for i, a := range test.answers {
			test.answers[i].member = cmp.Or(a.member, &wire.Replica{})
			desc.Replicas = append(desc.Replicas, test.answers[i].member)
		}
		if got := whyMissing(desc, test.answers, 20, storage.ForRead); !errors.Is(test.reading, got) || !errors.Is(got, test.reading) {
			t.Errorf("%s, reading: %v, want %v", name, got, test.reading)
		}
		if got := whyMissing(desc, test.answers, 20, storage.ForApply); !errors.Is(got, test.applying) {
			t.Errorf("%s, applying: %v, want %v", name, got, test.applying)
		}
	}
}

func TestChoose(t *testing.T) {
	var candidates []candidate
	for i, rev := range []int64{0, 0, 0, 3, 4, 5, 6, 7} {
		candidates = append(candidates, candidate{version: mst.Version{Rev: rev, Digest: 1 << i}})
	}
	for _, test := range []struct {
		deficit storage.Tally
		found   bool
	}{
		{storage.Tally{Versions: 8, Sum: 0b11111_111}, true},
		{storage.Tally{Versions: 2, Sum: 0b00011_000}, true},
		{storage.Tally{Versions: 2, Sum: 0b11000_000}, true},
		{storage.Tally{Versions: 4, Sum: 0b00110_101}, true},
		{storage.Tally{Versions: 1, Sum: 0b00000_010}, true},
		{storage.Tally{Versions: 1, Sum: 0b00011_000}, false},
		{storage.Tally{Versions: 9, Sum: 0b111111_111}, false},
	} {
		var got storage.Tally
		for _, c := range choose(slices.Clone(candidates), test.deficit) {
			got.Versions, got.Sum = got.Versions+1, got.Sum+c.version.Digest
		}
		if test.found && got != test.deficit || !test.found && got.Versions != 0 {
			t.Errorf("for %+v it chose %+v", test.deficit, got)
		}
	}
}

// TestPinsExpire guards A1.
func TestPinsExpire(t *testing.T) {
	disk, err := storage.Open(t.TempDir(), storage.Options{})
	if err != nil {
		t.Fatal(err)
	}
	defer disk.Close()
	desc := &wire.Descriptor{RangeId: 1, Replicas: []*wire.Replica{{ReplicaId: 1, StoreId: disk.Identity().StoreId}}}
	replica, err := disk.Bootstrap(1, 1, &wire.RangeState{Desc: desc, AppliedIndex: wire.InitialIndex, AppliedTerm: wire.InitialTerm})
	if err != nil {
		t.Fatal(err)
	}
	synctest.Test(t, func(t *testing.T) {
		var p pins
		var ids []uint64
		for {
			id, err := p.add(replica.View())
			if err != nil {
				break
			}
			ids = append(ids, id)
		}
		for range 3 {
			time.Sleep(pinTTL / 2)
			if _, err := p.use(ids[0]); err != nil {
				t.Fatalf("a pin in use has expired: %v", err)
			}
			p.expire()
		}
		if _, err := p.use(ids[1]); !errors.Is(err, errNoPin) || len(ids) != maxPins || len(p.held) != 1 {
			t.Errorf("of %d pins %d are left, and an idle one gives %v", len(ids), len(p.held), err)
		}
	})
}

// TestBackfillAndUnreadableRecordsAreBounded guards I2.
func TestBackfillAndUnreadableRecordsAreBounded(t *testing.T) {
	key := strings.Repeat("k", 1<<20)
	set, found := unreadableSet{records: map[uint64]unreadableRecord{}}, candidates{byDigest: map[uint64]candidate{}}
	var v mst.Version
	for v.Digest = range 1000 {
		set.note(unreadableRecord{key: key, version: v})
		found.add(candidate{key: key, version: v})
	}
	if len(set.records) != maxUnreadableBytes/len(key) || len(found.byDigest) != maxCandidateBytes/len(key) {
		t.Errorf("%d unreadable records and %d candidates are held", len(set.records), len(found.byDigest))
	}
	if _, known := set.note(unreadableRecord{key: key, version: v}); !known {
		t.Error("the newest record was forgotten")
	}
	for _, u := range set.list() {
		set.forget(u.version)
	}
	if set.bytes != 0 {
		t.Errorf("the empty set counts %d bytes", set.bytes)
	}
}
