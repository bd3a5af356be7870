package cluster

import (
	"os/exec"
	"slices"
)

// RestoreCommand returns the system's own command that fills the node's empty
// directory from a snapshot. etcd needs it on every node, and Flotilla on one.
func (n *Node) RestoreCommand(snapshot string) *exec.Cmd {
	c := n.cluster
	c.t.Helper()
	if c.System() == Flotilla {
		return c.command(Flotilla.Binary(c.t), "restore", snapshot, "--config", n.writeConfig())
	}
	args, own := []string{"snapshot", "restore", snapshot}, n.etcdFlags()
	for _, flag := range []string{"--name", "--data-dir", "--initial-cluster", "--initial-advertise-peer-urls"} {
		args = append(args, flag, own[slices.Index(own, flag)+1])
	}
	return c.command(Etcdutl(c.t), args...)
}
