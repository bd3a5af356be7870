package storage

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/zeebo/blake3"

	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// View is a replica's state at one applied index. It is immutable and safe for
// concurrent use. Its records stay readable for a few seconds after the replica
// removes them, and longer under a Pin.
type View struct {
	replica *Replica
	state   *wire.RangeState
	tree    mst.Tree
	tally   Tally
	serial  uint64
	// loadedBuckets is the stored list of buckets, in a view that start-up made.
	loadedBuckets []string
}

// newView returns the view that the next enqueue stores. The caller holds Engine.mu.
func (r *Replica) newView(state *wire.RangeState, tree mst.Tree) *View {
	return &View{replica: r, state: state, tree: tree, tally: tallyOf(tree.Totals()), serial: r.engine.serial + 1}
}

// Replica returns the replica whose state this is.
func (v *View) Replica() *Replica { return v.replica }

// State returns all that the range replicates besides its records. The caller must not change it.
func (v *View) State() *wire.RangeState { return v.state }

// Tree returns the index of the records.
func (v *View) Tree() mst.Tree { return v.tree }

// Tally returns what the tree should add up to. It does, unless start-up found records missing or extra.
func (v *View) Tally() Tally { return v.tally }

// Root returns a hash of the tree and the state, which is the same on all sound replicas (A1).
func (v *View) Root() mst.Hash { return RootOf(v.tree.Root(), v.state) }

// RootOf returns the Root of a view whose tree has the given root.
func RootOf(tree mst.Hash, state *wire.RangeState) mst.Hash {
	sum := blake3.Sum256(append(tree[:], marshal(state)...))
	return mst.Hash(sum[:])
}

// Purpose says why a record is read, which decides how a damaged one is repaired.
type Purpose int

const (
	// ForRead may wait a few seconds for a replica that does not answer.
	ForRead Purpose = iota
	// ForApply is a read that decides what the log does to the state, which must be
	// the same on every replica. It does not wait, and its failure is never ErrGone
	// merely because another replica is further along.
	ForApply
)

// ReadRepair fetches from another replica a record that a reader of view found
// damaged (A4). It may block. It returns ErrLost if no replica holds the record.
type ReadRepair func(ctx context.Context, view *View, key string, v mst.Version, purpose Purpose) (Record, error)

// SetReadRepair must be called before any value is read. Without it, reading a damaged record returns ErrDamaged.
func (e *Engine) SetReadRepair(repair ReadRepair) { e.repair = repair }

// Value returns the value of a version in the tree, which the caller must not
// change. A damaged record is repaired first, and the call waits for that (A4).
// See UnreadableError, ErrLost and ErrGone.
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
	// The file comes first, so that reads of older records leave pending unindexed.
	r, err := e.file.record(nil, at, version.Size)
	if r == nil {
		if r = e.pending.record(at); !r.is(at.digest) { // A stage may have added a damaged record.
			r = nil
		}
	}
	if r == nil { // A flush may have moved it in between.
		r, err = e.file.record(nil, at, version.Size)
	}
	if r != nil || err != nil {
		return r, err
	}
	if ValueSize(key, version) == 0 { // The index holds all of it.
		r, _ = newRecord(owner, key, version, nil)
		return r, v.replica.Rewrite(r)
	}
	e.mu.RLock()
	defer e.mu.RUnlock()
	if e.isLive(owner, key, version) {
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
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.isLive(r.rangeID, key, version) {
		e.enqueue([]change{{at: record.location(), record: record, live: true}})
	}
	return nil
}

// isLive reports whether a replica holds a version now. A KV key may have moved
// from owner to another range. The caller holds Engine.mu.
func (e *Engine) isLive(owner wire.RangeID, key string, v mst.Version) bool {
	holder := func(r *Replica) bool { return r != nil && r.latest != nil && treeHolds(r.latest.tree.View, key, v) }
	if holder(e.replicas[owner]) {
		return true
	}
	if isKV(key) {
		for _, r := range e.replicas {
			if holder(r) {
				return true
			}
		}
	}
	return false
}

// find returns the version of key that has the Rev and Op of v.
func find(tree mst.View, key string, v mst.Version) (mst.Version, bool) {
	if item := tree.Get(key); item != nil {
		if i, ok := item.Search(v.Rev, v.Op); ok {
			return item.Index(i), true
		}
	}
	return mst.Version{}, false
}

func treeHolds(tree mst.View, key string, v mst.Version) bool {
	held, ok := find(tree, key, v)
	return ok && held.Digest == v.Digest
}

// Pin keeps the view's records on disk until release is called or ttl has
// passed (A1). Meanwhile no range's removed records leave the disk, so pin only
// while reading. To renew a pin, take another and release the first.
func (v *View) Pin(ttl time.Duration) (release func()) {
	e := v.replica.engine
	p := &pin{serial: v.serial, expires: time.Now().Add(ttl)}
	e.mu.Lock()
	defer e.mu.Unlock()
	if v.replica.latest == v {
		p.serial = e.serial
	}
	e.pins[p] = struct{}{}
	return func() { e.unpin(p) }
}
