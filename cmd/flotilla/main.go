// Flotilla runs and operates a replicated key-value store that speaks etcd's
// v3 API. Results go to standard output; logs, progress and errors go to
// standard error.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/flotilla-kv/flotilla"
	"github.com/flotilla-kv/flotilla/config"
	"github.com/flotilla-kv/flotilla/transport/peer"
)

// exitRemoved tells a supervisor that starting the node again is of no use.
const exitRemoved = 3

func main() {
	ctx, restoreSignals := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// The first signal asks for a clean stop; a second one ends the process.
	context.AfterFunc(ctx, restoreSignals)
	if err := rootCommand().ExecuteContext(ctx); err != nil {
		fmt.Fprintln(os.Stderr, "flotilla:", errorText(err))
		if errors.Is(err, peer.ErrRemoved) {
			os.Exit(exitRemoved)
		}
		os.Exit(1)
	}
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "flotilla",
		Short: "A replicated key-value store that speaks etcd's v3 API",
		Long: "Flotilla is a replicated key-value store that speaks etcd's v3 API.\n" +
			"Try it with `flotilla dev`. Read and write keys with etcdctl or any etcd client.",
		Version:       flotilla.Version(),
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w (see `%s --help`)", err, cmd.CommandPath())
	})
	root.AddCommand(
		serveCommand(),
		devCommand(),
		initCommand(),
		statusCommand(),
		verifyCommand(),
		rangeCommand(),
		restoreCommand(),
		importCommand(),
		recoverCommand(),
		versionCommand(),
	)
	return root
}

// loadConfig refuses an empty --config, as from an unset shell variable, since the defaults name another data directory.
func loadConfig(cmd *cobra.Command, path string) (config.Config, error) {
	if path == "" && cmd.Flags().Changed("config") {
		return config.Config{}, errors.New("--config: expected a file, got an empty name")
	}
	return config.Load(path)
}

func versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  cobra.NoArgs,
		Run: func(cmd *cobra.Command, _ []string) {
			fmt.Fprintf(cmd.OutOrStdout(), "flotilla %s %s %s/%s\n", flotilla.Version(), runtime.Version(), runtime.GOOS, runtime.GOARCH)
		},
	}
}
