package health

import (
	"fmt"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/wire"
)

// voter is a voting replica, as its node reports it.
type voter struct {
	node *Node
	role wire.Replica_Role
	// status is nil if the node does not answer, or has not created the replica.
	status *wire.ReplicaStatus
}

func (v voter) answers() bool { return v.node.Report != nil }

func (v voter) runs() bool { return v.answers() || v.node.partitioned }

// sound reports whether the replica has a state that may be served.
func (v voter) sound() bool { return v.status.GetDesc() != nil && v.status.QuarantineCause == "" }

// appends reports whether the replica can acknowledge new entries. A quarantined one can; one that is still being copied cannot.
func (v voter) appends() bool { return v.answers() && !v.node.diskStalled() && v.copying() == "" }

// applies reports whether the replica could serve as leader.
func (v voter) applies() bool { return v.sound() && v.appends() && v.stuck() == "" }

// Each of these describes one problem of the replica, or returns "".

func (v voter) damage() string { return v.explain("is damaged", v.status.GetQuarantineCause()) }
func (v voter) stuck() string  { return v.explain("cannot apply", v.status.GetStuck()) }

func (v voter) dispute() string {
	if !v.sound() {
		return ""
	}
	if alarm := v.node.Report.Detail.GetRepairs().GetRangeAlarms()[v.status.RangeId]; alarm.GetKind() == wire.RangeAlarm_DISPUTE {
		return alarm.Cause
	}
	return ""
}

func (v voter) copying() string {
	if v.answers() && (v.status.GetDesc() == nil || v.status.Pulling && v.sound()) {
		return fmt.Sprintf("the replica on %s is being copied", v.node.Name())
	}
	return ""
}

func (v voter) explain(what, why string) string {
	if why == "" {
		return ""
	}
	return fmt.Sprintf("the replica on %s %s: %s", v.node.Name(), what, why)
}

// voters is the voters of one range.
type voters []voter

func (c *Cluster) votersOf(r *placement.Range) voters {
	return slicesx.Map(r.Desc.Voters(), func(replica *wire.Replica) voter {
		n := c.Node(replica.Store())
		return voter{n, replica.Role, n.Replicas[r.Desc.ID()]}
	})
}

func (vs voters) count(is func(voter) bool) int { return slicesx.Count(vs, is) }

// spare returns how many more voters satisfy counts than a quorum needs. It is negative if they make no quorum.
// During a joint change both the old voters and the new need a majority.
func (vs voters) spare(counts func(voter) bool) int {
	without := func(absent wire.Replica_Role) int {
		belongs := func(v voter) bool { return v.role != absent }
		return vs.count(func(v voter) bool { return belongs(v) && counts(v) }) - vs.count(belongs)/2 - 1
	}
	return min(without(wire.Replica_INCOMING), without(wire.Replica_OUTGOING))
}
