package cluster

import "slices"

// Restore fills a cluster that has not been started from a snapshot file, with
// the system's own tool and the given flags.
func (c *Cluster) Restore(snapshot string, flags ...string) {
	c.t.Helper()
	if c.System() == Flotilla {
		_, err := Run(Flotilla.Binary(c.t), append([]string{"restore", snapshot, "--config", c.Nodes[0].WriteConfig()}, flags...)...)
		must(c.t, err)
		return
	}
	for _, n := range c.Nodes {
		args, own := []string{"snapshot", "restore", snapshot}, n.etcdFlags()
		for _, flag := range []string{"--name", "--data-dir", "--initial-cluster", "--initial-advertise-peer-urls"} {
			args = append(args, flag, own[slices.Index(own, flag)+1])
		}
		_, err := Run(Etcdutl(c.t), append(args, flags...)...)
		must(c.t, err)
	}
}
