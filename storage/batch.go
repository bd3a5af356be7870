package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// keptTerms bounds a range's term history.
const keptTerms = 64

// Batch applies log entries to a replica. It is for one goroutine, and a replica
// has one at a time. Dropping it uncommitted changes nothing. Its keys are tree keys.
//
// Once a read of the index has failed, even one through Index, Commit returns that error. So no outcome that depends on this node's disk
// takes effect.
type Batch struct {
	base              *View
	owner             wire.RangeID
	state             *wire.RangeState
	keys, attachments *mst.Editor
	buckets           []string
	changes           []change
	failure           error // an error of Split or Merge; the editors keep their own

	// written maps changes[:indexed] by location. It is built on demand, since few batches read their own writes. The batch has written no
	// KV version below lowestRev, so a read of such a version need not build it.
	lowestRev int64
	written   recordMap
	indexed   int

	acceptedLoss bool // see AcceptsLoss

	right    *Batch // after Split
	absorbed *View  // after Merge
	pin      *pin   // holds the trees that Split or Merge has built
}

// Begin starts a batch on an initialized replica.
func (r *Replica) Begin() *Batch {
	v := r.View()
	state := &wire.RangeState{
		Desc: v.state.Desc, AppliedIndex: v.state.AppliedIndex, AppliedTerm: v.state.AppliedTerm,
		Terms: v.state.Terms, Machine: v.state.Machine,
	}
	return &Batch{
		base: v, owner: r.rangeID, state: state, keys: v.keys.EditLogged(), attachments: v.attachments.EditLogged(),
		buckets: v.buckets, lowestRev: math.MaxInt64,
	}
}

// Err returns the error of a failed read of the index, or nil. Commit would return the same error.
func (b *Batch) Err() error {
	err := cmp.Or(b.failure, b.keys.Err(), b.attachments.Err())
	if err == nil && b.right != nil {
		return b.right.Err()
	}
	return err
}

func (b *Batch) index() (x index, err error) {
	if err = b.Err(); err == nil { // With no earlier error, Tree cannot fail.
		x.keys, _ = b.keys.Tree()
		x.attachments, _ = b.attachments.Tree()
	}
	return x, err
}

// State returns the state so far. The caller must not change it.
func (b *Batch) State() *wire.RangeState { return b.state }

// Index returns the index so far. It is valid until the next write.
func (b *Batch) Index() mst.View { return b.keys.View }

// LeaseKeys does what View.LeaseKeys does, and sees the batch's own writes. visit must not write.
func (b *Batch) LeaseKeys(lease int64, from string, visit func(key string) error) error {
	return leaseKeys(b.attachments.View, lease, from, visit)
}

// LeaseKeyCount returns how many keys LeaseKeys would visit.
func (b *Batch) LeaseKeyCount(lease int64) (int64, error) {
	return leaseKeyCount(b.attachments.View, lease)
}

// Prefetch loads the index nodes of keys from disk and into the CPU cache, ahead of writes to them.
func (b *Batch) Prefetch(keys []string) {
	if uncached := b.keys.Prefetch(keys); len(uncached) > 1 {
		readAhead(b.base.keys, uncached, func(key string) iter.Seq[string] { return slices.Values([]string{key}) })
	}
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

// AppendVersion gives a KV key a new latest version. next receives the latest so far, if there
// is one, and returns the new one without its Size and Digest, or false to write nothing. The value is copied.
func (b *Batch) AppendVersion(key string, value []byte, next func(latest mst.Version, exists bool) (mst.Version, bool)) {
	b.keys.AppendFunc(key, func(latest mst.Version, exists bool) (mst.Version, bool) {
		v, ok := next(latest, exists)
		if ok {
			v, b.lowestRev = b.add(key, v, value), min(b.lowestRev, v.Rev)
			b.moveAttachment(key, latest.Lease, v.Lease)
		}
		return v, ok
	})
}

func (b *Batch) moveAttachment(key string, from, to int64) {
	if from != to && from != 0 {
		b.attachments.Remove(attachmentKey(from, key), 0, 0)
	}
	if from != to && to != 0 {
		attachment := attachmentKey(to, key)
		b.attachments.Insert(attachment, attachmentVersion(attachment))
	}
}

func (b *Batch) add(key string, v mst.Version, value []byte) mst.Version {
	r, v := newRecord(b.owner, key, v, value)
	b.changes = append(b.changes, change{at: locate(b.owner, key, v), record: r})
	return v
}

func (b *Batch) remove(key string, v mst.Version) {
	b.changes = append(b.changes, change{at: locate(b.owner, key, v)})
}

// DropOldest removes the n oldest versions of a key.
func (b *Batch) DropOldest(key string, n int) {
	// Errors of Get and Versions are ignored here: the editor keeps them, and Commit fails.
	item, _ := b.keys.Get(key)
	if n = min(n, item.Len()); n <= 0 {
		return
	}
	_ = item.Versions(0, n, func(v mst.Version) error { b.remove(key, v); return nil })
	if n == item.Len() {
		b.moveAttachment(key, item.Latest().Lease, 0)
	}
	b.keys.DropOldest(key, n)
}

// MarkLost turns a live version of key into a lost one. That discards the value, so it is only for replaying logs of format 1.
func (b *Batch) MarkLost(key string, v mst.Version) {
	b.remove(key, v)
	v.Kind = mst.Lost
	b.keys.Insert(key, b.add(key, v, nil))
}

// SetRecord sets a key outside KV. The value is copied.
func (b *Batch) SetRecord(key string, value []byte) {
	b.DeleteRecord(key)
	// Using the log index as Op sorts new records after the range's older ones. Sorted by digest
	// alone, each new lease in a flush would rewrite a different page.
	b.keys.Insert(key, b.add(key, mst.Version{Op: uint32(b.state.AppliedIndex)}, value))
	// An empty b.buckets means "unknown". Adding a name would make the list look complete.
	if bucket := bucketOf(key); len(b.buckets) > 0 && !slices.Contains(b.buckets, bucket) {
		b.buckets = append(slices.Clip(b.buckets), strings.Clone(bucket))
	}
}

// DeleteRecord removes a key outside KV, if it exists.
func (b *Batch) DeleteRecord(key string) { b.DropOldest(key, math.MaxInt) }

// Split moves the KV keys of right's span to a new range, and returns the batch
// that gives that range its header and other records. Committing b commits both.
func (b *Batch) Split(left, right *wire.Descriptor) *Batch {
	empty := b.base.replica.engine.emptyIndex(b.base.keys.Seed())
	b.state.Desc = left
	b.right = &Batch{
		base: b.base, owner: right.ID(), state: &wire.RangeState{Desc: right},
		keys: empty.keys.Edit(), attachments: empty.attachments.Edit(), buckets: []string{KV},
	}
	b.right.Advance(wire.InitialIndex, wire.InitialTerm)
	x, err := b.index()
	if err == nil {
		start, end := Span(right)
		var moved, kept mst.Tree
		if moved, kept, err = cut(x.keys, start, end); err == nil {
			err = errors.Join(b.startFrom(kept, b), b.startFrom(moved, b.right))
		}
	}
	b.failure = err
	return b.right
}

// Merge takes over the KV keys of the locked range on the right. Committing b removes that range's replica and other records.
func (b *Batch) Merge(right *View, merged *wire.Descriptor) {
	// The locked range may have applied entries that change no key, or been repaired, since right was taken. So take its newest view, whose
	// pages are sure to stay, and check that it has the same keys.
	b.state.Desc, b.absorbed = merged, right.replica.View()
	start, end := Span(right.state.Desc)
	x, err := b.index()
	agreed, agreedErr := right.keys.SpanTotals(start, end)
	newest, newestErr := b.absorbed.keys.SpanTotals(start, end)
	if err = cmp.Or(err, agreedErr, newestErr); err == nil && agreed != newest {
		err = right.replica.rangeError(ErrStale)
	}
	if err == nil {
		if x.keys, err = replaceSpan(x.keys, b.absorbed.keys, right.state.Desc); err == nil {
			err = b.startFrom(x.keys, b)
		}
	}
	b.failure = err
}

// startFrom gives target, which is b or its right half, an index made from keys.
func (b *Batch) startFrom(keys mst.Tree, target *Batch) error {
	e := b.base.replica.engine
	if b.pin == nil {
		b.pin = e.newPin(time.Hour) // It expires, since a dropped batch never releases it.
	}
	x, err := e.indexOf(keys, b.pin)
	target.keys, target.attachments = x.keys.Edit(), x.attachments.Edit()
	return err
}

// Commit makes the batch the replica's state. It does not wait for the disk (S4), unless too much is unflushed or the batch splits, merges
// or accepts a loss. After an error nothing has changed, or else the store has stopped.
func (b *Batch) Commit(ctx context.Context) (*View, error) {
	e := b.base.replica.engine
	if b.right != nil || b.absorbed != nil {
		defer e.unpin(b.pin)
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
	x, err := b.index()
	if err != nil {
		return nil, err
	}
	keys, keyEdits := b.keys.Log()
	attachments, attachmentEdits := b.attachments.Log()
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := r.appliesTo(b.base); err != nil {
		return nil, err
	}
	r.latest = r.newView(b.state, x, b.buckets)
	if keyEdits > 0 {
		e.backlog.edits = append(e.backlog.edits, indexEdits{r.rangeID, keys, attachments, keyEdits + attachmentEdits})
	}
	e.enqueue(b.changes, r)
	if r.partial != nil { // The replica applies its log again, so it will not resume the interrupted pull.
		e.dropPartial(r)
	}
	r.view.Store(r.latest)
	return r.latest, nil
}

// appliesTo returns an error unless v is the latest view and the replica is not quarantined. The caller holds Engine.mu.
func (r *Replica) appliesTo(v *View) error {
	if reason := r.QuarantineCause(); reason != "" {
		return r.rangeError(fmt.Errorf("%w: %s", ErrQuarantined, reason))
	}
	return r.unchangedSince(v)
}
