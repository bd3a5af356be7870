package storage

import (
	"context"
	"errors"
	"fmt"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/wire"
)

func logOp(kind wire.JournalOp_Kind, id wire.RangeID, replica wire.ReplicaID) *wire.JournalOp {
	return &wire.JournalOp{Kind: kind, RangeId: uint64(id), ReplicaId: uint64(replica)}
}

func alignOp(replica wire.ReplicaID, state *wire.RangeState) *wire.JournalOp {
	op := logOp(wire.JournalOp_ALIGN, state.Desc.ID(), replica)
	op.Index, op.Term = state.AppliedIndex, state.AppliedTerm
	return op
}

// Create makes an uninitialized replica (C1). See ErrExists and ErrDeleted.
func (e *Engine) Create(id wire.RangeID, replica wire.ReplicaID) (*Replica, error) {
	e.lifecycleMu.Lock()
	defer e.lifecycleMu.Unlock()
	return e.create(id, replica)
}

func (e *Engine) create(id wire.RangeID, replica wire.ReplicaID) (*Replica, error) {
	if err := e.raft.admits(id, replica); err != nil {
		return nil, err
	}
	if err := e.journal.do(logOp(wire.JournalOp_CREATE, id, replica)); err != nil {
		return nil, err
	}
	r := e.newReplica(id, e.raft.log(id))
	e.mu.Lock()
	defer e.mu.Unlock()
	e.replicas[id] = r
	return r, nil
}

// Bootstrap starts a new cluster: it stores the cluster's ID and creates the first range's
// replica, with no records. A crash leaves both or neither.
func (e *Engine) Bootstrap(cluster wire.ClusterID, treeSeed uint64, state *wire.RangeState) (*Replica, error) {
	e.lifecycleMu.Lock()
	defer e.lifecycleMu.Unlock()
	replica, err := initialReplica(wire.StoreID(e.Identity().StoreId), state)
	if err != nil {
		return nil, err
	}
	if e.Identity().ClusterId != 0 {
		return nil, errors.New("the store already belongs to a cluster")
	}
	// The state goes first, since Open removes a state that has no Raft log.
	r := e.newReplica(wire.FirstRange, &raftLog{replica: replica})
	e.mu.Lock()
	view := r.newView(state, e.emptyIndex(treeSeed), []string{KV})
	r.latest = view
	e.enqueueNewRoots(nil, r)
	e.mu.Unlock()
	if err := e.Flush(context.Background()); err != nil {
		return nil, err
	}
	join := func(id *wire.Identity) { id.ClusterId, id.TreeSeed = uint64(cluster), treeSeed }
	create := logOp(wire.JournalOp_CREATE, r.rangeID, replica)
	create.Serial = view.serial
	if err := e.updateIdentity(join, create, alignOp(replica, state)); err != nil {
		return nil, err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	r.log = e.raft.log(r.rangeID)
	r.view.Store(view)
	e.replicas[r.rangeID] = r
	return r, nil
}

// Discard deletes the replica with its records (D1 to D3). It does nothing to one that is deleted.
func (r *Replica) Discard() error {
	e := r.engine
	e.lifecycleMu.Lock()
	defer e.lifecycleMu.Unlock()
	e.mu.Lock()
	already := r.deleted.Swap(true)
	e.mu.Unlock()
	if already {
		return nil
	}
	// The log is removed first. If a crash left a log with no state, Open would assume a merge and
	// never allow the range on this store again.
	if err := e.journal.do(logOp(wire.JournalOp_REMOVE, r.rangeID, r.ID())); err != nil {
		return err
	}
	// There is no need to wait for the state's removal (D2). A replica that takes over the span is
	// flushed with it or after it, and Open removes a state that has no log.
	e.mu.Lock()
	defer e.mu.Unlock()
	e.forget(r, 0)
	e.enqueueNewRoots(nil, r)
	return nil
}

// forget makes the next flush that includes r remove its state. It has r's records purged, except those that another range, such as
// successor, has taken over. The caller holds Engine.mu.
func (e *Engine) forget(r *Replica, successor wire.RangeID) {
	if r.latest != nil {
		e.drop(e.newDetached(r.rangeID, r.latest.keys), successor)
	}
	e.dropPartial(r)
	r.deleted.Store(true)
	r.latest = nil
	delete(e.replicas, r.rangeID)
}

// finishStep completes a life-cycle step whose state has been enqueued. It waits until that state
// is settled (C2), aligns the logs (C3), removes those of absorbed replicas (D1), and then
// publishes the views. If the logs changed first, a crash would leave a log that starts after its
// state, or make Open delete the keys that a merge took over (L8).
func (e *Engine) finishStep(serial uint64, views []*View, absorbed []*Replica) error {
	if err := e.Flush(context.Background()); err != nil {
		return err
	}
	ops := slicesx.Map(views, func(v *View) *wire.JournalOp { return alignOp(v.replica.ID(), v.state) })
	for _, r := range absorbed {
		ops = append(ops, logOp(wire.JournalOp_ABSORB, r.rangeID, r.ID()))
	}
	for _, op := range ops {
		op.Serial = serial
	}
	if err := e.journal.do(ops...); err != nil {
		return err
	}
	for _, v := range views {
		v.replica.view.Store(v)
	}
	return nil
}

// commitSplitOrMerge commits a batch that splits or merges.
func (e *Engine) commitSplitOrMerge(ctx context.Context, b *Batch) (*View, error) {
	if err := b.Err(); err != nil {
		return nil, err
	}
	// The step cannot be cancelled once it starts, so first check that the disk accepts writes.
	if err := e.Flush(ctx); err != nil {
		return nil, err
	}
	e.lifecycleMu.Lock()
	defer e.lifecycleMu.Unlock()
	step := e.merge
	if b.right != nil {
		step = e.split
	}
	view, err := step(b)
	if err != nil {
		return nil, err
	}
	b.base.replica.view.Store(view)
	return view, nil
}

// split stores both halves in one commit. If the right half has no replica here, its records are removed (L7).
func (e *Engine) split(b *Batch) (*View, error) {
	left, half := b.base.replica, b.right
	e.mu.RLock()
	err := left.appliesTo(b.base)
	e.mu.RUnlock()
	if err != nil {
		return nil, err
	}
	right, err := e.rightReplica(half.state.Desc)
	if err != nil {
		return nil, err
	}
	// index cannot fail: commitSplitOrMerge has checked b.Err.
	kept, _ := b.index()
	moved, _ := half.index()

	e.mu.Lock()
	if err := left.appliesTo(b.base); err != nil {
		e.mu.Unlock()
		return nil, err
	}
	view, changes := left.newView(b.state, kept, b.buckets), append(b.changes, half.changes...)
	left.latest = view
	e.dropPartial(left)
	var created []*View
	if right == nil {
		e.drop(e.newDetached(half.owner, moved.keys), 0)
		e.enqueueNewRoots(changes, left)
	} else {
		right.latest = right.newView(half.state, moved, half.buckets)
		created = append(created, right.latest)
		e.enqueueNewRoots(changes, left, right)
	}
	e.mu.Unlock()
	return view, e.finishStep(view.serial, created, nil)
}

// rightReplica returns the replica that takes the right half of a split, creating it if need be. It returns nil if that replica already has
// a state, or has been removed, even if the range has come back under a newer replica ID.
func (e *Engine) rightReplica(d *wire.Descriptor) (*Replica, error) {
	want := d.On(wire.StoreID(e.Identity().StoreId))
	if want == nil {
		return nil, nil
	}
	if r := e.Replica(d.ID()); r != nil {
		if r.ID() != want.ID() || r.View() != nil {
			return nil, nil
		}
		return r, nil
	}
	r, err := e.create(d.ID(), want.ID())
	if errors.Is(err, ErrDeleted) {
		return nil, nil
	}
	return r, err
}

// merge extends the left replica and removes the right one in one commit (L8).
func (e *Engine) merge(b *Batch) (*View, error) {
	left, right := b.base.replica, b.absorbed.replica
	merged, _ := b.index() // commitSplitOrMerge has checked b.Err.
	e.mu.Lock()
	current := right.latest
	err := errors.Join(left.appliesTo(b.base), right.appliesTo(current))
	if err == nil && current.installs != b.absorbed.installs {
		err = right.rangeError(ErrStale)
	}
	if err != nil {
		e.mu.Unlock()
		return nil, fmt.Errorf("merge: %w", err)
	}
	view := left.newView(b.state, merged, b.buckets)
	left.latest = view
	e.dropPartial(left)
	e.forget(right, left.rangeID)
	e.enqueueNewRoots(b.changes, left, right)
	e.mu.Unlock()
	return view, e.finishStep(view.serial, nil, []*Replica{right})
}
