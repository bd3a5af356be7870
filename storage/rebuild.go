package storage

import (
	"bytes"
	"context"
	"errors"
)

// filler writes a new file in commits of bounded size.
type filler struct {
	*file
	raft  raftBatch
	state stateBatch
	bytes int
}

func newFiller(disk Disk, dir directory, name string) (filler, error) {
	if err := dir.remove(name); err != nil {
		return filler{}, err
	}
	f, err := createFile(disk, dir.path(name))
	if err != nil {
		return filler{}, errors.Join(err, dir.remove(name))
	}
	return filler{file: f}, nil
}

const fillBytes = 4 << 20

func (f *filler) add(w write) {
	if inRaftBucket(w.key) {
		f.raft = append(f.raft, w)
	} else {
		f.state = append(f.state, w)
	}
	f.bytes += len(w.key) + len(w.value)
}

func (f *filler) addRecord(r Record) { f.add(write{r.location().appendTo(nil), r}) }

func (f *filler) drainIfFull() error {
	if f.bytes < fillBytes {
		return nil
	}
	return f.drain()
}

func (f *filler) drain() error {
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
func (f *filler) finish() error {
	if err := f.drain(); err != nil {
		return err
	}
	return f.drain()
}

// rebuild copies what is sound in the store's file to a fresh one.
type rebuild struct {
	filler
	dir    directory
	search *search
	next   []byte // keys below this have been copied
	err    error  // why the copy has fallen behind the original
}

func newRebuild(disk Disk, dir directory) (*rebuild, error) {
	f, err := newFiller(disk, dir, copyName)
	if err != nil {
		return nil, err
	}
	return &rebuild{filler: f, dir: dir, search: newSearch()}, nil
}

// keep copies a row out of the mapping, so it must run under guard. It checks the copy, since the file may have changed
// since it was searched. A record whose value is damaged beyond correction is kept as it is: it may be the only copy (K1).
func (r *rebuild) keep(key, value []byte) error {
	w := write{bytes.Clone(key), bytes.Clone(value)}
	if err := checkRow(w.key, w.value); err != nil {
		return err
	}
	if holdsRecord(w.key) {
		r.search.correctValue(w.value)
	}
	r.add(w)
	return nil
}

// advance copies the next part of s, and reports whether that was the last.
// It leaves nothing out: damage that it cannot copy is errBadPage.
func (r *rebuild) advance(s snapshot) (done bool, err error) {
	if r.err != nil {
		return false, r.err
	}
	err = s.scan(r.next, nil, func(key, value []byte) error {
		if r.bytes >= fillBytes {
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
	// A damaged branch may have led the scan to a stale copy of a page.
	if err := s.audit(func(_, _ []byte) error { return nil }); err != nil {
		return false, err
	}
	return true, r.finish()
}

// fill copies rows that may lie in a mapping, and finishes the copy.
func (r *rebuild) fill(ctx context.Context, rows []write) error {
	for len(rows) > 0 {
		err := guard(func() error {
			for ; len(rows) > 0 && r.bytes < fillBytes; rows = rows[1:] {
				if err := r.keep(rows[0].key, rows[0].value); err != nil {
					return err
				}
			}
			return context.Cause(ctx)
		})
		if err == nil {
			err = r.drain()
		}
		if err != nil {
			return err
		}
	}
	return r.drain() // Falling back one commit must lose nothing.
}

// follow repeats a commit of the original on the part that has been copied.
func (r *rebuild) follow(b batch) {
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
func (r *rebuild) abandon() error { return errors.Join(r.close(), r.dir.remove(copyName)) }

// replace puts a finished copy in place of the original, which abandon then closes.
func (r *rebuild) replace(original *file) error {
	original.replacing.Store(true)
	defer original.replacing.Store(false)
	if err := original.disk.Commit(func() error { return r.dir.promote(copyName) }); err != nil {
		return err
	}
	original.exchange(r.file)
	return nil
}
