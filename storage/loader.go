package storage

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"

	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// restoringName exists while a Loader runs. It distinguishes an interrupted restore from an
// interrupted first start.
const restoringName = "restoring"

// Loader makes a store whose first range holds a stream of records, without
// building their index. The directory counts as empty until Finish succeeds.
type Loader struct {
	dir     directory
	file    bulkWriter
	raft    *wire.StoredRaft
	tally   Tally
	records map[string]Record // records outside KV wait here until Finish, since SetRecord may replace one
}

// NewLoader starts a store in dir. It returns ErrNotEmpty if there is one.
func NewLoader(dir string) (*Loader, error) {
	d, err := lockDirectory(dir)
	if err != nil {
		return nil, err
	}
	unused, err := d.unused()
	if err == nil && !unused {
		err = fmt.Errorf("%s: %w", dir, ErrNotEmpty)
	}
	var l *Loader
	if err == nil {
		err = os.WriteFile(d.path(restoringName), nil, 0o600)
	}
	if err == nil {
		l, err = newLoader(RealDisk{}, d)
	}
	if err != nil {
		return nil, errors.Join(err, d.unlock())
	}
	return l, nil
}

func newLoader(disk Disk, dir directory) (*Loader, error) {
	// The journal is removed first, since a journal without store.db or store.db.new means a lost store.
	if err := errors.Join(dir.remove(storeName, journalNames[0], journalNames[1]), dir.handle.Sync()); err != nil {
		return nil, err
	}
	f, err := newBulkWriter(disk, dir, newStoreName)
	if err != nil {
		return nil, err
	}
	raft := &wire.StoredRaft{Salt: randomID(), Identity: &wire.Identity{StoreId: randomID()}}
	return &Loader{dir: dir, file: f, raft: raft, records: map[string]Record{}}, nil
}

func randomID() uint64 {
	var b [8]byte
	_, _ = rand.Read(b[:]) // It never fails.
	return max(le.Uint64(b[:]), 1)
}

// StoreID returns the new store's ID, which the descriptor given to Finish must name.
func (l *Loader) StoreID() wire.StoreID { return wire.StoreID(l.raft.Identity.StoreId) }

// AppendVersion adds a version of a KV key, filling in its Size and Digest. No two versions of a key may have the same Rev and Op. Adding
// in revision order is the fastest.
func (l *Loader) AppendVersion(key string, v mst.Version, value []byte) error {
	r, _ := newRecord(wire.FirstRange, key, v, value)
	return l.add(r)
}

// SetRecord sets a key outside KV.
func (l *Loader) SetRecord(key string, value []byte) {
	l.records[key], _ = newRecord(wire.FirstRange, key, mst.Version{}, value)
}

func (l *Loader) add(r Record) error {
	l.tally.Versions++
	l.tally.Sum += r.location().digest
	l.file.addRecord(r)
	return l.file.drainIfFull()
}

// Finish completes the store as Bootstrap would have left it, except that it
// belongs to no cluster yet (K6), and ends the loader.
func (l *Loader) Finish(from *wire.Restore, treeSeed uint64, state *wire.RangeState) error {
	replica, err := initialReplica(l.StoreID(), state)
	for _, r := range l.records {
		if err == nil {
			err = l.add(r)
		}
	}
	if err != nil {
		return errors.Join(err, l.Abort())
	}
	id := state.Desc.ID()
	l.raft.Identity.Restore, l.raft.Identity.TreeSeed = from, treeSeed
	l.raft.Tombstones = map[uint64]uint64{uint64(id): uint64(replica) + 1}
	l.raft.Logs = []*wire.StoredLog{{RangeId: uint64(id), ReplicaId: uint64(replica)}} // Open aligns this log (C3).
	stored := &wire.StoredRange{State: state, ReplicaId: uint64(replica), TreeSeed: treeSeed, Versions: l.tally.Versions, Sum: l.tally.Sum}
	if err := l.complete(map[wire.RangeID]write{id: rangeWrite(id, stored)}); err != nil {
		return errors.Join(err, l.Abort())
	}
	return errors.Join(l.file.close(), l.dir.remove(restoringName), l.dir.unlock())
}

// complete writes the rest of the store, and then renames its file to store.db.
func (l *Loader) complete(ranges map[wire.RangeID]write) error {
	for _, w := range ranges {
		l.file.add(w)
	}
	l.file.add(numberRow(manifestPrefix, manifestOf(ranges)))
	l.file.raft = checkpointHead(l.raft)
	if err := l.file.finish(); err != nil {
		return err
	}
	if err := errors.Join(l.dir.handle.Sync(), syncPath(l.dir.path(".."))); err != nil {
		return err
	}
	if err := createJournal(l.file.disk, l.dir, l.raft.Salt); err != nil {
		return err
	}
	return l.file.disk.Commit(func() error { return l.dir.promote(newStoreName) })
}

// Abort removes what the loader wrote, and ends it. After Finish it does nothing.
func (l *Loader) Abort() error {
	if l.file.handle == nil {
		return nil
	}
	return errors.Join(l.file.close(), l.dir.remove(journalNames[0], journalNames[1], newStoreName, restoringName), l.dir.unlock())
}

// initialReplica returns the replica that a cluster's first state puts on store.
func initialReplica(store wire.StoreID, state *wire.RangeState) (wire.ReplicaID, error) {
	replica := state.GetDesc().On(store)
	if replica == nil || state.Desc.ID() != wire.FirstRange || state.AppliedIndex == 0 {
		return 0, fmt.Errorf("the first state must be an applied state of range %d with a replica on store %v", wire.FirstRange, store)
	}
	return replica.ID(), nil
}
