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

// Verifier carries out `flotilla verify` on the node that received the request.
type Verifier struct {
	peers peers
	local Peer
}

func (v *Verifier) client(store wire.StoreID) Peer {
	if store == v.peers.self {
		return v.local
	}
	return v.peers.client(store)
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
	for a := range askAll(ctx, check.Desc.Voters(), v.client, Peer.Inspect, req) {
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
		for a := range askAll(ctx, desc.Replicas, v.client, Peer.Check, req) {
			if err = a.err; err == nil {
				return a.reply, nil
			}
		}
		if !wait.Sleep(ctx, scanInterval) {
			return nil, err
		}
	}
}

// inspector does one voter's share of a Verify.
type inspector struct {
	store      *raftstore.Store
	comparer   *comparer
	scrubber   *scrubber
	unreadable *unreadableSet
}

// Inspect has a replica compare itself with the others at a check entry, and reread its records.
func (in *inspector) Inspect(ctx context.Context, req *wire.RootRequest) (*wire.ReplicaVerdict, error) {
	r := in.store.Replica(wire.RangeID(req.RangeId))
	view, err := viewAt(ctx, r, req.Index)
	if err != nil {
		return nil, err
	}
	if err := in.comparer.compare(ctx, view); err != nil {
		return nil, err
	}
	root := view.Root()
	verdict := &wire.ReplicaVerdict{StoreId: uint64(in.store.ID()), Root: root[:]}
	err = in.scrubber.scrub(ctx, r.Storage(), math.MaxInt64, in.scrubber.limiter, verdict)
	_, _, lostKeys := in.unreadable.lostKeys()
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
