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
