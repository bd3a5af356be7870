package admin

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/flotilla-kv/flotilla/health"
	"github.com/flotilla-kv/flotilla/placement"
	"github.com/flotilla-kv/flotilla/wire"
)

const (
	maxRepairsShown = 20
	// maxKeyShown is how many bytes of a key QuoteKey shows.
	maxKeyShown = 64
)

// QuoteKey returns a key as a Go string literal, which is safe in a terminal.
// A long key is cut short, and followed by an ellipsis.
func QuoteKey(key []byte) string {
	if len(key) > maxKeyShown {
		return fmt.Sprintf("%q…", key[:maxKeyShown])
	}
	return fmt.Sprintf("%q", key)
}

// quarantinedState is what the JSON and gRPC status call a quarantined replica.
const quarantinedState = "wrong"

// StateText returns a ReplicaSummary's State as it is shown to people.
func StateText(state string) string {
	if state == quarantinedState {
		return "quarantined"
	}
	return state
}

// statusOf describes the cluster to an operator.
func statusOf(c *health.Cluster) *wire.ClusterStatus {
	out := &wire.ClusterStatus{Verdict: c.Verdict, Settings: settingsInForce(c.Authority), Repairs: repairsOf(c)}
	for _, problem := range c.Verdict.Problems {
		out.Problems = append(out.Problems, problem.Cause)
	}
	summaries := map[wire.StoreID]*wire.NodeSummary{}
	for _, n := range c.Nodes {
		summaries[n.Store] = &wire.NodeSummary{
			Id: n.Store.String(), Name: n.Name(), Zone: n.Member.GetZone(),
			PeerAddress: n.Member.GetPeerAddress(), ClientUrls: n.Member.GetClientUrls(),
			Version: n.Report.GetDetail().GetVersion(), Up: n.Report != nil, Membership: string(n.Membership),
		}
		out.Nodes = append(out.Nodes, summaries[n.Store])
		out.LostKeys = append(out.LostKeys, n.Report.GetDetail().GetRepairs().GetLostKeys()...)
	}
	for _, r := range c.Ranges {
		out.Ranges = append(out.Ranges, summarizeRange(c, r))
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
	slices.SortFunc(out.LostKeys, bytes.Compare)
	out.LostKeys = slices.CompactFunc(out.LostKeys, bytes.Equal)
	return out
}

// settingsInForce returns the cluster-wide settings, with the current value of those that adapt when unset.
func settingsInForce(authority *wire.NodeDetail) map[string]string {
	settings := map[string]string{}
	maps.Copy(settings, authority.GetSettings())
	settings["ranges.replicas"], settings["ranges.split_size"] = fmt.Sprint(authority.GetWantedReplicas()), "none"
	if size := authority.GetSplitSize(); size > 0 {
		settings["ranges.split_size"] = humanize.IBytes(size)
	}
	return settings
}

func summarizeRange(c *health.Cluster, r *placement.Range) *wire.RangeSummary {
	desc := r.Desc
	out := &wire.RangeSummary{
		Id: desc.RangeId, Start: desc.Start, End: desc.End, Manual: desc.ManualStart, Generation: desc.Generation,
		Bytes: r.Bytes, Keys: r.Keys, Activity: c.Authority.GetActivity()[desc.RangeId], Problem: c.RangeProblem(r),
	}
	for _, replica := range desc.Replicas {
		n := c.Node(replica.Store())
		summary := &wire.ReplicaSummary{
			Node: n.Name(), NodeId: n.Store.String(), Role: strings.ToLower(replica.Role.String()),
			State: replicaState(n, r), AppliedIndex: n.Replicas[desc.ID()].GetAppliedIndex(),
		}
		if n.Store == r.Leader {
			out.Leader, summary.Role = n.Name(), "leader"
		}
		out.Replicas = append(out.Replicas, summary)
	}
	slices.SortFunc(out.Replicas, func(a, b *wire.ReplicaSummary) int { return cmp.Compare(a.Node, b.Node) })
	return out
}

func replicaState(n *health.Node, r *placement.Range) string {
	switch replica := n.Replicas[r.Desc.ID()]; {
	case n.Report == nil:
		return "down"
	case replica.GetQuarantineCause() != "":
		return quarantinedState
	case replica.GetPulling():
		return "copying"
	case replica.GetDesc() == nil:
		return "empty"
	case !slices.Contains(r.Ready, n.Store):
		return "behind"
	default:
		return "ok"
	}
}

func repairsOf(c *health.Cluster) []*wire.RepairSummary {
	var running, repaired, copied []*wire.RepairSummary
	for _, n := range c.Nodes {
		summarize := func(repair *wire.Repair, running bool) *wire.RepairSummary {
			kind := strings.ReplaceAll(strings.ToLower(repair.Kind.String()), "_", "-")
			summary := &wire.RepairSummary{Node: n.Name(), Running: running, Kind: kind, Repair: repair}
			if repair.SourceStore != 0 {
				summary.Source = c.Name(wire.StoreID(repair.SourceStore))
			}
			return summary
		}
		report := n.Report.GetDetail().GetRepairs()
		for _, repair := range report.GetRunning() {
			running = append(running, summarize(repair, true))
		}
		for _, repair := range report.GetRecent() {
			if repair.Kind == wire.Repair_CATCH_UP {
				copied = append(copied, summarize(repair, false))
			} else {
				repaired = append(repaired, summarize(repair, false))
			}
		}
	}
	newestFirst := func(a, b *wire.RepairSummary) int { return cmp.Compare(b.Repair.StartedAt, a.Repair.StartedAt) }
	slices.SortStableFunc(repaired, newestFirst)
	slices.SortStableFunc(copied, newestFirst)
	// Routine copies must not push repairs of damage off the list.
	done := append(repaired, copied...)
	return append(running, done[:min(len(done), maxRepairsShown)]...)
}
