package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"golang.org/x/crypto/bcrypt"

	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/transport/wire"
)

func recoverCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "recover",
		Short: "Revive ranges that have lost their quorum for good",
		Long: "Revive every range that has no quorum from its most advanced survivor, and remove the nodes that do not answer.\n" +
			"Acknowledged writes may be lost, so first start every node that can still be started.\n" +
			"It shows what may be lost, and asks before it changes anything.",
		Args: cobra.NoArgs,
	}
	flags := addClusterFlags(cmd)
	yes := cmd.Flags().BoolP("yes", "y", false, "go on without asking")
	keep := cmd.Flags().String("keep", "", "where replicas disagree with no majority, keep the side of this `node`")
	rootPassword := cmd.Flags().String("root-password", "", "root's new `password`, used only if the users and roles are lost")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return flags.callAdmin(cmd, func(ctx context.Context, client wire.AdminClient) error {
			plan, err := client.PlanRecovery(ctx, &wire.ClusterStatusRequest{})
			if err != nil {
				return err
			}
			notes := cmd.OutOrStdout()
			if flags.output == outputJSON {
				notes = cmd.ErrOrStderr()
				if err := printJSON(cmd.OutOrStdout(), plan); err != nil {
					return err
				}
			}
			plan.KeepNode = *keep
			printRecoveryPlan(notes, plan)
			if chosen := slices.ContainsFunc(plan.Disputes, func(d *wire.Dispute) bool { return slices.Contains(d.Nodes, *keep) }); !chosen && len(plan.Ranges) == 0 {
				if len(plan.Disputes) > 0 {
					return errors.New("nothing was changed; choose a side with --keep NODE")
				}
				return nil
			}
			if *rootPassword != "" {
				if plan.RootPassword, err = bcrypt.GenerateFromPassword([]byte(*rootPassword), bcrypt.DefaultCost); err != nil {
					return fmt.Errorf("--root-password: %w", err)
				}
			}
			if !*yes && !confirmed(cmd.InOrStdin(), cmd.ErrOrStderr()) {
				return errors.New("nothing was changed")
			}
			if _, err := client.Recover(ctx, plan); err != nil {
				return err
			}
			fmt.Fprintln(notes, "The ranges serve again. Restart clients that cache keys, and start empty nodes in place of the lost ones.")
			return nil
		})
	}
	return cmd
}

func confirmed(in io.Reader, prompt io.Writer) bool {
	fmt.Fprint(prompt, "Type yes to go on: ")
	answer, _ := bufio.NewReader(in).ReadString('\n') // No answer is a no.
	return strings.EqualFold(strings.TrimSpace(answer), "yes")
}

func printRecoveryPlan(w io.Writer, plan *wire.RecoveryPlan) {
	if len(plan.Ranges)+len(plan.Disputes) == 0 {
		fmt.Fprintln(w, "Every range has a quorum and a sound replica. There is nothing to recover.")
	}
	for _, d := range plan.Disputes {
		fmt.Fprintf(w, "Range %d is in dispute between %s: %s\n", d.RangeId, printable(strings.Join(d.Nodes, ", ")), printable(d.Cause))
		if slices.Contains(d.Nodes, plan.KeepNode) {
			fmt.Fprintf(w, "  The replica on %s is kept. Whatever the others hold differently is lost.\n", printable(plan.KeepNode))
		} else {
			fmt.Fprintln(w, "  It is left as it is. Read the keys on each of these nodes with `etcdctl get --consistency=s`, and name the right one with --keep.")
		}
	}
	for _, node := range plan.LostNodes {
		fmt.Fprintf(w, "Node %s (%s) does not answer. It will be removed, and its data never used again.\n", printable(node.Name), node.Id)
	}
	for _, r := range plan.Ranges {
		keys := "keys from " + strconv.Quote(string(r.Start))
		if len(r.End) > 0 {
			keys += " to " + strconv.Quote(string(r.End))
		}
		switch r.Kind {
		case wire.RangeRescue_RECREATE:
			fmt.Fprintf(w, "ALL %s are lost: no replica is left. An empty range takes their place.\n", keys)
		case wire.RangeRescue_ACCEPT:
			fmt.Fprintf(w, "Range %d (%s) has no sound replica. The one on %s will be taken as it is.\n", r.RangeId, keys, printable(r.Node))
		default:
			fmt.Fprintf(w, "Range %d (%s) starts again from %s. Any write after its log index %d (epoch %d) is lost.\n",
				r.RangeId, keys, printable(r.Node), r.LastIndex, r.LastEpoch)
		}
		if r.Wrong != "" {
			fmt.Fprintf(w, "  That replica is damaged, and what it lacks is lost: %s\n", printable(r.Wrong))
		}
		if r.Kind == wire.RangeRescue_REVIVE && wire.RangeID(r.RangeId) == wire.FirstRange {
			fmt.Fprintf(w, "  Recent changes to leases and users may be lost. The revision jumps by %s, and all history is compacted.\n",
				humanize.Comma(statemachine.RevisionJump))
		}
	}
}
