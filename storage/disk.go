package storage

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// Disk carries out a store's writes, so that tests can stall them, fail them and cut the power.
type Disk interface {
	// Open opens a journal or chunk file for writing, and creates it if need be.
	Open(path string) (File, error)
	// Commit calls commit, which makes one atomic and durable change to a bbolt file.
	Commit(commit func() error) error
	// Free returns how many more bytes the file system that holds dir can take.
	Free(dir string) (int64, error)
}

// File is a journal or chunk file.
type File interface {
	io.WriterAt
	io.Closer
	// Sync makes all earlier writes durable.
	Sync() error
}

// RealDisk is the Disk that uses the file system directly.
type RealDisk struct{}

// Commit implements Disk.
func (RealDisk) Commit(commit func() error) error { return commit() }

// Open implements Disk.
func (RealDisk) Open(path string) (File, error) {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	return dataFile{f}, nil
}

// Free implements Disk.
func (RealDisk) Free(dir string) (int64, error) {
	var stat unix.Statfs_t
	if err := unix.Statfs(dir, &stat); err != nil {
		return 0, err
	}
	return freeBytes(&stat), nil
}

// dataFile is a file whose Sync leaves out timestamps, where the system can.
type dataFile struct{ *os.File }

// isFull reports whether err is a write refused for want of space, which changes nothing and may be tried again. A failed sync never
// counts: the kernel may have dropped the pages, and would report success the next time.
func isFull(err error) bool {
	if path, ok := errors.AsType[*fs.PathError](err); ok && path.Op != "sync" {
		return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) || errors.Is(err, syscall.EFBIG)
	}
	return err != nil && strings.Contains(err.Error(), "file resize error") // bbolt does not wrap the error of growing a file.
}

const (
	storeName    = "store.db"
	newStoreName = "store.db.new"  // exists until the first start, or a restore, is complete
	copyName     = "store.db.copy" // exists during Defragment and salvage
	setAsideName = "set-aside"
)

var journalNames = [2]string{"journal.0", "journal.1"}

// directory is a data directory that this process has locked.
type directory struct{ handle *os.File }

func lockDirectory(path string) (directory, error) {
	if err := os.MkdirAll(path, 0o700); err != nil {
		return directory{}, err
	}
	handle, err := os.Open(path)
	if err != nil {
		return directory{}, err
	}
	if err := unix.Flock(int(handle.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		if errors.Is(err, unix.EWOULDBLOCK) {
			err = ErrLocked
		}
		return directory{}, errors.Join(fmt.Errorf("%s: %w", path, err), handle.Close())
	}
	return directory{handle}, nil
}

func (d directory) path(name string) string { return filepath.Join(d.handle.Name(), name) }
func (d directory) unlock() error           { return d.handle.Close() }

// size returns the size of a file, or -1 if there is none.
func (d directory) size(name string) (int64, error) {
	info, err := os.Stat(d.path(name))
	if errors.Is(err, fs.ErrNotExist) {
		return -1, nil
	} else if err != nil {
		return 0, err
	}
	return info.Size(), nil
}

// unused reports whether no store has ever been completed in the directory.
func (d directory) unused() (bool, error) {
	var sizes [4]int64
	for i, name := range []string{storeName, newStoreName, journalNames[0], journalNames[1]} {
		var err error
		if sizes[i], err = d.size(name); err != nil {
			return false, err
		}
	}
	store, newStore, journal := sizes[0], sizes[1], max(sizes[2], sizes[3])
	return store <= 0 && journal < 0 || store < 0 && newStore >= 0, nil
}

func (d directory) remove(names ...string) error {
	for _, name := range names {
		if err := os.Remove(d.path(name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// promote durably renames a file to store.db.
func (d directory) promote(name string) error {
	if err := os.Rename(d.path(name), d.path(storeName)); err != nil {
		return err
	}
	return d.handle.Sync()
}

// free returns the room left on the directory's file system. Unknown counts as none.
func (d directory) free(disk Disk) int64 {
	free, err := disk.Free(d.handle.Name())
	var stat unix.Statfs_t
	if err != nil && unix.Fstatfs(int(d.handle.Fd()), &stat) == nil { // The directory may have been moved or deleted.
		return freeBytes(&stat)
	}
	return free
}

func syncPath(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}
