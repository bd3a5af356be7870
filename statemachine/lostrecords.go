package statemachine

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"

	"go.etcd.io/etcd/api/v3/authpb"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// This file deals with damage to the records outside KV.

// ErrAccessLost means that a replica cannot tell who may do what, nor whether auth is on.
var ErrAccessLost = errors.New("the record of users and roles is lost")

// StoredAccess reads the Access record of a replica of range 1, which may be
// wrong. It returns the default only if there has never been a record.
func StoredAccess(ctx context.Context, view *storage.View) (*wire.Access, error) {
	if view.LostBucket(accessBucket) {
		return nil, ErrAccessLost
	}
	access := initialAccess()
	err := (&State{view: view}).readRecord(ctx, accessRecord, access)
	if asUnreadable(err) != nil {
		return nil, ErrAccessLost
	} else if err != nil {
		return nil, err
	}
	return access, nil
}

// Dispensable reports whether every request can be served without the record's value.
func Dispensable(treeKey string) bool {
	bucket, _, _ := strings.Cut(treeKey, "\x00")
	return bucket == mergeBucket || bucket == directoryBucket
}

// Remembered returns the value of a record that the state holds in memory, or nil.
func (s *State) Remembered(treeKey string) []byte {
	var m proto.Message
	switch id, isLease := leaseOf(treeKey); {
	case treeKey == accessRecord:
		m = s.access
	case treeKey == clusterRecord:
		m = s.cluster
	case isLease:
		m = s.Lease(id)
	default:
		return nil
	}
	return encode(m)
}

// ReplaceUnreadable takes the unreadable records outside KV out of a stage of view's own
// state, so that the state can be opened. A lease gets a substitute. If the Access record
// is lost, auth is left on with root as the only user, whose password hash must be given.
func ReplaceUnreadable(ctx context.Context, view *storage.View, stage *storage.Stage, rootPassword []byte) error {
	accessLost := view.State().Desc.ID() == wire.FirstRange && view.LostBucket(accessBucket)
	start, end := Span{}.inTree()
	for _, outside := range [][2]string{{"", start}, {end, ""}} {
		for item := range view.Tree().Ascend(outside[0], outside[1]) {
			_, err := view.ValueFor(ctx, storage.ForApply, item.Key(), item.Latest()) // ForRead would wait for the lost voters.
			if asUnreadable(err) != nil {
				accessLost = accessLost || item.Key() == accessRecord
				err = replaceRecord(ctx, view.State(), stage, item)
			}
			if err != nil {
				return err
			}
		}
	}
	if !accessLost {
		return nil
	}
	if len(rootPassword) == 0 {
		return fmt.Errorf("%w; run `flotilla recover --root-password PASSWORD` to go on with auth enabled and root as the only user", ErrAccessLost)
	}
	return stage.SetRecord(ctx, accessRecord, encode(rootOnly(rootPassword, view.Replica().HardState().GetTerm())))
}

// replaceRecord removes a record. Writes in the log may name a lease, and may have
// been acknowledged, so that becomes one which lasts until it is revoked and may hold any key.
func replaceRecord(ctx context.Context, state *wire.RangeState, stage *storage.Stage, item *mst.Item) error {
	for i := range item.Len() {
		stage.Remove(item.Key(), item.Index(i))
	}
	id, isLease := leaseOf(item.Key())
	if !isLease {
		return nil
	}
	var header wire.Header
	if err := proto.Unmarshal(state.Machine, &header); err != nil {
		return err
	}
	lease := &wire.Lease{Id: id, Ttl: maxTTL, Deadline: maxTTL * 1000}
	if state.Desc.ID() != wire.FirstRange {
		lease = &wire.Lease{Id: id, Spans: []*wire.KeySpan{{Start: state.Desc.Start, End: state.Desc.End}}}
	} else if header.Sharding.GetSharded() {
		lease.Spans = []*wire.KeySpan{{}}
	}
	return stage.SetRecord(ctx, item.Key(), encode(lease))
}

// leaseOf undoes leaseRecord.
func leaseOf(treeKey string) (id int64, ok bool) {
	name, isLease := strings.CutPrefix(treeKey, leaseBucket+"\x00")
	if !isLease || len(name) != 8 {
		return 0, false
	}
	return int64(binary.BigEndian.Uint64([]byte(name))), true
}

func rootOnly(password []byte, term uint64) *wire.Access {
	// Other nodes may hold the lost record, from a term that this replica never saw. See editAccess.
	const unseenTerms = 1000
	epoch := (term + unseenTerms) << 32
	tokenKey := make([]byte, 32)
	_, _ = rand.Read(tokenKey) // It never fails.
	return &wire.Access{
		Epoch: epoch, AuthEnabled: true, AuthRevision: 1, TokenKey: tokenKey, LostInTerm: term,
		Users: []*wire.User{{Name: Root, Password: password, Roles: []string{Root}, PasswordEpoch: epoch}},
		Roles: []*authpb.Role{{Name: []byte(Root)}},
	}
}
