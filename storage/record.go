package storage

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"

	"github.com/zeebo/xxh3"

	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// A tree key is a bucket's name, a zero byte and a key. Keys of the bucket KV
// have histories, and belong to the range whose span holds them. Keys of other
// buckets have one version, at revision 0, and belong to a range ID.
const (
	KV       = "kv"
	KVPrefix = KV + "\x00"
	kvEnd    = KV + "\x01"
)

// Key returns the tree key of key in bucket.
func Key(bucket string, key []byte) string { return bucket + "\x00" + string(key) }

// Span returns the tree keys that bound the KV keys of a range.
func Span(d *wire.Descriptor) (start, end string) {
	if len(d.GetEnd()) == 0 {
		return Key(KV, d.GetStart()), kvEnd
	}
	return Key(KV, d.Start), Key(KV, d.End)
}

func isKV(key string) bool { return strings.HasPrefix(key, KVPrefix) }

// Record is one version of a key as it is stored and sent: a header, the tree key and the value. The digest covers the key and the rest of
// the header, which includes the value's checksum. So a record whose value is damaged can still be identified, and an index can be built
// without reading values.
type Record []byte

// Offsets of the header's fields, which are little-endian.
const (
	digestAt   = 0
	valueSumAt = 8
	majorAt    = 16 // the revision of a KV record, and the range ID of any other
	createAt   = 24
	countAt    = 32
	leaseAt    = 40
	opAt       = 48
	keyLenAt   = 52
	valueLenAt = 56
	kindAt     = 60
	headerSize = 61
)

// placeholderFlag, in the kind byte, marks a record that stands in for one that is lost. It has
// the lost record's digest and no value, and its value checksum field protects the header and key.
const placeholderFlag = 0x80

var le = binary.LittleEndian

// ValueSize returns the length of a version's value without reading it.
func ValueSize(key string, v mst.Version) int { return int(v.Size) - headerSize - len(key) }

// newRecord encodes a version, and returns it with its Size and Digest.
func newRecord(owner wire.RangeID, key string, v mst.Version, value []byte) (Record, mst.Version) {
	r := make(Record, headerSize+len(key)+len(value))
	le.PutUint64(r[valueSumAt:], xxh3.Hash(value))
	le.PutUint64(r[majorAt:], locate(owner, key, v).major)
	le.PutUint64(r[createAt:], uint64(v.Create))
	le.PutUint64(r[countAt:], uint64(v.Count))
	le.PutUint64(r[leaseAt:], uint64(v.Lease))
	le.PutUint32(r[opAt:], v.Op)
	le.PutUint32(r[keyLenAt:], uint32(len(key)))
	le.PutUint32(r[valueLenAt:], uint32(len(value)))
	r[kindAt] = byte(v.Kind)
	end := headerSize + copy(r[headerSize:], key)
	copy(r[end:], value)
	v.Size, v.Digest = uint32(len(r)), xxh3.Hash(r[valueSumAt:end])
	le.PutUint64(r[digestAt:], v.Digest)
	return r, v
}

// newPlaceholder returns a stand-in for a lost record: the header and key that the index knows, with no value.
func newPlaceholder(owner wire.RangeID, key string, v mst.Version) Record {
	r, _ := newRecord(owner, key, v, nil)
	r[kindAt] |= placeholderFlag
	le.PutUint32(r[valueLenAt:], uint32(ValueSize(key, v)))
	le.PutUint64(r[digestAt:], v.Digest)
	le.PutUint64(r[valueSumAt:], v.Digest^xxh3.Hash(r[majorAt:]))
	return r
}

// Header is Parse for a record whose value may be damaged or absent.
func (r Record) Header() (key string, v mst.Version, err error) {
	if !r.headerIntact() || r.storedSize() != len(r) {
		return "", v, ErrDamaged
	}
	return string(r.key()), r.version(), nil
}

// Parse checks every byte of r, and returns its key and version. Its only error is ErrDamaged.
func (r Record) Parse() (key string, v mst.Version, err error) {
	if !r.intact() {
		return "", v, ErrDamaged
	}
	return string(r.key()), r.version(), nil
}

// Value returns the value of a record that has been checked.
func (r Record) Value() []byte { return r[r.keyEnd():len(r):len(r)] }

func (r Record) keyEnd() int { return headerSize + int(le.Uint32(r[keyLenAt:])) }
func (r Record) key() []byte { return r[headerSize:r.keyEnd()] }

func (r Record) isKV() bool {
	key := r.key()
	return len(key) >= len(KVPrefix) && string(key[:len(KVPrefix)]) == KVPrefix
}

// headerIntact reports whether the header and the key pass their checksum.
func (r Record) headerIntact() bool {
	if len(r) < headerSize || r.keyEnd() > len(r) {
		return false
	}
	if r[kindAt]&placeholderFlag != 0 {
		return xxh3.Hash(r[majorAt:r.keyEnd()])^le.Uint64(r[valueSumAt:]) == le.Uint64(r[digestAt:])
	}
	return xxh3.Hash(r[valueSumAt:r.keyEnd()]) == le.Uint64(r[digestAt:])
}

func (r Record) intact() bool {
	return r.headerIntact() && int(r.version().Size) == len(r) && xxh3.Hash(r.Value()) == le.Uint64(r[valueSumAt:])
}

// is reports whether r is intact and has the given digest.
func (r Record) is(digest uint64) bool { return r.intact() && le.Uint64(r[digestAt:]) == digest }

func (r Record) version() mst.Version {
	v := mst.Version{
		Op:     le.Uint32(r[opAt:]),
		Size:   uint32(r.keyEnd()) + le.Uint32(r[valueLenAt:]),
		Digest: le.Uint64(r[digestAt:]),
		Create: int64(le.Uint64(r[createAt:])),
		Count:  int64(le.Uint64(r[countAt:])),
		Lease:  int64(le.Uint64(r[leaseAt:])),
		Kind:   mst.Kind(r[kindAt] &^ placeholderFlag),
	}
	if r.isKV() {
		v.Rev = int64(le.Uint64(r[majorAt:]))
	}
	return v
}

// correctHeader returns a copy of r whose header and key are intact, or nil. It corrects one damaged byte near the start by trying every
// value, so that a record with the same damage on all replicas loses at most its value.
func (r Record) correctHeader() Record {
	r = slices.Clone(r)
	if r.headerIntact() {
		return r
	}
	const searched, longestKey = 256, 4096
	if len(r) < headerSize {
		return nil
	}
	for i := range min(len(r), searched) {
		for range 255 {
			r[i]++
			if r.keyEnd() <= longestKey && r.headerIntact() {
				return r
			}
		}
		r[i]++
	}
	return nil
}

// location is a record's key in the state bucket. It includes the digest, so what is stored at a location never changes. KV records sort
// last and by revision, which makes storing them an append.
type location struct {
	major  uint64
	digest uint64
	op     uint32
	prefix uint32
}

const locationSize = 21

func locate(owner wire.RangeID, key string, v mst.Version) location {
	if isKV(key) {
		return location{prefix: versionPrefix, major: uint64(v.Rev), op: v.Op, digest: v.Digest}
	}
	return location{prefix: recordPrefix, major: uint64(owner), op: v.Op, digest: v.Digest}
}

func (r Record) location() location {
	at := location{prefix: recordPrefix, major: le.Uint64(r[majorAt:]), op: le.Uint32(r[opAt:]), digest: le.Uint64(r[digestAt:])}
	if r.isKV() {
		at.prefix = versionPrefix
	}
	return at
}

// compare orders locations as their keys are in the file.
func (at location) compare(other location) int {
	return cmp.Or(cmp.Compare(at.prefix, other.prefix), cmp.Compare(at.major, other.major), cmp.Compare(at.op, other.op), cmp.Compare(at.digest, other.digest))
}

func (at location) appendTo(b []byte) []byte {
	b = binary.BigEndian.AppendUint64(append(b, byte(at.prefix)), at.major)
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint32(b, at.op), at.digest)
}

func parseLocation(b []byte) location {
	be := binary.BigEndian
	return location{prefix: uint32(b[0]), major: be.Uint64(b[1:]), op: be.Uint32(b[9:]), digest: be.Uint64(b[13:])}
}

// Tally is the number of a range's records and the sum of their digests (A7).
type Tally struct {
	Versions int64
	Sum      uint64
}

func tallyOf(t mst.Totals) Tally { return Tally{Versions: t.Versions, Sum: t.Sum} }

// recordError names the record that err is about.
func recordError(err error, key string, v mst.Version) error {
	return fmt.Errorf("%s: %w", Describe(key, v), err)
}

// Describe names a record for a message. It leaves out a key outside KV, which may be a secret.
func Describe(key string, v mst.Version) string {
	bucket, name, _ := strings.Cut(key, "\x00")
	if bucket == KV {
		return fmt.Sprintf("key %.200q at revision %d", name, v.Rev)
	}
	return "a record of the bucket " + bucket
}
