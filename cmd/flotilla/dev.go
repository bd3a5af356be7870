package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/flotilla-kv/flotilla/internal/wait"
)

const (
	maxDevNodes = 9
	devPortStep = 100
)

func devCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "dev",
		Short: "Run a local cluster",
		Long: "Run a cluster on loopback, one process a node. Kill any of them and the rest go on.\n" +
			"Ctrl-C stops them all. The data stays in --dir for the next run.",
		Args: cobra.NoArgs,
	}
	size := cmd.Flags().Int("nodes", 3, "number of nodes")
	dir := cmd.Flags().String("dir", "flotilla-dev", "`folder` for each node's config, log and data")
	basePort := cmd.Flags().Int("base-port", 2379, "first node's client `port`; its peer port is the next, and each further node adds 100")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *size < 1 || *size > maxDevNodes {
			return fmt.Errorf("--nodes: expected 1 to %d, got %d", maxDevNodes, *size)
		}
		if highest := 65534 - (*size-1)*devPortStep; *basePort < 1 || *basePort > highest {
			return fmt.Errorf("--base-port: expected 1 to %d, got %d", highest, *basePort)
		}
		return runDev(cmd.Context(), cmd.OutOrStdout(), planDevNodes(*dir, *size, *basePort))
	}
	return cmd
}

func runDev(ctx context.Context, out io.Writer, nodes []*devNode) error {
	for _, n := range nodes {
		if err := n.checkPortsFree(); err != nil {
			return err
		}
	}

	ctx, cancel := context.WithCancel(ctx)
	exits := make(chan *devNode, len(nodes))
	running := 0
	defer func() {
		cancel()
		for range running {
			<-exits
		}
	}()
	var rows [][]string
	var endpoints []string
	for _, n := range nodes {
		if err := n.start(ctx, exits); err != nil {
			return fmt.Errorf("start %s: %w", n.name, err)
		}
		running++
		rows = append(rows, []string{n.name, fmt.Sprint(n.process.Process.Pid), n.client, n.peer, n.logPath()})
		endpoints = append(endpoints, n.client)
	}
	if err := printText(out, func(w io.Writer) { printTable(w, []string{"NODE", "PID", "CLIENT", "PEER", "LOG"}, rows) }); err != nil {
		return err
	}

	ready := make(chan struct{})
	go func() {
		if awaitHealthy(ctx, nodes) {
			close(ready)
		}
	}()
	for running > 0 {
		select {
		case <-ctx.Done():
			return nil
		case <-ready:
			ready = nil
			fmt.Fprintf(out, "\nThe cluster is ready. Ctrl-C stops it. Try:\n  etcdctl --endpoints %s put greeting hello\n", strings.Join(endpoints, ","))
		case n := <-exits:
			running--
			if ctx.Err() != nil {
				return nil
			}
			if ready != nil && n.process.ProcessState.ExitCode() > 0 {
				return fmt.Errorf("%s could not start. The end of %s:\n%s", n.name, n.logPath(), n.logTail())
			}
			fmt.Fprintf(out, "%s has ended (%s). To bring it back:\n  %s serve --config %s\n",
				n.name, n.process.ProcessState, n.process.Path, n.configPath())
		}
	}
	return errors.New("every node has ended")
}

// awaitHealthy reports whether every node became healthy before ctx ended.
func awaitHealthy(ctx context.Context, nodes []*devNode) bool {
	client := &http.Client{Timeout: 2 * time.Second}
	defer client.CloseIdleConnections()
	for _, n := range nodes {
		for !isHealthy(client, n.client) {
			if !wait.Sleep(ctx, 50*time.Millisecond) {
				return false
			}
		}
	}
	return true
}

func isHealthy(client *http.Client, address string) bool {
	response, err := client.Get("http://" + address + "/health")
	if err != nil {
		return false
	}
	defer response.Body.Close()
	return response.StatusCode == http.StatusOK
}
