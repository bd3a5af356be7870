// Package boltfile streams bbolt files that have one level of buckets, which
// is how etcd's snapshots are stored.
//
// bbolt itself can do neither half of the job. It writes only to a file, and a
// backup must need no disk. It trusts what it reads, so that a damaged page can
// end the process, and it maps the whole file.
//
// Invariants:
//   - Writing holds one leaf in memory, and one key for each earlier leaf.
//   - Reading holds one path of pages, and reads no more pages than the file has.
package boltfile

import (
	"encoding/binary"
	"hash/fnv"
)

// bbolt uses the host's byte order, which is this one wherever Flotilla runs.
var le = binary.LittleEndian

const (
	// A page begins with its ID (8 bytes), kind (2), number of elements (2)
	// and number of further pages that it runs on into (4).
	pageHeaderSize = 16
	// A leaf's element is flags, the distance to its key, and the sizes of key
	// and value (4 bytes each). A branch's is distance, key size and child (8).
	elementSize = 16
	// A bucket is the value of an element with bucketFlag: its top page, and a
	// counter. If that page is zero, a leaf follows instead.
	bucketSize = 16
	bucketFlag = 1

	branchPage = 1
	leafPage   = 2
	metaPage   = 4

	magic   = 0xED0CDAED
	version = 2
	// noFreelist has bbolt take every page that no bucket reaches as free.
	noFreelist = ^uint64(0)
)

// meta follows the header of pages 0 and 1. The valid one with the higher Commit counts.
type meta struct {
	Magic, Version, PageSize, _ uint32
	Root, _                     uint64
	Freelist, Pages, Commit     uint64
	Checksum                    uint64
}

const metaSize = 64

func metaChecksum(encoded []byte) uint64 {
	sum := fnv.New64a()
	sum.Write(encoded[:metaSize-8])
	return sum.Sum64()
}
