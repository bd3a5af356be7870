package storage

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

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

// Need says what a replica cannot do without a record.
type Need int

const (
	// ToServe is the need of a record that no entry reads.
	ToServe Need = iota
	// ToApply is the need of a record that may decide what an entry does.
	ToApply
	// ToApplyUnlessLost also ends when every voter is known to lack the record.
	ToApplyUnlessLost
)

// Suspension is a record for which a replica waits.
type Suspension struct {
	Key     string
	Version mst.Version
	Need    Need

	reason string
}

// Suspend makes the replica that lacks the record count as wrong, until Resume
// or a restart. Unlike Quarantine it stores nothing: the fault may pass. It returns an ErrQuarantined.
func (e *UnreadableError) Suspend(need Need) error {
	reason := "it cannot read " + Describe(e.Key, e.Version)
	e.replica.suspended.CompareAndSwap(nil, &Suspension{e.Key, e.Version, need, reason})
	return fmt.Errorf("%w: %s", ErrQuarantined, reason)
}

// Suspended returns the record that the replica waits for, or nil. A replica
// that is marked wrong waits for another's state instead.
func (r *Replica) Suspended() *Suspension {
	if r.wrong.Load() != nil {
		return nil
	}
	return r.suspended.Load()
}

// Resume ends a suspension.
func (r *Replica) Resume() { r.suspended.Store(nil) }

// AcceptLosses lets the entries now in the log apply without the values that
// cannot be read. Other replicas may apply them otherwise, so it takes an operator's word.
func (r *Replica) AcceptLosses() { r.lossesThrough.Store(r.LastIndex()) }

// AcceptsLoss reports whether the current entry may apply without a value. If
// so Commit waits for the disk, since a replay might find the value again.
func (b *Batch) AcceptsLoss() bool {
	accepts := b.state.AppliedIndex <= b.base.replica.lossesThrough.Load()
	b.unrepeatable = b.unrepeatable || accepts
	return accepts
}

// Remains returns what can be passed to another replica in place of a record
// that none can read: the damaged bytes, or a placeholder if those cannot be
// identified. Either keeps the digest, so a sound copy can still replace it.
func (v *View) Remains(key string, version mst.Version) Record {
	owner, f := v.replica.rangeID, v.replica.store.file
	at := locate(owner, key, version)
	var stored Record
	f.mu.RLock()
	defer f.mu.RUnlock()
	_ = guard(func() error { // A damaged page leaves nothing to pass on.
		value, err := f.get(stateBucket, at.appendTo(nil))
		stored = bytes.Clone(value)
		return err
	})
	if checkRow(at.appendTo(nil), stored) == nil {
		return stored
	}
	return newPlaceholder(owner, key, version)
}

// Rebuild returns the record of a version, or nil if value is not the one that it had.
func (v *View) Rebuild(key string, version mst.Version, value []byte) Record {
	if r, rebuilt := newRecord(v.replica.rangeID, key, version, value); rebuilt.Digest == version.Digest {
		return r
	}
	return nil
}

// LostBucket reports whether a bucket is empty, though it may have had records before the replica lost some.
func (v *View) LostBucket(bucket string) bool {
	if v.tally == tallyOf(v.tree.Totals()) || v.tree.SpanTotals(bucket+"\x00", bucket+"\x01").Keys > 0 {
		return false
	}
	// Format 1 listed no buckets, and a state that was rebuilt has lost its list.
	return len(v.loadedBuckets) == 0 || slices.Contains(v.loadedBuckets, bucket)
}

// buckets returns the names of the buckets in which the view should have records.
func (v *View) buckets() (names []string) {
	if v.tally != tallyOf(v.tree.Totals()) {
		return v.loadedBuckets
	}
	for from, more := "", true; more; {
		more = false
		for item := range v.tree.Ascend(from, "") {
			name, _, _ := strings.Cut(item.Key(), "\x00")
			names, from, more = append(names, name), name+"\x01", true
			break
		}
	}
	return names
}
