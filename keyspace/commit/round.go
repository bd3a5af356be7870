package commit

import (
	"bytes"
	"context"
	"slices"
	"sort"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// maxCommandBytes is the most that one command may write, since a decision is one log entry.
const maxCommandBytes = 16 << 20

// firstRange is a span that range 1 always owns.
var firstRange = statemachine.Span{End: []byte{0}}

// Needs returns the spans that a round must lock to evaluate c. first is range 1's state, which says
// where a lease has keys. That can change until the round has locked range 1.
func Needs(c *wire.Command, first *statemachine.State) (spans []statemachine.Span) {
	for key, rangeEnd := range statemachine.Spans(c) {
		spans = append(spans, statemachine.SpanOf(key, rangeEnd))
	}
	leased := c.GetPut().GetLease() != 0 || statemachine.AnyPut(c.GetTxn(), func(p *pb.PutRequest) bool { return p.Lease != 0 })
	if revoke := c.GetRevokeLease(); revoke != nil {
		for _, s := range first.Lease(revoke.Id).GetSpans() {
			spans = append(spans, statemachine.Span{Start: s.Start, End: s.End})
		}
		leased = true
	}
	if leased {
		// Lock range 1 too, or it could revoke the lease before the round's decision attaches keys to it.
		spans = append(spans, firstRange)
	}
	return slices.DeleteFunc(spans, statemachine.Span.Empty)
}

// Round is one cross-range commit, up to its decision.
type Round struct {
	ID *wire.Round
	// held is the ranges that the round has locked, in key order.
	held []*wire.Descriptor
}

// Hold notes that a range has applied the round's lock, with this descriptor.
func (r *Round) Hold(desc *wire.Descriptor) {
	r.held = slices.Insert(r.held, r.after(desc.Start), desc)
}

func (r *Round) after(key []byte) int {
	return sort.Search(len(r.held), func(i int) bool { return bytes.Compare(r.held[i].Start, key) > 0 })
}

// Held returns the ranges that the round holds, in key order.
func (r *Round) Held() []*wire.Descriptor { return r.held }

// Covers reports whether the round holds every key of the spans.
func (r *Round) Covers(spans []statemachine.Span) bool {
	for _, span := range spans {
		for key := span.Start; ; {
			i := r.after(key) - 1
			if i < 0 || !r.held[i].Contains(key) {
				return false
			}
			if key = r.held[i].End; len(key) == 0 || !span.Contains(key) {
				break
			}
		}
	}
	return true
}

// LockedRanges reads the ranges that a round holds, at the revision before the round's first.
type LockedRanges interface {
	statemachine.Source
	LeaseKeys(context.Context, *wire.Lease) ([][]byte, error)
	// Heads returns those of the keys that exist, without their values. Each list lies in one range.
	Heads(ctx context.Context, keysByRange [][][]byte) ([]*mvccpb.KeyValue, error)
}

// Evaluate computes the results of commands that the round covers, each at a revision of its
// own. An error means that a read failed, and the round must be aborted.
func (r *Round) Evaluate(ctx context.Context, locked LockedRanges, first *statemachine.State, commands []*wire.Command) (*wire.Decision, []*wire.Result, error) {
	source, err := r.readAhead(ctx, locked, commands)
	if err != nil {
		return nil, nil, err
	}
	e := evaluation{locked: locked, first: first, series: statemachine.NewSeries(source)}
	results := make([]*wire.Result, len(commands))
	// Revocations go first, since LeaseKeys does not see the keys that this round attaches.
	for _, revocations := range []bool{true, false} {
		for i, c := range commands {
			if (c.GetRevokeLease() != nil) != revocations {
				continue
			}
			if results[i], err = e.add(ctx, c); err != nil {
				return nil, nil, err
			}
		}
	}
	return &wire.Decision{
		Round: r.ID, Revision: e.series.Revision(), Participants: r.held, Changes: r.fold(e.series.Changes()), RevokedLeases: e.revoked,
	}, results, nil
}

// fold replaces the deletions of one DeleteRange or revocation in one range with the first key and a count,
// which keeps the decision small. The range is locked, so it will find the same keys that the round saw.
func (r *Round) fold(changes []*wire.Change) (folded []*wire.Change) {
	for _, c := range changes {
		if last := len(folded) - 1; c.Adjacent && r.after(c.Kv.Key) == r.after(folded[last].Kv.Key) {
			folded[last].Following++
		} else {
			folded = append(folded, c)
		}
	}
	return folded
}

// CanMerge reports whether the round holds just two ranges, and they can be merged.
func (r *Round) CanMerge() bool {
	return len(r.held) == 2 && statemachine.Mergeable(r.held[0], r.held[1])
}

// Merge returns the decision to merge the two held ranges at a revision.
func (r *Round) Merge(revision int64) *wire.Decision {
	return &wire.Decision{Round: r.ID, Revision: revision, Participants: r.held, Merge: true}
}

type evaluation struct {
	locked  LockedRanges
	first   *statemachine.State
	series  *statemachine.Series
	revoked []int64
	// bytes is what the round's changes and replies hold so far.
	bytes int
}

// add evaluates c at the next revision. Once the round is too large, it aborts c, to be retried in a later round.
// The size is known only here, since a small command can copy large values into its reply or by ignore_value.
func (e *evaluation) add(ctx context.Context, c *wire.Command) (res *wire.Result, err error) {
	var changes []*wire.Change
	res = &wire.Result{Revision: e.series.Revision()}
	if e.bytes > maxCommandBytes {
		res.Failure = wire.Failure_ABORTED
	} else if changes, err = e.run(ctx, c, res); err != nil {
		return nil, err
	}
	written := 0
	for _, change := range changes {
		if !statemachine.IsDeletion(change.Kv) {
			written += len(change.Kv.Key) + len(change.Kv.Value)
		}
	}
	e.bytes += written + proto.Size(res)
	if written > maxCommandBytes {
		res, changes = &wire.Result{Revision: e.series.Revision(), Failure: wire.Failure_WRITE_TOO_LARGE}, nil
	}
	e.series.Add(changes)
	return res, nil
}

func (e *evaluation) run(ctx context.Context, c *wire.Command, res *wire.Result) ([]*wire.Change, error) {
	revoke := c.GetRevokeLease()
	switch {
	case revoke != nil && revoke.Writable == nil:
		// Range 1 began this revocation by stopping the lease's renewals. If the
		// lease is no longer in that state, another request has finished it.
		if !e.lease(revoke.Id).GetRevoking() {
			return nil, nil
		}
		return e.revoke(ctx, revoke, res)
	case c.AccessEpoch != 0 && c.AccessEpoch < e.first.Access().Epoch:
		res.Failure = wire.Failure_STALE_ACCESS
		return nil, nil
	case revoke != nil && e.lease(revoke.Id).GetRevoking():
		res.Failure = wire.Failure_ABORTED // Another request began the revocation, and only that one may succeed.
		return nil, nil
	case revoke != nil:
		return e.revoke(ctx, revoke, res)
	}
	return statemachine.Evaluation{Source: e.series, Next: e.series.Revision() + 1, CheckLease: e.checkLease}.Run(ctx, c, res)
}

// lease returns a lease, or nil if it does not exist or this round has revoked it.
func (e *evaluation) lease(id int64) *wire.Lease {
	if slices.Contains(e.revoked, id) {
		return nil
	}
	return e.first.Lease(id)
}

func (e *evaluation) checkLease(id int64, _ []byte) wire.Failure {
	if e.lease(id) == nil {
		return wire.Failure_LEASE_NOT_FOUND
	}
	return wire.Failure_NO_FAILURE
}

func (e *evaluation) revoke(ctx context.Context, r *wire.RevokeLease, res *wire.Result) (changes []*wire.Change, _ error) {
	lease := e.lease(r.Id)
	if lease == nil {
		res.Failure = wire.Failure_LEASE_NOT_FOUND
		return nil, nil
	}
	keys, err := e.locked.LeaseKeys(ctx, lease)
	if err != nil {
		return nil, err
	}
	if !statemachine.MayDelete(r, keys) {
		res.Failure = wire.Failure_STALE_ACCESS
		return nil, nil
	}
	e.revoked = append(e.revoked, r.Id)
	for op, key := range keys {
		res.Revision = e.series.Revision() + 1
		changes = append(changes, &wire.Change{Op: uint32(op), Kv: &mvccpb.KeyValue{Key: key, ModRevision: res.Revision}, Adjacent: op > 0, RevokedLease: r.Id})
	}
	return changes, nil
}
