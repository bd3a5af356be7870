package headroom

import (
	"fmt"

	"github.com/dustin/go-humanize"

	"github.com/flotilla-kv/flotilla/storage"
)

const (
	// An eighth of the room that the store could have is kept free, within these bounds.
	minReserve = 24 << 20
	maxReserve = 1 << 30
	// leaseBytes is about the memory that a lease takes, with one span and its places in two indexes.
	leaseBytes = 320
	// A full node takes writes again only once it is this fraction clear of the limit, so that it does not flap.
	diskMargin  = 0.25
	leaseMargin = 0.1
	// largestWrite is more than any one request.
	largestWrite = 2 << 20
)

// Resource is something that a node can run out of.
type Resource string

// The resources that a guard watches.
const (
	Disk        Resource = "disk"
	LeaseMemory Resource = "memory for leases"
)

// Shortage is why a node is full. The zero value means that it is not.
type Shortage struct {
	Of Resource
	// Reason is for operators, and has the figures.
	Reason string
}

// room is what one measurement of a store says about its disk, in bytes.
type room struct {
	// free is what will be left once all that is under way has been written. It
	// does not change as a write passes from the log to the file.
	free int64
	// reserve is the part of free that only deletes and compaction may use.
	reserve int64
	// spare is the room for more writes of the recent size, assuming the worst case for those in flight and keeping half the reserve. sure
	// is the same for writes of any size, which need long runs of free pages.
	spare, sure int64
	// frame is the most that the journal can write at once.
	frame int64
	// margin is the extra room that a full node needs before it takes writes again.
	margin int64
}

func roomOf(u storage.Usage) room {
	unused := u.DiskFree + u.Preallocated
	base := min(max((unused+u.Copy+u.FileSize)/8, minReserve), maxReserve)
	unowed := unused - base/2 - storage.RecordCost*u.Pending - u.Log - u.DirtyPages
	return room{
		// Free pages inside the file count, so compacting is enough without a Defragment.
		free:    unused + u.Copy + u.FileSize - u.InUse + u.Checkpointed + u.Chunks - u.Pending - u.DirtyPages,
		reserve: base + u.Tombstones,
		spare:   unowed + u.FittingRuns,
		sure:    unowed + u.LongRuns,
		frame:   u.DiskFree + u.JournalFile,
		margin:  int64(diskMargin * float64(base)),
	}
}

// open returns how much of the spare room clients may fill before the next measurement.
func (r room) open() int64 {
	// The last write may go a little into the reserve, or the node would never be found full. The third term allows for clients switching
	// to large values, which do not fit in scattered free pages.
	return min(r.spare, r.free-r.reserve+largestWrite, max(r.sure, storage.LogCost*largestWrite))
}

// exhausted reports whether there is no room for another write, and finishing the pending ones would not make any.
func (r room) exhausted(u storage.Usage, wasFull bool) bool {
	if wasFull {
		r.spare -= r.margin
	}
	return r.frame < largestWrite || r.spare < largestWrite && (wasFull || u.Pending < largestWrite)
}

// diskShortage says whether the disk is down to its reserve.
func diskShortage(u storage.Usage, wasShort bool) Shortage {
	r := roomOf(u)
	enough := r.reserve + r.margin
	if r.free >= enough || r.free >= r.reserve && !wasShort {
		return Shortage{}
	}
	return Shortage{Disk, fmt.Sprintf("the %s of disk that is left is kept for deletes and compaction; free %s more", size(r.free), size(enough-r.free))}
}

// leaseShortage says whether there are more leases than fit in their memory.
func leaseShortage(count int, memory int64, wasShort bool) Shortage {
	most := int(memory / leaseBytes)
	enough := most - int(leaseMargin*float64(most))
	if count <= enough || count <= most && !wasShort {
		return Shortage{}
	}
	return Shortage{LeaseMemory, fmt.Sprintf("it holds %d leases, and has memory for %d; revoke %d, or give it more memory", count, most, count-enough)}
}

func size(bytes int64) string { return humanize.IBytes(uint64(max(bytes, 0))) }
