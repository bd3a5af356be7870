package health

import (
	"errors"
	"fmt"
	"slices"

	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/wire"
)

// CheckVoting fails until the replicas that a store is meant to hold are voters
// that have caught up, so that another node may be stopped (K5).
func (c *Cluster) CheckVoting(store wire.StoreID) error {
	self := c.Node(store)
	if self == nil || self.Membership == Joining || self.Membership == Unknown {
		return errors.New("this node is not in the member list yet")
	}
	if !placement.Whole(c.Ranges) {
		return errors.New(MissingRanges)
	}
	wanted := c.wantedVoters()
	for _, r := range c.Ranges {
		voters := r.Desc.Voters()
		votes := slices.ContainsFunc(voters, func(v *wire.Replica) bool { return v.Store() == store })
		switch {
		case slices.ContainsFunc(voters, func(v *wire.Replica) bool { return c.replacedBy(self, v.Store()) }):
			return fmt.Errorf("range %d still counts on the store that this node replaces", r.Desc.ID())
		case !votes && len(voters) < wanted && self.Membership == Active:
			return fmt.Errorf("range %d has %d of its %d voters, and none on this node", r.Desc.ID(), len(voters), wanted)
		case votes && !slices.Contains(r.Ready, store):
			return fmt.Errorf("this node's replica of range %d has not caught up", r.Desc.ID())
		}
	}
	return nil
}

// replacedBy reports whether store is a former store of self. It compares names,
// since a node may have been emptied more than once.
func (c *Cluster) replacedBy(self *Node, store wire.StoreID) bool {
	old := c.Node(store)
	return old.Membership == Replaced && old.Name() == self.Name()
}

// CheckReads fails if some read would fail. The error omits the problem's cause, which may name a key, since probes need no login.
func CheckReads(v *wire.Verdict) error {
	for _, p := range v.Problems {
		if !v.GetReads() || p.Kind == lostKeys.Name {
			return fmt.Errorf("%s: %s; `flotilla status` says more", p.Kind, p.Effect)
		}
	}
	return nil
}
