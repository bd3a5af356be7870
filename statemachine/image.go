package statemachine

import (
	"cmp"
	"fmt"
	"slices"

	"go.etcd.io/etcd/api/v3/authpb"
	"google.golang.org/protobuf/proto"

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
	// Remaining is the whole TTL if it is zero.
	Remaining int64
}

// Image returns range 1's part of a backup. A lease whose revocation has begun
// is in it, since some of its keys may be, and ends soon after a restore.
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

// Restore passes to set the records of a new cluster's first range, and returns
// its header. History below the compaction point is left for a sweep. tokenKey
// must be new and secret.
func (image Image) Restore(tokenKey []byte, set func(treeKey string, value []byte)) (header []byte, _ error) {
	access, err := image.access(tokenKey)
	if err != nil {
		return nil, err
	}
	set(accessRecord, encode(access))
	for _, l := range image.Leases {
		ttl := min(max(l.TTL, minTTL), maxTTL)
		remaining := min(cmp.Or(max(l.Remaining, 0), ttl), ttl)
		set(leaseRecord(l.ID), encode(&wire.Lease{Id: l.ID, Ttl: ttl, Deadline: remaining * 1000}))
	}
	return encode(&wire.Header{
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
	// A name from a file need not be UTF-8, which encode counts on.
	if _, err := proto.Marshal(access); err != nil {
		return nil, fmt.Errorf("users and roles: %w", err)
	}
	return access, nil
}
