// Package storagetest gives tests a storage.Disk that can stall, fail, fill up and lose power.
package storagetest

import (
	"bytes"
	"errors"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/flotilla-kv/flotilla/storage"
)

// ErrPowerCut is what every write gets once the power is off.
var ErrPowerCut = errors.New("the power is off")

// Disk keeps writes to the journal in memory until they are synced, so the real
// files hold only what would survive a power cut. Its zero value works. A disk
// that has failed stays so: reopen the directory with a new one.
//
// A step is one sync of the journal, or one atomic change to a bbolt file.
type Disk struct {
	// Tear, if set, chooses sectors of the interrupted write that reach the file all the same.
	Tear *rand.Rand
	// Latency, if set, says how long the next step takes. Calls do not overlap.
	Latency func() time.Duration

	capacity atomic.Int64 // 0 for that of the real disk

	mu      sync.Mutex
	steps   int
	cutAt   int // 0 for never
	failure error
	full    bool
	resumed chan struct{} // not nil while stalled
}

// CutPower fails every step from now on, and loses what has not been synced.
func (d *Disk) CutPower() { d.Fail(ErrPowerCut) }

// CutPowerAfter lets n more steps succeed, and cuts the power during the next.
func (d *Disk) CutPowerAfter(n int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.cutAt = d.steps + n + 1
}

// KeepPower cancels a cut that has not happened yet.
func (d *Disk) KeepPower() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.cutAt = 0
}

// Fail makes every step from now on return err.
func (d *Disk) Fail(err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.failure = err
}

// Failed reports whether the disk has failed or lost power.
func (d *Disk) Failed() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.failure != nil
}

// Steps returns how many steps have been tried.
func (d *Disk) Steps() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.steps
}

// SetFull says whether commits, and writes that lengthen a file, get ENOSPC.
func (d *Disk) SetFull(full bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.full = full
}

// Full returns the value last given to SetFull.
func (d *Disk) Full() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.full
}

// SetCapacity makes Free answer as if the directory had a file system of that
// size to itself. Writes beyond it still succeed, and make Free negative.
func (d *Disk) SetCapacity(bytes int64) { d.capacity.Store(bytes) }

// Free implements storage.Disk.
func (d *Disk) Free(dir string) (int64, error) {
	free := d.capacity.Load()
	if free == 0 {
		return storage.RealDisk{}.Free(dir)
	}
	err := filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		var stat syscall.Stat_t
		if syscall.Stat(path, &stat) == nil { // It may have been removed meanwhile.
			free -= stat.Blocks * 512
		}
		return nil
	})
	return free, err
}

// Stall makes steps hang until resume is called, which must happen before the store is closed.
func (d *Disk) Stall() (resume func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	resumed := make(chan struct{})
	d.resumed = resumed
	return sync.OnceFunc(func() { close(resumed) })
}

// step runs do, which learns whether the power goes off during it. It holds the
// lock meanwhile, so that nothing reaches the files after CutPower has returned.
func (d *Disk) step(do func(cut bool) error) error {
	d.mu.Lock()
	if d.Latency != nil {
		latency := d.Latency()
		d.mu.Unlock()
		time.Sleep(latency)
		d.mu.Lock()
	}
	if resumed := d.resumed; resumed != nil {
		d.mu.Unlock()
		<-resumed
		d.mu.Lock()
	}
	defer d.mu.Unlock()
	if d.steps++; d.failure != nil {
		return d.failure
	}
	if d.steps == d.cutAt {
		d.failure = ErrPowerCut
		return errors.Join(d.failure, do(true))
	}
	return do(false)
}

func noSpace() error { return &fs.PathError{Op: "write", Path: "test disk", Err: syscall.ENOSPC} }

// Commit implements storage.Disk.
func (d *Disk) Commit(commit func() error) error {
	return d.step(func(cut bool) error {
		switch {
		case cut:
			return nil
		case d.full:
			return noSpace()
		}
		return commit()
	})
}

// Open implements storage.Disk.
func (d *Disk) Open(path string) (storage.File, error) {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	return &file{disk: d, real: f}, nil
}

type write struct {
	data   []byte
	offset int64
}

type file struct {
	disk     *Disk
	real     *os.File
	unsynced []write
}

func (f *file) Close() error { return f.real.Close() }

func (f *file) WriteAt(data []byte, offset int64) (int, error) {
	f.disk.mu.Lock()
	defer f.disk.mu.Unlock()
	if f.disk.full {
		if info, err := f.real.Stat(); err != nil || offset+int64(len(data)) > info.Size() {
			return 0, noSpace()
		}
	}
	f.unsynced = append(f.unsynced, write{bytes.Clone(data), offset})
	return len(data), nil
}

func (f *file) Sync() error {
	writes := f.unsynced
	f.unsynced = nil
	return f.disk.step(func(cut bool) (err error) {
		if cut {
			writes = f.disk.tear(writes)
		}
		for _, w := range writes {
			_, writeErr := f.real.WriteAt(w.data, w.offset)
			err = errors.Join(err, writeErr)
		}
		return err
	})
}

// tear returns the parts of writes that survive a power cut.
func (d *Disk) tear(writes []write) (kept []write) {
	const sector = 512
	for _, w := range writes {
		for d.Tear != nil && len(w.data) > 0 {
			n := min(int64(len(w.data)), sector-w.offset%sector)
			if d.Tear.IntN(4) > 0 {
				kept = append(kept, write{w.data[:n], w.offset})
			}
			w = write{w.data[n:], w.offset + n}
		}
	}
	return kept
}
