package storage

import (
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

func (f dataFile) Sync() error {
	if err := unix.Fdatasync(int(f.Fd())); err != nil {
		return &fs.PathError{Op: "sync", Path: f.Name(), Err: err}
	}
	return nil
}

// freeBytes counts in Frsize. Bsize is only the best size for I/O, and can be far larger.
func freeBytes(stat *unix.Statfs_t) int64 {
	return int64(stat.Bavail) * int64(stat.Frsize) //nolint:unconvert // The types differ between architectures.
}

// preallocate gives a part of a file its blocks, and leaves the file's size as it is.
func preallocate(path string, offset, length int64) error {
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	return errors.Join(unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_KEEP_SIZE, offset, length), f.Close())
}

// populate reads part of a mapping into memory. If it fails, as before Linux 5.14, the first access faults the pages in.
func populate(mapped []byte, how access) {
	if how == randomAccess { // This starts a read of just these bytes. A fault would read up to 512 KiB around them.
		_ = unix.Madvise(mapped, unix.MADV_WILLNEED)
	}
	_ = unix.Madvise(mapped, unix.MADV_POPULATE_READ)
}
