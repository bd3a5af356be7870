package storage

import (
	"cmp"
	"context"
	"errors"

	"github.com/zeebo/blake3"

	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// View is a replica's state at one applied index. It is immutable and safe for concurrent
// use. It stays readable for a few seconds after the replica has moved on, and longer under
// a Pin. After that its records and its index pages may be gone. See ErrGone.
type View struct {
	replica *Replica
	state   *wire.RangeState
	index
	tally  Tally
	serial uint64
	// buckets names the buckets in which the replica has had records. It is empty if that is not known.
	buckets []string
	// installs counts the times that the replica's index was replaced while this process ran.
	installs int
}

// newView returns the view that the next enqueue stores. The caller holds Engine.mu.
func (r *Replica) newView(state *wire.RangeState, x index, buckets []string) *View {
	v := &View{replica: r, state: state, index: x, tally: tallyOf(x.keys.Totals()), serial: r.engine.serial + 1, buckets: buckets}
	if r.latest != nil {
		v.installs = r.latest.installs
	}
	return v
}

// Replica returns the replica whose state this is.
func (v *View) Replica() *Replica { return v.replica }

// State returns all that the range replicates besides its records. The caller must not change it.
func (v *View) State() *wire.RangeState { return v.state }

// Tree returns the index of the records. A read that meets a damaged page waits while that is rebuilt.
func (v *View) Tree() mst.Tree { return v.keys }

// LeaseKeys visits the KV keys that are attached to a lease, in order, starting at the tree key from. See mst.Stop.
func (v *View) LeaseKeys(lease int64, from string, visit func(key string) error) error {
	return leaseKeys(v.attachments.View, lease, from, visit)
}

// LeaseKeyCount returns how many keys LeaseKeys would visit, and reads few pages.
func (v *View) LeaseKeyCount(lease int64) (int64, error) {
	return leaseKeyCount(v.attachments.View, lease)
}

// Tally returns the count and sum that the tree should have. They differ only if the index was rebuilt with records missing or extra.
func (v *View) Tally() Tally { return v.tally }

// MissingRecords returns how many fewer records the tree lists than it should. It returns nil if they add up, or their number was lost.
func (v *View) MissingRecords() *int64 {
	found := tallyOf(v.keys.Totals())
	if found == v.tally || v.tally.Versions < 0 {
		return nil
	}
	return new(v.tally.Versions - found.Versions)
}

// Root returns a hash of the tree and the state, which is the same on all sound replicas (A1).
func (v *View) Root() mst.Hash { return RootOf(v.keys.Root(), v.state) }

// RootOf returns the Root of a view whose tree has the given root.
func RootOf(tree mst.Hash, state *wire.RangeState) mst.Hash {
	sum := blake3.Sum256(append(tree[:], wire.Canonical(state)...))
	return mst.Hash(sum[:])
}

// Purpose says why a record is read, which decides how a damaged one is repaired.
type Purpose int

const (
	// ForRead may wait a few seconds for a replica that does not answer.
	ForRead Purpose = iota
	// ForApply is a read that decides what a log entry does, which must be the same on every replica. It does not wait for a replica that
	// does not answer, and never fails with ErrGone merely because another replica is further along.
	ForApply
)

// ReadRepair fetches from another replica a record that a reader of view found
// damaged (A4). It may block. It returns ErrLost if no replica holds the record.
type ReadRepair func(ctx context.Context, view *View, key string, v mst.Version, purpose Purpose) (Record, error)

// SetReadRepair must be called before any value is read. Without it, reading a damaged record returns ErrDamaged.
func (e *Engine) SetReadRepair(repair ReadRepair) { e.repair = repair }

// Value returns the value of a version in the tree, which the caller must not change. A damaged record is repaired first, and the call
// waits for that (A4). See UnreadableError, ErrLost and ErrGone.
func (v *View) Value(ctx context.Context, key string, version mst.Version) ([]byte, error) {
	return v.ValueFor(ctx, ForRead, key, version)
}

// ValueFor is Value with the purpose given.
func (v *View) ValueFor(ctx context.Context, purpose Purpose, key string, version mst.Version) ([]byte, error) {
	if version.Kind == mst.Lost {
		return nil, recordError(ErrLost, key, version)
	}
	if ValueSize(key, version) == 0 {
		return nil, nil
	}
	r, err := v.Record(key, version)
	if repair := v.replica.engine.repair; errors.Is(err, ErrDamaged) && repair != nil {
		if r, err = repair(ctx, v, key, version, purpose); err == nil && !r.is(version.Digest) {
			err = ErrDamaged
		}
		if err != nil && (ctx.Err() != nil || errors.Is(err, ErrGone)) {
			return nil, recordError(cmp.Or(ctx.Err(), err), key, version)
		} else if err != nil {
			return nil, &UnreadableError{Key: key, Version: version, Err: err, replica: v.replica}
		}
		err = v.replica.Rewrite(r)
	}
	if err != nil {
		return nil, err
	}
	return r.Value(), nil
}

// ValueIn is Value for a caller that reads many and keeps none: the result may lie in scratch, which it reuses.
func (v *View) ValueIn(ctx context.Context, scratch *Record, key string, version mst.Version) ([]byte, error) {
	r, _ := v.replica.engine.file.record(*scratch, locate(v.replica.rangeID, key, version), version.Size)
	if r == nil || version.Kind == mst.Lost {
		return v.Value(ctx, key, version)
	}
	*scratch = r
	return r.Value(), nil
}

// Record returns the checked record of a version in the tree, which the caller
// must not change. It asks no other replica. See ErrDamaged and ErrGone.
func (v *View) Record(key string, version mst.Version) (Record, error) {
	e, owner := v.replica.engine, v.replica.rangeID
	at := locate(owner, key, version)
	// Try the file first: a lookup in pending makes it build its map, which reads of older records do not need.
	r, err := e.file.record(nil, at, version.Size)
	if r == nil {
		if r = e.pending.record(at); !r.is(at.digest) { // A stage may have added a damaged record.
			r = nil
		}
	}
	if r == nil { // A flush may have moved the record from pending to the file between the two lookups.
		r, err = e.file.record(nil, at, version.Size)
	}
	if r != nil || err != nil {
		return r, err
	}
	if ValueSize(key, version) == 0 { // With no value, the index has all that the record held.
		r, _ = newRecord(owner, key, version, nil)
		return r, v.replica.Rewrite(r)
	}
	if live, err := e.isLive(owner, key, version); err != nil {
		return nil, err
	} else if live {
		e.salvager.report(at)
		return nil, recordError(ErrDamaged, key, version)
	}
	return nil, recordError(ErrGone, key, version)
}

// Rewrite stores a record again in place of a damaged copy, unless it has been removed meanwhile.
func (r *Replica) Rewrite(record Record) error {
	key, version, err := record.Parse()
	if err != nil {
		return err
	}
	e := r.engine
	live, err := e.isLive(r.rangeID, key, version)
	if live {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.enqueue([]change{{at: record.location(), record: record}})
	}
	return err
}

// isLive reports whether a replica holds a version now. A KV key may have moved from owner to another range.
func (e *Engine) isLive(owner wire.RangeID, key string, v mst.Version) (bool, error) {
	e.mu.RLock()
	view := e.holders().view(owner, key)
	e.mu.RUnlock()
	if view == nil {
		return false, nil
	}
	return holds(view.keys.View, key, v)
}
