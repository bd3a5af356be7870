package backup

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math"

	"go.etcd.io/etcd/api/v3/authpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/storage/boltfile"
	"github.com/flotilla-kv/flotilla/wire"
)

// This file says what etcd keeps where in a snapshot.

const (
	keyBucket   = "key"
	metaBucket  = "meta"
	leaseBucket = "lease"
	authBucket  = "auth"
	userBucket  = "authUsers"
	roleBucket  = "authRoles"

	compactionBegun = "scheduledCompactRev"
	compactionEnded = "finishedCompactRev"
	authEnabled     = "authEnabled"
	authRevision    = "authRevision"

	// A row's key is its position: a revision, an underscore and a sub-revision. A deletion adds deletionMark.
	positionSize  = 17
	maxRowKeySize = positionSize + 1
	deletionMark  = 't'

	// maxRevision leaves room for 2^52 more revisions below the limit of 2^53 (R4).
	maxRevision = 1 << 52
)

// clusterBuckets hold the members and alarms of an etcd cluster. Flotilla's snapshots leave them empty.
var clusterBuckets = []string{"alarm", "cluster", "members", "members_removed"}

var be = binary.BigEndian

func appendPosition(b []byte, revision int64, op uint32) []byte {
	return be.AppendUint64(append(be.AppendUint64(b, uint64(revision)), '_'), uint64(op))
}

func parsePosition(b []byte) (revision int64, op uint32, _ error) {
	if len(b) != positionSize || b[8] != '_' || be.Uint64(b) > maxRevision || be.Uint64(b[9:]) > math.MaxUint32 {
		return 0, 0, errors.New("not a revision")
	}
	return int64(be.Uint64(b)), uint32(be.Uint64(b[9:])), nil
}

// appendRow appends the key and the value that store a change, each behind its length.
func appendRow(rows []byte, c *wire.Change) ([]byte, error) {
	kv, key := c.Kv, appendPosition(make([]byte, 0, maxRowKeySize), c.Kv.ModRevision, c.Op)
	if statemachine.IsDeletion(kv) {
		key, kv = append(key, deletionMark), &mvccpb.KeyValue{Key: kv.Key}
	}
	rows = protowire.AppendVarint(protowire.AppendBytes(rows, key), uint64(proto.Size(kv)))
	return proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(rows, kv)
}

// cutRow splits the first row off rows that appendRow has encoded.
func cutRow(rows []byte) (key, value, rest []byte, _ error) {
	key, n := protowire.ConsumeBytes(rows)
	if n < 0 {
		return nil, nil, nil, protowire.ParseError(n)
	}
	value, m := protowire.ConsumeBytes(rows[n:])
	if m < 0 {
		return nil, nil, nil, protowire.ParseError(m)
	}
	return key, value, rows[n+m:], nil
}

// rowBound returns the most that the key and the value of a version's row can take.
func rowBound(o statemachine.Outline) int64 {
	const tags = 6
	size := maxRowKeySize + tags + protowire.SizeBytes(o.KeySize) + protowire.SizeBytes(o.ValueSize)
	for _, number := range [...]int64{o.Create, o.Rev, o.Count, o.Lease} {
		size += protowire.SizeVarint(uint64(number))
	}
	return int64(size)
}

// parseRow returns the change that a row stores. A change with an empty key is a filler that only raises the snapshot's revision.
func parseRow(key, value []byte) (*wire.Change, error) {
	deletion := len(key) == maxRowKeySize && key[positionSize] == deletionMark
	if deletion {
		key = key[:positionSize]
	}
	revision, op, err := parsePosition(key)
	kv := &mvccpb.KeyValue{}
	switch err = cmp.Or(err, proto.Unmarshal(value, kv)); {
	case err != nil:
		return nil, err
	case revision == 0:
		return nil, errors.New("a change at revision 0")
	case deletion || len(kv.Key) == 0:
		kv = &mvccpb.KeyValue{Key: kv.Key, ModRevision: revision}
	case kv.ModRevision != revision || kv.Version < 1 || kv.CreateRevision < 1 || kv.CreateRevision > revision:
		return nil, fmt.Errorf("key %.200q has impossible revisions", kv.Key)
	}
	return &wire.Change{Op: op, Kv: kv}, nil
}

// recordBuckets returns every bucket but keyBucket. It stores no etcd storage version, so that any etcd accepts the file as an older one.
func recordBuckets(s *wire.ExportSummary, compacted int64) (buckets []boltfile.Bucket, err error) {
	encode := func(m proto.Message) []byte {
		data, failure := proto.Marshal(m)
		err = cmp.Or(err, failure)
		return data
	}
	rows := map[string]map[string][]byte{
		metaBucket: {}, leaseBucket: {}, userBucket: {}, roleBucket: {},
		authBucket: {authEnabled: {0}, authRevision: be.AppendUint64(nil, s.AuthRevision)},
	}
	for _, name := range clusterBuckets {
		rows[name] = nil
	}
	if compacted > 0 {
		point := appendPosition(nil, compacted, 0)
		rows[metaBucket][compactionBegun], rows[metaBucket][compactionEnded] = point, point
	}
	if s.AuthEnabled {
		rows[authBucket][authEnabled] = []byte{1}
	}
	setLease := func(l *wire.SnapshotLease) { rows[leaseBucket][string(be.AppendUint64(nil, uint64(l.Id)))] = encode(l) }
	// A lease may have ended after the snapshot's revision, and so be missing from
	// s.Leases. It gets a short TTL, or its keys would never expire.
	for _, id := range s.Attached {
		setLease(&wire.SnapshotLease{Id: id, Ttl: 1})
	}
	for _, l := range s.Leases {
		setLease(l)
	}
	for _, u := range s.Users {
		rows[userBucket][string(u.Name)] = encode(u)
	}
	for _, r := range s.Roles {
		rows[roleBucket][string(r.Name)] = encode(r)
	}
	for name, contents := range rows {
		buckets = append(buckets, boltfile.BucketOf(name, contents))
	}
	return buckets, err
}

// parseRecord adds a row of any bucket but that of keys to image.
func parseRecord(image *statemachine.Image, bucket string, key, value []byte) error {
	errKeyMismatch := errors.New("its key does not match its contents")
	switch name := string(key); {
	case bucket == metaBucket && (name == compactionBegun || name == compactionEnded):
		point, _, err := parsePosition(value)
		image.Compacted = max(image.Compacted, point)
		return err
	case bucket == authBucket && name == authEnabled:
		if len(value) != 1 || value[0] > 1 {
			return errors.New("neither on nor off")
		}
		image.AuthEnabled = value[0] == 1
	case bucket == authBucket && name == authRevision:
		if len(value) != 8 {
			return errors.New("not a number")
		}
		image.AuthRevision = be.Uint64(value)
	case bucket == leaseBucket:
		l := &wire.SnapshotLease{}
		if err := proto.Unmarshal(value, l); err != nil || l.Id == 0 || name != string(be.AppendUint64(nil, uint64(l.Id))) {
			return cmp.Or(err, errKeyMismatch)
		}
		image.Leases = append(image.Leases, statemachine.LeaseImage{ID: l.Id, TTL: l.Ttl, Remaining: l.Remaining})
	case bucket == userBucket:
		u := &authpb.User{}
		if err := proto.Unmarshal(value, u); err != nil || name != string(u.Name) {
			return cmp.Or(err, errKeyMismatch)
		}
		image.Users = append(image.Users, u)
	case bucket == roleBucket:
		r := &authpb.Role{}
		if err := proto.Unmarshal(value, r); err != nil || name != string(r.Name) {
			return cmp.Or(err, errKeyMismatch)
		}
		image.Roles = append(image.Roles, r)
	}
	return nil
}
