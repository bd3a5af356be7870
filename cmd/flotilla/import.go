package main

import (
	"errors"
	"fmt"
	"io"
	"os"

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
			"Existing keys are overwritten, so an interrupted import can be run again.",
		Example: "  etcdctl --endpoints old:2379 get --prefix app/ --write-out json | flotilla import -",
		Args:    cobra.ExactArgs(1),
	}
	flags := addClusterFlags(cmd)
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
		var partial bool
		err = withProgress(cmd.Context(), cmd.ErrOrStderr(), func() string { return imported().String() + " imported" }, func() (err error) {
			partial, err = importer.Import(cmd.Context(), in)
			return err
		})
		if errors.Is(err, backup.ErrUnknownLease) {
			err = fmt.Errorf("%w (--drop-leases imports keys without their leases)", err)
		} else if errors.Is(err, backup.ErrNoValues) {
			err = fmt.Errorf("%w (list the keys again with their values, or give --empty-values)", err)
		}
		if err != nil {
			return fmt.Errorf("stopped after %v: %s", imported(), printable(err.Error()))
		}
		if partial {
			fmt.Fprintln(cmd.ErrOrStderr(), "The input was cut off by --limit, so its source may have more keys.")
		}
		return flags.printResult(cmd, imported(), func(w io.Writer) { fmt.Fprintf(w, "Imported %v.\n", imported()) })
	}
	return cmd
}
