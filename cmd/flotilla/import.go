package main

import (
	"context"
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

const importProgressInterval = time.Second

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
		result, err := followImport(cmd.Context(), importer, in, cmd.ErrOrStderr())
		if errors.Is(err, backup.ErrUnknownLease) {
			err = fmt.Errorf("%w (--drop-leases imports keys without their leases)", err)
		}
		if err != nil {
			return fmt.Errorf("stopped after %v: %s", result, printable(err.Error()))
		}
		if flags.output == outputJSON {
			return printJSON(cmd.OutOrStdout(), result)
		}
		fmt.Fprintf(cmd.OutOrStdout(), "Imported %v.\n", result)
		return nil
	}
	return cmd
}

// followImport prints progress while the import takes long. It does not wait
// for input once ctx has ended, since a read of a pipe cannot be interrupted.
func followImport(ctx context.Context, importer *backup.Importer, in io.Reader, progress io.Writer) (importResult, error) {
	var partial bool
	done := make(chan error, 1)
	go func() {
		var err error
		partial, err = importer.Import(ctx, in)
		done <- err
	}()
	result := func() importResult { return importResult{importer.Keys.Load(), importer.Bytes.Load()} }
	ticker := time.NewTicker(importProgressInterval)
	defer ticker.Stop()
	for start := time.Now(); ; {
		select {
		case <-ticker.C:
			fmt.Fprintf(progress, "%v: %v imported\n", time.Since(start).Round(time.Second), result())
		case <-ctx.Done():
			return result(), errors.New("interrupted")
		case err := <-done:
			if partial {
				fmt.Fprintln(progress, "The input was cut off by --limit, so its source may have more keys.")
			}
			return result(), err
		}
	}
}
