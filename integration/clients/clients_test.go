//go:build clients

package clients

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/flotilla-kv/flotilla/integration/cluster"
	"github.com/flotilla-kv/flotilla/internal/must"
)

// onBothStores runs a test on a whole store, and on one split at the given keys.
func onBothStores(t *testing.T, boundaries []string, test func(*testing.T, *cluster.Cluster)) {
	t.Run("whole", func(t *testing.T) { test(t, cluster.Start(t, cluster.Options{})) })
	t.Run("split", func(t *testing.T) {
		c := cluster.Start(t, cluster.Options{})
		c.Split(boundaries...)
		test(t, c)
	})
}

// failOver kills the leader and returns it once the others serve.
func failOver(c *cluster.Cluster) *cluster.Node {
	dead := c.Leader()
	dead.Kill()
	c.Leader()
	c.WaitReady()
	return dead
}

func need(t *testing.T, program, install string) string {
	t.Helper()
	path, err := exec.LookPath(program)
	if err != nil {
		t.Fatalf("%s is not on PATH; install it with: %s", program, install)
	}
	return path
}

// program is a command with the arguments that every call of it starts with.
type program struct {
	t    *testing.T
	args []string
}

func (p program) command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, p.args[0], p.args[1:]...)
	cmd.Args = append(cmd.Args, args...)
	return cmd
}

// try runs the program and wants its output, with each run of white space made one space, to contain want.
func (p program) try(ctx context.Context, input, want string, args ...string) error {
	cmd := p.command(ctx, args...)
	cmd.Stdin = strings.NewReader(input)
	out, err := cluster.Output(cmd)
	if err != nil {
		return err
	}
	return wantText(cmd.String(), out, want)
}

func wantText(source, text, want string) error {
	if !strings.Contains(strings.Join(strings.Fields(text), " "), want) {
		return fmt.Errorf("%s printed %q, want %q in it", source, text, want)
	}
	return nil
}

func (p program) feed(input, want string, args ...string) {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(p.t.Context(), must.Timeout)
	defer cancel()
	must.Succeed(p.t, p.try(ctx, input, want, args...))
}

func (p program) want(want string, args ...string) {
	p.t.Helper()
	p.feed("", want, args...)
}

func (p program) eventually(want string, args ...string) {
	p.t.Helper()
	cluster.Eventually(p.t, strings.Join(args, " "), func(ctx context.Context) error { return p.try(ctx, "", want, args...) })
}

// job is a program that runs beside the test.
type job struct {
	*cluster.Process
	t *testing.T
}

func startJob(t *testing.T, cmd *exec.Cmd) job {
	t.Helper()
	return job{cluster.StartProcess(t, cmd, filepath.Join(cluster.Dir(t, "client"), "log")), t}
}

func (p program) background(args ...string) job {
	p.t.Helper()
	return startJob(p.t, p.command(context.Background(), args...))
}

func (j job) prints(want string) {
	j.t.Helper()
	cluster.Eventually(j.t, "output", func(context.Context) error { return wantText("the program", j.Log(), want) })
}

func urls(c *cluster.Cluster) (urls []string) {
	for _, n := range c.Nodes {
		urls = append(urls, n.URL(""))
	}
	return urls
}
