package storage

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"iter"
)

// bulkWriter writes a new file in commits of bounded size.
type bulkWriter struct {
	*file
	raft  raftBatch
	state stateBatch
	bytes int
}

func newBulkWriter(disk Disk, dir directory, name string) (bulkWriter, error) {
	if err := dir.remove(name); err != nil {
		return bulkWriter{}, err
	}
	f, err := createFile(disk, dir.path(name))
	if err != nil {
		return bulkWriter{}, errors.Join(err, dir.remove(name))
	}
	return bulkWriter{file: f}, nil
}

const bulkCommitBytes = 4 << 20

func (f *bulkWriter) add(w write) {
	if inRaftBucket(w.key) {
		f.raft = append(f.raft, w)
	} else {
		f.state = append(f.state, w)
	}
	f.bytes += len(w.key) + len(w.value)
}

func (f *bulkWriter) addRecord(r Record) { f.add(write{r.location().appendTo(nil), r}) }

func (f *bulkWriter) drainIfFull() error {
	if f.bytes < bulkCommitBytes {
		return nil
	}
	return f.drain()
}

func (f *bulkWriter) drain() error {
	if len(f.raft) > 0 {
		if err := f.commit(f.raft); err != nil {
			return err
		}
	}
	err := f.commit(f.state)
	f.raft, f.state, f.bytes = nil, nil, 0
	return err
}

// finish commits twice, so that falling back one commit loses nothing.
func (f *bulkWriter) finish() error {
	if err := f.drain(); err != nil {
		return err
	}
	return f.drain()
}

// fileCopy copies rows to a fresh file that then replaces store.db. Defragment, salvage and rescue use it.
type fileCopy struct {
	bulkWriter
	dir       directory
	corrector *corrector
	next      []byte // keys below this have been copied
	err       error  // why the copy has fallen behind the original
}

func newFileCopy(disk Disk, dir directory) (*fileCopy, error) {
	f, err := newBulkWriter(disk, dir, copyName)
	if err != nil {
		return nil, err
	}
	return &fileCopy{bulkWriter: f, dir: dir, corrector: newCorrector()}, nil
}

// keep copies a row out of the mapping, so it must run under guard. It checks the copy, since the file may have changed since it was
// scanned. A record whose value cannot be corrected is kept as it is: it may be the only copy (K1).
func (r *fileCopy) keep(key, value []byte) error {
	w := write{bytes.Clone(key), bytes.Clone(value)}
	if err := checkStoredRow(w.key, w.value); err != nil {
		return err
	}
	if holdsRecord(w.key) {
		r.corrector.correctValue(w.value)
	}
	r.add(w)
	return nil
}

// advance copies the next part of s, and reports whether that was the last. It skips no row: damage makes it return errBadPage.
func (r *fileCopy) advance(s snapshot) (done bool, err error) {
	if r.err != nil {
		return false, r.err
	}
	err = s.scan(r.next, nil, func(key, value []byte) error {
		if r.bytes >= bulkCommitBytes {
			r.next = bytes.Clone(key)
			return errStop
		}
		return r.keep(key, value)
	})
	if errors.Is(err, errStop) {
		return false, r.drain()
	} else if err != nil {
		return false, err
	}
	// Audit the whole file, since a damaged branch may have led the scan to a stale copy of a page.
	if err := s.audit(func(_, _ []byte) error { return nil }); err != nil {
		return false, err
	}
	return true, r.finish()
}

// fill copies rows that may lie in a mapping, and finishes the copy.
func (r *fileCopy) fill(ctx context.Context, rows iter.Seq[write]) error {
	err := guard(func() error {
		for w := range rows {
			if err := cmp.Or(r.keep(w.key, w.value), r.drainIfFull(), context.Cause(ctx)); err != nil {
				return err
			}
		}
		return nil
	})
	if err == nil {
		err = r.drain()
	}
	if err != nil {
		return err
	}
	return r.drain() // An extra commit, so that bbolt loses nothing if it falls back by one.
}

// mirror repeats a commit of the original on the part that has been copied.
func (r *fileCopy) mirror(b batch) {
	if r.err != nil {
		return
	}
	_, writes := b.sorted()
	for _, w := range writes {
		if bytes.Compare(w.key, r.next) < 0 {
			r.add(w)
		}
	}
	if r.bytes > 0 {
		r.err = r.drain()
	}
}

// abandon closes the copy and, unless it has become the store's file, removes it.
func (r *fileCopy) abandon() error { return errors.Join(r.close(), r.dir.remove(copyName)) }

// replace puts a finished copy in place of the original, which abandon then closes.
func (r *fileCopy) replace(original *file) error {
	original.replacing.Store(true)
	defer original.replacing.Store(false)
	if err := original.disk.Commit(func() error { return r.dir.promote(copyName) }); err != nil {
		return err
	}
	original.exchange(r.file)
	return nil
}
