package auth

import (
	"sync"

	"go.etcd.io/etcd/api/v3/authpb"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// policy is one Access record, with a cache of each user's merged permissions.
type policy struct {
	*wire.Access
	merged sync.Map // *wire.User to *grants
}

// grants are the permissions of all of a user's roles.
type grants struct{ read, write statemachine.SpanSet }

func (p *policy) grantsOf(user *wire.User) *grants {
	if g, ok := p.merged.Load(user); ok {
		return g.(*grants)
	}
	var read, write []statemachine.Span
	for _, role := range user.Roles {
		for _, perm := range statemachine.FindRole(p.Access, role).GetKeyPermission() {
			span := statemachine.SpanOf(perm.Key, perm.RangeEnd)
			if perm.PermType == authpb.Permission_READ || perm.PermType == authpb.Permission_READWRITE {
				read = append(read, span)
			}
			if perm.PermType == authpb.Permission_WRITE || perm.PermType == authpb.Permission_READWRITE {
				write = append(write, span)
			}
		}
	}
	g := &grants{read: statemachine.NewSpanSet(read), write: statemachine.NewSpanSet(write)}
	p.merged.Store(user, g)
	return g
}
