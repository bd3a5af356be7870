package storage

import (
	"context"
	"errors"
	"fmt"

	"github.com/flotilla-kv/flotilla/storage/mst"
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
func (s *Engine) Create(id wire.RangeID, replica wire.ReplicaID) (*Replica, error) {
	s.shape.Lock()
	defer s.shape.Unlock()
	return s.create(id, replica)
}

func (s *Engine) create(id wire.RangeID, replica wire.ReplicaID) (*Replica, error) {
	if err := s.raft.admits(id, replica); err != nil {
		return nil, err
	}
	if err := s.journal.do(logOp(wire.JournalOp_CREATE, id, replica)); err != nil {
		return nil, err
	}
	r := s.newReplica(id, s.raft.log(id))
	s.mu.Lock()
	defer s.mu.Unlock()
	s.replicas[id] = r
	return r, nil
}

// Bootstrap founds a cluster: it stores the cluster's ID and makes the first
// range's replica, with no records. A crash leaves both or neither.
func (s *Engine) Bootstrap(cluster wire.ClusterID, treeSeed uint64, state *wire.RangeState) (*Replica, error) {
	s.shape.Lock()
	defer s.shape.Unlock()
	replica, err := founder(wire.StoreID(s.Identity().StoreId), state)
	if err != nil {
		return nil, err
	}
	if s.Identity().ClusterId != 0 {
		return nil, errors.New("the store already belongs to a cluster")
	}
	// The state goes first, since Open removes a state that has no Raft log.
	r := s.newReplica(wire.FirstRange, &raftLog{replica: replica})
	s.mu.Lock()
	view := r.newView(state, mst.New(treeSeed))
	r.latest = view
	s.enqueue(nil, r)
	s.mu.Unlock()
	if err := s.Flush(context.Background()); err != nil {
		return nil, err
	}
	join := func(id *wire.Identity) { id.ClusterId, id.TreeSeed = uint64(cluster), treeSeed }
	create := logOp(wire.JournalOp_CREATE, r.rangeID, replica)
	create.Serial = view.serial
	if err := s.updateIdentity(join, create, alignOp(replica, state)); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	r.log = s.raft.log(r.rangeID)
	r.view.Store(view)
	s.replicas[r.rangeID] = r
	return r, nil
}

// Discard deletes the replica with its records (D1 to D3). It does nothing to one that is deleted.
func (r *Replica) Discard() error {
	s := r.store
	s.shape.Lock()
	defer s.shape.Unlock()
	s.mu.Lock()
	already, view := r.deleted.Swap(true), r.latest
	s.mu.Unlock()
	if already {
		return nil
	}
	// The log goes first: Open would take a log with no state for a merge, and bar the range for good.
	if err := s.journal.do(logOp(wire.JournalOp_REMOVE, r.rangeID, r.ID())); err != nil {
		return err
	}
	var removed []change
	if view != nil {
		removed = removals(nil, r.rangeID, view.tree.View, "", "")
	}
	// D2 need not be awaited. Whatever takes over the span is flushed with it or
	// after it, and Open removes a state whose replica has no log.
	s.mu.Lock()
	defer s.mu.Unlock()
	s.forget(r)
	s.enqueue(removed, r)
	return nil
}

// forget makes the next flush that includes r remove its state. The caller holds s.mu.
func (s *Engine) forget(r *Replica) {
	r.deleted.Store(true)
	r.latest = nil
	delete(s.replicas, r.rangeID)
}

// conclude finishes a step whose state has been enqueued: it waits until that is
// safely durable (C2), brings the logs in line (C3, and D1 for the absorbed),
// and then shows the views. In the other order, a crash would leave a log that
// starts after its state, or make Open delete the keys that a merge took over (L8).
func (s *Engine) conclude(serial uint64, views []*View, absorbed []*Replica) error {
	if err := s.Flush(context.Background()); err != nil {
		return err
	}
	var ops []*wire.JournalOp
	for _, v := range views {
		ops = append(ops, alignOp(v.replica.ID(), v.state))
	}
	for _, r := range absorbed {
		ops = append(ops, logOp(wire.JournalOp_ABSORB, r.rangeID, r.ID()))
	}
	for _, op := range ops {
		op.Serial = serial
	}
	if err := s.journal.do(ops...); err != nil {
		return err
	}
	for _, v := range views {
		v.replica.view.Store(v)
	}
	return nil
}

// reshape commits a batch that splits or merges.
func (s *Engine) reshape(ctx context.Context, b *Batch) (*View, error) {
	// What follows cannot be called off, so find out first whether the disk takes writes.
	if err := s.Flush(ctx); err != nil {
		return nil, err
	}
	s.shape.Lock()
	defer s.shape.Unlock()
	step := s.merge
	if b.right != nil {
		step = s.split
	}
	view, err := step(b)
	if err != nil {
		return nil, err
	}
	b.base.replica.view.Store(view)
	return view, nil
}

// split follows L7.
func (s *Engine) split(b *Batch) (*View, error) {
	left, half := b.base.replica, b.right
	s.mu.RLock()
	err := left.appliesTo(b.base)
	s.mu.RUnlock()
	if err != nil {
		return nil, err
	}
	right, err := s.heir(half.state.Desc)
	if err != nil {
		return nil, err
	}
	changes := b.changes
	if right == nil {
		start, end := Span(half.state.Desc)
		changes = removals(changes, half.owner, half.Index(), start, end)
		for _, c := range half.changes {
			if c.at.prefix == versionPrefix && !c.live {
				changes = append(changes, c)
			}
		}
	} else {
		changes = append(changes, half.changes...)
	}

	s.mu.Lock()
	if err := left.appliesTo(b.base); err != nil {
		s.mu.Unlock()
		return nil, err
	}
	view := left.newView(b.state, b.editor.Tree())
	left.latest = view
	var born []*View
	if right == nil {
		s.enqueue(changes, left)
	} else {
		right.latest = right.newView(half.state, half.editor.Tree())
		born = append(born, right.latest)
		s.enqueue(changes, left, right)
	}
	s.mu.Unlock()
	return view, s.conclude(view.serial, born, nil)
}

// heir returns the replica that takes the right half of a split, creating it if
// need be. It returns nil if that replica has since been removed, even if the
// range has come back under a newer ID.
func (s *Engine) heir(d *wire.Descriptor) (*Replica, error) {
	want := d.On(wire.StoreID(s.Identity().StoreId))
	if want == nil {
		return nil, nil
	}
	if r := s.Replica(d.ID()); r != nil {
		if r.ID() != want.ID() || r.View() != nil {
			return nil, nil
		}
		return r, nil
	}
	r, err := s.create(d.ID(), want.ID())
	if errors.Is(err, ErrDeleted) {
		return nil, nil
	}
	return r, err
}

// merge follows L8.
func (s *Engine) merge(b *Batch) (*View, error) {
	left, right := b.base.replica, b.absorbed.replica
	start, end := Span(b.absorbed.state.Desc)
	s.mu.Lock()
	// A frozen range may still apply entries that change nothing, and may be repaired.
	current := right.latest
	err := errors.Join(left.appliesTo(b.base), right.appliesTo(current))
	if err == nil && current.tree.SpanTotals(start, end) != b.absorbed.tree.SpanTotals(start, end) {
		err = right.refusal(ErrStale)
	}
	if err != nil {
		s.mu.Unlock()
		return nil, fmt.Errorf("merge: %w", err)
	}
	view := left.newView(b.state, b.editor.Tree())
	left.latest = view
	s.forget(right)
	s.enqueue(removalsOutside(b.changes, right.rangeID, current.tree.View, start, end), left, right)
	s.mu.Unlock()
	return view, s.conclude(view.serial, nil, []*Replica{right})
}
