package storage

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// keptTerms bounds a range's term history.
const keptTerms = 64

// Batch applies log entries to a replica. It is for one goroutine, and a replica
// has one at a time. Dropping it uncommitted changes nothing. Its keys are tree keys.
type Batch struct {
	base    *View
	owner   wire.RangeID
	state   *wire.RangeState
	editor  *mst.Editor
	changes []change

	// Few batches read their own writes, so written is built only on demand. A read of a KV version
	// below lowestRev cannot be of the batch's own write.
	lowestRev int64
	written   recordMap
	indexed   int

	acceptedLoss bool // see AcceptsLoss

	right    *Batch // after Split
	absorbed *View  // after Merge
}

// Begin starts a batch on an initialized replica.
func (r *Replica) Begin() *Batch {
	v := r.View()
	state := &wire.RangeState{
		Desc: v.state.Desc, AppliedIndex: v.state.AppliedIndex, AppliedTerm: v.state.AppliedTerm,
		Terms: v.state.Terms, Machine: v.state.Machine,
	}
	return &Batch{base: v, owner: r.rangeID, state: state, editor: v.tree.Edit(), lowestRev: math.MaxInt64}
}

// State returns the state so far. The caller must not change it.
func (b *Batch) State() *wire.RangeState { return b.state }

// Index returns the index so far. It is valid until the next write.
func (b *Batch) Index() mst.View { return b.editor.View }

// Prefetch loads the index nodes of keys into the CPU cache, ahead of writes to them.
func (b *Batch) Prefetch(keys []string) {
	b.editor.Prefetch(keys)
	b.changes = slices.Grow(b.changes, len(keys))
}

// Value reads a value ForApply, and sees the batch's own writes.
func (b *Batch) Value(ctx context.Context, key string, v mst.Version) ([]byte, error) {
	if v.Kind != mst.Lost && (!isKV(key) || v.Rev >= b.lowestRev) {
		if r := b.ownWrite(locate(b.owner, key, v)); r != nil {
			return r.Value(), nil
		}
	}
	return b.base.ValueFor(ctx, ForApply, key, v)
}

func (b *Batch) ownWrite(at location) Record {
	b.written.add(b.changes[b.indexed:])
	b.indexed = len(b.changes)
	return b.written[at]
}

// Advance notes that the batch applies the entry with the given index and term.
func (b *Batch) Advance(index, term uint64) {
	s := b.state
	s.AppliedIndex, s.AppliedTerm = index, term
	if n := len(s.Terms); n == 0 || s.Terms[n-1].Term < term {
		s.Terms = append(slices.Clone(s.Terms[max(0, n+1-keptTerms):]), &wire.TermStart{Term: term, Index: index})
	}
}

// SetMachine replaces the state machine's header, and keeps the slice.
func (b *Batch) SetMachine(header []byte) { b.state.Machine = header }

// SetDescriptor replaces the descriptor with one of the same span.
func (b *Batch) SetDescriptor(d *wire.Descriptor) { b.state.Desc = d }

// AppendVersion gives a KV key a new latest version.
// next receives the key's item, or nil, and returns the
// version without its Size and Digest, or false to write nothing. The value is copied.
func (b *Batch) AppendVersion(key string, value []byte, next func(old *mst.Item) (mst.Version, bool)) {
	b.editor.AppendFunc(key, func(old *mst.Item) (mst.Version, bool) {
		v, ok := next(old)
		if ok {
			v, b.lowestRev = b.add(key, v, value), min(b.lowestRev, v.Rev)
		}
		return v, ok
	})
}

func (b *Batch) add(key string, v mst.Version, value []byte) mst.Version {
	r, v := newRecord(b.owner, key, v, value)
	b.changes = append(b.changes, change{at: locate(b.owner, key, v), record: r, live: true})
	return v
}

func (b *Batch) remove(key string, v mst.Version) {
	b.changes = append(b.changes, change{at: locate(b.owner, key, v)})
}

// DropOldest removes the n oldest versions of a key.
func (b *Batch) DropOldest(key string, n int) {
	item := b.editor.Get(key)
	if n = min(n, item.Len()); n <= 0 {
		return
	}
	for i := range n {
		b.remove(key, item.Index(i))
	}
	b.editor.DropOldest(key, n)
}

// MarkLost turns the live version of key that has the given digest into a lost
// one, and reports whether there was one. That drops its bytes, so it serves
// only to replay the logs of format 1.
func (b *Batch) MarkLost(key string, digest uint64) bool {
	item := b.editor.Get(key)
	for i := item.Len() - 1; i >= 0; i-- {
		if v := item.Index(i); v.Digest == digest && v.Kind == mst.Live {
			b.remove(key, v)
			v.Kind = mst.Lost
			b.editor.Insert(key, b.add(key, v, nil))
			return true
		}
	}
	return false
}

// SetRecord sets a key outside KV. The value is copied.
func (b *Batch) SetRecord(key string, value []byte) {
	// Using the log index as Op sorts new records after the range's older ones. Sorted by digest
	// alone, each new lease in a flush would rewrite a different page.
	r, v := newRecord(b.owner, key, mst.Version{Op: uint32(b.state.AppliedIndex)}, value)
	// A key can have several versions if recovery accepted a damaged replica.
	old := b.editor.Set(key, v)
	for i := range old.Len() {
		b.remove(key, old.Index(i))
	}
	b.changes = append(b.changes, change{at: locate(b.owner, key, v), record: r, live: true})
}

// DeleteRecord removes a key outside KV, if it exists.
func (b *Batch) DeleteRecord(key string) { b.DropOldest(key, math.MaxInt) }

// Split moves the KV keys of right's span to a new range, and returns the batch
// that gives that range its header and other records. Committing b commits both.
func (b *Batch) Split(left, right *wire.Descriptor) *Batch {
	start, end := Span(right)
	below, moved, above := cut(b.editor.Tree(), start, end)
	b.editor, b.state.Desc = mst.Join(below, above).Edit(), left
	b.right = &Batch{base: b.base, owner: right.ID(), state: &wire.RangeState{Desc: right}, editor: moved.Edit()}
	b.right.Advance(wire.InitialIndex, wire.InitialTerm)
	return b.right
}

// Merge takes over the KV keys of the frozen range on the right. Its other
// records are removed, with its replica, when b is committed.
func (b *Batch) Merge(right *View, merged *wire.Descriptor) {
	b.editor, b.state.Desc, b.absorbed = replaceSpan(b.editor.Tree(), right.tree, right.state.Desc).Edit(), merged, right
}

// cut divides a tree into the keys below a span, inside it and above it.
func cut(t mst.Tree, start, end string) (below, inside, above mst.Tree) {
	below, rest := t.Split(start)
	inside, above = rest.Split(end)
	return below, inside, above
}

// replaceSpan returns t with its keys in d's span replaced by those of from.
func replaceSpan(t, from mst.Tree, d *wire.Descriptor) mst.Tree {
	start, end := Span(d)
	below, _, above := cut(t, start, end)
	_, inside, _ := cut(from, start, end)
	return mst.Join(mst.Join(below, inside), above)
}

// Commit makes the batch the replica's state. It does not wait for the disk
// (S4), unless too much is unflushed or the batch splits, merges or accepts a
// loss. After an error nothing has changed, or else the store has stopped.
func (b *Batch) Commit(ctx context.Context) (*View, error) {
	e := b.base.replica.engine
	if b.right != nil || b.absorbed != nil {
		return e.commitSplitOrMerge(ctx, b)
	}
	view, err := b.enqueue(ctx)
	if err == nil && b.acceptedLoss {
		err = e.Flush(context.WithoutCancel(ctx))
	}
	return view, err
}

func (b *Batch) enqueue(ctx context.Context) (*View, error) {
	r, e := b.base.replica, b.base.replica.engine
	if err := e.awaitRoom(ctx); err != nil {
		return nil, err
	}
	tree := b.editor.Tree()
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := r.appliesTo(b.base); err != nil {
		return nil, err
	}
	r.latest = r.newView(b.state, tree)
	e.enqueue(b.changes, r)
	r.view.Store(r.latest)
	return r.latest, nil
}

// appliesTo returns an error unless v is the latest view and the replica is not quarantined. The
// caller holds Engine.mu.
func (r *Replica) appliesTo(v *View) error {
	if reason := r.QuarantineCause(); reason != "" {
		return r.rangeError(fmt.Errorf("%w: %s", ErrQuarantined, reason))
	}
	return r.unchangedSince(v)
}
