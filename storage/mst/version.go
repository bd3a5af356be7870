package mst

import (
	"cmp"
	"encoding/binary"
)

// Kind says what a version did to its key.
type Kind uint8

const (
	// Live gives the key a value.
	Live Kind = iota
	// Tombstone deletes the key.
	Tombstone
	// Lost is a live version whose value no replica holds.
	Lost
)

// Version is one change to a key. Rev, which is never negative, and Op identify it and order it.
type Version struct {
	Rev    int64
	Op     uint32 // position among the changes of Rev
	Size   uint32 // bytes of the stored record
	Digest uint64 // covers the key, the value and every other field
	Create int64  // revision that created the key
	Count  int64  // changes since then, this one included
	Lease  int64
	Kind   Kind
}

// Compare orders versions by revision, then by operation.
func (v Version) Compare(w Version) int {
	if v.Rev != w.Rev {
		return cmp.Compare(v.Rev, w.Rev)
	}
	return cmp.Compare(v.Op, w.Op)
}

// A version is encoded as these fields, where [x] is a varint and (x) depends on a flag:
//
//	flags digest [rev] [size] ([op]) ([rev - create] [count]) (lease)
const (
	kindMask   = 3
	hasOp      = 1 << 2
	hasCreate  = 1 << 3
	createsKey = 1 << 4 // Create is Rev, and Count is 1
	hasLease   = 1 << 5

	maxVersionSize = 1 + 8 + 5*binary.MaxVarintLen64 + 8
)

var le = binary.LittleEndian

func (v *Version) appendTo(b []byte) []byte {
	flagsAt, flags := len(b), byte(v.Kind)
	b = le.AppendUint64(append(b, 0), v.Digest)
	b = binary.AppendUvarint(binary.AppendUvarint(b, uint64(v.Rev)), uint64(v.Size))
	if v.Op != 0 {
		b, flags = binary.AppendUvarint(b, uint64(v.Op)), flags|hasOp
	}
	if v.Create == v.Rev && v.Count == 1 {
		flags |= createsKey
	} else if v.Create != 0 || v.Count != 0 {
		b, flags = binary.AppendUvarint(binary.AppendUvarint(b, uint64(v.Rev-v.Create)), uint64(v.Count)), flags|hasCreate
	}
	if v.Lease != 0 {
		b, flags = le.AppendUint64(b, uint64(v.Lease)), flags|hasLease
	}
	b[flagsAt] = flags
	return b
}

// decode sets v from bytes that have passed a checksum, and returns those that follow.
func (v *Version) decode(b []byte) []byte {
	flags := b[0]
	*v = Version{Kind: Kind(flags & kindMask), Digest: le.Uint64(b[1:])}
	n, at := uvarint(b, 9)
	v.Rev = int64(n)
	n, at = uvarint(b, at)
	v.Size = uint32(n)
	if flags&hasOp != 0 {
		n, at = uvarint(b, at)
		v.Op = uint32(n)
	}
	if flags&createsKey != 0 {
		v.Create, v.Count = v.Rev, 1
	} else if flags&hasCreate != 0 {
		n, at = uvarint(b, at)
		v.Create = v.Rev - int64(n)
		n, at = uvarint(b, at)
		v.Count = int64(n)
	}
	if flags&hasLease != 0 {
		v.Lease, at = int64(le.Uint64(b[at:])), at+8
	}
	return b[at:]
}

// uvarint returns the number at an offset, and the offset after it. Unlike binary.Uvarint it is inlined.
func uvarint(b []byte, at int) (n uint64, next int) {
	for shift := 0; ; shift += 7 {
		c := b[at]
		at++
		if n |= uint64(c&0x7f) << shift; c < 0x80 {
			return n, at
		}
	}
}

// historyKey returns the key of a version in a history tree. These keys sort as the versions do.
func historyKey(rev int64, op uint32) string {
	var b [12]byte
	binary.BigEndian.PutUint64(b[:], uint64(rev))
	binary.BigEndian.PutUint32(b[8:], op)
	return string(b[:])
}
