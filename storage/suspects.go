package storage

import (
	"math"
	"slices"

	"github.com/flotilla-kv/flotilla/storage/mst"
)

const (
	// A group is runs of revisionsInRun revisions, whose records lie together in the file.
	revisionsInRun = 16
	// maxGroups bounds a scrub's memory, at 8 bytes a group (I2).
	maxGroups = 1 << 20
)

// Suspects is the revisions whose records a scrub could not vouch for. They include every one
// with a damaged or missing record, and also those that were written or compacted while it ran.
//
// The file is in revision order and the index in key order, so looking each up in the other would take a
// random read for each record. Instead both are summed up in groups of revisions, and the sums compared.
// A nil Suspects has every revision.
type Suspects struct {
	through int64
	// sums has for each group the digests of its indexed versions, less those of its sound records.
	sums []uint64
}

func newSuspects(replicas []*Replica) *Suspects {
	var through, versions int64
	for _, r := range replicas {
		if v := r.View(); v != nil {
			through, versions = max(through, v.keys.Totals().MaxRev), versions+v.keys.Totals().Versions
		}
	}
	return &Suspects{through: through, sums: make([]uint64, min(versions+1, maxGroups))}
}

func (s *Suspects) sum(rev int64) *uint64 {
	return &s.sums[uint64(rev)/revisionsInRun%uint64(len(s.sums))]
}

func (s *Suspects) addIndexed(v mst.Version) {
	if v.Rev <= s.through {
		*s.sum(v.Rev) += v.Digest
	}
}

func (s *Suspects) addSound(v mst.Version) {
	if v.Rev <= s.through {
		*s.sum(v.Rev) -= v.Digest
	}
}

// Has reports whether the records of a revision must be read one by one. That is so for all
// records outside KV, which have revision 0, and for none that is newer than the scrub.
func (s *Suspects) Has(rev int64) bool {
	return s == nil || rev == 0 || rev <= s.through && *s.sum(rev) != 0
}

// Last returns a revision above which Has is false.
func (s *Suspects) Last() int64 {
	switch {
	case s == nil:
		return math.MaxInt64
	case slices.ContainsFunc(s.sums, func(sum uint64) bool { return sum != 0 }):
		return s.through
	}
	return 0
}
