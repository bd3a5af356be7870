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

// The first byte of a key says what it holds, and in which bucket, so a page
// that has lost its parent can still be salvaged. The order matters: start-up
// reads the file once, and meets each thing before those that depend on it.
const (
	checkpointPrefix = 'C' // wire.StoredRaft
	entryPrefix      = 'E' // range, index, term: the entry's type and payload
	formatPrefix     = 'F' // the format

	rangePrefix    = 'd' // range: wire.StoredRange
	gravePrefix    = 'g' // number: the locations of records that are not live
	manifestPrefix = 'm' // the sum of the seals of all wire.StoredRange
	serialPrefix   = 'n' // the serial number of the last change flushed
	recordPrefix   = 'r' // location: a Record outside the bucket KV
	versionPrefix  = 'v' // location: a Record of the bucket KV
)

func inRaftBucket(key []byte) bool { return key[0] < rangePrefix }
func holdsRecord(key []byte) bool  { return key[0] >= recordPrefix }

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

// Every value but a Record starts with a seal: a checksum of its key and its body (S5).
const sealSize = 8

func sealOf(key, body []byte) uint64 { return xxh3.HashSeed(body, xxh3.Hash(key)) }

func sealed(key []byte, body ...[]byte) write {
	value := slices.Concat(append([][]byte{make([]byte, sealSize)}, body...)...)
	le.PutUint64(value, sealOf(key, value[sealSize:]))
	return write{key, value}
}

func unseal(key, value []byte) (body []byte, ok bool) {
	if len(value) < sealSize || le.Uint64(value) != sealOf(key, value[sealSize:]) {
		return nil, false
	}
	return value[sealSize:], true
}

func sealedNumber(prefix byte, n uint64) write {
	return sealed(diskKey(prefix), le.AppendUint64(nil, n))
}
