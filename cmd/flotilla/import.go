package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"

	"github.com/flotilla-kv/flotilla/backup"
)

// importResult is the output of `import --output json`.
type importResult struct {
	Keys  int64 `json:"keys"`
	Bytes int64 `json:"bytes"`
}

func (r importResult) String() string {
	return fmt.Sprintf("%s %s (%s)", humanize.Comma(r.Keys), english.PluralWord(int(r.Keys), "key", ""), humanize.IBytes(uint64(r.Bytes)))
}

func importCommand() *cobra.Command {
	importer := &backup.Importer{}
	cmd := &cobra.Command{
		Use:   "import FILE",
		Short: "Bulk-load keys into a running cluster",
		Long: "Put the keys that `etcdctl get --write-out json` printed. FILE may be - for standard input.\n" +
			"Existing keys are overwritten, so an interrupted import can be run again.\n" +
			"While the cluster is unavailable it tries again for a minute, and then gives up.",
		Example: "  etcdctl --endpoints old:2379 get --prefix app/ --write-out json | flotilla import -",
		Args:    cobra.ExactArgs(1),
	}
	flags := addClusterFlags(cmd)
	flags.patient = true
	cmd.Flags().BoolVar(&importer.DropLeases, "drop-leases", false, "put keys without their leases, so that they never expire")
	cmd.Flags().BoolVar(&importer.EmptyValues, "empty-values", false, "let an input with no values overwrite keys that have one")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		in := cmd.InOrStdin()
		if args[0] != "-" {
			file, err := os.Open(args[0])
			if err != nil {
				return err
			}
			defer file.Close()
			in = file
		}
		conn, err := flags.dial(cmd.Context())
		if err != nil {
			return err
		}
		defer conn.Close()
		importer.Conn = conn
		imported := func() importResult { return importResult{importer.Keys.Load(), importer.Bytes.Load()} }
		describe := func() string { return imported().String() + " imported" + describeStall(importer.Stalled()) }
		var outcome backup.Outcome
		err = withProgress(cmd.Context(), cmd.ErrOrStderr(), describe, func() (err error) {
			outcome, err = importer.Import(cmd.Context(), in)
			return err
		})
		if err != nil {
			return fmt.Errorf("%s\n%s; it is safe to run the import again", printable(importError(err).Error()), describeOutcome(outcome))
		}
		if outcome.Partial {
			fmt.Fprintln(cmd.ErrOrStderr(), "The input was cut off by --limit, so its source may have more keys.")
		}
		return flags.printResult(cmd, imported(), func(w io.Writer) { fmt.Fprintf(w, "Imported %v.\n", imported()) })
	}
	return cmd
}

// importError adds what to do to the cause of a failed import.
func importError(err error) error {
	switch {
	case errors.Is(err, backup.ErrUnknownLease):
		return fmt.Errorf("%w (--drop-leases imports keys without their leases)", err)
	case errors.Is(err, backup.ErrNoValues):
		return fmt.Errorf("%s (list the keys again with their values, or give --empty-values)", errorText(err))
	}
	return explainError(err, "write permission for every key")
}

func describeStall(stall *backup.Stall) string {
	if stall == nil {
		return ""
	}
	return fmt.Sprintf("; waiting up to %v more: %v", max(0, time.Until(stall.Deadline)).Round(time.Second), importError(stall.Cause))
}

func describeOutcome(o backup.Outcome) string {
	written, uncertain := humanize.Comma(o.Written), humanize.Comma(o.Uncertain)
	switch {
	case o.Written == 0 && o.Uncertain == 0:
		return "Nothing was written"
	case o.Written == 0:
		return fmt.Sprintf("Any of the first %s keys of the input may be written", uncertain)
	case o.Uncertain == 0:
		return fmt.Sprintf("The first %s keys of the input are written, and no others", written)
	}
	return fmt.Sprintf("The first %s keys of the input are written, and up to %s later ones may be", written, uncertain)
}
