package storage

import (
	"bytes"
	"encoding/binary"
	"slices"

	"github.com/zeebo/xxh3"
)

const (
	raftBucket  = "raft"
	stateBucket = "state"
)

// A row is a key and its value in bbolt. The first byte of the key says what the row holds, and in which bucket, so a page whose parent is
// lost can still be salvaged. The order matters: a start or a salvage reads rows in key order, and must see each row before those that
// depend on it.
const (
	checkpointPrefix = 'C' // wire.StoredRaft
	entryPrefix      = 'E' // range, index, term: the entry's type and payload
	formatPrefix     = 'F' // the format

	rangePrefix      = 'd' // range: wire.StoredRange
	deleteListPrefix = 'g' // number: the locations of records that were removed
	treePrefix       = 'h' // number: wire.StoredTree
	countersPrefix   = 'j' // wire.StoredCounters
	manifestPrefix   = 'm' // the sum of the checksums of all wire.StoredRange
	serialPrefix     = 'n' // the serial number of the last change flushed
	tailPrefix       = 'o' // serial number: the index edits of one flush since the last index checkpoint
	pagePrefix       = 'p' // number: a page of an index
	recordPrefix     = 'r' // location: a Record outside the bucket KV
	versionPrefix    = 'v' // location: a Record of the bucket KV
)

func inRaftBucket(key []byte) bool { return key[0] < rangePrefix }
func holdsRecord(key []byte) bool  { return key[0] >= recordPrefix }

// holdsIndex reports whether a row is an index page or part of the tail. Both can be rebuilt from the records.
func holdsIndex(key []byte) bool {
	return len(key) == 9 && (key[0] == tailPrefix || key[0] == pagePrefix)
}

func diskKey(prefix byte, numbers ...uint64) []byte {
	key := append(make([]byte, 0, 1+8*len(numbers)), prefix)
	for _, n := range numbers {
		key = binary.BigEndian.AppendUint64(key, n)
	}
	return key
}

// write puts a value, or deletes the key if the value is nil.
type write struct{ key, value []byte }

// Each bucket has its own kind of batch, so that no commit touches both (S1).
type (
	raftBatch  []write
	stateBatch []write
)

type batch interface {
	// sorted returns the bucket's name, and the writes in key order.
	sorted() (string, []write)
}

func (b raftBatch) sorted() (string, []write)  { return raftBucket, sortWrites(b) }
func (b stateBatch) sorted() (string, []write) { return stateBucket, sortWrites(b) }

func sortWrites(writes []write) []write {
	slices.SortFunc(writes, func(a, b write) int { return bytes.Compare(a.key, b.key) })
	return writes
}

// Every value but a Record starts with a checksum of its key and its body (S5).
const checksumSize = 8

func rowChecksum(key, body []byte) uint64 { return xxh3.HashSeed(body, xxh3.Hash(key)) }

func checksummedRow(key []byte, body ...[]byte) write {
	var checksum [checksumSize]byte
	value := slices.Concat(append(append(make([][]byte, 0, 3), checksum[:]), body...)...)
	le.PutUint64(value, rowChecksum(key, value[checksumSize:]))
	return write{key, value}
}

func verifyRow(key, value []byte) (body []byte, ok bool) {
	if len(value) < checksumSize || le.Uint64(value) != rowChecksum(key, value[checksumSize:]) {
		return nil, false
	}
	return value[checksumSize:], true
}

func numberRow(prefix byte, n uint64) write {
	return checksummedRow(diskKey(prefix), le.AppendUint64(nil, n))
}
