package main

import (
	"os"
	"runtime/debug"

	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/mem"
)

// gRPC's own pool has no size between 32 KiB and 1 MiB, and clears all of a
// buffer that it hands out. Most batches and large replies fall in that gap.
func init() {
	var sizes []int
	for size := 256; size <= 4<<20; size *= 2 {
		sizes = append(sizes, size)
	}
	experimental.SetDefaultBufferPool(mem.NewTieredBufferPool(sizes...))
}

// tuneCollector makes collections rare on a small heap and keeps a large one
// tight, unless the user has tuned the runtime. Go has no minimum heap size, so
// the ballast, which the caller must keep alive, stands in for one. It is never
// touched, and so takes no physical memory.
func tuneCollector() (ballast []byte) {
	if os.Getenv("GOGC") != "" || os.Getenv("GOMEMLIMIT") != "" {
		return nil
	}
	debug.SetGCPercent(75)
	return make([]byte, 128<<20)
}
