package storage

import (
	"math"

	"github.com/flotilla-kv/flotilla/storage/mst"
)

const (
	// Revisions are assigned to groups in runs of revisionsInRun, since a run's records lie together in the file.
	revisionsInRun = 16
	// maxGroups bounds a scrub's memory, at 8 bytes a group (I2).
	maxGroups = 1 << 20
)

// revisionSums compares the KV versions in the indexes with the sound records in the file, by sums of digests. The indexes are in key order
// and the file in revision order, so looking up each record would take a random read.
type revisionSums struct {
	through int64
	// sums has for each group the digests of its indexed versions, less those of its sound records.
	sums []uint64
}

func newRevisionSums(replicas []*Replica) *revisionSums {
	var through, versions int64
	for _, r := range replicas {
		if v := r.View(); v != nil {
			through, versions = max(through, v.keys.Totals().MaxRev), versions+v.keys.Totals().Versions
		}
	}
	return &revisionSums{through: through, sums: make([]uint64, min(versions+1, maxGroups))}
}

func groupOf(rev int64, groups int) int { return int(uint64(rev) / revisionsInRun % uint64(groups)) }

func (s *revisionSums) addIndexed(v mst.Version) { s.add(v.Rev, v.Digest) }
func (s *revisionSums) addSound(v mst.Version)   { s.add(v.Rev, -v.Digest) }

func (s *revisionSums) add(rev int64, digest uint64) {
	if rev <= s.through {
		s.sums[groupOf(rev, len(s.sums))] += digest
	}
}

func (s *revisionSums) suspects() *Suspects {
	found := &Suspects{groups: make([]bool, len(s.sums))}
	for i, sum := range s.sums {
		if sum != 0 {
			found.groups[i], found.last = true, s.through
		}
	}
	return found
}

// Suspects is the revisions whose records a scrub could not confirm as sound. They include every revision with a damaged or missing record,
// and some that were written or compacted during the scrub. A nil Suspects has every revision.
type Suspects struct {
	last   int64
	groups []bool
}

// Has reports whether the records of a revision must be read one by one. That is so for all
// records outside KV, which have revision 0, and for none that is newer than the scrub.
func (s *Suspects) Has(rev int64) bool {
	return s == nil || rev == 0 || rev <= s.last && s.groups[groupOf(rev, len(s.groups))]
}

// Last returns a revision above which Has is false.
func (s *Suspects) Last() int64 {
	if s == nil {
		return math.MaxInt64
	}
	return s.last
}
