// Package health judges a cluster from its nodes' reports. `flotilla status`,
// the status page, the metrics and the log all show that one verdict (H1).
//
// Invariants:
//   - NewCluster does no I/O and has no clock.
//   - A verdict is Serving only if it lists no problem. Anything that makes a
//     request fail, or leaves a range fewer copies than it could have, is a problem.
package health

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/dustin/go-humanize/english"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/wire"
)

// State is a verdict in one word.
type State string

// The values of State.
const (
	Serving  State = "serving"
	Degraded State = "degraded"
	ReadOnly State = "read-only"
	Down     State = "down"
)

// States lists every State, the best first.
var States = []State{Serving, Degraded, ReadOnly, Down}

// MissingRanges is the cause given when the known ranges do not cover all keys.
const MissingRanges = "some keys lie in a range of which no replica answers"

// finding is a problem whose kind supplies the effect and the remedy.
type finding struct {
	kind  *Kind
	cause string
}

func (c *Cluster) judge() *wire.Verdict {
	found := slices.Concat(c.clusterFindings(), c.rangeFindings(), c.nodeFindings())
	slices.SortStableFunc(found, func(a, b finding) int { return cmp.Compare(slices.Index(Kinds, a.kind), slices.Index(Kinds, b.kind)) })
	state, mayFail := Serving, 0
	if len(found) > 0 {
		state = found[0].kind.state
	}
	if state != Down {
		mayFail = c.mayFail()
	}
	verdict := newVerdict(state, mayFail)
	for _, f := range found {
		verdict.Problems = append(verdict.Problems, f.kind.problem(f.cause))
	}
	return verdict
}

// NotJoined returns the verdict of a node that waits to become a member, and so has no cluster to judge.
func NotJoined(cause, remedy string) *wire.Verdict {
	verdict, problem := newVerdict(Down, 0), notJoined.problem(cause)
	problem.Remedy, verdict.Problems = remedy, []*wire.Problem{problem}
	return verdict
}

func newVerdict(state State, mayFail int) *wire.Verdict {
	return &wire.Verdict{
		State: string(state), MayFail: new(uint32(mayFail)),
		Reads: new(state != Down), Writes: new(state == Serving || state == Degraded),
	}
}

// Summary puts a verdict in one sentence, without its problems.
func Summary(v *wire.Verdict) string {
	margin := "no node may fail"
	if n := int(v.GetMayFail()); n > 0 {
		margin = english.Plural(n, "more node", "") + " may fail"
	}
	switch State(v.GetState()) {
	case Serving:
		return "the cluster is healthy, and " + margin
	case Degraded:
		return "reads and writes work, and " + margin
	case ReadOnly:
		return "reads work but writes are refused, and " + margin
	default:
		return "reads and writes fail, for some keys or all"
	}
}

// clusterFindings returns the problems that belong to no single node or range.
func (c *Cluster) clusterFindings() (found []finding) {
	if !placement.Whole(c.Ranges) {
		found = append(found, finding{rangeMissing, MissingRanges})
	}
	if c.Authority.GetForming() {
		found = append(found, finding{forming, "the cluster is still forming"})
	}
	for _, alarm := range c.Authority.GetOperatorAlarms() {
		kind := alarmNoSpace
		if alarm.Alarm == pb.AlarmType_CORRUPT {
			kind = alarmCorrupt
		}
		found = append(found, finding{kind, fmt.Sprintf("the %v alarm was raised through the API, for member %v", alarm.Alarm, wire.StoreID(alarm.MemberID))})
	}
	if lost := c.countLost((*wire.RepairReport).GetLostKeysByRange); lost > 0 {
		found = append(found, finding{lostKeys, "no replica can read the value of " + english.Plural(lost, "key", "")})
	}
	if lost := c.countLost((*wire.RepairReport).GetLostHistoryByRange); lost > 0 {
		found = append(found, finding{lostHistory, "no replica can read " + english.Plural(lost, "older value", "")})
	}
	return found
}

// countLost adds up one kind of lost record. Every replica of a range reports them, so it takes the highest count for each range.
func (c *Cluster) countLost(counts func(*wire.RepairReport) map[uint64]uint64) (total int) {
	byRange := map[uint64]uint64{}
	for _, n := range c.Nodes {
		for id, count := range counts(n.Report.GetDetail().GetRepairs()) {
			byRange[id] = max(byRange[id], count)
		}
	}
	for _, count := range byRange {
		total += int(count)
	}
	return total
}
