//go:build !linux

package storage

import (
	"errors"

	"golang.org/x/sys/unix"
)

func freeBytes(stat *unix.Statfs_t) int64 { return int64(stat.Bavail) * int64(stat.Bsize) }

func preallocate(string, int64, int64) error { return errors.ErrUnsupported }

func populate([]byte, access) {}
