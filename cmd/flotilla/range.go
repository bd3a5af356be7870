package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"google.golang.org/grpc"

	"github.com/flotilla-kv/flotilla/internal/slicesx"
	"github.com/flotilla-kv/flotilla/transport/admin"
	"github.com/flotilla-kv/flotilla/wire"
)

func rangeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "range",
		Short: "List, split, merge and move ranges",
		Long:  "The cluster splits, merges and moves ranges by itself. These commands show the result, or overrule it.",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	flags := addClusterFlags(cmd)
	cmd.AddCommand(
		rangeListCommand(flags),
		boundaryCommand(flags, "split KEY", "Start a new range at KEY; the boundary is not merged automatically", wire.AdminClient.Split),
		boundaryCommand(flags, "merge KEY", "Remove the boundary at KEY", wire.AdminClient.Merge),
		rangeMoveCommand(flags),
	)
	return cmd
}

func rangeListCommand(flags *clusterFlags) *cobra.Command {
	return &cobra.Command{
		Use:   "list",
		Short: "Show every range, in key order",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return flags.callAdmin(cmd, func(_ context.Context, client wire.AdminClient) error {
				return listRanges(cmd, flags, client, func(*wire.RangeSummary) bool { return true })
			})
		},
	}
}

type boundaryCall func(wire.AdminClient, context.Context, *wire.BoundaryRequest, ...grpc.CallOption) (*wire.AdminDone, error)

func boundaryCommand(flags *clusterFlags, use, short string, call boundaryCall) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: short, Args: cobra.ExactArgs(1)}
	quoted := cmd.Flags().Bool("quoted", false, `KEY is written as "range list" prints it, such as "a\x00b" with its quotes`)
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		key := args[0]
		if *quoted {
			if key, err = strconv.Unquote(key); err != nil {
				return fmt.Errorf("--quoted: expected a key in double quotes, got %q", args[0])
			}
		}
		return flags.callAdmin(cmd, func(ctx context.Context, client wire.AdminClient) error {
			if _, err := call(client, ctx, &wire.BoundaryRequest{Key: []byte(key)}); err != nil {
				return err
			}
			return printChangedRange(cmd, flags, client, func(r *wire.RangeSummary) bool {
				return string(r.Start) <= key && (len(r.End) == 0 || key < string(r.End))
			})
		})
	}
	return cmd
}

func rangeMoveCommand(flags *clusterFlags) *cobra.Command {
	return &cobra.Command{
		Use:     "move RANGE FROM TO",
		Short:   "Move a range's replica from one node to another",
		Long:    "Move a range's replica from one node to another. RANGE is an ID from `range list`;\nFROM and TO are node names or IDs from `status`.",
		Example: "  flotilla range move 7 n1 n4",
		Args:    cobra.ExactArgs(3),
		RunE: func(cmd *cobra.Command, args []string) error {
			id, err := strconv.ParseUint(args[0], 10, 64)
			if err != nil {
				return fmt.Errorf("expected a range ID as `flotilla range list` prints it, got %q", args[0])
			}
			return flags.callAdmin(cmd, func(ctx context.Context, client wire.AdminClient) error {
				if _, err := client.Move(ctx, &wire.MoveRequest{RangeId: id, From: args[1], To: args[2]}); err != nil {
					return err
				}
				return printChangedRange(cmd, flags, client, func(r *wire.RangeSummary) bool { return r.Id == id })
			})
		},
	}
}

// printChangedRange shows the range that a command has just changed, if it is still there.
func printChangedRange(cmd *cobra.Command, flags *clusterFlags, client wire.AdminClient, changed func(*wire.RangeSummary) bool) error {
	if err := listRanges(cmd, flags, client, changed); err != nil {
		return fmt.Errorf("the change was made, but its result cannot be shown: %w", err)
	}
	return nil
}

func listRanges(cmd *cobra.Command, flags *clusterFlags, client wire.AdminClient, wanted func(*wire.RangeSummary) bool) error {
	cluster, err := client.Status(cmd.Context(), &wire.ClusterStatusRequest{})
	if err != nil {
		return err
	}
	ranges := slicesx.Filter(cluster.Ranges, wanted)
	return flags.printResult(cmd, append([]*wire.RangeSummary{}, ranges...), func(w io.Writer) { printRanges(w, ranges) })
}

func printRanges(w io.Writer, ranges []*wire.RangeSummary) {
	if len(ranges) == 0 {
		return
	}
	var rows [][]string
	for _, r := range ranges {
		end, boundary := "-", ""
		if len(r.End) > 0 {
			end = admin.QuoteKey(r.End)
		}
		if r.Manual {
			boundary = "split by hand"
		}
		notes := slices.DeleteFunc([]string{r.Problem, r.Activity, boundary}, func(note string) bool { return note == "" })
		rows = append(rows, []string{
			fmt.Sprint(r.Id), admin.QuoteKey(r.Start), end, fmt.Sprint(r.Keys), humanize.IBytes(r.Bytes),
			cmp.Or(r.Leader, "-"), strings.Join(slicesx.Map(r.Replicas, describeReplica), " "), cmp.Or(strings.Join(notes, "; "), "-"),
		})
	}
	printTable(w, []string{"RANGE", "START", "END", "KEYS", "SIZE", "LEADER", "REPLICAS", "NOTES"}, rows)
}

// describeReplica names its node, and says what is unusual about it: "n1", "n2(down)", "n4(learner,copying)".
func describeReplica(r *wire.ReplicaSummary) string {
	unusual := slices.DeleteFunc([]string{r.Role, admin.StateText(r.State)}, func(word string) bool { return word == "leader" || word == "voter" || word == "ok" })
	if len(unusual) == 0 {
		return r.Node
	}
	return r.Node + "(" + strings.Join(unusual, ",") + ")"
}
