package antientropy

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/raftstore"
	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	// leaderTimeout is how long Verify waits for a range to have a leader.
	leaderTimeout = 7 * time.Second
	// keptScans is how many verifications can run at once without scanning a store twice.
	keptScans = 4
)

// Verifier carries out `flotilla verify`: Verify runs on the node that was asked, and calls Inspect on every voter.
type Verifier struct {
	store      *raftstore.Store
	peers      peers
	checker    *checker
	comparer   *comparer
	scrubber   *scrubber
	unreadable *unreadableSet

	scanning chan struct{} // a lock that is held during a scan
	scans    []storeScan   // newest first
}

// storeScan is what the scan for a verification has found.
type storeScan struct {
	verification uint64
	suspects     *storage.Suspects
	err          error
}

// Verification is one run of `flotilla verify`. It finds the damage that was there when it began.
type Verification struct {
	verifier *Verifier
	id       uint64
}

// Begin starts a verification.
func (v *Verifier) Begin() Verification { return Verification{v, rand.Uint64()} }

// Verify has every voter of a range, wherever it lives, compare its root with the others' and reread its records. Damage that they find
// starts a repair. The descriptor may be out of date, provided that it names the leader's store.
func (run Verification) Verify(ctx context.Context, desc *wire.Descriptor) *wire.RangeVerdict {
	v := run.verifier
	verdict := &wire.RangeVerdict{RangeId: desc.RangeId}
	check, err := v.checkAnywhere(ctx, desc)
	if err != nil {
		verdict.Problem = "the range has no leader that serves: " + err.Error()
		return verdict
	}
	verdict.Index = check.Index
	req := &wire.InspectRequest{RangeId: desc.RangeId, Index: check.Index, Verification: run.id}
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
func (v *Verifier) Inspect(ctx context.Context, req *wire.InspectRequest) (*wire.ReplicaVerdict, error) {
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
	suspects, err := v.scanOnce(ctx, req.Verification)
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	err = cmp.Or(v.scrubber.reread(ctx, r.Storage(), suspects, v.scrubber.atFullRate, verdict), err)
	_, _, lostKeys := v.unreadable.lostKeys()
	lostHistory := v.unreadable.lostHistory()[req.RangeId]
	switch cause, lost := r.Storage().QuarantineCause(), lostKeys[req.RangeId]; {
	case cause != "":
		verdict.Problem = "the replica awaits repair: " + cause
	case err != nil:
		verdict.Problem = err.Error()
	case lost > 0:
		verdict.Problem = fmt.Sprintf("keys whose value no replica can read: %d", lost)
	case lostHistory > 0:
		verdict.Problem = fmt.Sprintf("older values that no replica can read: %d; a snapshot fails until you run `etcdctl compact` at the current revision", lostHistory)
	}
	return verdict, nil
}

// scanOnce scans the store for the first range of a verification, and gives the others the same result.
func (v *Verifier) scanOnce(ctx context.Context, verification uint64) (*storage.Suspects, error) {
	select {
	case v.scanning <- struct{}{}:
		defer func() { <-v.scanning }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if i := slices.IndexFunc(v.scans, func(s storeScan) bool { return s.verification == verification }); i >= 0 {
		return v.scans[i].suspects, v.scans[i].err
	}
	suspects, err := v.scrubber.scan(ctx, v.scrubber.atFullRate)
	if ctx.Err() == nil {
		v.scans = slices.Insert(v.scans[:min(len(v.scans), keptScans-1)], 0, storeScan{verification, suspects, err})
	}
	return suspects, err
}
