package storage

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/flotilla-kv/flotilla/internal/wait"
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
	dir  directory
	next []byte // keys below this have been copied
	err  error  // why the copy has fallen behind the original
}

func newRebuild(disk Disk, dir directory) (*rebuild, error) {
	f, err := newFiller(disk, dir, copyName)
	if err != nil {
		return nil, err
	}
	return &rebuild{filler: f, dir: dir}, nil
}

// copyOne keeps a sealed value that is sound, or a record that can be identified.
// A record says where it belongs, so it survives damage to its key.
func (r *rebuild) copyOne(key, value []byte) {
	if _, ok := unseal(key, value); ok && len(key) > 0 {
		r.add(write{bytes.Clone(key), bytes.Clone(value)})
	} else if len(key) == locationSize || Record(value).identified() {
		if record := Record(value).identify(); record != nil {
			r.addRecord(record)
		}
	}
}

// advance copies the next part of s, and reports whether that was the last.
func (r *rebuild) advance(s snapshot) (done bool, err error) {
	if r.err != nil {
		return false, r.err
	}
	err = s.scan(r.next, nil, func(key, value []byte) error {
		if r.bytes >= fillBytes {
			r.next = bytes.Clone(key)
			return errStop
		}
		r.copyOne(key, value)
		return nil
	})
	if errors.Is(err, errStop) {
		return false, r.drain()
	} else if err != nil {
		return false, err
	}
	return true, r.finish()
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

// salvage copies all that can be read in a damaged file.
func salvage(damaged *file, dir directory) (*rebuild, error) {
	r, err := newRebuild(damaged.disk, dir)
	if err != nil {
		return nil, err
	}
	err = damaged.scavenge(func(key, value []byte) error {
		r.copyOne(key, value)
		return r.drainIfFull()
	})
	if err == nil {
		err = r.finish()
	}
	if err != nil {
		return nil, errors.Join(err, r.abandon())
	}
	return r, nil
}

// replace puts a finished copy in place of the original, which abandon then closes.
func (r *rebuild) replace(original *file) error {
	if err := original.disk.Commit(func() error { return r.dir.promote(copyName) }); err != nil {
		return err
	}
	original.exchange(r.file)
	return nil
}

var errSalvaged = errors.New("the file was salvaged meanwhile")

// salvage replaces the file while the store runs. The index still knows the
// records that this drops, so they are mended when they are read or scrubbed.
func (f *flusher) salvage(cause error) error {
	s := f.store
	s.log.Warn("copying what is readable to a fresh file", "file", s.file.path, "cause", cause)
	if f.copy != nil {
		f.copy.err, f.copy = errSalvaged, nil
	}
	r, err := salvage(s.file, s.dir)
	if err != nil {
		return err
	}
	defer f.distrust()
	return errors.Join(r.replace(s.file), r.abandon())
}

// Defragment gives free pages back to the file system by copying the store to a
// fresh file, while reads and writes go on. If it fails, the old file stays in
// service and the copy is removed.
func (s *Store) Defragment(ctx context.Context) (err error) {
	select {
	case s.defragmenting <- struct{}{}:
		defer s.defragmenting.Unlock()
	case <-ctx.Done():
		return ctx.Err()
	}
	f := s.flusher
	if err := f.purge(ctx); err != nil {
		return err
	}
	r, err := f.startCopy()
	if err != nil {
		return err
	}
	for done := false; !done && err == nil; {
		done, err = f.continueCopy(ctx, r)
	}
	if errors.Is(err, errSalvaged) { // That leaves no free pages either.
		return nil
	}
	return err
}

// purge removes the records that were not live when it was called, and are not pinned.
func (f *flusher) purge(ctx context.Context) error {
	const grace = 250 * time.Millisecond // for reads that are under way
	f.checkpointDue.Store(true)
	var began time.Time
	for {
		f.mu.Lock()
		err := f.flush(grace)
		if began.IsZero() {
			began = time.Now()
		}
		f.store.mu.Lock()
		h := horizon{serial: f.store.oldestPin(began), time: began}
		f.store.mu.Unlock()
		left := f.graves.anyDue(h)
		f.mu.Unlock()
		if err != nil || !left {
			return err
		}
		if !wait.Sleep(ctx, grace-time.Since(began)) {
			return ctx.Err()
		}
	}
}

func (f *flusher) startCopy() (r *rebuild, err error) {
	s := f.store
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := s.err(); err != nil {
		return nil, err
	}
	// Filling the disk to find out would stall the writes that go on meanwhile.
	if u := s.Usage(); u.DiskFree < u.InUse+2*fillBytes {
		return nil, fmt.Errorf("no space for a copy of %s: the disk has %s free",
			humanize.IBytes(uint64(u.InUse)), humanize.IBytes(uint64(u.DiskFree)))
	}
	f.copy, err = newRebuild(s.disk, s.dir)
	return f.copy, err
}

// continueCopy copies one part between two flushes. After the last, or an error, the copy is over.
func (f *flusher) continueCopy(ctx context.Context, r *rebuild) (done bool, err error) {
	s := f.store
	f.mu.Lock()
	defer f.mu.Unlock()
	if err = errors.Join(ctx.Err(), s.err()); err == nil {
		done, err = r.advance(s.file.snapshot)
	}
	if err == nil && !done {
		return false, nil
	}
	f.copy = nil
	if err == nil {
		if err = r.replace(s.file); err != nil && !isFull(err) {
			s.fail(fmt.Errorf("replace %s: %w", s.file.path, err))
		}
	}
	closeErr := r.abandon()
	if errors.Is(err, errBadPage) {
		if err = f.salvage(err); err != nil && !isFull(err) {
			s.fail(fmt.Errorf("salvage %s: %w", s.file.path, err))
		}
		done = true
	}
	if err == nil {
		f.distrust() // The copy left out whatever was damaged.
		err = f.flush(s.limits.grace)
	}
	return done, errors.Join(err, closeErr)
}
