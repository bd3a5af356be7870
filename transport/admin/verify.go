package admin

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	"google.golang.org/grpc"

	"github.com/flotilla-kv/flotilla/antientropy"
	"github.com/flotilla-kv/flotilla/health"
	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	verifiedAtOnce = 4
	// verifyPasses bounds how often keys are verified again because their range changed meanwhile.
	verifyPasses = 4
)

// fault is a range that failed verification.
type fault struct {
	desc *wire.Descriptor
	why  string
}

// verification is one run of Verify.
type verification struct {
	verifier antientropy.Verification
	stream   grpc.ServerStreamingServer[wire.Verification]
	seen     map[wire.RangeID]bool
	progress *wire.Verification
}

func (s *service) Verify(_ *wire.VerifyRequest, stream grpc.ServerStreamingServer[wire.Verification]) error {
	ctx := stream.Context()
	if err := s.opts.Auth.RequireRoot(ctx); err != nil {
		return err
	}
	v := &verification{verifier: s.opts.Verifier.Begin(), stream: stream, seen: map[wire.RangeID]bool{}, progress: &wire.Verification{}}
	cluster := s.opts.Health.Look(ctx)
	// A split or merge in progress can make the list of ranges incomplete.
	for tries := 1; tries < verifyPasses && !placement.Whole(cluster.Ranges); tries++ {
		cluster = s.opts.Health.Look(ctx)
	}
	var problems []string
	if !placement.Whole(cluster.Ranges) {
		problems = append(problems, health.MissingRanges)
	}
	var faults []fault
	for pass, todo := 1, cluster.Ranges; len(todo) > 0; pass++ {
		found, err := v.run(ctx, cluster, todo)
		if err != nil {
			return err
		}
		if faults, todo = append(faults, found...), nil; pass < verifyPasses {
			cluster = s.opts.Health.Look(ctx)
			faults, todo = v.dropStale(faults, cluster.Ranges)
		}
	}
	slices.SortFunc(faults, func(a, b fault) int { return cmp.Compare(a.desc.RangeId, b.desc.RangeId) })
	for _, f := range faults {
		problems = append(problems, fmt.Sprintf("range %d: %s", f.desc.RangeId, f.why))
	}
	v.progress.Finished, v.progress.Problems = true, problems
	return stream.Send(v.progress)
}

// dropStale drops the faults of ranges that have since split, merged or moved. It returns the remaining faults,
// and the ranges to verify next: those that now hold the dropped ranges' keys, and any not seen before.
func (v *verification) dropStale(faults []fault, ranges []*placement.Range) (current []fault, again []*placement.Range) {
	if !placement.Whole(ranges) {
		return faults, nil
	}
	isStale := func(f fault) bool { return placement.Owner(ranges, f.desc.Start).Desc.Generation > f.desc.Generation }
	stale := slicesx.Filter(faults, isStale)
	for _, r := range ranges {
		if !v.seen[r.Desc.ID()] || slices.ContainsFunc(stale, func(f fault) bool { return f.desc.Overlaps(r.Desc) }) {
			again = append(again, r)
		}
	}
	return slices.DeleteFunc(faults, isStale), again
}

// run verifies ranges, and sends its progress at the start and after each.
func (v *verification) run(ctx context.Context, cluster *health.Cluster, ranges []*placement.Range) (faults []fault, _ error) {
	type outcome struct {
		r       *placement.Range
		verdict *wire.RangeVerdict
	}
	outcomes := make(chan outcome, verifiedAtOnce)
	var running sync.WaitGroup
	defer running.Wait()
	v.progress.Ranges += uint32(len(ranges))
	for started, done := 0, 0; ; done++ {
		if err := cmp.Or(ctx.Err(), v.stream.Send(v.progress)); err != nil || done == len(ranges) {
			return faults, err
		}
		for ; started < min(done+verifiedAtOnce, len(ranges)); started++ {
			r := ranges[started]
			v.seen[r.Desc.ID()] = true
			running.Go(func() { outcomes <- outcome{r, v.verifier.Verify(ctx, r.Desc)} })
		}
		o := <-outcomes
		if why := cmp.Or(explain(cluster, o.verdict), cluster.Shortfall(o.r)); why != "" {
			faults = append(faults, fault{o.r.Desc, why})
		}
		v.progress.RangesDone++
		for _, replica := range o.verdict.Replicas {
			v.progress.Records += replica.Records
			v.progress.Bytes += replica.Bytes
			v.progress.Mended += replica.Repaired
		}
	}
}

// explain describes a range's verdict: its replicas' problems by node name or, if they have none, the problem of the range as a whole.
func explain(cluster *health.Cluster, verdict *wire.RangeVerdict) string {
	var problems []string
	for _, replica := range verdict.Replicas {
		if replica.Problem != "" {
			problems = append(problems, fmt.Sprintf("on %s: %s", cluster.Name(wire.StoreID(replica.StoreId)), replica.Problem))
		}
	}
	return cmp.Or(strings.Join(problems, "; "), verdict.Problem)
}
