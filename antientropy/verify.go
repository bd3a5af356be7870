package antientropy

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/wire"
)

// leaderTimeout is how long Verify waits for a range to have a leader.
const leaderTimeout = 7 * time.Second

// Verifier carries out `flotilla verify`: Verify runs on the node that was asked, and calls Inspect on every voter.
type Verifier struct {
	store      *raftstore.Store
	peers      peers
	checker    *checker
	comparer   *comparer
	scrubber   *scrubber
	unreadable *unreadableSet
}

// Verify has every voter of a range, wherever it lives, compare its root with
// the others' and reread its records. That starts any repair. The
// descriptor may be out of date, provided that it names the leader's store.
func (v *Verifier) Verify(ctx context.Context, desc *wire.Descriptor) *wire.RangeVerdict {
	verdict := &wire.RangeVerdict{RangeId: desc.RangeId}
	check, err := v.checkAnywhere(ctx, desc)
	if err != nil {
		verdict.Problem = "the range has no leader that serves: " + err.Error()
		return verdict
	}
	verdict.Index = check.Index
	req := &wire.RootRequest{RangeId: desc.RangeId, Index: check.Index}
	for a := range askAll(ctx, check.Desc.Voters(), func(ctx context.Context, store wire.StoreID) (*wire.ReplicaVerdict, error) {
		if store == v.peers.self {
			return v.Inspect(ctx, req)
		}
		return v.peers.client(store).Inspect(ctx, req)
	}) {
		if a.err != nil {
			a.reply = &wire.ReplicaVerdict{StoreId: a.member.StoreId, Problem: a.err.Error()}
		}
		verdict.Replicas = append(verdict.Replicas, a.reply)
	}
	slices.SortFunc(verdict.Replicas, func(a, b *wire.ReplicaVerdict) int { return cmp.Compare(a.StoreId, b.StoreId) })
	verdict.Problem = firstProblem(verdict.Replicas)
	return verdict
}

func firstProblem(replicas []*wire.ReplicaVerdict) string {
	for _, r := range replicas {
		if r.Problem != "" {
			return fmt.Sprintf("store %v: %s", wire.StoreID(r.StoreId), r.Problem)
		}
	}
	if slices.ContainsFunc(replicas, func(r *wire.ReplicaVerdict) bool { return !bytes.Equal(r.Root, replicas[0].Root) }) {
		return "the replicas have different roots"
	}
	return ""
}

// checkAnywhere asks every replica to log a check entry, until the leader has.
func (v *Verifier) checkAnywhere(ctx context.Context, desc *wire.Descriptor) (*wire.CheckResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, leaderTimeout)
	defer cancel()
	req := &wire.CheckRequest{RangeId: desc.RangeId}
	for {
		err := errors.New("it has no replicas")
		for a := range askAll(ctx, desc.Replicas, func(ctx context.Context, store wire.StoreID) (*wire.CheckResponse, error) {
			if store == v.peers.self {
				return v.checker.Check(ctx, req)
			}
			return v.peers.client(store).Check(ctx, req)
		}) {
			if err = a.err; err == nil {
				return a.reply, nil
			}
		}
		if !wait.Sleep(ctx, scanInterval) {
			return nil, err
		}
	}
}

// Inspect has a replica compare itself with the others at a check entry, and reread its records.
func (v *Verifier) Inspect(ctx context.Context, req *wire.RootRequest) (*wire.ReplicaVerdict, error) {
	r := v.store.Replica(wire.RangeID(req.RangeId))
	view, err := viewAt(ctx, r, req.Index)
	if err != nil {
		return nil, err
	}
	if err := v.comparer.compare(ctx, view); err != nil {
		return nil, err
	}
	root := view.Root()
	verdict := &wire.ReplicaVerdict{StoreId: uint64(v.store.ID()), Root: root[:]}
	err = v.scrubber.scrub(ctx, r.Storage(), math.MaxInt64, v.scrubber.limiter, verdict)
	_, _, lostKeys := v.unreadable.lostKeys()
	switch cause, lost := r.Storage().QuarantineCause(), lostKeys[req.RangeId]; {
	case cause != "":
		verdict.Problem = "the replica awaits repair: " + cause
	case err != nil:
		verdict.Problem = err.Error()
	case lost > 0:
		verdict.Problem = fmt.Sprintf("keys whose value no replica can read: %d", lost)
	}
	return verdict, nil
}
