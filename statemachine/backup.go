package statemachine

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"go.etcd.io/etcd/api/v3/authpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/flotilla-kv/flotilla/storage"
	"github.com/flotilla-kv/flotilla/storage/mst"
	"github.com/flotilla-kv/flotilla/wire"
)

// Image is what a backup holds besides keys, in etcd's terms.
type Image struct {
	Revision int64
	// Compacted is -1 if the store was never compacted.
	Compacted int64
	Leases    []LeaseImage

	AuthEnabled  bool
	AuthRevision uint64
	Users        []*authpb.User
	Roles        []*authpb.Role
}

// LeaseImage is a lease in a backup. Its times are in seconds.
type LeaseImage struct {
	ID, TTL int64
	// Remaining is the time left. Zero means the whole TTL.
	Remaining int64
}

// Image returns range 1's part of a backup. It includes a lease whose revocation has begun, since the backup may
// hold some of its keys. That lease expires soon after a restore.
func (s *State) Image() Image {
	image := Image{
		Revision: s.Revision(), Compacted: s.Compacted(),
		AuthEnabled: s.access.AuthEnabled, AuthRevision: s.access.AuthRevision, Roles: s.access.Roles,
	}
	for l := range s.Leases() {
		image.Leases = append(image.Leases, LeaseImage{l.Id, l.Ttl, max(1, (l.Deadline-s.LeaseTime()+999)/1000)})
	}
	for _, u := range s.access.Users {
		image.Users = append(image.Users, &authpb.User{
			Name: []byte(u.Name), Password: u.Password, Roles: u.Roles, Options: &authpb.UserAddOptions{NoPassword: u.NoPassword},
		})
	}
	return image
}

// Restore calls set for each record of a new cluster's range 1, and returns that range's header. History below the
// compaction point is left for a sweep. tokenKey must be new and secret.
func (image Image) Restore(tokenKey []byte, set func(treeKey string, value []byte)) (header []byte, _ error) {
	access, err := image.access(tokenKey)
	if err != nil {
		return nil, err
	}
	set(accessRecord, wire.Canonical(access))
	for _, l := range image.Leases {
		ttl := min(max(l.TTL, minTTL), maxTTL)
		remaining := min(cmp.Or(max(l.Remaining, 0), ttl), ttl)
		set(leaseRecord(l.ID), wire.Canonical(&wire.Lease{Id: l.ID, Ttl: ttl, Deadline: remaining * 1000}))
	}
	return wire.Canonical(&wire.Header{
		Revision:   max(image.Revision, image.Compacted, 1),
		Compaction: &wire.Compaction{Point: image.Compacted, Target: image.Compacted, Swept: -1},
	}), nil
}

func (image Image) access(tokenKey []byte) (*wire.Access, error) {
	access := &wire.Access{Epoch: 1, AuthEnabled: image.AuthEnabled, AuthRevision: max(image.AuthRevision, 1), TokenKey: tokenKey}
	for _, u := range image.Users {
		access.Users = append(access.Users, &wire.User{
			Name: string(u.Name), Password: u.Password, NoPassword: u.Options.GetNoPassword(),
			Roles: slices.Sorted(slices.Values(u.Roles)), PasswordEpoch: access.Epoch,
		})
	}
	slices.SortFunc(access.Users, func(a, b *wire.User) int { return cmp.Compare(a.Name, b.Name) })
	access.Roles = slices.SortedFunc(slices.Values(image.Roles), func(a, b *authpb.Role) int { return slices.Compare(a.Name, b.Name) })
	// A name from a file may not be valid UTF-8, and then the record could not be decoded.
	if _, err := proto.Marshal(access); err != nil {
		return nil, fmt.Errorf("users and roles: %w", err)
	}
	return access, nil
}

// History is the versions of a range, up to a revision, that a compaction keeps. The caller must pin the state's view while it reads them.
type History struct {
	view                *storage.View
	compacted, revision int64
}

// History returns the range's history. It reports false if a sweep has begun to remove part of it.
func (s *State) History(compacted, revision int64) (History, bool) {
	return History{s.view, compacted, revision}, s.header.Compaction.GetTarget() <= compacted
}

// Outline describes a version as the index knows it, without its key and value.
type Outline struct {
	mst.Version
	KeySize, ValueSize int
	// Newest says that no later version of the key is in the history.
	Newest bool
}

// Outlines visits every version in key order, and reads only the index.
func (h History) Outlines(ctx context.Context, visit func(Outline)) error {
	start, end := Span{}.inTree()
	err := h.view.Tree().Ascend(start, end, func(item mst.Item) error {
		from, to, err := kept(&item, h.compacted, h.revision)
		if err = cmp.Or(err, ctx.Err()); err != nil {
			return err
		}
		key, left := item.Key(), to-from
		return item.Versions(from, to, func(v mst.Version) error {
			left--
			visit(Outline{v, len(clientKey(key)), storage.ValueSize(key, v), left == 0})
			return nil
		})
	})
	return readError(err)
}

// Replay passes every version to visit, in the order in which they were written. visit must not keep the change or its bytes. share is the
// fraction of the memory budget that this call may use; see mst.Replay.
func (h History) Replay(ctx context.Context, share float64, visit func(*wire.Change) error) error {
	var scratch storage.Record
	kv := &mvccpb.KeyValue{}
	change := &wire.Change{Kv: kv}
	start, end := Span{}.inTree()
	skip := func(item *mst.Item) (int, error) { return obsolete(item, h.compacted) }
	err := h.view.Tree().Replay(mst.Replay{Start: start, End: end, Through: h.revision, Skip: skip, Share: share}, func(c mst.Change) (err error) {
		v, key := c.Version, c.Key
		change.Op, kv.Key, kv.Value = v.Op, append(kv.Key[:0], clientKey(key)...), nil
		kv.CreateRevision, kv.ModRevision, kv.Version, kv.Lease = v.Create, v.Rev, v.Count, v.Lease
		if v.Kind != mst.Tombstone {
			if kv.Value, err = h.view.ValueIn(ctx, &scratch, key, v); err != nil {
				return err
			}
		}
		return visit(change)
	})
	return readError(err)
}
