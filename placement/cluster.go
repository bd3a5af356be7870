// Package placement decides which range lives where. It does no I/O and has no
// clock: Plan maps a description of the cluster to actions, and Move.Next maps the
// state of one range to the next step of a move. Package controller collects the
// descriptions and carries out the actions.
//
// Invariants:
//   - Planning converges. While sizes and nodes stay as they are, acting on Plan
//     again and again ends with an empty plan.
//   - A voter is removed only if a majority of the remaining ones are ready.
//   - A live voter is removed without a replacement only if the range has too
//     many, or its node is leaving.
//   - An absent voter stays while it may hold the only sound copy of a value (K1).
package placement

import (
	"slices"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/wire"
)

// Health says whether a node answers.
type Health int

const (
	// Live nodes answer.
	Live Health = iota
	// Silent nodes do not answer. They are expected back, so their replicas stay.
	Silent
	// Dead nodes have been silent for so long that their replicas are replaced.
	Dead
)

// Node is one member of the cluster.
type Node struct {
	Store wire.StoreID
	// Zone is empty for a node that is a failure domain of its own.
	Zone   string
	Health Health
	// Leaving nodes give up their replicas, even if no other node can take them.
	Leaving bool
	// Full nodes take no more replicas.
	Full bool
	// RecentlyUp nodes have only just begun to answer, and are not made leaders yet.
	RecentlyUp bool
	// Unreachable are the stores to which the node has no link.
	Unreachable []uint64
	// Capacity is nil for a node that does not answer.
	Capacity *wire.Capacity
}

// eligible reports whether the node may be given replicas and leaders.
func (n Node) eligible() bool { return n.Health == Live && !n.Leaving }

// Range is what is known of one range.
type Range struct {
	Desc *wire.Descriptor
	// Leader is zero unless a serving leader reports this generation of Desc.
	Leader wire.StoreID
	// Ready lists the stores whose replicas are caught up and not quarantined.
	Ready []wire.StoreID
	// Bytes counts history too; Keys counts live keys only.
	Bytes, Keys uint64
	// SplitKey is the key that divides the range's bytes most evenly, and BytesBelow is the size of the part before it.
	// SplitKey is empty if it is unknown, or if the range has only one key.
	SplitKey   []byte
	BytesBelow uint64
	// UnreadableKeys says that some key's value is damaged on the replicas that answer.
	UnreadableKeys bool

	// Running is the action under way, if any.
	Running Action
	// BackingOff ranges are left alone for now, because an action failed.
	BackingOff bool
	// FailedTarget is the store on which the last move got stuck.
	FailedTarget wire.StoreID
	// Pinned ranges were moved by an operator, and rebalancing leaves them alone.
	Pinned bool
}

func (r *Range) ready(store wire.StoreID) bool { return slices.Contains(r.Ready, store) }

// idle reports whether the range can start an action.
func (r *Range) idle() bool {
	return r.Leader != 0 && r.Running == nil && !r.BackingOff && !r.Desc.Joint()
}

func (r *Range) voters() []wire.StoreID {
	voters := make([]wire.StoreID, 0, len(r.Desc.Replicas))
	for _, replica := range r.Desc.Replicas {
		if replica.Role != wire.Replica_LEARNER {
			voters = append(voters, replica.Store())
		}
	}
	return voters
}

func (r *Range) learner() wire.StoreID {
	return slicesx.Find(r.Desc.Replicas, func(replica *wire.Replica) bool { return replica.Role == wire.Replica_LEARNER }).Store()
}

// Cluster is all that a plan depends on.
type Cluster struct {
	// Nodes includes every store that Ranges name.
	Nodes []Node
	// Ranges are in key order. There may be gaps where no replica answered.
	Ranges []*Range
	// Replicas is the number of voters that each range should have.
	Replicas int
	// SplitSize is zero if nothing splits by size.
	SplitSize uint64
}

// An Action is a Move, TransferLeader, Split or Merge.
type Action interface {
	// Ranges lists the ranges that the action occupies.
	Ranges() []wire.RangeID
}

// Move replaces the replica on From by a voter on To. With no From it only
// adds, and with no To it only removes.
type Move struct {
	Range    wire.RangeID
	From, To wire.StoreID
	Reason   Reason
}

// Reason says why a replica moves.
type Reason string

// The reasons for a Move.
const (
	TooFew       Reason = "too few replicas"
	TooMany      Reason = "too many replicas"
	NodeLeaving  Reason = "node is leaving"
	NodeDead     Reason = "node is dead"
	StrayLearner Reason = "learner is not needed"
	SpreadZones  Reason = "spread over zones"
	PrepareMerge Reason = "prepare a merge"
	BalanceBytes Reason = "even out bytes"
	Manual       Reason = "asked by an operator"
)

// TransferLeader transfers a range's leadership to the voter on To.
type TransferLeader struct {
	Range wire.RangeID
	To    wire.StoreID
}

// Split starts a new range at Key.
type Split struct {
	Range wire.RangeID
	Key   []byte
}

// Merge removes the boundary at Key, which lies between Left and Right.
type Merge struct {
	Left, Right wire.RangeID
	Key         []byte
}

// Ranges implements Action.
func (m Move) Ranges() []wire.RangeID { return []wire.RangeID{m.Range} }

// Ranges implements Action.
func (l TransferLeader) Ranges() []wire.RangeID { return []wire.RangeID{l.Range} }

// Ranges implements Action.
func (s Split) Ranges() []wire.RangeID { return []wire.RangeID{s.Range} }

// Ranges implements Action.
func (m Merge) Ranges() []wire.RangeID { return []wire.RangeID{m.Left, m.Right} }

// after returns the voters as they will be once the move is done.
func (m Move) after(voters []wire.StoreID) []wire.StoreID {
	result := slices.DeleteFunc(slices.Clone(voters), func(store wire.StoreID) bool { return store == m.From || store == m.To })
	if m.To != 0 {
		result = append(result, m.To)
	}
	return result
}

func majority(voters []wire.StoreID, has func(wire.StoreID) bool) bool {
	return 2*slicesx.Count(voters, has) > len(voters)
}
