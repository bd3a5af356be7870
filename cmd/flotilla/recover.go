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
	"github.com/flotilla-kv/flotilla/wire"
)

var errDeclined = errors.New("nothing was changed")

// recovery is the flags of `flotilla recover`.
type recovery struct {
	*clusterFlags
	yes  bool
	keep string
	// rootPassword is a bcrypt hash, or nil.
	rootPassword []byte
	// answers reads standard input. It is shared by all prompts, since it buffers.
	answers *bufio.Reader
}

func recoverCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "recover",
		Short: "Revive ranges that have lost their quorum for good",
		Long: "Revive every range that has no quorum from its most advanced survivor, and remove the nodes that do not answer.\n" +
			"Acknowledged writes may be lost, so first start every node that can still be started.\n" +
			"It shows what may be lost, and asks before it changes anything.\n\n" +
			"With --config it works on a stopped node's directory, and needs no login. Use that if nobody\n" +
			"can log in, or if the only nodes that are left cannot use their data.",
		Args: cobra.NoArgs,
	}
	r := &recovery{clusterFlags: addClusterFlags(cmd)}
	cmd.Flags().BoolVarP(&r.yes, "yes", "y", false, "go on without asking")
	cmd.Flags().StringVar(&r.keep, "keep", "", "where replicas disagree with no majority, keep the side of this `node`")
	password := cmd.Flags().String("root-password", "", "root's new `password`, if the users and roles are lost; with --config, in any case")
	path := cmd.Flags().StringP("config", "c", "", "YAML `file` of a stopped node on this host, in place of --endpoints")
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		if *password != "" {
			if r.rootPassword, err = bcrypt.GenerateFromPassword([]byte(*password), bcrypt.DefaultCost); err != nil {
				return fmt.Errorf("--root-password: %w", err)
			}
		}
		if r.answers = bufio.NewReader(cmd.InOrStdin()); cmd.Flags().Changed("config") {
			return r.recoverStopped(cmd, *path)
		}
		return r.callAdmin(cmd, func(ctx context.Context, client wire.AdminClient) error {
			plan, err := client.PlanRecovery(ctx, &wire.ClusterStatusRequest{})
			if err != nil {
				return err
			}
			return r.run(cmd, plan, func() error {
				_, err := client.Recover(ctx, plan)
				return err
			})
		})
	}
	return cmd
}

// run shows the plan, adds the operator's choices to it, and calls carryOut if the operator agrees.
func (r *recovery) run(cmd *cobra.Command, plan *wire.RecoveryPlan, carryOut func() error) error {
	notes := cmd.OutOrStdout()
	if r.output == outputJSON {
		notes = cmd.ErrOrStderr()
		if err := printJSON(cmd.OutOrStdout(), plan); err != nil {
			return err
		}
	}
	plan.KeepNode, plan.RootPassword = r.keep, r.rootPassword
	printRecoveryPlan(notes, plan)
	if chosen := slices.ContainsFunc(plan.Disputes, func(d *wire.Dispute) bool { return slices.Contains(d.Nodes, r.keep) }); !chosen && len(plan.Ranges) == 0 {
		if len(plan.Disputes) > 0 {
			return errors.New("nothing was changed; choose a side with --keep NODE")
		}
		return nil
	}
	if !r.confirmed(cmd) {
		return errDeclined
	}
	if err := carryOut(); err != nil {
		return err
	}
	fmt.Fprintln(notes, "The ranges serve again. Restart clients that cache keys, and start empty nodes in place of any lost ones.")
	return nil
}

func (r *recovery) confirmed(cmd *cobra.Command) bool {
	if r.yes {
		return true
	}
	fmt.Fprint(cmd.ErrOrStderr(), "Type yes to go on: ")
	answer, _ := r.answers.ReadString('\n') // End of input counts as no.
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
		name := strings.TrimSpace(printable(node.Name) + " (" + node.Id + ")")
		if node.Refusal == "" {
			fmt.Fprintf(w, "Node %s does not answer. It will be removed, and its data never used again.\n", name)
			continue
		}
		fmt.Fprintf(w, "Node %s runs, but takes no part: %s. It will be removed.\n"+
			"  Its files may hold newer writes than any node below. If so, answer no, stop all nodes, and run `flotilla recover --config FILE` there.\n",
			name, printable(node.Refusal))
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
			fmt.Fprintf(w, "Range %d (%s) starts again from %s. Any write after its log index %d (term %d) is lost.\n",
				r.RangeId, keys, printable(r.Node), r.LastIndex, r.LastEpoch)
		}
		if r.Wrong != "" {
			fmt.Fprintf(w, "  That replica is damaged, and what it lacks is lost: %s\n", printable(r.Wrong))
		}
		if missing := r.GetMissingRecords(); missing > 0 {
			fmt.Fprintf(w, "  Records missing: at least %s. Their keys cannot be named, and will be absent or have an older value.\n", humanize.Comma(missing))
		} else if r.MissingRecords != nil {
			fmt.Fprintln(w, "  It has records that were removed, so deleted keys may return, and it is unknown how many are missing.")
		}
		if r.Kind == wire.RangeRescue_REVIVE && wire.RangeID(r.RangeId) == wire.FirstRange {
			fmt.Fprintf(w, "  Recent changes to leases and users may be lost. The revision jumps by %s, and all history is compacted.\n",
				humanize.Comma(statemachine.RevisionJump))
		}
	}
	if plan.SkipRevisions {
		fmt.Fprintf(w, "The revision jumps by %s, and all history is compacted, so that watchers list again.\n", humanize.Comma(statemachine.RevisionJump))
	}
}
