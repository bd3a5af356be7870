package admin

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/flotilla-kv/flotilla/raftstore/placement"
	"github.com/flotilla-kv/flotilla/transport/wire"
)

const (
	maxRepairsShown = 20
	// maxKeyShown is how many bytes of a key QuoteKey shows.
	maxKeyShown = 64

	missingRanges = "some keys lie in a range of which no replica answers"
)

// QuoteKey returns a key as a Go string literal, which is safe in a terminal.
// A long key is cut short, and followed by an ellipsis.
func QuoteKey(key []byte) string {
	if len(key) > maxKeyShown {
		return fmt.Sprintf("%q…", key[:maxKeyShown])
	}
	return fmt.Sprintf("%q", key)
}

// status describes the cluster to an operator.
func (s *survey) status() *wire.ClusterStatus {
	out := &wire.ClusterStatus{Settings: s.authority.GetSettings(), Repairs: s.repairs()}
	summaries := map[wire.StoreID]*wire.NodeSummary{}
	for _, n := range s.nodes {
		summaries[n.store] = &wire.NodeSummary{
			Id: n.store.String(), Name: n.name(), Zone: n.member.GetZone(),
			PeerAddress: n.member.GetPeerAddress(), ClientUrls: n.member.GetClientUrls(),
			Version: n.report.GetDetail().GetVersion(), Up: n.report != nil, Membership: string(n.membership),
		}
		out.Nodes = append(out.Nodes, summaries[n.store])
		out.Problems = append(out.Problems, s.nodeProblems(n)...)
		out.LostKeys = append(out.LostKeys, n.report.GetDetail().GetRepairs().GetLostKeys()...)
	}
	if !placement.Whole(s.ranges) {
		out.Problems = append(out.Problems, missingRanges)
	}
	for _, r := range s.ranges {
		out.Ranges = append(out.Ranges, s.summarize(r))
		for _, replica := range r.Desc.Replicas {
			summary := summaries[replica.Store()]
			summary.Replicas++
			summary.Bytes += r.Bytes
			if replica.Store() == r.Leader {
				summary.Leaders++
				summary.Leader = summary.Leader || r.Desc.ID() == wire.FirstRange
			}
		}
	}
	out.Problems = append(out.Problems, rangeProblems(out.Ranges)...)
	slices.SortFunc(out.LostKeys, bytes.Compare)
	if out.LostKeys = slices.CompactFunc(out.LostKeys, bytes.Equal); len(out.LostKeys) > 0 {
		out.Problems = append(out.Problems, "no replica holds the values of the lost keys; put or delete them")
	}
	return out
}

func (s *survey) nodeProblems(n *node) (problems []string) {
	note := func(format string, args ...any) {
		problems = append(problems, "node "+n.name()+" "+fmt.Sprintf(format, args...))
	}
	if n.membership == replaced {
		note("has a new store, and the replicas of its old one, %v, are being replaced", n.store)
		return problems
	}
	if slices.ContainsFunc(s.nodes, func(other *node) bool {
		return other.name() == n.name() && other.store < n.store && other.membership != replaced
	}) {
		note("shares its name with another node")
	}
	if n.report == nil {
		note("does not answer")
		return problems
	}
	if slices.Contains(n.report.Alarms, pb.AlarmType_NOSPACE) {
		note("is out of disk space or memory, and refuses new writes")
	}
	inForce := s.authority.GetSettings()
	for _, key := range slices.Sorted(maps.Keys(inForce)) {
		if own := n.report.Detail.GetSettings()[key]; own != inForce[key] {
			note("has %s = %s, but %s is in force", key, own, inForce[key])
		}
	}
	return problems
}

// rangeProblems names each problem once, with the ranges that have it.
func rangeProblems(ranges []*wire.RangeSummary) (problems []string) {
	const maxNamed = 8
	affected := map[string][]string{}
	for _, r := range ranges {
		if r.Problem != "" {
			affected[r.Problem] = append(affected[r.Problem], fmt.Sprint(r.Id))
		}
	}
	for _, problem := range slices.Sorted(maps.Keys(affected)) {
		switch ids := affected[problem]; {
		case len(ids) == 1:
			problems = append(problems, fmt.Sprintf("range %s: %s", ids[0], problem))
		case len(ids) <= maxNamed:
			problems = append(problems, fmt.Sprintf("ranges %s: %s", strings.Join(ids, ", "), problem))
		default:
			problems = append(problems, fmt.Sprintf("%d ranges: %s", len(ids), problem))
		}
	}
	return problems
}

func (s *survey) summarize(r *placement.Range) *wire.RangeSummary {
	desc := r.Desc
	out := &wire.RangeSummary{
		Id: desc.RangeId, Start: desc.Start, End: desc.End, Manual: desc.ManualStart, Generation: desc.Generation,
		Bytes: r.Bytes, Keys: r.Keys, Activity: s.authority.GetActivity()[desc.RangeId], Problem: s.problem(r),
	}
	for _, replica := range desc.Replicas {
		n := s.byStore[replica.Store()]
		summary := &wire.ReplicaSummary{
			Node: n.name(), NodeId: n.store.String(), Role: strings.ToLower(replica.Role.String()),
			State: n.stateOf(r), AppliedIndex: n.replicas[desc.ID()].GetAppliedIndex(),
		}
		if n.store == r.Leader {
			out.Leader, summary.Role = n.name(), "leader"
		}
		out.Replicas = append(out.Replicas, summary)
	}
	slices.SortFunc(out.Replicas, func(a, b *wire.ReplicaSummary) int { return cmp.Compare(a.Node, b.Node) })
	return out
}

func (n *node) stateOf(r *placement.Range) string {
	switch replica := n.replicas[r.Desc.ID()]; {
	case n.report == nil:
		return "down"
	case replica.GetWrong() != "":
		return "wrong"
	case replica.GetPulling():
		return "copying"
	case replica.GetDesc() == nil:
		return "empty"
	case !slices.Contains(r.Ready, n.store):
		return "behind"
	default:
		return "ok"
	}
}

// problem returns the gravest thing that is amiss with a range, or "".
func (s *survey) problem(r *placement.Range) string {
	id, voters, answering := r.Desc.ID(), r.Desc.Voters(), 0
	var alarm, wrong string
	for _, voter := range voters {
		n := s.byStore[voter.Store()]
		if n.report != nil {
			answering++
		}
		alarm = cmp.Or(alarm, n.replicas[id].GetAlarm(), n.report.GetDetail().GetRepairs().GetAlarms()[uint64(id)])
		if why := n.replicas[id].GetWrong(); why != "" {
			wrong = fmt.Sprintf("the replica on %s is under repair: %s", n.name(), why)
		}
	}
	switch {
	case !r.Desc.Quorum(func(voter *wire.Replica) bool { return s.byStore[voter.Store()].report != nil }):
		return fmt.Sprintf("no quorum: %d of %d voters answer", answering, len(voters))
	case alarm != "":
		return alarm
	case wrong != "":
		return wrong
	case r.Leader == 0:
		return "no leader"
	case answering < len(voters):
		return fmt.Sprintf("%d of %d voters answer", answering, len(voters))
	default:
		return s.shortfall(r)
	}
}

// shortfall says if a range has fewer voters than the nodes allow, or is "".
func (s *survey) shortfall(r *placement.Range) string {
	if have, want := len(r.Desc.Voters()), s.wantedVoters(); have < want {
		return fmt.Sprintf("has only %d of %d voters", have, want)
	}
	return ""
}

func (s *survey) repairs() []*wire.RepairSummary {
	var running, mended, copied []*wire.RepairSummary
	for _, n := range s.nodes {
		summarize := func(repair *wire.Repair, running bool) *wire.RepairSummary {
			kind := strings.ReplaceAll(strings.ToLower(repair.Kind.String()), "_", "-")
			summary := &wire.RepairSummary{Node: n.name(), Running: running, Kind: kind, Repair: repair}
			if repair.SourceStore != 0 {
				summary.Source = s.name(wire.StoreID(repair.SourceStore))
			}
			return summary
		}
		report := n.report.GetDetail().GetRepairs()
		for _, repair := range report.GetRunning() {
			running = append(running, summarize(repair, true))
		}
		for _, repair := range report.GetRecent() {
			if repair.Kind == wire.Repair_CATCH_UP {
				copied = append(copied, summarize(repair, false))
			} else {
				mended = append(mended, summarize(repair, false))
			}
		}
	}
	newestFirst := func(a, b *wire.RepairSummary) int { return cmp.Compare(b.Repair.StartedAt, a.Repair.StartedAt) }
	slices.SortStableFunc(mended, newestFirst)
	slices.SortStableFunc(copied, newestFirst)
	// Routine copies must not push news of damage off the list.
	done := append(mended, copied...)
	return append(running, done[:min(len(done), maxRepairsShown)]...)
}
