package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync/atomic"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"google.golang.org/grpc"

	"github.com/flotilla-kv/flotilla/wire"
)

// verifyResult is the output of `verify --output json`.
type verifyResult struct {
	OK       bool     `json:"ok"`
	Ranges   uint32   `json:"ranges"`
	Records  uint64   `json:"records"`
	Bytes    uint64   `json:"bytes"`
	Repaired uint64   `json:"mended"`
	Problems []string `json:"problems"`
}

func verifyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "verify",
		Short: "Scrub and compare every replica now",
		Long: "Reread every record of every replica, repair what is damaged, and compare the replicas.\n" +
			"Exits 0 only if every range has all its voters and they agree.",
		Args: cobra.NoArgs,
	}
	flags := addClusterFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return flags.callAdmin(cmd, func(ctx context.Context, client wire.AdminClient) error {
			stream, err := client.Verify(ctx, &wire.VerifyRequest{})
			if err != nil {
				return err
			}
			v, err := followVerification(ctx, stream, cmd.ErrOrStderr())
			if err != nil {
				return newTokenError(err)
			}
			result := verifyResult{len(v.Problems) == 0, v.Ranges, v.Records, v.Bytes, v.Mended, append([]string{}, v.Problems...)}
			err = flags.printResult(cmd, result, func(w io.Writer) { printVerification(w, result) })
			if !result.OK {
				return errors.New("verification failed")
			}
			return err
		})
	}
	return cmd
}

// followVerification returns the stream's result, and prints progress while it takes long.
func followVerification(ctx context.Context, stream grpc.ServerStreamingClient[wire.Verification], progress io.Writer) (*wire.Verification, error) {
	var latest atomic.Pointer[wire.Verification]
	describe := func() string {
		v := latest.Load()
		if v == nil {
			return "waiting for the cluster's first report"
		}
		return fmt.Sprintf("%d of %d ranges done, %s reread", v.GetRangesDone(), v.GetRanges(), humanize.IBytes(v.GetBytes()))
	}
	err := withProgress(ctx, progress, describe, func() error {
		for !latest.Load().GetFinished() {
			v, err := stream.Recv()
			if err != nil {
				return err
			}
			latest.Store(v)
		}
		return nil
	})
	return latest.Load(), err
}

func printVerification(w io.Writer, result verifyResult) {
	fmt.Fprintf(w, "Ranges: %d. Records reread: %s (%s). Repaired: %d.\n",
		result.Ranges, humanize.Comma(int64(result.Records)), humanize.IBytes(result.Bytes), result.Repaired)
	for _, problem := range result.Problems {
		fmt.Fprintln(w, printable(problem))
	}
	if result.OK {
		fmt.Fprintln(w, "Every range has all its voters, and they agree.")
	}
}
