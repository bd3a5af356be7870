package storage

import (
	"io/fs"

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
