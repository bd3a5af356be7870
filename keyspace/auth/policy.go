package auth

import (
	"bytes"
	"slices"
	"sort"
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
type grants struct{ read, write keySet }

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
	g := &grants{read: newKeySet(read), write: newKeySet(write)}
	p.merged.Store(user, g)
	return g
}

// keySet is sorted spans that neither touch nor overlap.
type keySet []statemachine.Span

func newKeySet(spans []statemachine.Span) (set keySet) {
	slices.SortFunc(spans, func(a, b statemachine.Span) int { return bytes.Compare(a.Start, b.Start) })
	for _, s := range spans {
		last := len(set) - 1
		switch {
		case last < 0 || !set[last].Contains(s.Start) && !bytes.Equal(set[last].End, s.Start):
			set = append(set, s)
		case !reaches(set[last], s.End):
			set[last].End = s.End
		}
	}
	return set
}

// covers reports whether the set holds every key that key and rangeEnd stand for.
func (set keySet) covers(key, rangeEnd []byte) bool {
	i := sort.Search(len(set), func(i int) bool { return bytes.Compare(set[i].Start, key) > 0 }) - 1
	if i < 0 || !set[i].Contains(key) {
		return false
	}
	return len(rangeEnd) == 0 || reaches(set[i], statemachine.SpanOf(key, rangeEnd).End)
}

// reaches reports whether s ends no sooner than end, which is unbounded if empty.
func reaches(s statemachine.Span, end []byte) bool {
	return len(s.End) == 0 || len(end) > 0 && bytes.Compare(end, s.End) <= 0
}
