//go:build !linux

package storage

import "golang.org/x/sys/unix"

func freeBytes(stat *unix.Statfs_t) int64 { return int64(stat.Bavail) * int64(stat.Bsize) }
