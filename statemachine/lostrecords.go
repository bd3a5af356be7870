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

	"github.com/flotilla-kv/flotilla/raftstore/storage"
	"github.com/flotilla-kv/flotilla/transport/wire"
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
	access := &wire.Access{Epoch: 1, AuthRevision: 1}
	err := (&State{view: view}).readRecord(ctx, accessRecord, access)
	if asUnreadable(err) != nil {
		return nil, ErrAccessLost
	} else if err != nil {
		return nil, err
	}
	return access, nil
}

// Remembered returns the value of a record that the state holds in memory, or nil.
func (s *State) Remembered(treeKey string) []byte {
	var m proto.Message
	switch id, isLease := strings.CutPrefix(treeKey, leaseBucket+"\x00"); {
	case treeKey == accessRecord:
		m = s.access
	case treeKey == clusterRecord:
		m = s.cluster
	case isLease && len(id) == 8:
		m = s.Lease(int64(binary.BigEndian.Uint64([]byte(id))))
	default:
		return nil
	}
	return encode(m)
}

// DropUnreadable removes the unreadable records outside KV from a stage of
// view's own state, so that the state can be opened. If the Access record is
// lost, auth is left on with root as the only user, whose password hash must be given.
func DropUnreadable(ctx context.Context, view *storage.View, stage *storage.Stage, rootPassword []byte) error {
	accessLost := view.State().Desc.ID() == wire.FirstRange && view.LostBucket(accessBucket)
	start, end := Span{}.inTree()
	for _, outside := range [][2]string{{"", start}, {end, ""}} {
		for item := range view.Tree().Ascend(outside[0], outside[1]) {
			_, err := view.Value(ctx, item.Key(), item.Latest())
			if asUnreadable(err) != nil {
				for i := range item.Len() {
					stage.Remove(item.Key(), item.Index(i))
				}
				accessLost = accessLost || item.Key() == accessRecord
			} else if err != nil {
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

func rootOnly(password []byte, term uint64) *wire.Access {
	// Other nodes may hold the lost record, from a term that this replica never saw. See editAccess.
	const unseenTerms = 1000
	epoch := (term + unseenTerms) << 32
	tokenKey := make([]byte, 32)
	_, _ = rand.Read(tokenKey) // It never fails.
	return &wire.Access{
		Epoch: epoch, AuthEnabled: true, AuthRevision: 1, TokenKey: tokenKey,
		Users: []*wire.User{{Name: Root, Password: password, Roles: []string{Root}, PasswordEpoch: epoch}},
		Roles: []*authpb.Role{{Name: []byte(Root)}},
	}
}
