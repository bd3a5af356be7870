package main

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"os"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/mem"

	"github.com/flotilla-kv/flotilla"
	"github.com/flotilla-kv/flotilla/config"
)

// stopOnEOFFlag makes a node stop when its standard input closes. `flotilla dev` uses it so that
// no node outlives it, even if it is killed.
const stopOnEOFFlag = "stop-on-eof"

func serveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run a node",
		Long: "Run a node until SIGTERM or SIGINT, then hand leadership over and stop.\n" +
			"FLOTILLA_ variables override the file: FLOTILLA_LOG_LEVEL sets log.level.",
		Example: "  flotilla serve --config /etc/flotilla/flotilla.yaml",
		Args:    cobra.NoArgs,
	}
	path := cmd.Flags().StringP("config", "c", "", "YAML `file` (without it: a cluster of one on loopback)")
	stopOnEOF := cmd.Flags().Bool(stopOnEOFFlag, false, "stop when standard input closes")
	cmd.Flags().Lookup(stopOnEOFFlag).Hidden = true
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		cfg, err := loadConfig(cmd, *path)
		if err != nil {
			return err
		}
		ctx, stop := context.WithCancel(cmd.Context())
		defer stop()
		if *stopOnEOF {
			go func() {
				_, _ = io.Copy(io.Discard, cmd.InOrStdin()) // A read error counts as end of input.
				stop()
			}()
		}
		return serve(ctx, cfg, newLogger(cmd.ErrOrStderr(), cfg.Log))
	}
	return cmd
}

func serve(ctx context.Context, cfg config.Config, log *slog.Logger) error {
	defer runtime.KeepAlive(tuneCollector())

	log.Info("starting", "version", flotilla.Version(), "name", cfg.Name, "data_dir", cfg.DataDir)
	node, err := flotilla.Environment{}.Start(cfg, log)
	if err != nil {
		return err
	}
	// Building the index leaves much garbage, which a quiet node would keep for minutes.
	debug.FreeOSMemory()
	select {
	case err := <-node.Failed():
		return errors.Join(err, node.Stop())
	case <-ctx.Done():
	}
	log.Info("stopping")
	if err := node.Stop(); err != nil {
		return err
	}
	log.Info("stopped")
	return nil
}

func newLogger(w io.Writer, cfg config.Log) *slog.Logger {
	options := &slog.HandlerOptions{Level: cfg.Level}
	if cfg.Format == config.LogJSON {
		return slog.New(slog.NewJSONHandler(w, options))
	}
	return slog.New(slog.NewTextHandler(w, options))
}

// Give gRPC a buffer pool with a size for each power of two. Its default pool has no size between 32 KiB and 1 MiB,
// where most batches and large replies fall, so it would clear a whole 1 MiB buffer for each.
func init() {
	var sizes []int
	for size := 256; size <= 4<<20; size *= 2 {
		sizes = append(sizes, size)
	}
	experimental.SetDefaultBufferPool(mem.NewTieredBufferPool(sizes...))
}

// tuneCollector makes garbage collections rare on a small heap and limits the overhead on a large one, unless the user
// has set GOGC or GOMEMLIMIT. Go has no setting for a minimum heap size, so the ballast, which the caller must
// keep alive, stands in for one. The ballast is never touched, and so takes no physical memory.
func tuneCollector() (ballast []byte) {
	if os.Getenv("GOGC") != "" || os.Getenv("GOMEMLIMIT") != "" {
		return nil
	}
	debug.SetGCPercent(75)
	return make([]byte, 128<<20)
}
