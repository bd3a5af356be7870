package storage

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"github.com/zeebo/xxh3"
	bolt "go.etcd.io/bbolt"
	"golang.org/x/sys/unix"
)

// maxGrowth bounds the room that a growing file takes in advance. Below it, the file doubles.
const maxGrowth = 16 << 20

// file is a bbolt file. bbolt writes it, but reads use a separate mapping and need no transaction.
// Only one goroutine at a time may commit, and it may use the snapshot without mu. Any number may
// read.
type file struct {
	disk      Disk
	replacing atomic.Bool // a copy is being renamed to path

	// commitMu keeps the snapshot from being replaced, for readers of more than one row. It is taken before mu.
	commitMu sync.RWMutex
	// mu keeps the mapping in place, and guards the rest of contents.
	mu sync.RWMutex
	// newest is a copy of the snapshot, for readers that hold mu but not commitMu.
	newest atomic.Pointer[snapshot]
	contents
}

type contents struct {
	path    string
	handle  *os.File
	db      *bolt.DB // nil until the first commit, so that bbolt opens only a file that has been checked
	mapping []byte
	snapshot
	freelistSum uint64
	// damage fails every commit until a salvage clears it. Only the goroutine that commits uses it.
	damage   error
	salvaged *salvageResult // what the salvage found in the file; nil until it has scanned it
}

// createFile makes an empty file with its two buckets.
func createFile(disk Disk, path string) (*file, error) {
	err := disk.Commit(func() error {
		db, err := openBolt(path)
		if err != nil {
			return err
		}
		db.AllocSize = 0
		return errors.Join(db.Update(func(tx *bolt.Tx) error {
			_, raftErr := tx.CreateBucket([]byte(raftBucket))
			_, stateErr := tx.CreateBucket([]byte(stateBucket))
			return errors.Join(raftErr, stateErr)
		}), db.Close())
	})
	if err != nil {
		return nil, err
	}
	return openFile(disk, path)
}

func openBolt(path string) (*bolt.DB, error) {
	// The freelist is stored: without it bbolt walks every page, unchecked, after a failed commit.
	// As an array it gives the lowest pages that fit, which leaves long runs for large values; a map gives any, and the file keeps growing.
	// The mapping starts large: each time that it grows, bbolt copies all that the commit holds.
	return bolt.Open(path, 0o600, &bolt.Options{
		PageSize: pageSize, FreelistType: bolt.FreelistArrayType, NoStatistics: true, InitialMmapSize: 1 << 30,
	})
}

func openFile(disk Disk, path string) (*file, error) {
	handle, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	f := &file{disk: disk, contents: contents{path: path, handle: handle}}
	// A process that was killed may have left its last commit visible but not durable.
	if err = handle.Sync(); err == nil {
		err = f.refresh()
	}
	if err != nil && !errors.Is(err, errBadPage) { // The caller's audit reports damaged pages.
		return nil, errors.Join(err, f.close())
	}
	return f, nil
}

// refresh moves readers to the newest commit.
func (f *file) refresh() error {
	info, err := f.handle.Stat()
	if err != nil {
		return err
	}
	size := int(info.Size())
	f.commitMu.Lock()
	defer f.commitMu.Unlock()
	if size >= len(f.mapping) {
		if err := f.remap(2*size + pageSize); err != nil {
			return err
		}
	}
	return guard(func() error {
		m, err := newestMeta(f.mapping[:size])
		if err != nil {
			return err
		}
		end := min(uint64(size/pageSize), m.pages) * pageSize
		f.meta, f.data = m, f.mapping[:end:end]
		f.newest.Store(new(f.snapshot))
		list, _, _ := f.free() // The next audit or commit reports a damaged one.
		f.freelistSum = xxh3.Hash(list)
		return nil
	})
}

func (f *file) remap(size int) error {
	mapping, err := unix.Mmap(int(f.handle.Fd()), 0, size, unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return fmt.Errorf("map %s: %w", f.path, err)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	old := f.mapping
	f.mapping, f.data, f.resident = mapping, mapping[:len(f.data):len(f.data)], newResidency(mapping)
	if f.newest.Store(new(f.snapshot)); old == nil {
		return nil
	}
	return unix.Munmap(old)
}

// commit makes a batch durable, even an empty one. After errBadPage or a full
// disk the file is as it was. Any other error leaves it in doubt.
func (f *file) commit(b batch) error {
	bucket, writes := b.sorted()
	if err := guard(func() error { return f.checkCommit(bucket, writes) }); err != nil {
		return err
	}
	err := f.disk.Commit(func() error { return guard(func() error { return f.update(bucket, writes) }) })
	if err != nil {
		return err
	}
	before := f.txid
	if err = f.refresh(); err == nil && f.txid != before+1 {
		err = fmt.Errorf("%w: %s does not show its last commit", ErrUnreadable, f.path)
	}
	if err != nil {
		return err
	}
	return f.storeFreelistSum()
}

// checkUnchanged checks the pages that bbolt reads without validation in every commit.
func (f *file) checkUnchanged() error {
	// bbolt reads the meta pages anew for each transaction, and would silently build on the older.
	if m, err := newestMeta(f.data); err != nil || m != f.meta {
		return fmt.Errorf("%w: the newest meta page changed", errBadPage)
	}
	// bbolt rereads the freelist after a failed commit. A damaged one would make it hand out pages that are in use.
	if list, _, err := f.free(); err != nil || xxh3.Hash(list) != f.freelistSum {
		return fmt.Errorf("%w: the freelist changed", errBadPage)
	}
	return f.checkRoot()
}

func (f *file) checkCommit(bucket string, writes []write) error {
	if f.damage != nil {
		return f.damage
	}
	if err := f.checkUnchanged(); err != nil {
		return err
	}
	top, err := f.bucket(bucket)
	if err != nil {
		return err
	}
	return f.checkWrites(top, bounds{}, 0, writes)
}

func (f *file) update(bucket string, writes []write) (err error) {
	db := f.db
	if db == nil {
		if db, err = openBolt(f.path); err != nil {
			return err
		}
	}
	db.AllocSize = min(len(f.data), maxGrowth)
	f.db = nil // A panic in Begin leaves bbolt locked, and closing it would hang.
	tx, err := db.Begin(true)
	if f.db = db; err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }() // Rollback fails only if Commit has ended the transaction.
	b := tx.Bucket([]byte(bucket))
	b.FillPercent = 1
	for _, w := range writes {
		if w.value == nil {
			err = b.Delete(w.key)
		} else {
			err = b.Put(w.key, w.value)
		}
		if err != nil {
			return err
		}
	}
	return tx.Commit()
}

func (f *file) setDamage(cause error, r *salvageResult) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.damage, f.salvaged = cause, r
}

// sizes returns how many bytes the file takes, and how many of them are not free pages.
func (f *file) sizes() (total, used int64) {
	f.commitMu.RLock()
	defer f.commitMu.RUnlock()
	total = int64(len(f.data))
	used = total
	// With a damaged freelist, no page counts as free.
	_ = guard(func() error {
		_, ids, err := f.free()
		used -= int64(len(ids)/8) * pageSize
		return err
	})
	return total, used
}

// exchange swaps the contents of two files, except for their paths.
func (f *file) exchange(other *file) {
	f.commitMu.Lock()
	defer f.commitMu.Unlock()
	f.mu.Lock()
	defer f.mu.Unlock()
	f.contents, other.contents = other.contents, f.contents
	f.path, other.path = other.path, f.path
	f.newest.Store(new(f.snapshot))
}

func (f *file) close() error {
	f.commitMu.Lock()
	f.mu.Lock()
	old := f.contents
	f.contents = contents{}
	f.mu.Unlock()
	f.commitMu.Unlock()
	var errs []error
	if old.db != nil {
		errs = append(errs, old.db.Close())
	}
	if old.mapping != nil {
		errs = append(errs, unix.Munmap(old.mapping))
	}
	return errors.Join(append(errs, old.handle.Close())...)
}
