// Package boltfile knows bbolt's file format. The storage engine reads its file
// through Page, because bbolt trusts what it reads, and a damaged page can end the process.
//
// Read and Write stream files that have one level of buckets, which is how etcd's
// snapshots are stored. bbolt cannot: it maps the whole file, and writes only to a disk.
//
// Invariants:
//   - Writing holds one leaf in memory, and one key for each earlier leaf.
//   - Reading holds one path of pages, and reads no more pages than the file has.
package boltfile

import (
	"encoding/binary"
	"hash/fnv"
	"io"
)

// bbolt uses the host's byte order.
var native = binary.NativeEndian

const (
	// PageHeaderSize covers a page's ID (8 bytes), kind (2), number of elements (2)
	// and number of further pages that it runs on into (4).
	PageHeaderSize = 16
	// ElementSize is the size of one entry in a page's table. In a leaf that is flags, the distance to the key, and the sizes of key and
	// value (4 bytes each). In a branch it is the distance, the key's size, and the child's ID (8 bytes).
	ElementSize = 16
	// bucketSize covers a bucket's top page ID and a counter. If that ID is zero, the bucket's only leaf follows inline.
	bucketSize = 16
	// BucketFlag marks an element of a leaf whose value is a bucket.
	BucketFlag = 1

	branchPage   = 1
	leafPage     = 2
	metaPage     = 4
	freelistPage = 16

	// MaxDepth is deeper than any real tree, so a longer path is a cycle.
	MaxDepth = 32

	magic   = 0xED0CDAED
	version = 2
	// noFreelist, as Meta.Freelist, makes bbolt treat every page that no bucket reaches as free.
	noFreelist = ^uint64(0)
)

// Meta follows the header of pages 0 and 1. The valid one with the higher TxID counts.
type Meta struct {
	Magic, Version, PageSize, _ uint32
	Root, _                     uint64
	Freelist, Pages, TxID       uint64
	Checksum                    uint64
}

const metaSize = 64

func metaChecksum(encoded []byte) uint64 {
	sum := fnv.New64a()
	sum.Write(encoded[:metaSize-8])
	return sum.Sum64()
}

// Meta decodes a meta page, and reports whether it is valid. p may have any length.
func (p Page) Meta() (m Meta, ok bool) {
	body := p[min(PageHeaderSize, len(p)):]
	if _, err := binary.Decode(body, native, &m); err != nil {
		return Meta{}, false
	}
	return m, m.Magic == magic && m.Version == version && m.Checksum == metaChecksum(body)
}

// HasMagic reports whether a file starts as a bbolt file does.
func HasMagic(file io.Reader) bool {
	var head [PageHeaderSize + 4]byte
	_, err := io.ReadFull(file, head[:])
	return err == nil && native.Uint32(head[PageHeaderSize:]) == magic
}
