package storage

import (
	"fmt"
	"slices"

	"github.com/flotilla-kv/flotilla/storage/mst"
)

// UnreadableError says that a record is damaged, and that no other replica has
// supplied it. Nothing was changed, and the next read tries again (K1).
type UnreadableError struct {
	Key     string
	Version mst.Version
	// Err is ErrLost if the other replicas lack the record too.
	Err error

	replica *Replica
}

func (e *UnreadableError) Error() string { return Describe(e.Key, e.Version) + ": " + e.Err.Error() }
func (e *UnreadableError) Unwrap() error { return e.Err }

// Need says why a suspended replica needs a record.
type Need int

const (
	// ToServe means that only client requests read the record.
	ToServe Need = iota
	// ToApply means that the record may decide the outcome of a log entry.
	ToApply
	// ToApplyUnlessLost is ToApply, but the wait also ends once every voter is known to lack the record.
	ToApplyUnlessLost
)

// Suspension names the unreadable record that a replica waits for.
type Suspension struct {
	Key     string
	Version mst.Version
	Need    Need
	// Chunk, if set, is what the replica waits for instead of a record. Index is that of the chunk's log entry.
	Chunk Chunk
	Index uint64

	reason string
}

// Suspend quarantines the replica that lacks the record, until Resume or a restart. Unlike
// Quarantine it stores nothing, since the fault may be transient. It returns an ErrQuarantined.
func (e *UnreadableError) Suspend(need Need) error {
	reason := "it cannot read " + Describe(e.Key, e.Version)
	e.replica.suspended.CompareAndSwap(nil, &Suspension{Key: e.Key, Version: e.Version, Need: need, reason: reason})
	return fmt.Errorf("%w: %s", ErrQuarantined, reason)
}

// Suspended returns the record that the replica waits for, or nil. It is nil after Quarantine,
// since the replica then needs a whole new state.
func (r *Replica) Suspended() *Suspension {
	if r.quarantine.Load() != nil {
		return nil
	}
	return r.suspended.Load()
}

// Resume ends a suspension.
func (r *Replica) Resume() { r.suspended.Store(nil) }

// AcceptLosses lets the entries now in the log apply without the values that cannot be read. Other
// replicas may apply them differently, so only an operator may ask for it.
func (r *Replica) AcceptLosses() { r.acceptLossesThrough.Store(r.LastIndex()) }

// AcceptsLoss reports whether the current entry may apply without an unreadable value. If so, Commit waits for the disk: a replay after a
// crash might read the value, and give another outcome.
func (b *Batch) AcceptsLoss() bool {
	accepts := b.state.AppliedIndex <= b.base.replica.acceptLossesThrough.Load()
	b.acceptedLoss = b.acceptedLoss || accepts
	return accepts
}

// DamagedRecord returns what can be passed to another replica in place of a record that none can read: the damaged bytes, or a placeholder
// if those cannot be identified. Either keeps the digest, so a sound copy can still replace it.
func (v *View) DamagedRecord(key string, version mst.Version) Record {
	owner, f := v.replica.rangeID, v.replica.engine.file
	if stored := f.damagedRecord(locate(owner, key, version)); stored != nil {
		return stored
	}
	return newPlaceholder(owner, key, version)
}

// Rebuild returns the record of a version made from value, or nil if value does not match the version's digest.
func (v *View) Rebuild(key string, version mst.Version, value []byte) Record {
	if r, rebuilt := newRecord(v.replica.rangeID, key, version, value); rebuilt.Digest == version.Digest {
		return r
	}
	return nil
}

// LostBucket reports whether a bucket is empty, but may have held records that the replica has lost.
func (v *View) LostBucket(bucket string) (bool, error) {
	if v.tally == tallyOf(v.keys.Totals()) {
		return false, nil
	}
	held, err := v.keys.SpanTotals(bucket+"\x00", bucket+"\x01")
	// Format 1 stored no list of buckets, so with an empty list any bucket may have had records.
	return err == nil && held.Keys == 0 && (len(v.buckets) == 0 || slices.Contains(v.buckets, bucket)), err
}
