package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/flotilla-kv/flotilla/health"
	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/transport/admin"
	"github.com/flotilla-kv/flotilla/wire"
)

// These keep the status of a large cluster to about a screen.
const (
	statusRanges  = 16
	statusRepairs = 8
)

func statusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Say how healthy the cluster is, and show its nodes and ranges",
		Long: "Say whether the cluster is serving, degraded, read-only or down, how many more nodes may fail, and what to do\n" +
			"about each problem. Then show nodes, ranges and repairs, as the nodes that answer report them.\n" +
			"It needs no quorum, and exits 0 whenever a node answers.",
		Args: cobra.NoArgs,
	}
	flags := addClusterFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		var cluster *wire.ClusterStatus
		err := flags.callAdmin(cmd, func(ctx context.Context, client wire.AdminClient) (err error) {
			cluster, err = client.Status(ctx, &wire.ClusterStatusRequest{})
			return err
		})
		if waiting, ok := errors.AsType[*waitingError](err); ok {
			cluster = waiting.status
		} else if err != nil {
			return err
		}
		if cluster.Verdict == nil {
			return errors.New("the node runs an earlier version of Flotilla; ask it with that version's command")
		}
		return flags.printResult(cmd, cluster, func(w io.Writer) { printStatus(w, cluster) })
	}
	return cmd
}

func printStatus(w io.Writer, cluster *wire.ClusterStatus) {
	if printVerdict(w, cluster.Verdict); len(cluster.Nodes) == 0 {
		return
	}
	fmt.Fprintln(w)
	printNodes(w, cluster.Nodes)
	fmt.Fprintln(w)
	shown := cluster.Ranges
	if len(shown) > statusRanges {
		shown = slicesx.Filter(shown, func(r *wire.RangeSummary) bool { return r.Problem != "" || r.Activity != "" })
		shown = shown[:min(len(shown), statusRanges)]
	}
	printRanges(w, shown)
	if len(shown) < len(cluster.Ranges) {
		fmt.Fprintf(w, "%d ranges in all; `flotilla range list` shows every one.\n", len(cluster.Ranges))
	}
	printRepairs(w, cluster.Repairs)
	if len(cluster.LostKeys) > 0 {
		fmt.Fprintln(w, "\nLost keys:")
	}
	for _, key := range cluster.LostKeys {
		fmt.Fprintln(w, " ", admin.QuoteKey(key))
	}
}

func printVerdict(w io.Writer, verdict *wire.Verdict) {
	fmt.Fprintf(w, "%s: %s.\n", printable(verdict.GetState()), health.Summary(verdict))
	for _, p := range verdict.GetProblems() {
		fmt.Fprintf(w, "\n%s: %s\n  Effect: %s\n  Remedy: %s\n", printable(p.Kind), printable(p.Cause), printable(p.Effect), printable(p.Remedy))
	}
}

func printNodes(w io.Writer, nodes []*wire.NodeSummary) {
	var rows [][]string
	for _, n := range nodes {
		state := "down"
		if n.Up {
			state = "up"
		}
		if n.Leader {
			state += ", leader"
		}
		if n.Membership != "active" {
			state += ", " + n.Membership
		}
		rows = append(rows, []string{
			n.Name, n.Id, state, cmp.Or(n.Zone, "-"), cmp.Or(n.PeerAddress, "-"),
			fmt.Sprint(n.Replicas), fmt.Sprint(n.Leaders), humanize.IBytes(n.Bytes), cmp.Or(n.Version, "-"),
		})
	}
	printTable(w, []string{"NODE", "ID", "STATE", "ZONE", "PEER", "REPLICAS", "LEADS", "SIZE", "VERSION"}, rows)
}

func printRepairs(w io.Writer, repairs []*wire.RepairSummary) {
	if len(repairs) == 0 {
		return
	}
	var rows [][]string
	for i, r := range repairs {
		when := "running"
		if !r.Running {
			when = humanize.Time(time.Unix(r.Repair.GetStartedAt(), 0))
		}
		if r.Running || i < statusRepairs {
			rows = append(rows, []string{
				r.Kind, when, r.Node, fmt.Sprint(r.Repair.GetRangeId()), cmp.Or(r.Source, "-"),
				fmt.Sprint(r.Repair.GetRecords()), humanize.IBytes(r.Repair.GetBytes()), r.Repair.GetReason(),
			})
		}
	}
	fmt.Fprintln(w)
	printTable(w, []string{"REPAIR", "WHEN", "NODE", "RANGE", "FROM", "RECORDS", "RECEIVED", "WHY"}, rows)
}
