package antientropy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// A backfill keeps at most maxCandidateBytes of candidates. Each counts as candidateBytes plus its key (I2).
	maxCandidateBytes, candidateBytes = 64 << 20, 256
	// maxUndated is the most records without a revision for which every subset is tried.
	maxUndated = 8
)

var errNoBackfill = errors.New("the other replicas do not hold what this one has lost")

// candidate is a version that a peer holds, and that the replica may have lost.
type candidate struct {
	key     string
	version mst.Version
	source  wire.StoreID
}

// candidates holds the first candidates that are found, by digest.
type candidates struct {
	byDigest map[uint64]candidate
	bytes    int
}

func (cs *candidates) add(c candidate) {
	if _, known := cs.byDigest[c.version.Digest]; !known && cs.bytes < maxCandidateBytes {
		cs.byDigest[c.version.Digest], cs.bytes = c, cs.bytes+candidateBytes+len(c.key)
	}
}

// deficit returns the count and the digest sum of the records that a view has lost.
func deficit(view *storage.View) storage.Tally {
	want, have := view.Tally(), view.Tree().Totals()
	return storage.Tally{Versions: want.Versions - have.Versions, Sum: want.Sum - have.Sum}
}

// backfill fetches the records that a replica has lost, when no replica is sound.
// Quarantined replicas may be sources, since the result is checked against the
// count and sum that this replica stored with its applied index (A7).
func (p *Puller) backfill(ctx context.Context, target *storage.Replica) (sealed *storage.Stage, err error) {
	view := target.View()
	progress := p.repairs.begin(target, 0)
	defer func() { p.repairs.end(progress, err == nil) }()

	// Each source is pinned only while it is read, since an idle pin could expire during the diff with another source.
	req := &wire.PullOpen{RangeId: uint64(target.RangeID()), AnyState: true}
	found := candidates{byDigest: map[uint64]candidate{}}
	for _, member := range p.peers.others(view.State().Desc) {
		source, err := p.peers.open(ctx, member.Store(), req, progress)
		if err != nil {
			continue // The other replicas may hold all that is lost.
		}
		err = source.eachGap(ctx, view, func(key string, v mst.Version) { found.add(candidate{key, v, member.Store()}) })
		if source.close(ctx); err != nil {
			return nil, fmt.Errorf("backfill from store %v: %w", member.Store(), err)
		}
	}
	lost := choose(slices.Collect(maps.Values(found.byDigest)), deficit(view))
	if lost == nil {
		return nil, errNoBackfill
	}
	wants := map[wire.StoreID][]*wire.PullWant{}
	for _, c := range lost {
		wants[c.source] = append(wants[c.source], &wire.PullWant{Key: []byte(c.key), After: refBefore(c.version), Limit: 1})
	}
	stage, err := target.Stage(view.State().Desc)
	if err != nil {
		return nil, err
	}
	for store, wanted := range wants {
		source, copyErr := p.peers.open(ctx, store, req, progress)
		if copyErr == nil {
			copyErr = source.copyTo(ctx, stage, wanted)
			source.close(ctx)
		}
		err = errors.Join(err, copyErr)
	}
	if err == nil {
		err = stage.SealRestored()
	}
	if err != nil {
		stage.Abort()
		return nil, err
	}
	return stage, nil
}

// eachGap visits the remote's versions that view lacks, and so may have lost.
func (r *remote) eachGap(ctx context.Context, view *storage.View, visit func(key string, v mst.Version)) error {
	start, end := storage.Span(view.State().Desc)
	return r.diff(ctx, view.Tree(), func(keys []mst.Difference) error {
		// Leave out keys beyond view's span: only one of the two replicas may have applied a split or a merge.
		keys = slices.DeleteFunc(keys, func(d mst.Difference) bool { return isKV(d.Key) && (d.Key < start || d.Key >= end) })
		return r.list(ctx, wholeHistories(keys), func(i int, v mst.Version) error {
			// A record outside KV has one version, so holding any leaves no gap.
			_, held, err := keys[i].Local.Find(v.Rev, v.Op)
			if err == nil && !held && (isKV(keys[i].Key) || keys[i].Local.Len() == 0) {
				visit(keys[i].Key, v)
			}
			return err
		})
	})
}

// choose returns candidates that add up to the deficit, or nil.
//
// Peers that have applied more also offer newer versions, and peers that have applied less offer compacted ones. For the replica that is
// furthest behind, the lost versions are therefore adjacent in revision order, so each run of candidates is tried. Once that replica is
// repaired, the others can pull from it. Records outside KV have no revision, so their subsets are tried.
func choose(candidates []candidate, deficit storage.Tally) []candidate {
	slices.SortFunc(candidates, func(a, b candidate) int {
		return cmp.Or(a.version.Compare(b.version), cmp.Compare(a.version.Digest, b.version.Digest))
	})
	undated := 0
	for undated < len(candidates) && candidates[undated].version.Rev == 0 {
		undated++
	}
	dated := candidates[undated:]
	for _, chosen := range subsets(candidates[:undated]) {
		size, sum := int(deficit.Versions)-len(chosen), deficit.Sum
		if size < 0 || size > len(dated) {
			continue
		}
		for _, c := range slices.Concat(chosen, dated[:size]) {
			sum -= c.version.Digest
		}
		for start := 0; ; start++ {
			if sum == 0 {
				return slices.Concat(chosen, dated[start:start+size])
			}
			if start+size == len(dated) {
				break
			}
			sum += dated[start].version.Digest - dated[start+size].version.Digest
		}
	}
	return nil
}

// subsets returns every subset of the candidates. Of more than maxUndated it returns only the empty set and the full one.
func subsets(candidates []candidate) [][]candidate {
	all := [][]candidate{nil}
	if len(candidates) > maxUndated {
		return append(all, candidates)
	}
	for _, c := range candidates {
		for _, subset := range all {
			all = append(all, append(slices.Clip(subset), c))
		}
	}
	return all
}
