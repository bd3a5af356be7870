package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

const devConfig = `# Rewritten by every "flotilla dev". Use FLOTILLA_ variables for other settings.
name: %s
data_dir: data
client:
  listen: %s
peer:
  listen: %s
cluster:
  seeds: [%s]
`

// devNode is one child process of `flotilla dev`.
type devNode struct {
	name, dir    string
	client, peer string
	seeds        []string
	process      *exec.Cmd
}

func planDevNodes(dir string, size, basePort int) []*devNode {
	nodes := make([]*devNode, size)
	seeds := make([]string, size)
	for i := range nodes {
		name, port := fmt.Sprintf("n%d", i+1), basePort+i*devPortStep
		seeds[i] = fmt.Sprintf("127.0.0.1:%d", port+1)
		nodes[i] = &devNode{
			name:   name,
			dir:    filepath.Join(dir, name),
			client: fmt.Sprintf("127.0.0.1:%d", port),
			peer:   seeds[i],
			seeds:  seeds,
		}
	}
	return nodes
}

func (n *devNode) configPath() string { return filepath.Join(n.dir, "flotilla.yaml") }
func (n *devNode) logPath() string    { return filepath.Join(n.dir, "flotilla.log") }

// checkPortsFree fails if a port of the node is in use. The other nodes might otherwise join the process that has the port.
func (n *devNode) checkPortsFree() error {
	for _, address := range []string{n.client, n.peer} {
		listener, err := net.Listen("tcp", address)
		if err != nil {
			return fmt.Errorf("%w: stop what is using the port, or pass --base-port", err)
		}
		listener.Close()
	}
	return nil
}

// start runs the node as a child process until ctx ends or this process exits. It sends n to exits once the child has ended.
func (n *devNode) start(ctx context.Context, exits chan<- *devNode) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	if err := os.MkdirAll(n.dir, 0o700); err != nil {
		return err
	}
	settings := fmt.Appendf(nil, devConfig, n.name, n.client, n.peer, strings.Join(n.seeds, ", "))
	if err := os.WriteFile(n.configPath(), settings, 0o600); err != nil {
		return err
	}
	log, err := os.OpenFile(n.logPath(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()

	n.process = exec.CommandContext(ctx, self, "serve", "--config", n.configPath(), "--"+stopOnEOFFlag)
	n.process.Stdout, n.process.Stderr = log, log
	stdin, err := n.process.StdinPipe()
	if err != nil {
		return err
	}
	n.process.Cancel = stdin.Close
	n.process.WaitDelay = 15 * time.Second // A child that takes longer to stop is killed.
	if err := n.process.Start(); err != nil {
		return err
	}
	go func() {
		_ = n.process.Wait() // ProcessState says how it ended
		exits <- n
	}()
	return nil
}

// logTail returns the last few lines of the log, or why it cannot.
func (n *devNode) logTail() string {
	log, err := os.Open(n.logPath())
	if err != nil {
		return err.Error()
	}
	defer log.Close()
	_, _ = log.Seek(-4096, io.SeekEnd) // a shorter log is read from its start
	tail, err := io.ReadAll(log)
	if err != nil {
		return err.Error()
	}
	lines := strings.Split(strings.TrimSpace(string(tail)), "\n")
	return strings.Join(lines[max(0, len(lines)-5):], "\n")
}
